"""Checks of the arguments that are not arrays. torch.compile must be able to trace them."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from reprosum._core.summation.fold import MAX_FOLD, MIN_FOLD
from reprosum._jobs.kinds import Reduce
from reprosum._libraries import ndarrays
from reprosum._libraries.protocol import Library, OwnArray, OwnDType

Axis = int | Sequence[int] | None


def integer(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but is {value!r}")
    # A symbolic size stays symbolic.
    return value if type(value).__name__ == "SymInt" else operator.index(value)


def size(value: Any, name: str) -> int:
    count = integer(value, name)
    if count < 0:
        raise ValueError(f"{name} cannot be negative, but is {count}")
    return count


def differ(first: float, second: float) -> bool:
    """Compare two sizes. Dask's unknown one, NaN, may equal any."""
    return bool(first < second or first > second)


def one_axis(value: Any, ndim: int, name: str, of: str) -> int:
    """Return an axis counted from the front. A 0-d array accepts 0 and -1."""
    axis, limit = integer(value, name), max(ndim, 1)
    if not -limit <= axis < limit:
        raise np.exceptions.AxisError(f"{name} is {axis}, but {of} has {ndim} dimensions")
    return axis % limit


def axes(value: Any, ndim: int, name: str, none_means_all: bool) -> tuple[int, ...]:
    """Return the axes to reduce, ascending."""
    listed = value if isinstance(value, (tuple, list)) else (value,)
    if value is None or (none_means_all and len(listed) == 0):
        return tuple(range(ndim))
    chosen = sorted([one_axis(axis, ndim, name, "x") for axis in listed])
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{name} is {value}, which names an axis twice")
    return tuple(chosen) if ndim else ()


def reduce(name: object, others: str = "") -> Reduce:
    if not isinstance(name, str) or name not in ("sum", "add", "mean"):
        raise ValueError(f'reduce must be {others}"sum" or "mean", but is {name!r}')
    return Reduce.MEAN if name == "mean" else Reduce.SUM


def either(name: str, value: Any, synonym: str, other: Any) -> tuple[str, Any]:
    """Return the name and the value of whichever of two synonyms was given."""
    if value is not None and other is not None:
        raise TypeError(
            f"{name} is {value} and {synonym} is {other}, but they are synonyms: give one"
        )
    return (name, value) if other is None else (synonym, other)


def reduction(
    library: Library, x: OwnArray, axis: Axis, dim: Axis, keep: bool
) -> tuple[tuple[int, ...], Any]:
    """Return the axes to reduce, and the result's shape if it keeps them."""
    name, axis = either("axis", axis, "dim", dim)
    chosen = axes(axis, x.ndim, name, library.no_axes_means_all)
    return chosen, [1 if i in chosen else n for i, n in enumerate(x.shape)] if keep else None


def result_dtype(
    library: Library, own: OwnDType, what: str, dtype: OwnDType, is_floating: bool
) -> OwnDType:
    """Return the dtype asked for, if it can hold the result, or else the terms' own.

    is_floating says that the result is not an integer even if the terms are.
    """
    kind = library.kind_of(own)
    if dtype is None:
        return library.integer_mean if is_floating and kind in "biu" else own
    result = library.named_dtype(dtype)
    allowed = "c" if kind == "c" else "fc" if kind == "f" or is_floating else "biufc"
    if library.kind_of(result) not in allowed:
        raise TypeError(f"dtype is {result}, which cannot hold {what} ({own})")
    return result


def sum_dtype(library: Library, x: OwnArray, dtype: OwnDType) -> OwnDType:
    """Do as result_dtype for a sum, which widens small integers."""
    if dtype is None and library.kind_of(x.dtype) in "biu":
        return library.integer_sum_dtype(x)
    return result_dtype(library, library.dtype_of(x), "the sum of x", dtype, False)


def divisor(value: Any) -> int:
    count = integer(value, "divide_by")
    if count < 1:
        raise ValueError(f"divide_by must be positive, but is {count}")
    return count


def bins(value: object) -> int:
    """Return the number of bins that `fold` asks for, or 0 for the exact sum."""
    if value is None:
        return 0
    if not isinstance(value, numbers.Integral) or not MIN_FOLD <= int(value) <= MAX_FOLD:
        raise ValueError(f"fold must be an integer from {MIN_FOLD} to {MAX_FOLD}, but is {value!r}")
    return int(value)


def fold(
    value: Any, library: Library, x: OwnArray, result: OwnDType, kind: Reduce = Reduce.SUM
) -> int:
    """Do as bins(), for a call that must be a real floating sum."""
    if not bins(value):
        return 0
    if kind == Reduce.MEAN:
        raise ValueError(f"fold is {value}, but a mean is always exact")
    for dtype in x.dtype, result:
        if library.kind_of(dtype) != "f":
            raise ValueError(f"fold is {value}, but it is for real floating sums, not {dtype}")
    return int(value)


def alpha(value: Any, kind: str) -> complex:
    """Return alpha as an int for integer arrays, else as a float, or a complex if it is one."""
    if getattr(value, "ndim", None) == 0:
        ndarrays.require_no_mask(value, "alpha")
        if getattr(value, "requires_grad", False):
            raise TypeError("alpha requires a gradient, but is taken as a constant")
        value = value.item()
    if isinstance(value, (int, numbers.Integral)):
        return int(value) if kind in "biu" else float(value)
    if kind in "fc" and isinstance(value, (float, numbers.Real)):
        return float(value)
    if kind == "c" and isinstance(value, complex):
        return value
    wanted = {"f": "a real number", "c": "a number"}.get(kind, "an integer")
    raise TypeError(f"alpha must be {wanted} for arrays of this dtype, but is {value!r}")
