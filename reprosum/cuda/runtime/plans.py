"""Repeats a recorded call at other addresses, with its launches already packed.

What a call queues depends on shapes, strides, dtypes and options alone, since it reads no value.
"""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from reprosum.cuda.runtime import driver
from reprosum.cuda.runtime.driver import FIRST_PARAMETER, Context
from reprosum.cuda.runtime.gpu import Gpu
from reprosum.cuda.runtime.jit import ADDRESS_CODE, THREADS
from reprosum.cuda.runtime.recording import (
    Check,
    Fill,
    Gemm,
    Launch,
    Recording,
    Unplannable,
    current,
)

CALLS_BEFORE_PLANNING = 1
_MAX_ENTRIES, _ALIGNMENT = 4096, 512
_SCRATCH = -1  # its place among the regions

# A region's number, and an offset into it. The regions are the operands, the results and scratch.
Place = tuple[int, int]


class _Regions:
    """Lays the recorded allocations out as one, with those that start as zeros first."""

    def __init__(self, recording: Recording, outer: Sequence[range]) -> None:
        self.outer = outer
        allocations = [each for each in recording.allocations if each and each not in outer]
        if any(overlap(each, region) for each in allocations for region in outer):
            raise Unplannable
        self.cleared = {Fill(each.start, 0, len(each)) for each in allocations}
        self.cleared &= {step for step in recording.steps if isinstance(step, Fill)}
        self.offsets: dict[range, int] = {}
        self.size = self.zeros = 0
        for allocation in sorted(allocations, key=self._is_cleared, reverse=True):
            self.offsets[allocation] = self.size
            self.size += -(-len(allocation) // _ALIGNMENT) * _ALIGNMENT
            self.zeros = self.size if self._is_cleared(allocation) else self.zeros

    def _is_cleared(self, allocation: range) -> bool:
        return Fill(allocation.start, 0, len(allocation)) in self.cleared

    def find(self, address: int) -> Place | None:
        address = int(address)  # a range is searched for a NumPy integer one member at a time
        for number, region in enumerate(self.outer):
            if address in region:
                return number, address - region.start
        for allocation, offset in self.offsets.items():
            if address in allocation:
                return _SCRATCH, offset + address - allocation.start
        return None

    def place_of(self, address: int) -> Place:
        if (place := self.find(address)) is None:
            raise Unplannable
        return place


def overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


class Plan:
    """A recorded call, ready to be queued at other addresses.

    An allocation that is wholly filled with zeros is so before its first use.
    """

    def __init__(
        self, context: Context, recording: Recording, outer: Sequence[range], numbers: list[float]
    ) -> None:
        regions = _Regions(recording, outer)
        self.scratch, self.zeros, self.may_post = regions.size, regions.zeros, recording.may_post
        self.steps: list[tuple[Any, ...]] = []
        # For each region, the start that is packed now, and (words, position, offset) of its uses.
        self.starts = [0] * (len(outer) + 1)
        self.uses: list[list[tuple[Any, int, int]]] = [[] for _ in self.starts]
        self.numbers: list[tuple[Any, int, int]] = []  # words as floats, position, which number
        self.check: Place | None = None
        self.lock = threading.Lock()  # the words are shared, and a launch lets other threads run
        for step in recording.steps:
            if self.check is not None:
                raise Unplannable
            if isinstance(step, Launch):
                self._add_launch(context, step, regions, numbers)
            elif isinstance(step, Check):
                self.check = regions.place_of(step.address)
            elif isinstance(step, Gemm):
                self.steps.append((Gemm, step, [regions.place_of(at)[1] for at in step[:3]]))
            elif step not in regions.cleared:
                self.steps.append((Fill, step, regions.place_of(step.address)))
        if len({which for _, _, which in self.numbers}) < len(numbers):
            raise Unplannable  # the call did arithmetic on a number

    def _add_launch(
        self, context: Context, step: Launch, regions: _Regions, numbers: list[float]
    ) -> None:
        parameters = step.kernel.parameters
        words = driver.launch_words(parameters.pack(*step.values))
        raw = memoryview(words).cast("B")
        described = zip(parameters.format, step.values, strict=True)
        for at, (code, value) in enumerate(described, FIRST_PARAMETER):
            if code == ADDRESS_CODE and value:
                region, offset = regions.place_of(value)
                self.uses[region].append((raw.cast("Q"), at, offset))
            elif code == "d" and value in numbers:
                self.numbers.append((raw.cast("d"), at, numbers.index(value)))
            elif code == "q" and regions.find(value) is not None:
                raise Unplannable  # it may be an address that lacks the annotation
        launch = step.kernel.loaded_in(context), step.blocks, THREADS, ctypes.addressof(words)
        if not self.steps or self.steps[-1][0] is not Launch:
            self.steps.append((Launch, [], []))
        self.steps[-1][1].append(launch)
        self.steps[-1][2].append(words)  # to keep them alive

    def _move_to(self, starts: list[int]) -> None:
        for region, start in enumerate(starts):
            if start != self.starts[region]:
                self.starts[region] = 0  # in case of an interrupt
                for words, at, offset in self.uses[region]:
                    words[at] = start + offset
                self.starts[region] = start

    def run(self, gpu: Gpu, starts: list[int], numbers: Sequence[float]) -> bool:
        """Queue the call, given where its operands and results start. Say whether it is done.

        If it is not, no operand has changed, and the ordinary route knows what to do.
        """
        owner, scratch = gpu.reserve(self.scratch) if self.scratch else (None, 0)
        stream = gpu.stream
        starts.append(scratch)
        if self.may_post:
            gpu.note_post()
        with gpu.context:
            if self.check and driver.is_capturing(stream):
                return False
            if self.zeros:
                driver.fill(stream, scratch, 0, self.zeros)
            with self.lock:
                if starts != self.starts:
                    self._move_to(starts)
                for words, at, which in self.numbers:
                    words[at] = numbers[which]
                for kind, step, place in self.steps:
                    if kind is Launch:
                        driver.launch(stream, step)
                    elif kind is Fill:
                        driver.fill(stream, starts[place[0]] + place[1], step.byte, step.size)
                    else:
                        moved = Gemm._make([*(scratch + at for at in place), *step[3:]])
                        gpu.multiply(moved, (owner, owner, owner))
            if self.check:
                return not driver.read_word(stream, starts[self.check[0]] + self.check[1])
        return True


@functools.cache
def placeholder(number: int) -> float:
    """Return what stands for a call's number while it is recorded. No constant of ours is one."""
    return float(struct.unpack("d", struct.pack("Q", 0x3FF5_EED0_0DD5_1DE0 + number))[0])


def record(
    gpu: Gpu, call: Callable[[], Sequence[range]], operands: Sequence[range], numbers: int
) -> Plan | None:
    """Return a call's plan, or None if it can have none.

    Nothing is queued. The operands lie apart, and the call returns where its results lie.
    """
    recording = current.recording = Recording()
    # Whatever it raises, the ordinary route raises too if that is the caller's fault.
    with contextlib.suppress(Exception):
        try:
            results = call()
        finally:
            current.recording = None
        if not (recording.is_spoiled or any(overlap(x, y) for x in results for y in operands)):
            given = [placeholder(number) for number in range(numbers)]
            return Plan(gpu.context, recording, [*operands, *results], given)
    return None


def known(gpu: Gpu, signature: object, prepare: Callable[..., Any], *arguments: object) -> Any:
    """Return prepare(gpu, *arguments), remembered, if this signature is not new; or else None."""
    entries, signature = gpu.context.plans, (signature, gpu.may_report_late)
    try:
        entry = entries.get(signature, 0)
    except TypeError:  # an option is unhashable
        return None
    if type(entry) is not int:
        return entry
    if len(entries) >= _MAX_ENTRIES:
        entries.clear()
    if entry < CALLS_BEFORE_PLANNING:
        entries[signature] = entry + 1
        return None
    entry = entries[signature] = prepare(gpu, *arguments)
    return entry
