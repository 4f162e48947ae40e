"""What the engine needs to know about the values in an index and its terms, in one read."""

import collections

import numpy as np

from reprosum._jobs.dtypes import Array
from reprosum._jobs.scatter import BadIndex, BadOffsets, TermRange, without_repeats
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty, zeros
from reprosum.cuda.common.layout import AXES, NOTHING, Shape
from reprosum.cuda.scatter import surveys as kernels
from reprosum.cuda.scatter.table_adds import HUB_SLOTS

# A cell is a hub if this many of the samples name it: about one term in a hundred.
HUB_SAMPLES = 3
# Fewer terms than this cannot queue for long.
HUBS_FROM = 2048

_NO_LIMIT = (1 << 63) - 1


def _start(index: DeviceArray, last: int, is_offsets: bool = False) -> DeviceArray:
    report = zeros(index, (kernels.REPORT_WORDS,), np.int64)
    index = index if index.ndim <= AXES else index.contiguous()
    arguments = *walks.walk(index), min(last, _NO_LIMIT), is_offsets, report.address
    index.gpu.sweep(kernels.survey_index, index.size, *arguments)
    return report


def cells_needed(index: DeviceArray) -> int:
    """Return max(index) + 1, or 0 if that is less."""
    return int(_start(without_repeats(index), _NO_LIMIT)[kernels.CELLS].to_host())


def first_outside(index: DeviceArray, cells: int) -> int:
    """Return the position, in C order, of the first entry that is out of range."""
    return int(index.size - _start(index, cells - 1)[kernels.FAULT].to_host())


def read_entry(index: DeviceArray, where: tuple[int, ...]) -> int:
    return int(index[where].to_host())


def _hubs(samples: list[int]) -> Array | None:
    hubs = np.full(HUB_SLOTS, -1, np.int64)
    found = [cell for cell, n in collections.Counter(samples).most_common() if n >= HUB_SAMPLES]
    for cell in reversed(found):
        hubs[cell % HUB_SLOTS] = cell
    return hubs if found else None


def survey(
    index: DeviceArray, cells: int, terms: DeviceArray | None, base: DeviceArray | None
) -> TermRange:
    """Raises BadIndex. The terms and the base are floats."""
    report = _start(without_repeats(index), cells - 1)
    described = [
        (Shape(0, 0, 0, 0), NOTHING)
        if x is None
        else walks.describe(walks.join([x], reorder=True), [x])
        for x in (None if x is None else without_repeats(x) for x in (terms, base))
    ]
    count = max(shape.size for shape, _ in described)
    index.gpu.sweep(kernels.survey_terms, count, *described[0], *described[1], report.address)
    words = report.to_host().tolist()
    if words[kernels.FAULT]:
        raise BadIndex
    return TermRange(
        words[kernels.TOP],
        kernels.FIELDS - words[kernels.BOTTOM_GAP],
        bool(words[kernels.SPECIAL]),
        _hubs(words[kernels.SAMPLE :]) if index.size >= HUBS_FROM else None,
        bool(words[kernels.FRAGILE]),
    )


def covered_rows(indptr: DeviceArray, rows: int) -> range:
    """Raises BadOffsets or BadIndex."""
    words = _start(indptr, rows, is_offsets=True).to_host().tolist()
    if words[kernels.DROP]:
        raise BadOffsets(len(indptr) - words[kernels.DROP])
    if words[kernels.FAULT]:
        raise BadIndex
    return range(words[kernels.SAMPLE], words[kernels.SAMPLE + 1])


def segments_of(indptr: DeviceArray, rows: range) -> DeviceArray:
    index, offsets = empty(indptr, (len(rows),), np.int64), walks.walk(indptr)[1]
    arguments = offsets, len(indptr) - 1, rows.start, len(rows), index.address
    indptr.gpu.sweep(kernels.find_segments, len(rows), *arguments)
    return index


def assign_slots(index: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """Hash the entries along axis 1. Return each one's slot, and each slot's entry plus 1."""
    distinct = without_repeats(index)
    slots, size = empty(index, distinct.shape, np.int64), 2 * distinct.shape[1]
    keys = zeros(index, (distinct.shape[0], size, *distinct.shape[2:]), np.int64)
    described = walks.walk(distinct, slots, keys[:, :1].broadcast_to(slots.shape))
    index.gpu.sweep(kernels.assign_slots, slots.size, *described, keys.strides[1], size)
    return slots.broadcast_to(index.shape), keys
