"""What the engine needs to know about the values in an index."""

from typing import Any

import numpy as np

from reprosum._jobs.dtypes import Array
from reprosum._jobs.scatter import BadIndex, BadOffsets
from reprosum.cpu.common.layout import SHORT_POSITIONS, Index
from reprosum.cpu.runtime.elements import item_size, read_integer
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import Words, stack_words
from reprosum.cpu.runtime.teams import ANYONE, count_tasks, part_of, spread
from reprosum.cpu.runtime.views import View
from reprosum.cpu.runtime.words import MAX_WORDS, pack
from reprosum.cpu.scatter.grouping import positions_for

_ENTRIES_A_TERM, _MOST_PIECES = 4, 256


@kernel("index")
def _greatest(
    indices: Index, stride: int, count: int, found: Words, pieces: int, piece: int, _: int
) -> int:
    (start, stop), size, greatest = part_of(0, count, piece, pieces), item_size(indices), -1
    if stride == size:
        for i in range(start, stop):
            greatest = max(greatest, read_integer(indices, i * size))
    else:
        for i in range(start, stop):
            greatest = max(greatest, read_integer(indices, i * stride))
    found[piece] = greatest
    return 0


@kernel()
def _greatest_of_all(index: View) -> int:
    found, words, count = stack_words(_MOST_PIECES), stack_words(MAX_WORDS), index.shape[0]
    pieces = min(count_tasks(count // _ENTRIES_A_TERM), _MOST_PIECES)
    used = pack(words, (index.data, index.strides[0], count, found, pieces))
    spread(find(_greatest, index.code, 0), words, used, pieces, pieces, ANYONE)
    for piece in range(1, pieces):
        found[0] = max(found[0], found[piece])
    return found[0]  # type: ignore[no-any-return]


def cells_needed(index: Array) -> int:
    """Return max(index) + 1 for a 1-D index, or 0 if that is less."""
    if index.dtype.kind == "u" and index.itemsize == 8:  # a kernel would read some as negative
        return int(index.max()) + 1 if index.size else 0
    return _greatest_of_all[()].run((index,)) + 1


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
