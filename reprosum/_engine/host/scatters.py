"""Scatters of any shape and dtype. A target is written only once the whole result is known."""

import math
from typing import Any

import numpy as np

from reprosum._engine.dtypes import Array, DType, as_3d, as_pairs, is_integral, part_dtype
from reprosum._engine.host import dense, indices
from reprosum._engine.scatters import Scatter, covered

# With more cells than this for each row, only the cells that the index names are visited.
SPARSE_RATIO = 4
# Below this many outputs it is quicker to visit them all.
SPARSE_FROM = 8192


def _compute(scatter: Scatter, base: Array | None, out: Array, groups: Any = None) -> None:
    """Fill a new floating array, using the index or, if they are given, (offsets, order)."""
    source, dim, index, alpha, mean, fold = scatter
    if out.dtype.kind == "c" and source.dtype.kind != "c":
        real = np.empty(out.shape, part_dtype(out.dtype))
        _compute(scatter, None, real, groups)
        out.real, out.imag = real, 0
        return
    if base is not None:
        base = np.ascontiguousarray(base, out.dtype)
    if out.dtype.kind == "c":
        source = as_pairs(source)
        out = as_pairs(out)
        base = None if base is None else as_pairs(base)
        if index.ndim > 1:
            index = np.broadcast_to(index[..., None], source.shape)
    out = as_3d(out, dim)
    base = None if base is None else base.reshape(out.shape)
    work = dense.Work(out, base, as_3d(source, dim), alpha, mean, fold)
    if groups is not None:
        dense.sum_groups(work, *groups)
    elif index.ndim == 1:
        dense.scatter_rows(work, index)
    else:
        dense.scatter_elements(work, as_3d(index, dim))


def _add_integers(target: Array, scatter: Scatter) -> None:
    """Integers wrap and bools combine by OR in any order, so NumPy's own routine will do."""
    source = scatter.source.astype(target.dtype, copy=False)
    if scatter.alpha != 1:
        alpha = int(scatter.alpha.real)
        factor = np.array(alpha != 0 if target.dtype.kind == "b" else alpha % 2**64, np.uint64)
        source = source * factor.astype(target.dtype)
    np.add.at(target, indices.coordinates(scatter.indices, scatter.dim), source)


def _update_named_cells(target: Array, scatter: Scatter, has_base: bool) -> None:
    """Gather the cells that the index names, compute them and put them back."""
    source, dim, index = scatter[:3]
    where: tuple[Any, ...]
    if index.ndim == 1:
        cells, *groups = indices.sort_by_cell(index, target.shape[dim])
        where = indices.coordinates(cells, dim)
        shape = (*target.shape[:dim], len(cells), *target.shape[dim + 1 :])
    else:
        flat = np.ravel_multi_index(indices.coordinates(index.astype(np.intp), dim), target.shape)
        cells, *groups = indices.sort_by_cell(flat.reshape(-1), target.size)
        where, shape = np.unravel_index(cells, target.shape), cells.shape
        scatter = scatter._replace(source=source.reshape(-1), dim=0, indices=cells)
    out = np.empty(shape, target.dtype.newbyteorder("="))
    _compute(scatter, target[where] if has_base else None, out, groups)
    target[where] = out


def _is_dense(shape: tuple[int, ...], dtype: DType, scatter: Scatter) -> bool:
    """Say whether to compute every cell of a result of this shape."""
    size, terms = math.prod(shape), scatter.source.size
    return (
        terms > 0
        and size > 0
        and size < SPARSE_FROM + SPARSE_RATIO * terms
        and not is_integral(dtype)
    )


def update(target: Array, scatter: Scatter, has_base: bool = True) -> None:
    """Scatter in place. Without has_base the target is all zeros. Raises BadIndex."""
    target = covered(target, scatter)
    if _is_dense(target.shape, target.dtype, scatter):
        out = np.empty(target.shape, target.dtype.newbyteorder("="))
        _compute(scatter, target if has_base else None, out)
        target[...] = out
        return
    indices.require_in_range(scatter.indices, target.shape[scatter.dim])
    if scatter.source.size == 0:
        return
    if is_integral(target.dtype):
        _add_integers(target, scatter)
    else:
        _update_named_cells(target, scatter, has_base)


def scatter(base: Array | None, scatter: Scatter, cells: int, dtype: DType) -> Array:
    """Return a new array with that many cells along the scatter's dim. Raises BadIndex."""
    sizes = scatter.source.shape
    shape = (*sizes[: scatter.dim], cells, *sizes[scatter.dim + 1 :])
    if (base is None or base.shape == shape) and _is_dense(shape, dtype, scatter):
        out = np.empty(shape, dtype)
        _compute(scatter, base, out)
    else:
        out = np.zeros(shape, dtype) if base is None else np.array(base, dtype, order="C")
        update(out, scatter, base is not None)
    return out


def segment(source: Array, dim: int, indptr: Array, mean: bool, dtype: DType) -> Array:
    """Return the sum or mean of each run of rows between two offsets."""
    out = np.zeros((*source.shape[:dim], len(indptr) - 1, *source.shape[dim + 1 :]), dtype)
    offsets = indices.checked_offsets(indptr, source.shape[dim])
    if out.size == 0 or offsets[0] == offsets[-1]:
        return out
    if is_integral(dtype):
        (filled,) = np.nonzero(offsets[1:] > offsets[:-1])
        spanned = source[(*[slice(None)] * dim, slice(int(offsets[-1])))]
        sums = np.add.reduceat(spanned, offsets[filled].astype(np.intp), dim, dtype)
        out[indices.coordinates(filled, dim)] = sums
    else:
        _compute(Scatter(source, dim, offsets, mean=mean), None, out, (offsets, None))
    return out


def count(index: Array, cells: int) -> Array:
    """Return how often a 1-D index names each cell. Raises BadIndex."""
    out = np.zeros(cells, np.int64)
    if cells > SPARSE_FROM + SPARSE_RATIO * len(index):
        update(out, Scatter(np.broadcast_to(np.int64(1), index.shape), 0, index))
    elif len(index):
        out[:] = dense.count_rows(index, cells)
    return out
