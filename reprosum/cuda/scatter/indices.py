"""Checks an index, and tells the engine what it needs to know about the values in one."""

import numpy as np

from reprosum._jobs.scatter import BadIndex, BadOffsets, without_repeats
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, zeros
from reprosum.cuda.common.layout import AXES
from reprosum.cuda.runtime import recording
from reprosum.cuda.scatter import faults, surveys
from reprosum.cuda.scatter.faults import FAULT, Check

_NO_LIMIT = (1 << 63) - 1


def survey_index(index: DeviceArray, check: Check, is_offsets: bool) -> None:
    index = index if is_offsets else without_repeats(index)
    index = index if index.ndim <= AXES else index.contiguous()
    arguments = *walks.walk(index), check.cells - 1, is_offsets, check.report
    index.gpu.sweep(surveys.survey_index, index.size, *arguments)


class Guard:
    """The report on one index, whose entries must be below a number of cells."""

    def __init__(self, index: DeviceArray, cells: int, is_offsets: bool = False) -> None:
        self.index, self.is_offsets = index, is_offsets
        self.report = zeros(index, (surveys.REPORT_WORDS,), np.int64)
        self.check = Check(self.report.address, min(cells, _NO_LIMIT))

    def survey(self) -> None:
        """Check the index in a pass of its own. The kernels that add do so as they go."""
        survey_index(self.index, self.check, self.is_offsets)

    def words(self) -> list[int]:
        """Wait for the report. Raises BadOffsets or BadIndex."""
        words: list[int] = self.report.to_host().tolist()
        if words[surveys.DROP]:
            raise BadOffsets(len(self.index) - words[surveys.DROP])
        if words[FAULT]:
            raise BadIndex
        return words

    def settle(self) -> None:
        """End a call: raise now, or leave a fault for later if the GPU may not be waited for."""
        gpu, cells = self.index.gpu, self.check.cells
        if gpu.reports_late():
            text = "an index was {}, but its dimension has size {}"
            if self.is_offsets:
                text = "an offset was {}, but offsets must not decrease or pass {}"
            message = IndexError, f"{text}; that call added nothing"
            faults.defer(gpu, self.check.report, message, cells - self.is_offsets)
        elif recording.current.recording:
            recording.current.recording.note(recording.Check(self.check.report + 8 * FAULT))
        else:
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
    return int(index.size - guard.report[FAULT].to_host())


def read_entry(index: DeviceArray, where: tuple[int, ...]) -> int:
    return int(index[where].to_host())
