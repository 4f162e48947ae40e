"""Calls on floats with the usual arguments, for which most checks have nothing to do.

Each function hands the engine what the full checks would. It returns None if anything is unusual or
wrong, and those checks then take over.
"""

import functools
from typing import Any

import numpy as np

from reprosum._api import arguments
from reprosum._api.arguments import Axis
from reprosum._engine import matmul, reductions, scatters, statistics
from reprosum._engine.backends import backend_of
from reprosum._jobs.dtypes import AnyArray
from reprosum._jobs.kinds import Call, Reduce
from reprosum._jobs.scatter import Scatter
from reprosum._libraries.choice import usual_views
from reprosum._libraries.protocol import OwnArray
from reprosum.cpu import backend as cpu

_ALL_AXES = [tuple(range(ndim)) for ndim in range(65)]
_SUM = Reduce.SUM
_KINDS = {"sum": Reduce.SUM, "add": Reduce.SUM, "mean": Reduce.MEAN}
_SCATTER, _INDEX_ADD, _BINCOUNT = Call.SCATTER, Call.INDEX_ADD, Call.BINCOUNT
_usual_job = functools.cache(Scatter)


def reduce(
    x: OwnArray, axis: Axis, dim: Axis, keep: bool, kind: Reduce, ddof: float | None = None
) -> Any:
    """Sum or average x, or with a ddof take the moment that the kind names."""
    if (found := usual_views(x)) is None:
        return None
    library, needs_grad, (view,) = found
    ndim, dtype = view.ndim, view.dtype
    one = axis if dim is None else dim if axis is None else ()
    one = one[0] if type(one) is list and len(one) == 1 and type(one[0]) is int else one
    if one is None:
        axes = _ALL_AXES[ndim]
    elif type(one) is int and -ndim <= one < ndim:
        axes = (one % ndim,)
    else:
        axes = arguments.reduction(library, view, axis, dim, False)[0]
    if kind is _SUM:
        backend = cpu if type(view) is np.ndarray else backend_of(view)
        out = backend.reduce_real(view, None, axes, dtype, None, 1.0, 0)
    elif ddof is None:
        out = reductions.reduce(view, axes, dtype, kind)
    else:
        out = statistics.moment(view, axes, dtype, kind, ddof)
    shape = [1 if at in axes else size for at, size in enumerate(view.shape)] if keep else None
    if not needs_grad:
        return library.from_view(out if shape is None else out.reshape(shape))
    if ddof is None:
        out = library.with_gradient("reduce", out, (x, None), (axes, x.dtype, kind, 0))
    else:
        out = library.with_gradient("moment", out, (x,), (axes, x.dtype, kind, ddof))
    return out if shape is None else library.shaped(out, shape)


def product(a: OwnArray, b: OwnArray) -> Any:
    if (found := usual_views(a, b)) is None:
        return None
    library, needs_grad, (left, right) = found
    ours, theirs, dtype = left.shape, right.shape, left.dtype
    if len(theirs) == 1 and 0 < len(ours) <= 2 and ours[-1] == theirs[0]:
        shape = ours[:-1]
    elif len(theirs) > 1 and ours and ours[:-2] == theirs[:-2] and ours[-1] == theirs[-2]:
        shape = ours[:-1] + theirs[-1:]
    else:
        return None
    if right.dtype is not dtype or not (left.size and right.size):
        return None
    is_on_cpu = type(left) is np.ndarray
    if (needs_grad or not is_on_cpu) and not len(ours) > 1 < len(theirs):
        return None
    out = (cpu if is_on_cpu else backend_of(left)).multiply(left, right, None, shape, dtype, 0)
    if needs_grad:
        return library.with_gradient("matmul", out, (a, b, None), (a.dtype, 0))
    return library.from_view(out)


