"""Describes any axes of any strided array as a few walks.

A table lists axes while they are gathered: their number, then each one's size and stride, from the
innermost on.
"""

from reprosum._core.machine import portable
from reprosum.cpu.common.layout import Axes, Layout, Terms
from reprosum.cpu.runtime.elements import encoded_at
from reprosum.cpu.runtime.primitives import Words, skip, words_at
from reprosum.cpu.runtime.views import View

# NumPy allows 64 axes, and a product adds one.
TABLE_WORDS = 2 * 68


@portable
def add_axis(table: Words, size: int, stride: int) -> None:
    """Add an outer axis, or join it to the last one if the two walk as one."""
    last = skip(table, 2 * table[0] - 1)
    if table[0] and stride == last[0] * last[1]:
        last[0] *= size
    elif size != 1:
        last[2], last[3] = size, stride
        table[0] += 1


@portable
def axes_in(table: Words) -> Axes:
    """Return the walk over a table. Two words on, it leaves the table of the outer axes."""
    count = table[0]
    size, stride = (table[1], table[2]) if count else (1, 0)
    table[2] = max(count - 1, 0)
    return Axes(size, stride, skip(table, 2) if count > 1 else words_at(0))


@portable
def innermost(x: View, among: int) -> int:
    """Return the axis with the least stride, of those whose bits are set. A stride of 0 is last."""
    best, least = -1, 0
    for axis in range(x.ndim):
        stride = abs(x.strides[axis]) or 1 << 62
        if among >> axis & 1 and (best < 0 or stride <= least):
            best, least = axis, stride
    return best


@portable
def terms_of(x: View, summed: int, tables: Words) -> Terms:
    """Describe a sum over the axes whose bits are set, with two tables' room.

    Those are taken as they lie in memory: the sum does not mind, and the cache does.
    """
    kept, along, source, count = tables, skip(tables, TABLE_WORDS), x.data, 1
    kept[0] = along[0] = 0
    for axis in range(x.ndim - 1, -1, -1):
        add_axis(kept, 1 if summed >> axis & 1 else x.shape[axis], x.strides[axis])
    while summed:
        axis = innermost(x, summed)
        size, stride, summed = x.shape[axis], x.strides[axis], summed ^ 1 << axis
        source, count = skip(source, min(stride, 0) * (size - 1)), count * size
        add_axis(along, size, abs(stride))
    along[0] = along[0] if count else 0
    columns = axes_in(kept)
    layout = Layout(axes_in(skip(kept, 2)), 1, columns.size, columns.stride, axes_in(along), count)
    return Terms(source, layout, encoded_at(0), encoded_at(0))


@portable
def joined(x: View, first: int, last: int) -> tuple[int, int]:
    """Return the size and stride of axes first to last - 1 as one, or else a size of -1."""
    size, stride = 1, 0
    for axis in range(last - 1, first - 1, -1):
        if size == 1:
            stride = x.strides[axis] if x.shape[axis] > 1 else 0
        elif x.shape[axis] > 1 and x.strides[axis] != size * stride:
            return -1, 0
        size *= x.shape[axis]
    return size, stride
