"""Recipes that have a fused or bracketed form, run with it forced on and with it off."""

import contextlib
import math
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

import reprosum.torch as rt
from reprosum._libraries.torch import planned
from reprosum.cpu import elementwise
from reprosum.torch._ops import losses, lstm_cell, normalisation, softmax
from tests.cases import pick
from tests.helpers import assert_same_bits, hard, tensor

_THRESHOLDS = [
    (elementwise, "BRACKETS_FROM"),
    (normalisation, "FUSED_FROM"),
    (softmax, "FUSED_FROM"),
    (softmax, "MIN_FUSED_ROW"),
]


@contextlib.contextmanager
def fusing(is_on):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(planned.entries, clear=True))
        for threshold in _THRESHOLDS:
            stack.enter_context(mock.patch.object(*threshold, 1 if is_on else math.inf))
        if not is_on:
            stack.enter_context(mock.patch.object(planned, "CALLS_BEFORE_PLANNING", math.inf))
            stack.enter_context(mock.patch.object(lstm_cell, "try_fused", lambda *_: None))
            stack.enter_context(mock.patch.object(losses, "_is_plain_mean", lambda *_: False))
        yield


def _sides(rng, *choices):
    return [int(pick(rng, each)) for each in choices]


def _laid_out(rng):
    return pick(rng, [lambda x: x] * 2 + [lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1)])


def _activation(rng):
    gelu = lambda x: functional.gelu(x, approximate="tanh")  # noqa: E731
    function = pick(rng, [torch.exp, torch.tanh, torch.sigmoid, functional.silu, gelu])
    return function, [_sides(rng, [1, 3], [5, 700])]


def _softmax(rng):
    function = pick(rng, [torch.softmax, torch.log_softmax, torch.ops.aten._safe_softmax])
    return lambda x: function(x, -1), [_sides(rng, [1, 5], [1, 2, 7, 16, 33, 1100])]


def _layer_norm(rng):
    shape = _sides(rng, [1, 4], [2, 9], [8, 13, 70, 600])
    own = shape[int(rng.integers(1, 3)) :]
    parameters = [own] * int(rng.integers(3))
    return lambda x, *given: functional.layer_norm(x, own, *given), [shape, *parameters]


def _batch_norm(rng):
    shape, lay_out = _sides(rng, [2, 7], [1, 3, 8, 21], [1, 3, 8], [1, 2, 9]), _laid_out(rng)

    def normalise(x, *given):
        running = [x.new_ones(shape[1]) for _ in range(2)]
        return functional.batch_norm(lay_out(x), *running, *given, training=True), *running

    return normalise, [shape, *[shape[1:2]] * pick(rng, [0, 2, 2])]


def _group_norm(rng):
    shape, lay_out = _sides(rng, [1, 3], [6, 12], [3, 8], [3, 9]), _laid_out(rng)
    groups, parameters = pick(rng, [1, 2, 6]), [shape[1:2]] * pick(rng, [0, 2, 2])
    return lambda x, *given: functional.group_norm(lay_out(x), groups, *given), [shape, *parameters]


def _lstm(rng):
    steps, batch, width = _sides(rng, [1, 3], [1, 4], [2, 9])
    order, used = int(rng.integers(3)), pick(rng, [[0], [2], [0, 1, 2]])

    def run(x, hidden, memory, *weights):
        outs = torch.lstm(x, (hidden, memory), weights, False, 1, 0.0, True, False, False)
        out = sum(outs[number] for number in used).expand(x.shape)
        for _ in range(order):  # a penalty on the gradients, which is differentiated in its turn
            grads = torch.autograd.grad(out.square().sum(), (x, memory), create_graph=True)
            out = out + grads[0] * grads[1]
        return out

    return run, [[steps, batch, width], *[[1, batch, width]] * 2, *[[4 * width, width]] * 2]


def _nll_loss(rng):
    shape = _sides(rng, [1, 37], [1, 5]) + pick(rng, [[], [2, 3]])
    classes = torch.from_numpy(rng.integers(shape[1], size=[shape[0], *shape[2:]]))
    return lambda x: functional.nll_loss(x, classes).expand(shape), [shape]


FAMILIES = {
    each.__name__[1:]: each
    for each in (_activation, _softmax, _layer_norm, _batch_norm, _group_norm, _lstm, _nll_loss)
}


def _results(function, operands, upstream):
    leaves = [tensor(x).requires_grad_() for x in operands]
    with rt.reproducible():
        outs = function(*leaves)
        outs = outs if isinstance(outs, tuple) else (outs,)
        found = [*outs, *torch.autograd.grad(outs[0], leaves, tensor(upstream))]
    return [x.masked_fill(x.isnan(), math.nan) for x in found]  # the mode leaves a NaN's sign free


def check(rng, family, dtype, kinds):
    """Compare the two forms on tame data until they are replayed, and then on each kind."""
    function, shapes = FAMILIES[family](rng)
    cases = []
    for kind in ["normal"] * (planned.CALLS_BEFORE_PLANNING + 1) + list(kinds):
        # One hard operand among tame ones less often drowns the rest in NaN.
        each = [pick(rng, [kind, "normal"]) for _ in range(len(shapes) + 1)]
        each[rng.integers(len(each))] = kind
        *operands, upstream = (
            hard(rng, *pair, np.dtype(dtype))
            for pair in zip(each, [*shapes, shapes[0]], strict=True)
        )
        cases.append((function, operands, upstream))
    with fusing(False):
        wanted = [_results(*case) for case in cases]
    with fusing(True):
        for case, theirs in zip(cases, wanted, strict=True):
            for pair in zip(_results(*case), theirs, strict=True):
                assert_same_bits(*pair)
