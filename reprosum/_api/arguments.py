"""Checks of the arguments that are not arrays. torch.compile must be able to trace them."""

import numbers
import operator
from typing import Any

import numpy as np

from reprosum._core.fold import MAX_FOLD, MIN_FOLD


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


def is_mean(reduce: Any) -> bool:
    if not isinstance(reduce, str) or reduce not in ("sum", "mean"):
        raise ValueError(f'reduce must be "sum" or "mean", but is {reduce!r}')
    return reduce == "mean"


def result_dtype(library: Any, x: Any, name: str, dtype: Any, mean: bool) -> Any:
    """Return the dtype asked for, if it can hold the result, or else x's own or its mean's."""
    kind = library.kind_of(x.dtype)
    if dtype is None:
        return library.INTEGER_MEAN if mean and kind in "biu" else library.dtype_of(x)
    result = library.named_dtype(dtype)
    allowed = "c" if kind == "c" else "fc" if kind == "f" or mean else "biufc"
    if library.kind_of(result) not in allowed:
        what = "mean" if mean else "sum"
        raise TypeError(f"dtype is {result}, which cannot hold the {what} of {name} ({x.dtype})")
    return result


def fold(value: Any, library: Any, x: Any, result: Any, mean: bool) -> int:
    """Return the number of bins, or 0 for the exact sum."""
    if value is None:
        return 0
    if not isinstance(value, numbers.Integral) or not MIN_FOLD <= int(value) <= MAX_FOLD:
        raise ValueError(f"fold must be an integer from {MIN_FOLD} to {MAX_FOLD}, but is {value!r}")
    if mean:
        raise ValueError(f"fold is {value}, but a mean is always exact")
    for dtype in x.dtype, result:
        if library.kind_of(dtype) != "f":
            raise ValueError(f"fold is {value}, but it is for real floating sums, not {dtype}")
    return int(value)


def alpha(value: Any, kind: str) -> complex:
    """Return alpha as an int for integer arrays, else as a float, or a complex if it is one."""
    if getattr(value, "ndim", None) == 0:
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
