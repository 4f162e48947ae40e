"""The exponential of a matrix, by scaling and squaring."""

import math

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum._core.elementwise import functions
from reprosum.torch._ops import scaled
from reprosum.torch._ops.common import DOUBLE, apply, rounded
from reprosum.torch._ops.linalg.matrices import identity, product, require_matrices, widened
from reprosum.torch._ops.table import recipe

# Taylor's series up to degree 19, in rows of four. Below a norm of 1 it leaves under 2**-60.
_TERMS = [[1 / math.factorial(4 * row + i) for i in range(4)] for row in range(5)]


def _series(x: Tensor) -> Tensor:
    square = product(x, x)
    powers = torch.stack([identity(x, x.shape[1]), x, square, product(square, x)])
    rows = product(x.new_tensor(_TERMS), powers.flatten(1)).view(len(_TERMS), *x.shape)
    out, fourth = rows[-1], product(square, square)
    for row in rows.unbind()[-2::-1]:
        out = product(fourth, out, row)
    return out


@recipe("linalg_matrix_exp")
def matrix_exp(a: Tensor) -> Tensor:
    """Scale down, sum the series, and square.

    Each matrix has its own number of squarings, which the range of float64 bounds.
    """
    require_matrices(a.to(DOUBLE) if a.is_floating_point() else a)
    if a.numel() == 0 or a.shape[-1] == 1:
        return apply(functions.exp, a)
    x = widened(a)
    norms = rs.sum(x.abs(), 1).amax(1)
    squarings = scaled.split(norms)[1].clamp(min=0)
    x = _series(scaled.joined((x, -squarings[:, None, None])))
    for done in range(int(squarings.max())):
        (left,) = (squarings > done).nonzero(as_tuple=True)
        x[left] = product(*[x[left]] * 2)
    x[~norms.isfinite()] = math.nan
    return rounded(x, a.dtype).view(a.shape)
