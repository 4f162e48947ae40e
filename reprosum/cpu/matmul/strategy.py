"""Products of real matrices: one compiled call, unless the data is hard."""

import numpy as np

from reprosum._jobs.dtypes import Array, DType
from reprosum.cpu.matmul import ladder, levels, zeros
from reprosum.cpu.matmul.ladder import CHOSEN, Step

# A result with fewer entries does not repay any thought in Python.
_FEW_ENTRIES = 32
# Looking for zeros costs about 1% of a product of this many terms. Turning needs long lines to pay.
SPARSE_FROM, _SAMPLED, _LONG = 1 << 25, 16, 1024
_CHOSEN = Step(CHOSEN)


def _is_mostly_zeros(x: Array) -> bool:
    """Say whether a sample of x is mostly zeros. Either answer gives the same result."""
    sample = x[:: len(x) // _SAMPLED + 1, :: x.shape[1] // _SAMPLED + 1]
    return bool(np.count_nonzero(sample) * zeros.COST.value * 2 < sample.size)


def _is_quicker_turned(a: Array, b: Array) -> bool:
    """Say whether to compute the transposed product instead.

    The direct kernels vectorise across columns, and only the left factor's zeros are skipped.
    """
    rows, columns, uses = a.shape[-2], b.shape[-1], ladder.DIRECT_USES.value
    if rows * b.size < SPARSE_FROM or rows <= uses or columns <= uses or a.ndim + b.ndim > 4:
        return bool(1 < columns <= uses < rows)
    return a.itemsize < 8 and len(b) > _LONG and _is_mostly_zeros(b) and not _is_mostly_zeros(a)


def multiply(
    a: Array, b: Array, bias: Array | None, shape: tuple[int, ...], dtype: DType, fold: int
) -> Array:
    """Return a @ b + bias, of that shape. Without a bias, a factor may be a vector."""
    out = np.empty(shape, dtype)
    if out.size >= _FEW_ENTRIES:
        if a.ndim > 1 < b.ndim and _is_quicker_turned(a, b):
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
