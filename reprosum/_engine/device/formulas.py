"""Applies a formula element by element."""

from collections.abc import Sequence

from reprosum._core.formula import MAX_OPERANDS, Formula
from reprosum.cuda import formulas, walks
from reprosum.cuda.arrays import DeviceArray
from reprosum.cuda.formulas import Input
from reprosum.cuda.layout import AXES


def evaluate(formula: Formula, out: DeviceArray, operands: Sequence[DeviceArray | float]) -> None:
    """The operands broadcast to out."""
    given = [x if isinstance(x, float) else x.broadcast_to(out.shape) for x in operands]
    given += [0.0] * (MAX_OPERANDS - len(given))
    arrays = [out, *(None if isinstance(x, float) else x for x in given)]
    axes = walks.join(arrays, reorder=True)
    if len(axes) > AXES:
        for key in out.cuts(out.ndim):
            evaluate(formula, out[key], [x if isinstance(x, float) else x[key] for x in given])
        return
    shape, result, *views = walks.describe(axes, arrays)
    values = [x if isinstance(x, float) else 0.0 for x in given]
    out.gpu.sweep(formulas.kernel_of(formula), out.size, shape, result, *map(Input, views, values))
