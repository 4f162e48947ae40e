"""average and histogram."""

from typing import Any

import numpy as np

from reprosum._api import arguments, selections
from reprosum._api.arguments import Axis
from reprosum._api.reductions import mean
from reprosum._api.scatters import scatter
from reprosum._engine import averages, rationals
from reprosum._libraries import ndarrays, portable
from reprosum._libraries.choice import is_tensor, library_of
from reprosum._libraries.protocol import OwnArray, OwnDType


def _weights_for(x: OwnArray, weights: OwnArray, axis: Axis) -> OwnArray:
    """Broadcast weights to x. As in NumPy, they have its shape, or that of the axes as given."""
    if tuple(weights.shape) == tuple(x.shape):
        return weights
    listed: Any = [] if axis is None else [axis] if not isinstance(axis, tuple | list) else axis
    axes = tuple(each % max(x.ndim, 1) for each in listed)
    if not axes or tuple(weights.shape) != tuple(x.shape[each] for each in axes):
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, which is neither the shape of x, "
            f"{tuple(x.shape)}, nor that of its axis {axis}"
        )
    padded = weights.reshape(*weights.shape, *[1] * (x.ndim - len(axes)))
    placed = portable.module_of(x).moveaxis(padded, tuple(range(len(axes))), axes)
    return portable.broadcast(placed, tuple(x.shape))


def average(
    x: OwnArray,
    axis: Axis = None,
    weights: OwnArray = None,
    *,
    dtype: OwnDType = None,
    keepdims: bool = False,
    out: OwnArray = None,
    dim: Axis = None,
    keepdim: bool = False,
) -> OwnArray:
    """Return `sum(weights * x) / sum(weights)` over the given axes, with one rounding in all.

    The weights are real, and have the shape of `x` or of those axes. If they add up to zero it
    raises ZeroDivisionError. Without them it is `mean`, whose other arguments it has.

    >>> float(reprosum.average([1e16, 1.0, -1e16], weights=[3, 2, 3]))
    0.25
    """
    keep, dtype = keepdims or keepdim, selections.dtype_for(out, dtype)
    if weights is None:
        return mean(x, axis, dtype=dtype, keepdims=keep, out=out, dim=dim)
    x, library = portable.checked(x, "x"), library_of(x)
    is_list = not hasattr(weights, "dtype")
    weights = portable.beside(weights, x, "weights")
    if library.kind_of(weights.dtype) == "c":
        raise TypeError(f"weights must be real, but has dtype {weights.dtype}")
    axes, shape = arguments.reduction(library, x, axis, dim, keep)
    common = library.dtype_of(x)
    if not (is_list and is_tensor(x)):  # to torch, Python's numbers have no dtype
        common = library.promote(common, library.dtype_of(weights))
    result = arguments.result_dtype(library, common, "the average of x", dtype, True)
    weights = _weights_for(x, weights, dim if axis is None else axis)
    lines = [portable.as_lines(each, axes) for each in (x, weights)]
    hosts = portable.to_host(lines[0], "x"), portable.to_host(lines[1], "weights")
    value = portable.from_host(averages.average(*hosts, library.engine_dtype(result)), x)
    if is_tensor(x) and (x.requires_grad or weights.requires_grad):
        from reprosum._libraries.torch.averages import with_gradient

        value = with_gradient(value, *lines)
    shape = [n for at, n in enumerate(x.shape) if at not in axes] if shape is None else shape
    return selections.delivered(portable.scalar_if_0d(value.reshape(shape)), out)


def histogram(
    x: OwnArray, bins: Any = 10, range: Any = None, weights: OwnArray = None
) -> tuple[OwnArray, OwnArray]:
    """Return each bin's count, or the exact sum of its weights, and the bins' edges.

    The edges and the binning are those of `np.histogram`. Counts are int64, and sums have the
    weights' dtype.

    >>> reprosum.histogram([0, 0, 0, 1], 2, weights=[1e16, 1, -1e16, 5])
    (array([1., 5.]), array([0. , 0.5, 1. ]))
    """
    x = portable.checked(x, "x")
    values = rationals.numeric(portable.to_host(x, "x")).reshape(-1)
    if values.dtype.kind == "c":
        raise TypeError(f"x must be real, but has dtype {x.dtype}")
    values = values.astype(np.uint8 if values.dtype == bool else ndarrays.native(values.dtype))
    ndarrays.require_no_mask(bins, "bins")
    ndarrays.require_no_mask(range, "range")
    bins = bins if portable.module_of(bins) is np else portable.to_host(bins, "bins")
    edges = np.histogram_bin_edges(values, bins, range)
    count = len(edges) - 1
    cells = np.searchsorted(edges, values, "right") - 1 - (values == edges[-1])
    cells[cells < 0] = count  # one more cell takes whatever lies outside
    if weights is None:
        totals = portable.beside(np.bincount(cells, minlength=count + 1), x, "x")
    else:
        weights = portable.beside(weights, x, "weights")
        if tuple(weights.shape) != tuple(x.shape):
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}, but x has shape {tuple(x.shape)}"
            )
        totals = scatter(weights.reshape(-1), cells, 0, count + 1)
    return totals[:count], portable.beside(edges, x, "bins")
