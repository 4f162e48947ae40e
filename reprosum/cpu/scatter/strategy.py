"""Scatters of any shape and dtype. A target is written only once the whole result is known."""

import math
from typing import Any

import numpy as np

from reprosum._core.summation import estimate
from reprosum._jobs.dtypes import Array, DType, as_3d, as_pairs, is_integral, part_dtype
from reprosum._jobs.kinds import Call
from reprosum._jobs.scatter import Scatter
from reprosum.cpu.common import schedule
from reprosum.cpu.runtime import pool, recording
from reprosum.cpu.scatter import dense, few, indices, small

# With more cells than this for each row, only the cells that the index names are visited.
SPARSE_RATIO = 4
# Below this many outputs it is quicker to visit them all.
SPARSE_FROM = 8192
_COPIES_A_TERM = 4
# Rows of this many columns outweigh counting the terms of every cell.
WIDE = 32
# More zeros than this come from the operating system, and cost nothing until they are touched.
_MAX_ZEROS = 1 << 22


def _compute(
    job: Scatter, out: Array, base: Array | None, source: Array, index: Array, groups: Any = None
) -> None:
    """Fill a new floating array, using the index or, if they are given, (offsets, order)."""
    if out.dtype.kind == "c" and source.dtype.kind != "c":
        real = np.empty(out.shape, part_dtype(out.dtype))
        _compute(job, real, None, source, index, groups)
        out.real, out.imag = real, 0
        return
    if base is not None:
        base = np.ascontiguousarray(base, out.dtype)
    if out.dtype.kind == "c":
        source, out = as_pairs(source), as_pairs(out)
        base = None if base is None else as_pairs(base)
        if index.ndim > 1:
            index = np.broadcast_to(index[..., None], source.shape)
    out = as_3d(out, job.dim)
    base = None if base is None else base.reshape(out.shape)
    work = dense.Work(job, out, base, as_3d(source, job.dim))
    if groups is not None:
        dense.sum_groups(work, *groups)
    elif index.ndim == 1:
        dense.scatter_rows(work, index)
    else:
        dense.scatter_elements(work, as_3d(index, job.dim))


def _add_integers(job: Scatter, target: Array, source: Array, index: Array) -> None:
    """Integers wrap and bools combine by OR in any order, so NumPy's own routine will do."""
    source = source.astype(target.dtype, copy=False)
    if job.alpha != 1:
        alpha = int(job.alpha.real)
        factor = np.array(alpha != 0 if target.dtype.kind == "b" else alpha % 2**64, np.uint64)
        source = source * factor.astype(target.dtype)
    np.add.at(target, indices.coordinates(index, job.dim), source)


def _update_named_cells(
    job: Scatter, target: Array, source: Array, index: Array, has_base: bool
) -> None:
    """Gather the cells that the index names, compute them and put them back."""
    where: tuple[Any, ...]
    if index.ndim == 1:
        cells, *groups = indices.sort_by_cell(index, target.shape[job.dim])
        where = indices.coordinates(cells, job.dim)
    else:
        coordinates = indices.coordinates(index.astype(np.intp), job.dim)
        flat = np.ravel_multi_index(coordinates, target.shape).reshape(-1)
        cells, *groups = indices.sort_by_cell(flat, target.size)
        where = np.unravel_index(cells, target.shape)
        job, source = job._replace(dim=0), source.reshape(-1)
    out = np.empty(job.result_shape(source.shape, len(cells)), target.dtype.newbyteorder("="))
    _compute(job, out, target[where] if has_base else None, source, cells, groups)
    target[where] = out


def _is_dense(shape: tuple[int, ...], dtype: DType, terms: int) -> bool:
    """Say whether to compute every cell of a result of this shape."""
    is_small = 0 < math.prod(shape) < SPARSE_FROM + SPARSE_RATIO * terms
    return terms > 0 and is_small and not is_integral(dtype)


