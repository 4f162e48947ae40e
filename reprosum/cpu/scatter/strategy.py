"""Scatters of any shape and dtype. A target is written only once the whole result is known."""

import contextlib
import math
from typing import Any

import numpy as np

from reprosum._jobs.dtypes import Array, DType, as_3d, as_pairs, is_integral, part_dtype
from reprosum._jobs.kinds import Call, Reduce
from reprosum._jobs.scatter import BadIndex, Scatter
from reprosum._jobs.tiling import tiles_within
from reprosum.cpu.runtime import pool, teams
from reprosum.cpu.scatter import dense, few, grouping, indices
from reprosum.cpu.scatter.dense import BY_ELEMENTS, BY_OFFSETS, BY_ROWS, UNJOINED
from reprosum.cpu.scatter.table_feed import BAD_INDEX
from reprosum.cpu.sums.ladder import open_outputs

# With more cells than this for each row, only the cells that the index names are visited.
SPARSE_RATIO = 4
# Below this many outputs it is quicker to visit them all.
SPARSE_FROM = 8192
# An index with its own value for each term is flattened this many entries at a time.
FLAT_TERMS = 1 << 19
# Rows of this many columns outweigh counting the terms of every cell.
_MANY_COLUMNS = 32
_COPIES_A_TERM = 4
# More zeros than this come from the operating system, and cost nothing until they are touched.
_MAX_ZEROS = 1 << 22
_DEFAULTS, _MEAN = dense.Options(), Reduce.MEAN


def _scatter_flattened(
    job: Scatter, out: Array, base: Array | None, source: Array, index: Array
) -> None:
    """Compute (outer, cell, column) as one 1-D scatter."""
    outers, cells, columns = out.shape
    if outers * columns > 1:
        indices.require_in_range(index, cells)
        index = np.multiply(index, columns, dtype=np.int64, casting="unsafe")
        index += np.arange(outers)[:, None, None] * (cells * columns) + np.arange(columns)
    flat, base = np.empty(out.size, out.dtype), None if base is None else base.reshape(-1)
    _compute(job._replace(dim=0), flat, base, source.reshape(-1), index.reshape(-1), BY_ROWS)
    out[...] = flat.reshape(out.shape)


