"""Scatters of any shape and dtype. Nothing is written until the index has been checked."""

import math

import numpy as np

from reprosum._core.summation.estimate import can_scale
from reprosum._jobs.dtypes import DType, as_3d, is_integral, part_dtype
from reprosum._jobs.kinds import Call
from reprosum._jobs.scatter import Scatter
from reprosum.cuda.common.arrays import DeviceArray, empty, zeros
from reprosum.cuda.scatter import gather_pass, table_pass
from reprosum.cuda.scatter.cells import Work
from reprosum.cuda.scatter.faults import Check
from reprosum.cuda.scatter.indices import Guard
from reprosum.cuda.scatter.slots import assign_slots

# Rows of this many numbers are gathered, since neighbouring threads then read whole sectors.
GATHERED_FROM = 16
# With more cells than this for each row, only the cells that the index names are visited.
SPARSE_RATIO = 4
# Below this many outputs it is quicker to visit them all.
SPARSE_FROM = 1 << 16


def _as_4d(x: DeviceArray, dim: int) -> DeviceArray:
    """Return (outer, row, column, part), copying only if the axes about dim cannot be joined."""
    if dim > 1 or len(x.shape) > dim + 2:
        x, dim = as_3d(x, dim), 1
    shape, strides = (1, *x.shape, 1)[dim : dim + 3], (0, *x.strides, 0)[dim : dim + 3]
    if x.dtype.kind == "c":
        return x.restrided((*shape, 2), (*strides, x.itemsize // 2), 0, part_dtype(x.dtype))
    return x.restrided((*shape, 1), (*strides, 0))


def _is_sparse(job: Scatter, shape: tuple[int, ...], source: DeviceArray) -> bool:
    is_thin = shape[job.dim] > SPARSE_RATIO * source.shape[job.dim]
    return is_thin and math.prod(shape) >= SPARSE_FROM and job.call != Call.SEGMENT_CSR


def _is_gathered(job: Scatter, source: DeviceArray, index: DeviceArray) -> bool:
    """Say whether to gather each cell's rows instead of using a table.

    Only index_add has an alpha, and its index is 1-D.
    """
    if job.fold or index.ndim > 1:
        return False
    is_scalable = is_integral(source.dtype) or can_scale(job.alpha)
    has_long_rows = source.shape[2] * source.shape[3] >= GATHERED_FROM
    return has_long_rows or job.call == Call.SEGMENT_CSR or not is_scalable


def _compute(
    job: Scatter,
    out: DeviceArray,
    base: DeviceArray | None,
    source: DeviceArray,
    guard: Guard,
    is_sparse: bool,
) -> None:
    """Fill out, which like a base is in four axes. If it is sparse, a base is out itself."""
    source, index = _as_4d(source, job.dim), guard.index
    keys, key_stride, is_gathered = None, out.strides[1], _is_gathered(job, source, index)
    if len(index.shape) > 1:
        index = _as_4d(index, job.dim).broadcast_to(source.shape)
    elif not guard.is_offsets:
        index = index.restrided(source.shape, (0, index.strides[0], 0, 0))
    if is_sparse:
        index, keys = assign_slots(index, Check(guard.report, guard.cells))
        out = out.first_row((out.shape[0], keys.shape[1], *out.shape[2:]))
        base, keys = None if base is None else out, keys.broadcast_to(out.shape)
    ones = job.call == Call.BINCOUNT and is_integral(out.dtype)
    work = Work(job, out, base, None if ones else source, index, keys, key_stride, guard)
    if is_gathered and not ones:
        gather_pass.fill(work, source)
    else:
        table_pass.fill(work)


def _update(
    job: Scatter, target: DeviceArray, source: DeviceArray, guard: Guard, has_base: bool
) -> None:
    """Scatter into the target in place. Without has_base the target is all zeros."""
    target = job.covered(target, source)
    if source.size == 0 or target.size == 0:
        guard.survey()
        return
    if target.dtype.kind == "c" and source.dtype.kind != "c":
        target = target.real
    out, is_sparse = _as_4d(target, job.dim), _is_sparse(job, target.shape, source)
    _compute(job, out, out if has_base else None, source, guard, is_sparse)
    if out.owner is not target.owner:  # its axes could not be joined
        target.assign(out.view(target.dtype).reshape(target.shape))


def _into_new_array(
    job: Scatter,
    base: DeviceArray | None,
    source: DeviceArray,
    guard: Guard,
    cells: int,
    dtype: DType,
) -> DeviceArray:
    shape = job.result_shape(source.shape, cells)
    is_covered = (base is None or base.shape == shape) and source.size > 0 and cells > 0
    is_covered &= (dtype.kind == "c") == (source.dtype.kind == "c")
    if is_covered and not _is_sparse(job, shape, source):
        out, base = empty(source, shape, dtype), None if base is None else _as_4d(base, job.dim)
        _compute(job, _as_4d(out, job.dim), base, source, guard, False)
    else:
        out = zeros(source, shape, dtype) if base is None else base.copy()
        _update(job, out, source, guard, base is not None)
    return out


def update(job: Scatter, target: DeviceArray, source: DeviceArray, index: DeviceArray) -> None:
    guard = Guard(index, target.shape[job.dim])
    _update(job, target, source, guard, True)
    guard.settle()


def scatter(
    job: Scatter,
    base: DeviceArray | None,
    source: DeviceArray,
    index: DeviceArray,
    cells: int,
    dtype: DType,
) -> DeviceArray:
    """Return a new array with that many cells along the job's dim."""
    guard = Guard(index, cells)
    out = _into_new_array(job, base, source, guard, cells, dtype)
    if base is not None or not job.is_sized_by_index:  # else cells_needed has checked the index
        guard.settle()
    return out


def segment(job: Scatter, source: DeviceArray, indptr: DeviceArray, dtype: DType) -> DeviceArray:
    """Return the sum or mean of each run of rows between two offsets."""
    guard = Guard(indptr, source.shape[job.dim] + 1, is_offsets=True)
    out = _into_new_array(job, None, source, guard, len(indptr) - 1, dtype)
    guard.settle()
    return out


def count(index: DeviceArray, cells: int) -> DeviceArray:
    """Return how often a 1-D index, which has been checked, names each cell."""
    return scatter(Scatter(Call.BINCOUNT, 0), None, index, index, cells, np.dtype(np.int64))
