"""Sizes a scatter, trims its operands to what the index uses, and reports a bad index."""

import functools
import sys
from typing import NoReturn

import numpy as np

from reprosum._engine.backends import backend_of
from reprosum._jobs.dtypes import AnyArray, DType
from reprosum._jobs.kinds import Call
from reprosum._jobs.scatter import BadIndex, BadOffsets, Scatter, without_repeats

_SCATTER_ADD, _SEGMENT_CSR = Call.SCATTER_ADD, Call.SEGMENT_CSR  # members are slow to look up


@functools.cache
def _key_along(ndim: int, dim: int) -> tuple[slice | int, ...]:
    """Return the key that takes all of one axis, and the first entry of the others."""
    return tuple(slice(None) if axis == dim else 0 for axis in range(ndim))


def _trimmed(job: Scatter, source: AnyArray, index: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the part of the source that the index covers, and the index without expansion.

    scatter_add's index may be smaller than its source, or be a 1-D one expanded.
    """
    if job.call != _SCATTER_ADD:
        return source, index
    if index.size == 0:
        return source[(slice(0),) * source.ndim].reshape((0,) * (job.dim + 1)), index.reshape(0)
    if index.shape != source.shape:
        source = source[tuple(map(slice, index.shape))]
    if (ndim := index.ndim) > 1:
        shape, strides, dim = index.shape, index.strides, job.dim
        for axis in range(ndim):
            if strides[axis] and axis != dim and shape[axis] > 1:
                return source, index
        index = index[_key_along(ndim, dim)]
    return source, index


def _count_cells(job: Scatter, index: AnyArray) -> int:
    try:
        needed = backend_of(index).cells_needed(index) if job.is_sized_by_index else 0
    except BadIndex:
        _report(job, index, sys.maxsize)
    return max(needed, job.size or 0)


def raise_index_error(name: str, index: AnyArray, cells: int, limit: str) -> NoReturn:
    """Report the first entry that is out of range. limit says where `cells` comes from."""
    backend, index = backend_of(index), without_repeats(index)
    where = tuple(map(int, np.unravel_index(backend.first_outside(index, cells), index.shape)))
    value = backend.read_entry(index, where)
    reason = "an index cannot be negative" if value < 0 else limit
    raise IndexError(f"{name}[{', '.join(map(str, where))}] is {value}, but {reason}") from None


def _report(job: Scatter, index: AnyArray, cells: int) -> NoReturn:
    limit = f"dimension {job.dim} of input has size {cells}"
    if job.call == Call.SCATTER:
        limit = f"dim_size is {cells}"
    raise_index_error("x" if job.call == Call.BINCOUNT else "index", index, cells, limit)


def _segment(job: Scatter, source: AnyArray, indptr: AnyArray, dtype: DType) -> AnyArray:
    backend, rows = backend_of(source), source.shape[job.dim]
    try:
        return backend.segment(job, source, indptr, dtype)
    except BadOffsets as error:
        (at,) = error.args
        entry, before = (backend.read_entry(indptr, (i,)) for i in (at, at - 1))
        raise ValueError(
            f"indptr must not decrease, but indptr[{at}] is {entry} after {before}"
        ) from None
    except BadIndex:
        limit = f"dimension {job.dim} of src has size {rows}"
        raise_index_error("indptr", indptr, rows + 1, limit)


def scatter(
    job: Scatter, base: AnyArray | None, source: AnyArray, index: AnyArray, dtype: DType
) -> AnyArray:
    if job.call == _SEGMENT_CSR:
        return _segment(job, source, index, dtype)
    cells = _count_cells(job, index) if base is None else base.shape[job.dim]
    try:
        return backend_of(source).scatter(job, base, *_trimmed(job, source, index), cells, dtype)
    except BadIndex:
        _report(job, index, cells)


def update(job: Scatter, target: AnyArray, source: AnyArray, index: AnyArray) -> None:
    try:
        backend_of(target).update(job, target, *_trimmed(job, source, index))
    except BadIndex:
        _report(job, index, target.shape[job.dim])


def count(index: AnyArray, minlength: int) -> AnyArray:
    """Return bincount without weights."""
    return count_within(index, _count_cells(Scatter(Call.BINCOUNT, 0, minlength), index))


def count_within(index: AnyArray, cells: int) -> AnyArray:
    """Do as count() for an index that has been checked, and so without waiting for a GPU."""
    try:
        return backend_of(index).count(index, cells)
    except BadIndex:
        _report(Scatter(Call.BINCOUNT, 0), index, cells)
