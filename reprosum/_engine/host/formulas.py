"""Applies a formula element by element."""

import functools
from collections.abc import Sequence

from reprosum._core.formula import MAX_OPERANDS, Formula
from reprosum._engine.dtypes import Array, encoding_of
from reprosum._engine.host.axes import coalesce
from reprosum.cpu import formulas, pool, schedule
from reprosum.cpu.formulas import Input, Inputs
from reprosum.cpu.layout import Axes, make_axes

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
    return Input(x, axes, formulas.load_block[encoding_of(x.dtype)].address, 0.0)


def evaluate(formula: Formula, out: Array, operands: Sequence[Array | float]) -> None:
    """out has no gaps and no negative strides, and the operands broadcast to it."""
    inputs = Inputs(*[_input(x, out) for x in operands], *_UNUSED[len(operands) :])
    store = formulas.store_block[encoding_of(out.dtype)].address
    arguments = inputs, formulas.compiled(formula).address, store, out, out.itemsize < 8
    cuts = schedule.even_cuts(0, out.size, schedule.count_tasks(out.size))
    pool.run_all(formulas.apply[()].run, [(*arguments, *cut) for cut in cuts])
