"""Scatters of any shape and dtype. Nothing is written until the index has been checked."""

import math

import numpy as np

from reprosum._jobs.dtypes import DType, as_3d, as_pairs, is_integral
from reprosum._jobs.kinds import Call
from reprosum._jobs.scatter import Scatter
from reprosum.cuda.common.arrays import DeviceArray, empty, zeros
from reprosum.cuda.scatter import indices, table_pass

# With more cells than this for each row, only the cells that the index names get a table.
SPARSE_RATIO = 4
# Below this many outputs it is quicker to visit them all.
SPARSE_FROM = 1 << 16


def _as_4d(x: DeviceArray) -> DeviceArray:
    return as_pairs(x) if x.dtype.kind == "c" else x[..., None]


def _is_sparse(job: Scatter, shape: tuple[int, ...], source: DeviceArray) -> bool:
    return shape[job.dim] > SPARSE_RATIO * source.shape[job.dim] and math.prod(shape) >= SPARSE_FROM


def _compute(
    job: Scatter,
    out: DeviceArray,
    base: DeviceArray | None,
    source: DeviceArray,
    index: DeviceArray,
    is_sparse: bool,
) -> None:
    """Fill out, (outer, cell, column). If it is sparse, a base is out itself."""
    dim, ones = job.dim, job.call == Call.BINCOUNT and is_integral(out.dtype)
    source, out = _as_4d(as_3d(source, dim)), _as_4d(out)
    base = None if base is None else _as_4d(base)
    index = (index[None, :, None] if index.ndim == 1 else as_3d(index, dim))[..., None]
    index = index.broadcast_to(source.shape)
    is_surveyed = not (job.fold or is_integral(source.dtype))
    terms, kept = (source, None if is_sparse else base) if is_surveyed else (None, None)
    found, keys, key_stride = indices.survey(index, out.shape[1], terms, kept), None, out.strides[1]
    if is_sparse:
        index, keys = indices.assign_slots(index)
        if found.hubs is not None:
            found = found._replace(hubs=indices.survey(index, keys.shape[1], None, None).hubs)
        out = out[:, :1].broadcast_to((out.shape[0], keys.shape[1], *out.shape[2:]))
        base, keys = None if base is None else out, keys.broadcast_to(out.shape)
    work = table_pass.Work(job, out, base, None if ones else source, index, keys, key_stride)
    table_pass.fill(work, found)


def update(
    job: Scatter,
    target: DeviceArray,
    source: DeviceArray,
    index: DeviceArray,
    has_base: bool = True,
) -> None:
    """Scatter in place. Without has_base the target is all zeros."""
    target = job.covered(target, source)
    if source.size == 0:
        if index.size:
            indices.survey(index, target.shape[job.dim], None, None)
        return
    if target.dtype.kind == "c" and source.dtype.kind != "c":
        target = target.real
    out, is_sparse = as_3d(target, job.dim), _is_sparse(job, target.shape, source)
    _compute(job, out, out if has_base else None, source, index, is_sparse)
    if out.owner is not target.owner:  # its axes could not be joined
        target.assign(out.reshape(target.shape))


def scatter(
    job: Scatter,
    base: DeviceArray | None,
    source: DeviceArray,
    index: DeviceArray,
    cells: int,
    dtype: DType,
) -> DeviceArray:
    """Return a new array with that many cells along the job's dim."""
    shape = job.result_shape(source.shape, cells)
    is_covered = (base is None or base.shape == shape) and source.size > 0
    is_covered &= (dtype.kind == "c") == (source.dtype.kind == "c")
    if is_covered and not _is_sparse(job, shape, source):
        out, base = empty(source, shape, dtype), None if base is None else as_3d(base, job.dim)
        _compute(job, as_3d(out, job.dim), base, source, index, False)
    else:
        out = zeros(source, shape, dtype) if base is None else base.copy()
        update(job, out, source, index, base is not None)
    return out


def segment(job: Scatter, source: DeviceArray, indptr: DeviceArray, dtype: DType) -> DeviceArray:
    """Return the sum or mean of each run of rows between two offsets."""
    rows = indices.covered_rows(indptr, source.shape[job.dim])
    source = source[(*[slice(None)] * job.dim, slice(rows.start, rows.stop))]
    return scatter(job, None, source, indices.segments_of(indptr, rows), len(indptr) - 1, dtype)


def count(index: DeviceArray, cells: int) -> DeviceArray:
    """Return how often a 1-D index names each cell."""
    out = zeros(index, (cells,), np.int64)
    update(Scatter(Call.BINCOUNT, 0), out, index, index, has_base=False)
    return out
