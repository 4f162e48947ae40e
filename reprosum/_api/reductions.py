"""sum, mean, nansum and nanmean."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from reprosum._api import arguments, selections, sparse, usual
from reprosum._api.arguments import Axis
from reprosum._jobs.kinds import MEANS, Reduce
from reprosum._libraries import ndarrays
from reprosum._libraries.choice import lazy_library_of, library_of
from reprosum._libraries.protocol import OwnArray, OwnDType

_SUM, _MEAN = Reduce.SUM, Reduce.MEAN  # members are slow to look up


def _reduce(
    x: OwnArray, axis: Axis, dim: Axis, keep: bool, dtype: OwnDType, fold: int | None, kind: Reduce
) -> OwnArray:
    library = lazy_library_of(x)
    if library.name == "numpy" and type(x) is not np.ndarray and ndarrays.without_missing(x):
        x = np.asarray(x)  # the result is NaN, whatever this rounds
    x = library.operand(x, "x")
    axes, shape = arguments.reduction(library, x, axis, dim, keep)
    if kind in MEANS:
        result = arguments.result_dtype(library, library.dtype_of(x), "the mean of x", dtype, True)
    else:
        result = arguments.sum_dtype(library, x, dtype)
    bins = arguments.fold(fold, library, x, result, kind)
    return library.shaped(library.reduce(x, axes, result, kind, bins), shape)


def _sum(
    x: OwnArray,
    axis: Axis,
    dim: Axis,
    keep: bool,
    dtype: OwnDType,
    fold: int | None,
    kind: Reduce,
    where: OwnArray,
    initial: OwnArray,
    out: OwnArray,
) -> OwnArray:
    if not hasattr(x, "__array__") and isinstance(x, Iterable) and not sparse.is_sparse(x):
        x = x if isinstance(x, Sequence) or hasattr(x, "shape") else list(x)
    if kind == Reduce.SUM and where is None and initial is None and sparse.is_sparse(x):
        dtype = selections.dtype_for(out, dtype)
        return selections.delivered(sparse.total(x, axis, dim, keep, dtype, fold), out)
    x, dtype = x if where is None else selections.zeroed(x, where), selections.dtype_for(out, dtype)
    if initial is None:
        return selections.delivered(_reduce(x, axis, dim, keep, dtype, fold, kind), out)
    library = library_of(x)
    dtype = arguments.sum_dtype(library, library.operand(x, "x"), dtype)

    def reduce(lines: Any) -> Any:
        return _reduce(lines, 1, None, False, dtype, fold, kind)

    return selections.delivered(
        selections.with_initial(reduce, x, initial, dtype, axis, dim, keep), out
    )


def sum(
    x: OwnArray,
    axis: Axis = None,
    *,
    dtype: OwnDType = None,
    keepdims: bool = False,
    fold: int | None = None,
    dim: Axis = None,
    keepdim: bool = False,
    where: OwnArray = None,
    initial: OwnArray = None,
    out: OwnArray = None,
) -> OwnArray:
    """Return the exact sum over the given axes, rounded once.

    Args:
        x: A tensor, a CuPy array or what `np.asarray` takes; the result is of that kind.
        axis: An axis, several, or None for all. `dim` is a synonym.
        dtype: The result's dtype. The terms are never cast to it first.
        keepdims: Keep the summed axes, with size 1. `keepdim` is a synonym.
        fold: K from 2 to 52 for ReproBLAS's K-fold binned sum, which is just as reproducible
            but not correctly rounded.
        where: Bools that broadcast to `x`, and say which elements count.
        initial: One more term of each sum.
        out: An array to write the result to. Its dtype is the result's.

    `x` may also be any iterable of numbers, or a sparse array of SciPy's or torch's.

    >>> float(reprosum.sum([1e16, 99, -5e15, -5e15]))
    99.0
    """
    keep = keepdims or keepdim
    is_usual = dtype is fold is where is initial is out is None
    if is_usual and (found := usual.reduce(x, axis, dim, keep, _SUM)) is not None:
        return found
    return _sum(x, axis, dim, keep, dtype, fold, Reduce.SUM, where, initial, out)


def nansum(
    x: OwnArray,
    axis: Axis = None,
    *,
    dtype: OwnDType = None,
    keepdims: bool = False,
    fold: int | None = None,
    dim: Axis = None,
    keepdim: bool = False,
    where: OwnArray = None,
    initial: OwnArray = None,
    out: OwnArray = None,
) -> OwnArray:
    """Do as `sum`, leaving out the elements that are NaN.

    >>> float(reprosum.nansum([1.0, float("nan"), 2.0]))
    3.0
    """
    if fold is None:
        x, where, dtype = selections.present(x, where, dtype, out)
    return _sum(x, axis, dim, keepdims or keepdim, dtype, fold, Reduce.NANSUM, where, initial, out)


def mean(
    x: OwnArray,
    axis: Axis = None,
    *,
    dtype: OwnDType = None,
    keepdims: bool = False,
    dim: Axis = None,
    keepdim: bool = False,
    where: OwnArray = None,
    out: OwnArray = None,
) -> OwnArray:
    """Return the exact mean over the given axes: the division is inside the one rounding.

    The arguments are those of `sum`. An empty mean is NaN. A mean of integers is float64, or
    float32 for a tensor.

    >>> float(reprosum.mean([1e308, 1e308]))
    1e+308
    """
    keep, kind = keepdims or keepdim, _MEAN
    if (
        dtype is where is out is None
        and (found := usual.reduce(x, axis, dim, keep, kind)) is not None
    ):
        return found
    return selections.reduced(_reduce, x, axis, dim, keep, dtype, (None, kind), where, out)


def nanmean(
    x: OwnArray,
    axis: Axis = None,
    *,
    dtype: OwnDType = None,
    keepdims: bool = False,
    dim: Axis = None,
    keepdim: bool = False,
    where: OwnArray = None,
    out: OwnArray = None,
) -> OwnArray:
    """Do as `mean`, leaving out the elements that are NaN.

    >>> float(reprosum.nanmean([1.0, float("nan"), 2.0]))
    1.5
    """
    x, where, dtype = selections.present(x, where, dtype, out)
    return selections.reduced(
        _reduce, x, axis, dim, keepdims or keepdim, dtype, (None, Reduce.NANMEAN), where, out
    )