def _by_elements(job: Scatter, out: Array, base: Array | None, source: Array, index: Array) -> None:
    """Send each term to the cell that its own entry names. All are (outer, row, column)."""
    outers, rows, columns = index.shape
    has_long_rows = columns > dense.NARROW.value and rows * columns > 16 * dense.FEW_TERMS.value
    if index.strides[2] == 0 and has_long_rows:  # a batch of row scatters
        for at in range(outers):
            given = out[at], None if base is None else base[at], source[at], index[at, :, 0]
            _compute(job._replace(dim=0), *given, BY_ROWS)
    elif left_open := _enter(job, out, base, source, index, None, 1, BY_ELEMENTS):
        for some, others in tiles_within((outers, columns), FLAT_TERMS // (rows + out.shape[1])):
            tile = some, slice(None), others
            if left_open < 0 or open_outputs(out[tile]).any():
                own = None if base is None else base[tile]
                _scatter_flattened(job, out[tile], own, source[tile], index[tile])


def _enter(job: Scatter, *arguments: Any) -> int:
    """Run the compiled strategy, and return its verdict or raise BadIndex."""
    _, _, _, alpha, reduce, fold = job
    options, is_complex = _DEFAULTS, type(alpha) is complex
    if alpha != 1 or is_complex or reduce or fold:
        options = dense.Options(alpha.real, alpha.imag, is_complex, fold, reduce == _MEAN)
    verdict = dense.scatter[()].run((*arguments, options))
    if verdict == BAD_INDEX:
        raise BadIndex
    return verdict


def _compute(
    job: Scatter,
    out: Array,
    base: Array | None,
    source: Array,
    index: Array,
    form: int,
    order: Array | None = None,
) -> None:
    """Fill a new floating array."""
    dtype, dim = out.dtype, job.dim
    if base is not None:
        base = np.ascontiguousarray(base, dtype)
    if dtype.kind == "c":
        if source.dtype.kind != "c":
            real = np.empty(out.shape, part_dtype(dtype))
            _compute(job, real, None, source, index, form, order)
            out.real, out.imag = real, 0
            return
        source, out, base = (
            as_pairs(source),
            as_pairs(out),
            None if base is None else as_pairs(base),
        )
        if form == BY_ELEMENTS:
            index = np.broadcast_to(index[..., None], source.shape)
    if form == BY_ELEMENTS:
        given: Any = [x if x is None else as_3d(x, dim) for x in (out, base, source, index)]
        _by_elements(job, *given)
    elif _enter(job, out, base, source, index, order, dim, form) == UNJOINED:
        _enter(job, as_3d(out, dim), base, as_3d(source, dim), index, order, 1, form)


def _add_integers(job: Scatter, target: Array, source: Array, index: Array) -> None:
    """Add by NumPy's own routine, since integers wrap and bools combine by OR in any order."""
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
        cells, offsets, order = indices.sort_by_cell(index, target.shape[job.dim])
        where = indices.coordinates(cells, job.dim)
    else:
        coordinates = indices.coordinates(index.astype(np.intp), job.dim)
        flat = np.ravel_multi_index(coordinates, target.shape).reshape(-1)
        cells, offsets, order = indices.sort_by_cell(flat, target.size)
        where = np.unravel_index(cells, target.shape)
        job, source = job._replace(dim=0), source.reshape(-1)
    out = np.empty(job.result_shape(source.shape, len(cells)), target.dtype.newbyteorder("="))
    _compute(job, out, target[where] if has_base else None, source, offsets, BY_OFFSETS, order)
    target[where] = out


def _is_dense(outputs: int, dtype: DType, terms: int) -> bool:
    """Say whether to compute every cell of a result."""
    return (
        0 < outputs < SPARSE_FROM + SPARSE_RATIO * terms and terms > 0 and dtype.kind not in "biu"
    )


def _copies_as_it_goes(
    job: Scatter, has_base: bool, source: Array, shape: tuple[int, ...], dtype: DType
) -> bool:
    """Say whether cells without terms cost the dense route no more than a copy or new zeros."""
    is_simple = (
        source.dtype == dtype == np.float32 and job.alpha == 1 and not (job.reduce or job.fold)
    )
    has_long_rows = (
        math.prod(shape[job.dim + 1 :]) >= _MANY_COLUMNS and source.size > dense.FEW_TERMS.value
    )
    is_written_anyway = 0 not in shape and (has_base or math.prod(shape) <= _MAX_ZEROS)
    return is_simple and has_long_rows and is_written_anyway and source.flags.c_contiguous


def update(job: Scatter, target: Array, source: Array, index: Array, has_base: bool = True) -> None:
    """Scatter in place. Without has_base the target is all zeros."""
    is_simple = not (job.dim or job.reduce or job.fold or type(job.alpha) is complex)
    if is_simple and few.add_rows(target, source, index, job.alpha.real):
        return
    target, dtype = job.covered(target, source), target.dtype.newbyteorder("=")
    if _is_dense(target.size, dtype, source.size):
        base = target if has_base else None
        target[...] = scatter(job, base, source, index, target.shape[job.dim], dtype)
        return
    indices.require_in_range(index, target.shape[job.dim])
    if source.size and is_integral(dtype):
        _add_integers(job, target, source, index)
    elif source.size:
        _update_named_cells(job, target, source, index, has_base)


def _copy(base: Array, dtype: DType) -> Array:
    out = np.empty(base.shape, dtype)
    ranges = teams.python_task_ranges(len(out), out.size // _COPIES_A_TERM)
    pool.run_all(
        lambda part: np.copyto(out[part], base[part], "unsafe"), [slice(*x) for x in ranges]
    )
    return out


def scatter(
    job: Scatter, base: Array | None, source: Array, index: Array, cells: int, dtype: DType
) -> Array:
    """Return a new array with that many cells along the job's dim."""
    dim, shape, form = job.dim, source.shape, BY_ROWS if index.ndim == 1 else BY_ELEMENTS
    shape = (*shape[:dim], cells, *shape[dim + 1 :]) if len(shape) > 1 else (cells,)
    is_dense = _is_dense(math.prod(shape), dtype, source.size) or (
        form == BY_ROWS and _copies_as_it_goes(job, base is not None, source, shape, dtype)
    )
    if is_dense and (base is None or base.shape == shape):
        out = np.empty(shape, dtype)
        _compute(job, out, base, source, index, form)
    else:
        out = np.zeros(shape, dtype) if base is None else _copy(base, dtype)
        update(job, out, source, index, base is not None)
    return out


def segment(job: Scatter, source: Array, indptr: Array, dtype: DType) -> Array:
    """Return the sum or mean of each run of rows between two offsets."""
    shape, dim = job.result_shape(source.shape, len(indptr) - 1), job.dim
    if source.size and len(indptr) > 1 and not is_integral(dtype):
        with contextlib.suppress(BadIndex):  # the check below says what is wrong
            _compute(job, out := np.empty(shape, dtype), None, source, indptr, BY_OFFSETS)
            return out
    offsets, out = indices.checked_offsets(indptr, source.shape[dim]), np.zeros(shape, dtype)
    if out.size and offsets[0] != offsets[-1]:
        (filled,) = np.nonzero(offsets[1:] > offsets[:-1])
        covered_part = source[(*[slice(None)] * dim, slice(int(offsets[-1])))]
        out[indices.coordinates(filled, dim)] = np.add.reduceat(
            covered_part, offsets[filled], dim, dtype
        )
    return out


def count(index: Array, cells: int) -> Array:
    """Return how often a 1-D index names each cell."""
    if cells <= SPARSE_FROM + SPARSE_RATIO * len(index):
        return grouping.count(index, cells)
    out = np.zeros(cells, np.int64)
    update(Scatter(Call.BINCOUNT, 0), out, np.broadcast_to(np.int64(1), index.shape), index)
    return out
