"""Dask arrays: each chunk becomes unrounded sums, which are merged in a tree and rounded once.

No task changes its inputs, so any of them can be run again.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.core import flatten

from reprosum._engine import block_products, matmul, reductions, scatters
from reprosum._engine.accumulator import Sums
from reprosum._engine.totals import WORD, ExactTotals
from reprosum._jobs.dtypes import Array, DType, is_integral
from reprosum._jobs.kinds import MEANS, SKIP_NAN, Call, Reduce
from reprosum._jobs.scatter import Scatter
from reprosum._libraries import ndarrays
from reprosum.cpu import backend as cpu

# How many partial sums a task merges.
FAN_IN = 8

# A product's unrounded sums, with those that wait to be merged, take this many numbers an entry.
_WORDS_AN_ENTRY = 16

_HOST = np.empty(0)

MaybeLazy = Any  # a Dask array, or a NumPy one


class Goal(NamedTuple):
    """How the merged sums become a result."""

    dtype: DType
    fold: int
    mean: bool
    empty_mean_is_zero: bool = False
    dim: int = 0  # where the first axis of the sums goes in the result


class Partial:
    """Some chunks' sums, an array if they are integers, and for a mean their counts."""

    def __init__(self, sums: Any, counts: Any) -> None:
        self.sums, self.counts = sums, counts

    def __sizeof__(self) -> int:
        size = self.sums.nbytes if isinstance(self.sums, np.ndarray) else self.sums.__sizeof__()
        return int(size + np.asarray(self.counts).nbytes)


def _no_sums(shape: tuple[int, ...], is_complex: bool, goal: Goal) -> Sums:
    return Sums.of_nothing(_HOST, shape, is_complex, goal.fold)


def _merge(nested: Any, goal: Goal, **_: object) -> Partial:
    """Add up partial sums, which Dask gives in nested lists. Only a bincount's differ in length."""
    parts = list(flatten(nested)) if isinstance(nested, list) else [nested]
    shape = max(part.sums.shape for part in parts)
    if is_integral(goal.dtype):
        total = np.zeros(shape, goal.dtype)
        for part in parts:
            window = total[: len(part.sums)] if shape else total
            np.add(window, part.sums, out=window)
        return Partial(total, 0)
    sums = _no_sums(shape, len(parts[0].sums.parts) == 2, goal)
    for part in parts:
        sums.merge(part.sums)
    return Partial(sums, sum(part.counts for part in parts))


def _finish(nested: Any, goal: Goal, **_: object) -> Any:
    whole = _merge(nested, goal)
    out = whole.sums
    if not is_integral(goal.dtype):
        counts = np.maximum(whole.counts, goal.empty_mean_is_zero) if goal.mean else np.array(1)
        counts = np.broadcast_to(counts, out.shape) if counts.ndim else counts
        out = out.result(goal.dtype, counts.reshape(-1))
    return np.moveaxis(out, 0, goal.dim).copy() if goal.dim else out if out.ndim else out[()]


def _unchanged(chunk: Partial, **_: object) -> Partial:
    return chunk


def _tree(
    partials: da.Array, axes: tuple[int, ...], goal: Goal, size: float | None = None
) -> da.Array:
    """Merge along the axes. With a size, the one axis stays, and has that size."""
    return da.reduction(
        partials,
        _unchanged,
        partial(_finish, goal=goal),
        axes,
        keepdims=size is not None,
        dtype=goal.dtype,
        split_every=FAN_IN,
        combine=partial(_merge, goal=goal),
        name="reprosum",
        concatenate=False,
        output_size=1 if size is None else size,
        meta=np.empty((0,) * (partials.ndim - len(axes) * (size is None)), goal.dtype),
    )


def _each_chunk(function: Callable[..., Partial], goal: Goal, *arguments: Any) -> da.Array:
    """Map chunks to partial sums.

    The arguments are arrays, each followed by its axes; the first has them all.
    """
    meta = np.empty((0,) * len(arguments[1]), goal.dtype)
    return da.blockwise(
        partial(function, goal=goal), arguments[1], *arguments, meta=meta, token="reprosum-chunk"
    )


