"""Applies a formula to arrays, a block at a time: load as float64, evaluate, round and store."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from reprosum._core.elementwise.brackets import BRACKETS
from reprosum._core.elementwise.formula import MAX_OPERANDS, Formula, Operands
from reprosum._core.formats import round_float
from reprosum._core.machine import portable
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common import schedule
from reprosum.cpu.common.axes import coalesce
from reprosum.cpu.common.layout import Axes, Result, Source, make_axes, offset_of
from reprosum.cpu.runtime import recording
from reprosum.cpu.runtime.elements import format_of, item_size, read, write_bits, write_rounded
from reprosum.cpu.runtime.jit import Compiled, Kernel, kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, invoke, is_given, skip, stack_words

# Fewer elements than this do not repay compiling a second kernel.
BRACKETS_FROM = 4096
_BLOCK = 512
_PITCH = _BLOCK + 8  # keeps the operands out of one cache set


class Input(NamedTuple):
    source: Source
    axes: Axes
    load: int  # the address of load_block, or 0 for a constant
    value: float


class Inputs(NamedTuple):
    first: Input
    second: Input
    third: Input
    fourth: Input
    fifth: Input
    sixth: Input


@kernel("source")
def load_block(source: Source, axes: Axes, start: int, count: int, block: Floats) -> int:
    done, size, offset = 0, item_size(source), offset_of(axes, start)
    run, along, runs_left = count, 0, 0  # runs_left counts down to the end of the next axis
    if is_given(axes.earlier):
        along, runs_left = start % axes.size, axes.earlier[1] - start // axes.size % axes.earlier[1]
        run = min(count, axes.size - along)
    while True:
        out = skip(block, done)
        if axes.stride == size:
            for i in range(run):
                out[i] = read(source, offset + i * size)
        elif axes.stride == 0:
            value = read(source, offset)
            for i in range(run):
                out[i] = value
        else:
            for i in range(run):
                out[i] = read(source, offset + i * axes.stride)
        done, runs_left = done + run, runs_left - 1
        if done == count:
            return 0
        offset += axes.earlier[2] - along * axes.stride
        if runs_left == 0:
            offset, runs_left = offset_of(axes, start + done), axes.earlier[1]
        run, along = min(count - done, axes.size), 0


@kernel("result")
def store_block(out: Result, start: int, count: int, block: Floats) -> int:
    for i in range(count):
        write_rounded(out, (start + i) * item_size(out), block[i])
    return 0


@portable
def _operands(blocks: Floats, i: int) -> Operands:
    first, second, third = blocks[i], blocks[_PITCH + i], blocks[2 * _PITCH + i]
    fourth, fifth, sixth = blocks[3 * _PITCH + i], blocks[4 * _PITCH + i], blocks[5 * _PITCH + i]
    return first, second, third, fourth, fifth, sixth


@functools.cache
def compiled(formula: Formula) -> Compiled:
    evaluate, beyond = formula.evaluate, formula.beyond
    limit, has_limit = formula.limit, formula.has_limit

    def evaluate_block(blocks: Floats, count: int, is_narrow: bool) -> int:
        out = skip(blocks, MAX_OPERANDS * _PITCH)
        for i in range(count):
            out[i] = evaluate(_operands(blocks, i), is_narrow)
        for i in range(count if has_limit else 0):
            if not abs(blocks[i]) < limit:
                out[i] = beyond(_operands(blocks, i), is_narrow)
        return 0

    evaluate_block.__name__ = f"formula_{formula.name}"
    return kernel()(evaluate_block)[()]


@functools.cache
def bracketed(formula: Formula) -> Kernel:
    bracket = BRACKETS[formula]

    def try_block(out: Result, start: int, count: int, blocks: Floats) -> int:
        """Write the results, and return 0 if all are proved."""
        fmt, doubts = format_of(out), 0
        for i in range(count):
            one, other = bracket(_operands(blocks, i))
            bits = round_float(one, fmt)
            doubts |= (bits != round_float(other, fmt)) | (one != one) | (other != other)
            write_bits(out, (start + i) * item_size(out), bits)
        return doubts

    try_block.__name__ = f"bracket_{formula.name}"
    return kernel("result")(try_block)


class _Steps(NamedTuple):
    """The addresses of kernels."""

    try_block: int  # or 0
    evaluate: int
    store: int


@kernel()
def apply(
    inputs: Inputs, steps: _Steps, out: Result, is_narrow: bool, start: int, stop: int
) -> int:
    """out is contiguous."""
    blocks = as_floats(stack_words((MAX_OPERANDS + 1) * _PITCH))
    for at in range(start, stop, _BLOCK):
        count = min(_BLOCK, stop - at)
        for number, each in enumerate(inputs):
            block = skip(blocks, number * _PITCH)
            if each.load:
                invoke(each.load, (each.source, each.axes, at, count, block))
            for i in range(count if at == start and not each.load else 0):
                block[i] = each.value
        if not steps.try_block or invoke(steps.try_block, (out, at, count, blocks)):
            invoke(steps.evaluate, (blocks, count, is_narrow))
            invoke(steps.store, (out, at, count, skip(blocks, MAX_OPERANDS * _PITCH)))
    return 0


Sizes = tuple[int, ...]

_NO_AXES = make_axes([])
_UNUSED = [Input(None, _NO_AXES, 0, 0.0)] * MAX_OPERANDS


@functools.lru_cache(maxsize=4096)
def _walk(shape: Sizes, strides: Sizes, own_shape: Sizes, own_strides: Sizes) -> Axes:
    """Return an operand's axes, broadcast, in the order in which the result lies in memory."""
    steps = [0] * (len(shape) - len(own_shape))
    steps += [0 if size == 1 else step for size, step in zip(own_shape, own_strides, strict=True)]
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return make_axes(coalesce([(shape[axis], steps[axis]) for axis in order]))


def _input(x: Array | float, out: Array) -> Input:
    if isinstance(x, float):
        return Input(None, _NO_AXES, 0, x)
    axes = _walk(out.shape, out.strides, x.shape, x.strides)
    return Input(x, axes, load_block[encoding_of(x.dtype)].address, 0.0)


def evaluate(formula: Formula, out: Array, operands: Sequence[Array | float]) -> None:
    """out has no gaps and no negative strides, and the operands broadcast to it."""
    inputs = Inputs(*[_input(x, out) for x in operands], *_UNUSED[len(operands) :])
    result, is_narrow, quick = encoding_of(out.dtype), out.itemsize < 8, 0
    if is_narrow and out.size >= BRACKETS_FROM and formula in BRACKETS:
        quick = bracketed(formula)[result].address
    steps = _Steps(quick, compiled(formula).address, store_block[result].address)
    arguments = inputs, steps, out, is_narrow
    cuts = schedule.even_cuts(0, out.size, schedule.count_tasks(out.size))
    recording.launch(apply[()], [(*arguments, *cut) for cut in cuts])