def _copies_as_it_goes(
    job: Scatter,
    base: Array | None,
    source: Array,
    index: Array,
    shape: tuple[int, ...],
    dtype: DType,
) -> bool:
    """Say whether cells without terms cost the dense route no more than a copy or new zeros."""
    columns = math.prod(shape[job.dim + 1 :])
    is_plain = (
        source.dtype == dtype == np.float32 and small.is_plain(job) and source.flags.c_contiguous
    )
    is_written_anyway = base is not None or math.prod(shape) <= _MAX_ZEROS
    return (
        is_plain
        and index.ndim == 1
        and columns >= WIDE
        and source.size > dense.FEW_TERMS
        and 0 not in shape
        and is_written_anyway
    )


def _update_few(job: Scatter, target: Array, source: Array, index: Array) -> bool:
    is_contiguous = all(x.flags.c_contiguous for x in (target, source, index))
    is_plain = small.is_plain(job._replace(alpha=1)) and estimate.can_scale(job.alpha)
    if job.dim or not (is_contiguous and is_plain and source.dtype == target.dtype):
        return False
    run = few.prepare(target.shape, source.shape, index.shape, (source.dtype, index.dtype))
    return run is not None and not run(target, source, index, float(job.alpha.real))


def update(job: Scatter, target: Array, source: Array, index: Array, has_base: bool = True) -> None:
    """Scatter in place. Without has_base the target is all zeros."""
    recording.spoil()
    target, dtype = job.covered(target, source), target.dtype.newbyteorder("=")
    if _is_dense(target.shape, dtype, source.size):
        base = target if has_base else None
        target[...] = scatter(job, base, source, index, target.shape[job.dim], dtype)
        return
    if _update_few(job, target, source, index):
        return
    indices.require_in_range(index, target.shape[job.dim])
    if source.size and is_integral(dtype):
        _add_integers(job, target, source, index)
    elif source.size:
        _update_named_cells(job, target, source, index, has_base)


def _copy(base: Array, dtype: DType) -> Array:
    out = np.empty(base.shape, dtype)
    cuts = schedule.even_cuts(0, len(out), schedule.count_tasks(out.size // _COPIES_A_TERM))
    pool.run_all(lambda part: np.copyto(out[part], base[part], "unsafe"), [slice(*x) for x in cuts])
    return out


def scatter(
    job: Scatter, base: Array | None, source: Array, index: Array, cells: int, dtype: DType
) -> Array:
    """Return a new array with that many cells along the job's dim."""
    if (out := small.scatter_arrays(job, base, source, index, cells, dtype)) is not None:
        return out
    shape = job.result_shape(source.shape, cells)
    is_dense = _is_dense(shape, dtype, source.size) or _copies_as_it_goes(
        job, base, source, index, shape, dtype
    )
    if (base is None or base.shape == shape) and is_dense:
        out = np.empty(shape, dtype)
        _compute(job, out, base, source, index)
    else:
        out = np.zeros(shape, dtype) if base is None else _copy(base, dtype)
        update(job, out, source, index, base is not None)
    return out


def segment(job: Scatter, source: Array, indptr: Array, dtype: DType) -> Array:
    """Return the sum or mean of each run of rows between two offsets."""
    out, dim = np.zeros(job.result_shape(source.shape, len(indptr) - 1), dtype), job.dim
    offsets = indices.checked_offsets(indptr, source.shape[dim])
    if out.size == 0 or offsets[0] == offsets[-1]:
        return out
    if is_integral(dtype):
        (filled,) = np.nonzero(offsets[1:] > offsets[:-1])
        covered_part = source[(*[slice(None)] * dim, slice(int(offsets[-1])))]
        sums = np.add.reduceat(covered_part, offsets[filled].astype(np.intp), dim, dtype)
        out[indices.coordinates(filled, dim)] = sums
    else:
        _compute(job, out, None, source, offsets, (offsets, None))
    return out


def count(index: Array, cells: int) -> Array:
    """Return how often a 1-D index names each cell."""
    out = np.zeros(cells, np.int64)
    if cells > SPARSE_FROM + SPARSE_RATIO * len(index):
        update(Scatter(Call.BINCOUNT, 0), out, np.broadcast_to(np.int64(1), index.shape), index)
    elif len(index):
        out[:] = dense.count_rows(index, cells)
    return out
