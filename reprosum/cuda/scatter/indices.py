"""Checks an index, and tells the engine what it needs to know about the values in one."""

import numpy as np

from reprosum._jobs.scatter import BadIndex, BadOffsets, without_repeats
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.common.layout import AXES
from reprosum.cuda.runtime.gpu import Owner
from reprosum.cuda.scatter import faults, surveys
from reprosum.cuda.scatter.faults import FAULT, Check
from reprosum.cuda.scatter.surveys import REPORT_WORDS

_NO_LIMIT = (1 << 63) - 1


def survey_index(index: DeviceArray, check: Check, is_offsets: bool) -> None:
    index = without_repeats(index) if 0 in index.strides and not is_offsets else index
    index = index if index.ndim <= AXES else index.contiguous()
    arguments = *walks.walk(index), check.cells - 1, is_offsets, check.report
    index.gpu.sweep(surveys.survey_index, index.size, *arguments)


class Guard:
    """The report on one index, whose entries must be below a number of cells."""

    def __init__(self, index: DeviceArray, cells: int, is_offsets: bool = False) -> None:
        self.index, self.cells, self.is_offsets = index, min(cells, _NO_LIMIT), is_offsets
        self._owner, self._report = None, 0

    def cleared(self, size: int) -> tuple[Owner, int]:
        """Reserve scratch of whole words that are zeros. The first shares the report's fill."""
        if self._report:
            return self.index.gpu.scratch(size, is_cleared=True)
        self._owner, start = self.index.gpu.scratch(size + 8 * REPORT_WORDS, is_cleared=True)
        self._report = start + size
        return self._owner, start

    @property
    def report(self) -> int:
        if not self._report:
            self.cleared(0)
        return self._report

    def survey(self) -> None:
        """Check the index in a pass of its own. The kernels that add do so as they go."""
        survey_index(self.index, Check(self.report, self.cells), self.is_offsets)

    def read(self) -> list[int]:
        """Wait for the report."""
        words = np.empty(REPORT_WORDS, np.int64)
        self.index.gpu.read(words.ctypes.data, self.report, words.nbytes)
        return words.tolist()

    def words(self) -> list[int]:
        """Do as read(), but raise BadOffsets or BadIndex."""
        words = self.read()
        if words[surveys.DROP]:
            raise BadOffsets(len(self.index) - words[surveys.DROP])
        if words[FAULT]:
            raise BadIndex
        return words

    def settle(self) -> None:
        """End a call: raise now, or leave a fault for later if the GPU may not be waited for."""
        gpu = self.index.gpu
        if gpu.reports_late():
            text = "an index was {}, but its dimension has size {}"
            if self.is_offsets:
                text = "an offset was {}, but offsets must not decrease or pass {}"
            message = IndexError, f"{text}; that call added nothing"
            faults.defer(gpu, self.report, message, self.cells - self.is_offsets)
        elif gpu.read_word(self.report + 8 * FAULT):
            self.words()


def cells_needed(index: DeviceArray) -> int:
    """Return max(index) + 1, or 0 if there is none. Raises BadIndex for a negative entry."""
    guard = Guard(index, _NO_LIMIT)
    guard.survey()
    return guard.words()[surveys.CELLS]


def first_outside(index: DeviceArray, cells: int) -> int:
    """Return the position, in C order, of the first entry that is out of range."""
    guard = Guard(index, cells)
    guard.survey()
    return index.size - guard.read()[FAULT]


def read_entry(index: DeviceArray, where: tuple[int, ...]) -> int:
    return int(index[where].to_host())
