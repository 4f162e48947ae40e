"""Products of real matrices: one compiled call, unless the data is hard."""

import numpy as np

from reprosum._jobs.dtypes import Array, DType
from reprosum.cpu.matmul import ladder, levels
from reprosum.cpu.matmul.ladder import CHOSEN, Step

# A result with fewer entries does not repay any thought in Python.
_FEW_ENTRIES = 32
_CHOSEN = Step(CHOSEN)


def multiply(
    a: Array, b: Array, bias: Array | None, shape: tuple[int, ...], dtype: DType, fold: int
) -> Array:
    """Return a @ b + bias, of that shape. Without a bias, a factor may be a vector."""
    out = np.empty(shape, dtype)
    if out.size >= _FEW_ENTRIES:
        # The direct kernels vectorise across columns.
        if a.ndim > 1 < b.ndim and 1 < shape[-1] <= ladder.DIRECT_USES.value < shape[-2]:
            turned = None if bias is None else np.atleast_2d(bias).mT
            out[...] = multiply(b.mT, a.mT, turned, out.mT.shape, dtype, fold).mT
            return out
        if out.size * a.shape[-1] >= levels.LOOK_AHEAD_FROM and not fold:
            given = levels.Operands.of(a, b, bias, out)
            if (level := levels.level_foreseen(given)) is not None:
                if levels.attempt(given := given.laid_out(), level):
                    levels.finish(given, level)
                return out
    if ladder.multiply[()].run((a, b, bias, out, fold, _CHOSEN)):
        given = levels.Operands.of(a, b, bias, out).laid_out()
        levels.finish(given, given.first_level())
    return out


def multiply_integers(a: Array, b: Array, bias: Array | None, dtype: DType) -> Array:
    out: Array = np.matmul(a, b, dtype=dtype, casting="unsafe")
    return out if bias is None else out + bias