def linear(x: OwnArray, weight: OwnArray, bias: OwnArray) -> OwnArray:
    if (found := usual_views(x, weight) if bias is None else usual_views(x, weight, bias)) is None:
        return None
    library, needs_grad, (left, right, *added) = found
    if not (left.ndim > 1 and right.ndim == 2 and left.shape[-1] == right.shape[1]):
        return None
    dtype, addend = left.dtype, added[0] if added else None
    if addend is not None and (addend.dtype is not dtype or addend.shape != (len(right),)):
        return None
    if right.dtype is not dtype:
        return None
    out = matmul.matmul(left, right.mT, addend, dtype)
    if needs_grad:
        return library.with_gradient("matmul", out, (x, weight.mT, bias), (x.dtype, 0))
    return library.from_view(out)


def _lies_apart(target: AnyArray, terms: AnyArray, entries: AnyArray) -> bool:
    """Say whether the target plainly overlaps neither itself nor the others."""
    if type(target) is not np.ndarray:
        return bool(target.is_contiguous() and not (terms.spans(target) or entries.spans(target)))
    may_overlap = np.may_share_memory(target, terms) or np.may_share_memory(target, entries)
    return target.flags.forc and not may_overlap


def add(
    input: OwnArray, dim: int, index: OwnArray, src: OwnArray, call: Call, in_place: bool = False
) -> Any:
    if type(dim) is not int or (found := usual_views(src, input, index)) is None:
        return None
    library, needs_grad, (terms, base, entries) = found
    ours, theirs, dtype = terms.shape, base.shape, terms.dtype
    dim += len(ours) if dim < 0 else 0
    if base.dtype is not dtype or entries.dtype.kind not in "iu" or not 0 <= dim < len(ours):
        return None
    if len(ours) != len(theirs) or ours[dim + 1 :] != theirs[dim + 1 :]:
        return None
    if entries.shape != ((ours[dim],) if call is _INDEX_ADD else ours):
        return None
    if dim and ours[:dim] != theirs[:dim]:
        return None
    job = _usual_job(call, dim)
    if in_place:
        if needs_grad or not (library.is_writable(input) and _lies_apart(base, terms, entries)):
            return None
        scatters.update(job, base, terms, entries)
        library.note_written(input)
        return input
    out = scatters.scatter(job, base, terms, entries, dtype)
    if needs_grad:
        return library.with_gradient("scatter", out, (input, src, index), (src.dtype, *job))
    return library.from_view(out)


def add_few_rows(target: OwnArray, index: OwnArray, src: OwnArray, alpha: float = 1.0) -> bool:
    """Try a small index_add_ along the first axis on the CPU, and say whether it is done."""
    if getattr(target, "is_cuda", False) or (found := usual_views(target, src, index)) is None:
        return False
    library, needs_grad, (table, terms, entries) = found
    if needs_grad or not library.is_writable(target):
        return False
    if not cpu.add_rows(table, terms, entries, alpha):
        return False
    library.note_written(target)
    return True


def scatter(src: OwnArray, index: OwnArray, dim: int, size: int | None, reduce: str) -> Any:
    kind = _KINDS.get(reduce) if type(reduce) is str and type(dim) is int else None
    if kind is None or not (size is None or (type(size) is int and size >= 0)):
        return None
    return _by_rows(Scatter(_SCATTER, dim, size, 1, kind), src, index)


def bincount(x: OwnArray, weights: OwnArray, least: int) -> Any:
    if type(least) is not int or least < 0 or getattr(weights, "ndim", 0) != 1:
        return None
    return _by_rows(Scatter(_BINCOUNT, 0, least), weights, x)


def _by_rows(job: Scatter, src: OwnArray, index: OwnArray) -> Any:
    if (found := usual_views(src, index)) is None:
        return None
    (library, needs_grad, (terms, entries)), dim = found, job.dim
    if not 0 <= dim < terms.ndim or entries.shape != (terms.shape[dim],):
        return None
    if entries.dtype.kind not in "iu":
        return None
    dtype = library.bincount_dtype(src) if job.call is _BINCOUNT else src.dtype
    out = scatters.scatter(job, None, terms, entries, library.engine_dtype(dtype))
    if needs_grad:
        return library.with_gradient("scatter", out, (None, src, index), (dtype, *job))
    return library.from_view(out)