def _reduce_chunk(chunk: Array, axes: tuple[int, ...], skip_nan: bool, goal: Goal) -> Partial:
    x = ndarrays.operand(chunk, "a chunk of x")
    if is_integral(goal.dtype):
        return Partial(reductions.reduce(x, axes, goal.dtype), 0)
    counts = np.array(math.prod(x.shape[axis] for axis in axes))
    if skip_nan and not is_integral(x.dtype):
        with np.errstate(invalid="ignore"):
            is_nan = np.isnan(x)
        if is_nan.any():
            x, counts = np.where(is_nan, x.dtype.type(0), x), counts - is_nan.sum(axes)
    x = np.moveaxis(x, axes, range(len(axes)))
    sums = _no_sums(x.shape[len(axes) :], x.dtype.kind == "c", goal)
    sums.add(x)
    return Partial(sums, counts)


def reduce(x: da.Array, axes: tuple[int, ...], dtype: DType, kind: Reduce, fold: int) -> da.Array:
    if not axes:
        each = partial(reductions.reduce, axes=(), dtype=dtype, kind=kind, fold=fold)
        return x.map_blocks(
            lambda chunk: each(np.asarray(chunk)), meta=np.empty((0,) * x.ndim, dtype)
        )
    goal = Goal(dtype, fold, kind in MEANS)
    each = partial(_reduce_chunk, axes=axes, skip_nan=kind in SKIP_NAN)
    return _tree(_each_chunk(each, goal, x, tuple(range(x.ndim))), axes, goal)


def _require_equal(first: int, second: int) -> None:
    if first != second:
        raise ValueError(f"the operands' chunks must match, but have sizes {first} and {second}")


def _dot_chunk(x: Array, y: Array, goal: Goal) -> Partial:
    x, y = ndarrays.operand(x, "a chunk of x"), ndarrays.operand(y, "a chunk of y")
    _require_equal(len(x), len(y))
    if is_integral(goal.dtype):
        return Partial(matmul.matmul(x[None], y[:, None], None, goal.dtype)[0, 0, ...], 0)
    sums = _no_sums((), "c" in (x.dtype.kind, y.dtype.kind), goal)
    xs, ys = ([z.real, z.imag] if z.dtype.kind == "c" else [z] for z in (x, y))
    for i, ours in enumerate(xs):
        for j, theirs in enumerate(ys):
            sums.parts[(i + j) % 2].add_products(ours, -theirs if i and j else theirs)
    return Partial(sums, 0)


def _without_empty_chunks(x: da.Array) -> da.Array:
    """Drop the empty chunks: Dask cannot align arrays that have any."""
    for axis, sizes in enumerate(x.chunks):
        if 0 in sizes:
            kept = [number for number, size in enumerate(sizes) if size] or [0]
            x = x.blocks[(*[slice(None)] * axis, kept)]
    return x


def _lazy_pair(x: MaybeLazy, axis: int, vector: MaybeLazy) -> tuple[da.Array, da.Array]:
    """Prepare two operands, of which one may be in memory, to be walked together along an axis."""
    x, vector = (_without_empty_chunks(y) if ndarrays.is_dask(y) else y for y in (x, vector))
    if not ndarrays.is_dask(x):
        x = da.from_array(x, {axis: vector.chunks[0]})
    return x, vector if ndarrays.is_dask(vector) else da.from_array(vector, [x.chunks[axis]])


def dot(x: MaybeLazy, y: MaybeLazy, dtype: DType, fold: int) -> da.Array:
    goal, (x, y) = Goal(dtype, fold, False), _lazy_pair(x, 0, y)
    return _tree(_each_chunk(_dot_chunk, goal, x, (0,), y, (0,)), (0,), goal)


def _product_chunk(a: Array, b: Array, result: DType) -> Array:
    factors = ndarrays.operand(a, "a chunk of a"), ndarrays.operand(b, "a chunk of b")
    out: Array = matmul.matmul(*factors, None, result)
    return out


