"""Recurrent layers, step by step, in at least float32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear

from reprosum.torch._ops.nn import lstm_cell
from reprosum.torch._ops.nn.composites import at_least_float32
from reprosum.torch._ops.table import composite, require

State = list[Tensor]
# (the input's share of the gates, the state's share, the state) -> the next state
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(given: Tensor, recalled: Tensor, state: State) -> State:
    if fused := lstm_cell.try_fused(given, recalled, state[1]):
        return fused
    enter, forget, candidate, leave = (given + recalled).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return [leave.sigmoid() * memory.tanh(), memory]


def _gru(given: Tensor, recalled: Tensor, state: State) -> State:
    ours, theirs = given.chunk(3, -1), recalled.chunk(3, -1)
    reset, keep = ((ours[gate] + theirs[gate]).sigmoid() for gate in range(2))
    return [torch.lerp((ours[2] + reset * theirs[2]).tanh(), state[0], keep)]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, recalled, _: [(given + recalled).tanh()],
    "rnn_relu": lambda given, recalled, _: [(given + recalled).relu()],
}


def _widened(tensors: Tensor | Sequence[Tensor | None]) -> list[Any]:
    listed = [tensors] if isinstance(tensors, Tensor) else tensors
    return [x if x is None else at_least_float32(x) for x in listed]


def _one_step(
    cell: Cell, x: Tensor, hidden: Tensor | State, *parameters: Tensor | None
) -> Tensor | tuple[Tensor, ...]:
    state, (weight, recurrent, *biases) = _widened(hidden), _widened([*parameters, None, None])
    require(x.ndim == 2 and all(len(each) == len(x) for each in state))
    given = linear(at_least_float32(x), weight, biases[0])
    recalled = linear(state[0], recurrent, biases[1])
    state = [each.to(x.dtype) for each in cell(given, recalled, state)]
    return tuple(state) if len(state) > 1 else state[0]


def _sweep(
    cell: Cell, x: Tensor, sizes: list[int], state: State, parameters: list[Any], is_reversed: bool
) -> tuple[Tensor, State]:
    """Run one layer in one direction, and return its outputs and final state.

    x has the first sizes[t] sequences' inputs for each step t in turn.
    """
    weight, recurrent, bias, recurrent_bias, *projection = parameters
    steps, outputs = linear(x, weight, bias).split(sizes), []
    for given in reversed(steps) if is_reversed else steps:
        # Even a whole state gets a node of its own, where its gradients are added first.
        is_whole = len(given) == len(state[0])
        active = [each[... if is_whole else slice(len(given))] for each in state]
        new = cell(given, linear(active[0], recurrent, recurrent_bias), active)
        new[0] = linear(new[0], projection[0]) if projection else new[0]
        outputs.append(new[0])
        state = (
            new
            if is_whole
            else [torch.cat([a, b[len(given) :]]) for a, b in zip(new, state, strict=True)]
        )
    return torch.cat(outputs[::-1] if is_reversed else outputs), state


def _network(cell: Cell, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    is_packed = not isinstance(arguments[2], bool)
    hidden, flat, has_biases, layers, p, is_training, is_bidirectional = arguments[is_packed:][:7]
    is_batch_first, directions = not is_packed and arguments[7], 1 + is_bidirectional
    steps = x.transpose(0, 1) if is_batch_first else x
    sizes = arguments[0].tolist() if is_packed else [steps.shape[1]] * len(steps)
    require(sizes)
    out = at_least_float32(x if is_packed else steps.flatten(0, 1))
    states = _widened(hidden)
    finals = []
    each = len(flat) // (layers * directions)
    for layer in range(layers):
        if layer and is_packed:
            out = dropout(out, p, is_training)
        elif layer:  # with the samples first, so that samples() can tell them apart
            out = (
                dropout(out.unflatten(0, steps.shape[:2]).transpose(0, 1), p, is_training)
                .transpose(0, 1)
                .flatten(0, 1)
            )
        halves: list[Tensor] = []
        for number in range(layer * directions, (layer + 1) * directions):
            parameters = _widened(flat[number * each :][:each])
            parameters[2:2] = [] if has_biases else [None, None]
            half, final = _sweep(
                cell, out, sizes, [s[number] for s in states], parameters, bool(halves)
            )
            halves.append(half)
            finals.append(final)
        out = torch.cat(halves, -1)
    out = out if is_packed else out.unflatten(0, steps.shape[:2])
    results = (
        out.transpose(0, 1) if is_batch_first else out,
        *map(torch.stack, zip(*finals, strict=True)),
    )
    return tuple(result.to(x.dtype) for result in results)


for _name, _cell in _CELLS.items():
    composite(_name)(functools.partial(_network, _cell))
    composite(f"{_name}_cell")(functools.partial(_one_step, _cell))
