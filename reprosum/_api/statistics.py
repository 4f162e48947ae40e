"""cumsum, variances, standard deviations and norm."""

import numbers
from typing import Any

import numpy as np

from reprosum._api import arguments, selections, usual
from reprosum._api.arguments import Axis
from reprosum._engine.statistics import DDOF_BITS
from reprosum._jobs.kinds import Reduce
from reprosum._libraries import portable
from reprosum._libraries.choice import lazy_library_of, library_of
from reprosum._libraries.protocol import OwnArray, OwnDType

_MAX_DDOF = 2**44


def cumsum(
    x: OwnArray, axis: int | None = None, *, dtype: OwnDType = None, dim: int | None = None
) -> OwnArray:
    """Return the running sums along an axis, each exact and rounded once.

    With no axis, `x` is flattened first. The other arguments are those of `sum`.

    >>> reprosum.cumsum([1e16, 1.0, -1e16])
    array([1.e+16, 1.e+16, 1.e+00])
    """
    library = library_of(x)
    x, (name, axis) = library.operand(x, "x"), arguments.either("axis", axis, "dim", dim)
    along = 0 if axis is None else arguments.one_axis(axis, x.ndim, name, "x")
    result = arguments.sum_dtype(library, x, dtype)
    out = library.cumsum(x.reshape(-1) if axis is None or x.ndim == 0 else x, along, result)
    return out.reshape(()) if x.ndim == 0 and axis is not None and library.scans_keep_0d else out


def _moment(
    x: OwnArray, axis: Axis, dim: Axis, keep: bool, dtype: OwnDType, kind: Reduce, ddof: float
) -> OwnArray:
    library = lazy_library_of(x)
    x = library.operand(x, "x")
    axes, shape = arguments.reduction(library, x, axis, dim, keep)
    real = library.real_dtype(library.dtype_of(x))
    result = arguments.result_dtype(library, real, "the statistic of x", dtype, True)
    return library.shaped(library.moment(x, axes, result, kind, ddof), shape)


def _statistic(
    x: Any, axis: Axis, dim: Axis, keep: bool, dtype: Any, options: Any, where: Any, out: Any
) -> OwnArray:
    """Return a variance, a deviation or a norm. The options are the kind and the ddof."""
    is_usual = dtype is where is out is None
    if is_usual and (found := usual.reduce(x, axis, dim, keep, *options)) is not None:
        return found
    return selections.reduced(_moment, x, axis, dim, keep, dtype, options, where, out)


def _ddof(x: OwnArray, ddof: Any, correction: Any) -> float:
    if ddof is correction is None:
        return float(library_of(x).default_ddof)
    name, ddof = arguments.either("ddof", ddof, "correction", correction)
    if not isinstance(ddof, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a real number, but is {ddof!r}")
    if not (abs(float(ddof)) <= _MAX_DDOF and float(ddof) * 2**DDOF_BITS % 1 == 0):
        raise ValueError(f"{name} must be a multiple of 1/256 of at most 2**44, but is {ddof}")
    return float(ddof)


def _without_nan(x: OwnArray, where: OwnArray) -> OwnArray:
    x = portable.checked(x, "x")
    with np.errstate(invalid="ignore"):
        return (x == x) if where is None else (x == x) & selections.mask_for(x, where)


def var(
    x: OwnArray,
    axis: Axis = None,
    *,
    ddof: float | None = None,
    dtype: OwnDType = None,
    keepdims: bool = False,
    correction: float | None = None,
    dim: Axis = None,
    keepdim: bool = False,
    where: OwnArray = None,
    out: OwnArray = None,
) -> OwnArray:
    """Return the exact variance over the given axes, rounded once.

    It is real for complex input, and NaN if a term is not finite or there are at most `ddof`.

    Args:
        ddof: The squared deviations are divided by their number less this: by default 0 for
            NumPy and 1 for torch. It is a multiple of 1/256. `correction` is a synonym.

    The other arguments are those of `mean`.

    >>> float(reprosum.var([1e16, 1e16 + 2, 1e16 + 4], ddof=1))
    4.0
    """
    options = Reduce.VARIANCE, _ddof(x, ddof, correction)
    return _statistic(x, axis, dim, keepdims or keepdim, dtype, options, where, out)


def std(
    x: OwnArray,
    axis: Axis = None,
    *,
    ddof: float | None = None,
    dtype: OwnDType = None,
    keepdims: bool = False,
    correction: float | None = None,
    dim: Axis = None,
    keepdim: bool = False,
    where: OwnArray = None,
    out: OwnArray = None,
) -> OwnArray:
    """Return the exact root of the exact variance, rounded once. The arguments are those of `var`.

    >>> float(reprosum.std([1e16, 1e16 + 2, 1e16 + 4], ddof=1))
    2.0
    """
    options = Reduce.DEVIATION, _ddof(x, ddof, correction)
    return _statistic(x, axis, dim, keepdims or keepdim, dtype, options, where, out)


def nanvar(
    x: OwnArray,
    axis: Axis = None,
    *,
    ddof: float | None = None,
    dtype: OwnDType = None,
    keepdims: bool = False,
    correction: float | None = None,
    dim: Axis = None,
    keepdim: bool = False,
    where: OwnArray = None,
    out: OwnArray = None,
) -> OwnArray:
    """Do as `var`, leaving out the elements that are NaN.

    >>> float(reprosum.nanvar([1.0, float("nan"), 2.0]))
    0.25
    """
    options = Reduce.VARIANCE, _ddof(x, ddof, correction)
    x, where, dtype = selections.present(x, where, dtype, out)
    where = _without_nan(x, where)
    return _statistic(x, axis, dim, keepdims or keepdim, dtype, options, where, out)


def nanstd(
    x: OwnArray,
    axis: Axis = None,
    *,
    ddof: float | None = None,
    dtype: OwnDType = None,
    keepdims: bool = False,
    correction: float | None = None,
    dim: Axis = None,
    keepdim: bool = False,
    where: OwnArray = None,
    out: OwnArray = None,
) -> OwnArray:
    """Do as `std`, leaving out the elements that are NaN.

    >>> float(reprosum.nanstd([1.0, float("nan"), 2.0]))
    0.5
    """
    options = Reduce.DEVIATION, _ddof(x, ddof, correction)
    x, where, dtype = selections.present(x, where, dtype, out)
    where = _without_nan(x, where)
    return _statistic(x, axis, dim, keepdims or keepdim, dtype, options, where, out)


def norm(
    x: OwnArray,
    *,
    axis: Axis = None,
    dtype: OwnDType = None,
    keepdims: bool = False,
    dim: Axis = None,
    keepdim: bool = False,
    where: OwnArray = None,
    out: OwnArray = None,
) -> OwnArray:
    """Return the exact Euclidean norm of the elements over the given axes, rounded once.

    It is never a matrix norm, and its gradient at zero is zero. The arguments are those of `mean`.

    >>> float(reprosum.norm([3e200, 4e200]))
    4.9999999999999995e+200
    """
    return _statistic(x, axis, dim, keepdims or keepdim, dtype, (Reduce.NORM, 0.0), where, out)
