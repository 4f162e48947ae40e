"""Applies a formula to arrays, an element a thread at a time."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from reprosum._core.elementwise.formula import MAX_OPERANDS, Formula
from reprosum._core.machine import portable
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.common.layout import AXES, Shape, View, Where, at, locate
from reprosum.cuda.runtime.elements import FLOAT64, read, write_rounded
from reprosum.cuda.runtime.jit import THREADS, Kernel
from reprosum.cuda.runtime.primitives import own_range


class Input(NamedTuple):
    view: View  # none for a constant
    value: float


@portable
def _read(operand: Input, where: Where) -> float:
    view = operand.view
    return read(at(view, where), view.code) if view.address else operand.value


@functools.cache
def kernel_of(formula: Formula) -> Kernel:
    evaluate, beyond = formula.evaluate, formula.beyond
    limit, has_limit = formula.limit, formula.has_limit

    def apply(
        shape: Shape, out: View, a: Input, b: Input, c: Input, d: Input, e: Input, f: Input
    ) -> None:
        start, stop = own_range(shape.size)
        for number in range(start, stop, THREADS):
            where = locate(shape, number)
            operands = (
                _read(a, where),
                _read(b, where),
                _read(c, where),
                _read(d, where),
                _read(e, where),
                _read(f, where),
            )
            if has_limit and not abs(operands[0]) < limit:
                x = beyond(operands, out.code != FLOAT64)
            else:
                x = evaluate(operands, out.code != FLOAT64)
            write_rounded(at(out, where), out.code, x)

    apply.__name__ = formula.name
    return Kernel(apply)


def evaluate(formula: Formula, out: DeviceArray, operands: Sequence[DeviceArray | float]) -> None:
    """Fill out with the formula of the operands, which broadcast to it."""
    arrays, values = [out, *[None] * MAX_OPERANDS], [0.0] * MAX_OPERANDS
    for number, x in enumerate(operands):
        if isinstance(x, float):
            values[number] = x
        else:
            arrays[number + 1] = x.broadcast_to(out.shape)
    axes = walks.join(arrays, reorder=True)
    if len(axes) > AXES:
        for key in out.split_keys(out.ndim):
            given = zip(arrays[1:], values, strict=True)
            evaluate(formula, out[key], [value if x is None else x[key] for x, value in given])
        return
    shape, result, *views = walks.describe(axes, arrays)
    out.gpu.sweep(kernel_of(formula), out.size, shape, result, *zip(views, values, strict=True))
