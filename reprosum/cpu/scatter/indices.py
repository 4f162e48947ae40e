"""What the engine needs to know about the values in an index."""

from typing import Any

import numpy as np

from reprosum._jobs.dtypes import Array
from reprosum._jobs.scatter import BadIndex, BadOffsets
from reprosum.cpu.common.layout import SHORT_POSITIONS
from reprosum.cpu.runtime import pool, teams
from reprosum.cpu.scatter.grouping import positions_for

_ENTRIES_A_TERM = 4


def cells_needed(index: Array) -> int:
    """Return max(index) + 1 for a 1-D index, or 0 if that is less."""
    count = len(index)
    if count >= 2 * _ENTRIES_A_TERM * teams.MIN_TASK.value:
        parts = [index[a:b] for a, b in teams.cuts_for_python(count, count // _ENTRIES_A_TERM)]
        index = np.array(pool.run_all(np.maximum.reduce, parts))
    return max(int(np.maximum.reduce(index)) + 1, 0) if count else 0


def require_in_range(index: Array, cells: int) -> None:
    if index.size and (int(index.min()) < 0 or int(index.max()) >= cells):
        raise BadIndex


def first_outside(index: Array, cells: int) -> int:
    """Return the position, in C order, of the first entry that is out of range."""
    return int(np.argmax((index < 0) | (index >= cells)))


def read_entry(index: Array, where: tuple[int, ...]) -> int:
    return int(index[where])


def checked_offsets(indptr: Array, rows: int) -> Array:
    drops = indptr[1:] < indptr[:-1]
    if drops.any():
        raise BadOffsets(int(drops.argmax()) + 1)
    if int(indptr[0]) < 0 or int(indptr[-1]) > rows:
        raise BadIndex
    return indptr.astype(np.intp)


def sort_by_cell(index: Array, cells: int) -> tuple[Array, Array, Array]:
    """Return the cells that a 1-D index in range names, with their offsets and the rows' order.

    The cost depends on the index alone, however many cells there are.
    """
    rows = len(index)
    dtype = np.uint32 if positions_for(rows) == SHORT_POSITIONS else np.int64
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
