"""Calls on floats on the CPU with the usual arguments, for which most checks have nothing to do.

Each function goes on to the library's same method as the full checks would. It returns None if
anything is unusual or wrong, and those checks then take over.
"""

from typing import Any

from reprosum._api import arguments
from reprosum._api.arguments import Axis
from reprosum._jobs.kinds import Call, Reduce
from reprosum._jobs.scatter import Scatter
from reprosum._libraries.choice import usual_library

_ALL_AXES = [tuple(range(ndim)) for ndim in range(65)]
_KINDS = {"sum": Reduce.SUM, "add": Reduce.SUM, "mean": Reduce.MEAN}
_SCATTER, _INDEX_ADD = Call.SCATTER, Call.INDEX_ADD


def reduce(x: Any, axis: Axis, dim: Axis, keep: bool, kind: Reduce, ddof: Any = None) -> Any:
    """With a ddof, the kind is a moment."""
    if (library := usual_library(x)) is None:
        return None
    ndim, shape = x.ndim, None
    if keep or dim is not None or not (axis is None or (type(axis) is int and 0 <= axis < ndim)):
        axes, shape = arguments.reduction(library, x, axis, dim, keep)
    else:
        axes = _ALL_AXES[ndim] if axis is None else (axis,)
    if ddof is None:
        return library.shaped(library.reduce(x, axes, x.dtype, kind, 0), shape)
    return library.shaped(library.moment(x, axes, x.dtype, kind, ddof), shape)


def product(a: Any, b: Any) -> Any:
    if (library := usual_library(a)) is None or not library.is_like(b, a):
        return None
    ours, theirs = a.shape, b.shape
    if len(theirs) == 1 and 0 < len(ours) <= 2 and ours[-1] == theirs[0]:
        shape = ours[:-1]
    elif len(theirs) > 1 and ours and ours[:-2] == theirs[:-2] and ours[-1] == theirs[-2]:
        shape = (*ours[:-1], theirs[-1])
    else:
        return None
    return None if 0 in ours or 0 in theirs else library.usual_product(a, b, shape)


def linear(x: Any, weight: Any, bias: Any) -> Any:
    if (library := usual_library(x)) is None or not library.is_like(weight, x):
        return None
    ours, theirs = x.shape, weight.shape
    if len(ours) < 2 or len(theirs) != 2 or ours[-1] != theirs[1]:
        return None
    if bias is not None and not (library.is_like(bias, x) and bias.shape == theirs[:1]):
        return None
    return library.matmul(x, weight.mT, bias, x.dtype, 0)


def add(input: Any, dim: Any, index: Any, src: Any, call: Call) -> Any:
    if (library := usual_library(src)) is None or not library.is_like(input, src):
        return None
    if not (type(dim) is int and library.is_usual_index(index)):
        return None
    ours, theirs = src.shape, input.shape
    if not 0 <= dim < len(ours) == len(theirs) or ours[dim + 1 :] != theirs[dim + 1 :]:
        return None
    wanted = (ours[dim],) if call == _INDEX_ADD else ours
    if index.shape != wanted or (dim and ours[:dim] != theirs[:dim]):
        return None
    return library.scatter(Scatter(call, dim), input, src, index, src.dtype)


def scatter(src: Any, index: Any, dim: Any, size: Any, reduce: Any) -> Any:
    library, kind = usual_library(src), _KINDS.get(reduce) if type(reduce) is str else None
    if library is None or kind is None or not library.is_usual_index(index):
        return None
    if not (type(dim) is int and (size is None or (type(size) is int and size >= 0))):
        return None
    if not 0 <= dim < src.ndim or index.shape != (src.shape[dim],):
        return None
    return library.scatter(Scatter(_SCATTER, dim, size, 1, kind), None, src, index, src.dtype)
