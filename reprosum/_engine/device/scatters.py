"""Scatters of any shape and dtype. Nothing is written until the index has been checked."""

import math

import numpy as np

from reprosum._engine.device import indices, tables
from reprosum._engine.device.arrays import empty, zeros
from reprosum._engine.dtypes import DType, as_3d, as_pairs, is_integral
from reprosum._engine.scatters import Scatter, covered
from reprosum.cuda.arrays import DeviceArray

# With more cells than this for each row, only the cells that the index names get a table.
SPARSE_RATIO = 4
# Below this many outputs it is quicker to visit them all.
SPARSE_FROM = 1 << 16


def _as_4d(x: DeviceArray) -> DeviceArray:
    return as_pairs(x) if x.dtype.kind == "c" else x[..., None]


def _is_sparse(shape: tuple[int, ...], scatter: Scatter) -> bool:
    rows = scatter.source.shape[scatter.dim]
    return shape[scatter.dim] > SPARSE_RATIO * rows and math.prod(shape) >= SPARSE_FROM


def _compute(
    out: DeviceArray, base: DeviceArray | None, scatter: Scatter, is_sparse: bool, ones: bool
) -> None:
    """Fill out, (outer, cell, lane). If it is sparse, a base is out itself."""
    source, dim, index, alpha, mean, fold = scatter
    source, out = _as_4d(as_3d(source, dim)), _as_4d(out)
    base = None if base is None else _as_4d(base)
    index = (index[None, :, None] if index.ndim == 1 else as_3d(index, dim))[..., None]
    index = index.broadcast_to(source.shape)
    is_surveyed = not (fold or is_integral(source.dtype))
    terms, kept = (source, None if is_sparse else base) if is_surveyed else (None, None)
    found, keys, key_stride = indices.survey(index, out.shape[1], terms, kept), None, out.strides[1]
    if is_sparse:
        index, keys = indices.assign_slots(index)
        if found.hubs is not None:
            found = found._replace(hubs=indices.survey(index, keys.shape[1], None, None).hubs)
        out = out[:, :1].broadcast_to((out.shape[0], keys.shape[1], *out.shape[2:]))
        base, keys = None if base is None else out, keys.broadcast_to(out.shape)
    work = tables.Work(
        out, base, None if ones else source, index, keys, key_stride, alpha, mean, fold
    )
    tables.fill(work, found)


def update(
    target: DeviceArray, scatter: Scatter, has_base: bool = True, ones: bool = False
) -> None:
    """Scatter in place. Without has_base the target is all zeros. Raises BadIndex."""
    target, dim = covered(target, scatter), scatter.dim
    if scatter.source.size == 0:
        if scatter.indices.size:
            indices.survey(scatter.indices, target.shape[dim], None, None)
        return
    if target.dtype.kind == "c" and scatter.source.dtype.kind != "c":
        target = target.real
    out = as_3d(target, dim)
    _compute(out, out if has_base else None, scatter, _is_sparse(target.shape, scatter), ones)
    if out.owner is not target.owner:  # its axes could not be joined
        target.assign(out.reshape(target.shape))


def scatter(base: DeviceArray | None, scatter: Scatter, cells: int, dtype: DType) -> DeviceArray:
    """Return a new array with that many cells along the scatter's dim. Raises BadIndex."""
    source, dim = scatter[:2]
    shape = (*source.shape[:dim], cells, *source.shape[dim + 1 :])
    is_covered = (base is None or base.shape == shape) and source.size > 0
    is_covered &= (dtype.kind == "c") == (source.dtype.kind == "c")
    if is_covered and not _is_sparse(shape, scatter):
        out = empty(source, shape, dtype)
        _compute(as_3d(out, dim), None if base is None else as_3d(base, dim), scatter, False, False)
    else:
        out = zeros(source, shape, dtype) if base is None else base.copy()
        update(out, scatter, base is not None)
    return out


def segment(
    source: DeviceArray, dim: int, indptr: DeviceArray, mean: bool, dtype: DType
) -> DeviceArray:
    """Return the sum or mean of each run of rows between two offsets."""
    rows = indices.spanned_rows(indptr, source.shape[dim])
    spanned = source[(*[slice(None)] * dim, slice(rows.start, rows.stop))]
    described = Scatter(spanned, dim, indices.segments_of(indptr, rows), mean=mean)
    return scatter(None, described, len(indptr) - 1, dtype)


def count(index: DeviceArray, cells: int) -> DeviceArray:
    """Return how often a 1-D index names each cell. Raises BadIndex."""
    out = zeros(index, (cells,), np.int64)
    update(out, Scatter(index, 0, index), has_base=False, ones=True)
    return out
