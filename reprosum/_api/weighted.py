"""average and histogram."""

from typing import Any

import numpy as np

from reprosum._api import arguments, selections
from reprosum._api.arguments import Axis
from reprosum._api.reductions import mean
from reprosum._api.scatters import scatter
from reprosum._engine import averages, rationals
from reprosum._engine.backends import constant_beside
from reprosum._jobs.dtypes import Array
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
    views = portable.view_of(lines[0], "x"), portable.view_of(lines[1], "weights")
    if len({str(getattr(each, "device", "")) for each in lines}) > 1:
        raise ValueError(f"x is on {x.device}, but weights is on {weights.device}")
    value = library.from_view(averages.average(*views, library.engine_dtype(result)))
    if is_tensor(x) and (x.requires_grad or weights.requires_grad):
        from reprosum._libraries.torch.averages import with_gradient

        value = with_gradient(value, *lines)
    shape = [n for at, n in enumerate(x.shape) if at not in axes] if shape is None else shape
    return selections.delivered(portable.scalar_if_0d(value.reshape(shape)), out)


def _as_numpy_bins(values: Array) -> Array:
    values = rationals.numeric(values).reshape(-1)
    return values.astype(np.uint8 if values.dtype == bool else ndarrays.native(values.dtype))


def _binned(x: OwnArray, bins: Any, range: Any) -> tuple[Array, OwnArray]:
    """Return each value's cell, and the edges. One more cell takes whatever lies outside."""
    values = _as_numpy_bins(portable.to_host(x, "x"))
    edges = np.histogram_bin_edges(values, bins, range)
    cells = np.searchsorted(edges, values, "right") - 1 - (values == edges[-1])
    cells[cells < 0] = len(edges) - 1
    return cells, portable.beside(edges, x, "bins")


def _binned_on_a_gpu(x: OwnArray, bins: Any, range: Any) -> tuple[OwnArray, OwnArray] | None:
    """Do the same, fetching no values but the extremes, and those only if the edges need them."""
    library, module, view = library_of(x), portable.module_of(x), portable.view_of(x, "x")
    if view.dtype.kind == "u" and view.itemsize > 1:  # torch can compare none of these
        return None
    sample, values = np.empty(0, view.dtype), (x.detach() if is_tensor(x) else x).reshape(-1)
    if range is None and not np.ndim(bins) and view.size:
        sample = np.stack([portable.to_host(y, "x") for y in (values.min(), values.max())])
    edges = np.histogram_bin_edges(sample := _as_numpy_bins(sample), bins, range)
    common = np.result_type(edges, sample)
    if common.kind not in "fi" or common.itemsize > 8 or not len(edges):
        return None
    own, compared = (
        library.from_view(constant_beside(view, edges.astype(dtype)))
        for dtype in (ndarrays.native(edges.dtype), common)
    )
    values = portable.cast(values, compared.dtype)
    cells = module.searchsorted(compared[1:-1], values, side="right")
    is_inside = (values >= compared[:1]) & (values <= compared[-1:])
    return module.where(is_inside, cells, len(edges) - 1), own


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
    if library_of(x).kind_of(x.dtype) == "c":
        raise TypeError(f"x must be real, but has dtype {x.dtype}")
    ndarrays.require_no_mask(bins, "bins")
    ndarrays.require_no_mask(range, "range")
    bins = bins if portable.module_of(bins) is np else portable.to_host(bins, "bins")
    is_binned_there = portable.is_on_gpu(x) and not isinstance(bins, str)
    found = _binned_on_a_gpu(x, bins, range) if is_binned_there else None
    cells, edges = found or _binned(x, bins, range)
    count = len(edges) - 1
    if weights is None and found:
        totals = scatter(portable.module_of(x).ones_like(cells), cells, 0, count + 1)
    elif weights is None:
        totals = portable.beside(np.bincount(cells, minlength=count + 1), x, "x")
    else:
        weights = portable.beside(weights, x, "weights")
        if tuple(weights.shape) != tuple(x.shape):
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}, but x has shape {tuple(x.shape)}"
            )
        totals = scatter(weights.reshape(-1), cells, 0, count + 1)
    return totals[:count], edges
