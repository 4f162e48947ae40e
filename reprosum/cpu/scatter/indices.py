"""What the engine needs to know about the values in an index."""

from typing import Any

import numpy as np

from reprosum._jobs.dtypes import Array
from reprosum._jobs.scatter import BadIndex, BadOffsets
from reprosum.cpu.common import schedule
from reprosum.cpu.runtime import pool, recording
from reprosum.cpu.scatter.grouping import position_dtype


def cells_needed(index: Array) -> int:
    """Return max(index) + 1 for a 1-D index, or 0 if that is less."""
    recording.spoil()
    if index.size == 0:
        return 0
    tasks = schedule.count_tasks(len(index) // 4)
    if tasks > 1:
        parts = [index[start:stop] for start, stop in schedule.even_cuts(0, len(index), tasks)]
        index = np.array(pool.run_all(np.maximum.reduce, parts))
    return max(int(np.maximum.reduce(index)) + 1, 0)


def require_in_range(index: Array, cells: int) -> None:
    if index.size and (int(index.min()) < 0 or int(index.max()) >= cells):
        raise BadIndex


def first_outside(index: Array, cells: int) -> int:
    """Return the position, in C order, of the first entry that is out of range."""
    return int(np.argmax((index < 0) | (index >= cells)))


def read_entry(index: Array, where: tuple[int, ...]) -> int:
    return int(index[where])


def checked_offsets(indptr: Array, rows: int) -> Array:
    """Return the offsets in the back end's form."""
    drops = indptr[1:] < indptr[:-1]
    if drops.any():
        raise BadOffsets(int(drops.argmax()) + 1)
    if int(indptr[0]) < 0 or int(indptr[-1]) > rows:
        raise BadIndex
    return indptr.astype(position_dtype(rows))


def sort_by_cell(index: Array, cells: int) -> tuple[Array, Array, Array]:
    """Return the cells that a 1-D index in range names, with their offsets and the rows' order.

    The cost depends on the index alone, however many cells there are.
    """
    rows, dtype = len(index), position_dtype(len(index))
    shift = rows.bit_length()
    keys: Any = index.astype(np.int64)
    if cells.bit_length() + shift < 64:  # sorting packed keys is several times faster
        keys <<= shift
        keys |= np.arange(rows)
        keys.sort()
        order = (keys & ((1 << shift) - 1)).astype(dtype)
        keys >>= shift
    else:
        order = keys.argsort().astype(dtype)
        keys = keys[order]
    is_edge = np.ones(rows + 1, np.bool_)
    np.not_equal(keys[1:], keys[:-1], out=is_edge[1:-1])
    return keys[is_edge[:-1]], is_edge.nonzero()[0].astype(dtype), order


def coordinates(index: Array, dim: int) -> tuple[Any, ...]:
    """Return the NumPy subscript of the cell that each term goes to."""
    if index.ndim == 1:
        return (*[slice(None)] * dim, index)
    grids: list[Any] = list(np.indices(index.shape, sparse=True))
    grids[dim] = index
    return tuple(grids)