def _partial_product(a: Array, b: Array, goal: Goal) -> Partial:
    a, b = ndarrays.operand(a, "a chunk of a"), ndarrays.operand(b, "a chunk of b")
    if is_integral(goal.dtype):
        return Partial(matmul.matmul(a, b, None, goal.dtype), 0)
    shape = *a.shape[:-1], b.shape[-1]
    sums, size = _no_sums(shape, "c" in (a.dtype.kind, b.dtype.kind), goal), math.prod(shape[-2:])
    for number, item in enumerate(np.ndindex(shape[:-2])):
        xs, ys = ([z.real, z.imag] if z.dtype.kind == "c" else [z] for z in (a[item], b[item]))
        for (i, ours), (j, theirs) in itertools.product(enumerate(xs), enumerate(ys)):
            own = ExactTotals(np.empty((0, size), WORD))
            block_products.add_product(own, ours, -theirs if i and j else theirs)
            sums.parts[(i + j) % 2].merge(own, number * size)
    return Partial(sums, 0)


def _by_partial_sums(a: da.Array, b: da.Array, dtype: DType) -> da.Array:
    goal, (*items, rows, columns, shared) = Goal(dtype, 0, False), range(a.ndim + 1)
    given = a, (*items, rows, shared), b, (*items, shared, columns)
    each, meta = partial(_partial_product, goal=goal), np.empty((0,) * (a.ndim + 1), dtype)
    partials = da.blockwise(
        each, tuple(range(a.ndim + 1)), *given, meta=meta, token="reprosum-chunk"
    )
    return _tree(partials, (shared,), goal)


def product(a: MaybeLazy, b: MaybeLazy, dtype: DType) -> da.Array:
    """Return a lazy a @ b.

    A task has whole rows and columns, unless those are larger than their entries' unrounded sums.
    """
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (_without_empty_chunks(da.asarray(x)) for x in (a, b))
    a, b = (da.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    height, width, factors = max(a.chunks[-2]), max(b.chunks[-1]), []
    is_cut = max(len(a.chunks[-1]), len(b.chunks[-2])) > 1 and a.size and b.size
    if is_cut and _WORDS_AN_ENTRY * height * width < (height + width) * a.shape[-1]:
        return _by_partial_sums(a, b, dtype)
    for x, inner, outer in (a, -1, -2), (b, -2, -1):
        has_many_chunks = len(x.chunks[inner]) > 1 and x.size
        factors.append(x.rechunk({inner: -1, outer: "auto"} if has_many_chunks else {inner: -1}))
    items, meta = tuple(range(len(batch))), np.empty((0,) * (len(batch) + 2), dtype)
    rows, shared, columns = range(len(batch), len(batch) + 3)
    given = factors[0], (*items, rows, shared), factors[1], (*items, shared, columns)
    each, out = partial(_product_chunk, result=dtype), (*items, rows, columns)
    return da.blockwise(each, out, *given, concatenate=True, meta=meta, token="reprosum-product")


def _scatter_chunk(src: Array, index: Array, job: Scatter, goal: Goal) -> Partial:
    src = np.moveaxis(ndarrays.operand(src, "a chunk of src"), job.dim, 0)
    index, cells = ndarrays.index(index, "a chunk of index"), job.size or 0
    _require_equal(len(src), len(index))
    try:
        if is_integral(goal.dtype):
            return Partial(scatters.scatter(job._replace(dim=0), None, src, index, goal.dtype), 0)
        name = "x" if job.call == Call.BINCOUNT else "index"
        cells = max(cells, cpu.cells_needed(index)) if job.call == Call.BINCOUNT else cells
        sums = _no_sums((cells, *src.shape[1:]), src.dtype.kind == "c", goal)
        sums.index_add(index, src, name, f"dim_size is {cells}")
    except IndexError as error:
        raise IndexError(f"in one chunk, {error}") from None
    counts = (
        scatters.count(index, cells).reshape(-1, *[1] * (src.ndim - 1))
        if job.is_mean and cells
        else 0
    )
    return Partial(sums, counts)


def scatter(job: Scatter, src: MaybeLazy, index: MaybeLazy, dtype: DType) -> da.Array:
    goal, dim = Goal(dtype, job.fold, job.is_mean, True, job.dim), job.dim
    src, index = _lazy_pair(src, dim, index)
    arguments = src, tuple(range(src.ndim)), index, (dim,)
    # As in Dask's own bincount, a minlength is taken to be the length.
    size = (job.size or math.nan) if job.call == Call.BINCOUNT else job.size
    return _tree(
        _each_chunk(partial(_scatter_chunk, job=job), goal, *arguments), (dim,), goal, size
    )
