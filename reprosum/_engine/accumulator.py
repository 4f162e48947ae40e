"""Unrounded sums of any shape, real or complex."""

import functools
import math
from typing import Any, Self

import numpy as np

from reprosum._engine import reductions, scatters
from reprosum._engine.backends import backend_of, from_parts
from reprosum._engine.totals import COVERED, MAX_DIVISOR, no_terms
from reprosum._jobs.dtypes import AnyArray, Array, DType, as_pairs, part_dtype
from reprosum._jobs.scatter import BadIndex, TermRange
from reprosum.cpu import backend as cpu

_NOT_FOR_GRAPHS = "gradients are accumulated with help from the host"


def survey_together(arrays: dict[int, AnyArray]) -> dict[int, TermRange]:
    """Find the ranges of those floats that are on a GPU, with one wait for each device."""
    devices: dict[int, dict[int, AnyArray]] = {}
    for key, x in arrays.items():
        if not isinstance(x, np.ndarray):
            x.gpu.require_eager(_NOT_FOR_GRAPHS)
            devices.setdefault(x.gpu.ordinal, {})[key] = as_pairs(x) if x.dtype.kind == "c" else x
    found: dict[int, TermRange] = {}
    for own in devices.values():
        from reprosum.cuda.backend import survey_each  # loads numba-cuda

        found.update(zip(own, survey_each(list(own.values())), strict=True))
    return found


class Change:
    """Brackets each change of some sums, and remembers one that was stopped part way."""

    def __init__(self) -> None:
        self.is_unfinished = False

    def require_finished(self) -> None:
        if self.is_unfinished:
            raise RuntimeError(
                "this accumulator was interrupted while it was adding, so it holds only some of "
                "those terms; start a new one, or open one that you stored"
            )

    def __enter__(self) -> None:
        self.require_finished()
        self.is_unfinished = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.is_unfinished = kind is not None


class Sums:
    """An array of unrounded sums.

    parts has the totals of the real parts and, for complex sums, those of the imaginary ones.
    """

    # The capture of a CUDA graph in which the sums were made, or 0. The host keeps their window and
    # their load, which no replay updates, so they cannot cross into a capture or out of one.
    capture = 0

    def __init__(self, shape: tuple[int, ...], parts: list[Any]) -> None:
        self.shape, self.parts = shape, parts

    @functools.cached_property
    def change(self) -> Change:
        """The bracket round each change.

        It is made on first use, since older pickles of a GradAccumulator lack it.
        """
        return Change()

    @classmethod
    def of_nothing(
        cls, like: AnyArray, shape: tuple[int, ...], is_complex: bool, fold: int
    ) -> Self:
        sums = cls(shape, [no_terms(like, math.prod(shape), fold) for _ in range(1 + is_complex)])
        if not isinstance(like, np.ndarray):
            sums.capture = like.gpu.capture()
        return sums

    def __sizeof__(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def like(self) -> AnyArray:
        """An array on the sums' device."""
        return self.parts[0].words

    def use_gpu(self, gpu: Any) -> None:
        """Queue later work on this handle's stream. It is of the same device.

        An allocator reuses memory as soon as its own stream is done with it, so on another stream
        the sums move to memory of that stream's.
        """
        if gpu.capture() != self.capture:
            raise RuntimeError(
                "this accumulator was made while a CUDA graph was being captured, so only that "
                "capture can use it; take its result there"
                if self.capture
                else "a CUDA graph is being captured, but this accumulator was made before that; "
                "make it inside the capture, where each replay starts it from zero"
            )
        before = self.like.gpu
        is_another = gpu.stream != before.stream
        if is_another:
            gpu.wait_for(before)
        held = [
            (part, name, getattr(part, name, None))
            for part in self.parts
            for name in ("words", "flags")
        ]
        for part, name, array in held:
            if array is not None:
                array.gpu = gpu
                setattr(part, name, array.copy() if is_another else array)
        if is_another:
            before.wait_for(gpu)  # before `held` lets go of the old memory

    def _add(
        self, x: AnyArray, columns: int, index: AnyArray | None, found: TermRange | None = None
    ) -> None:
        values = [x.real, x.imag] if x.dtype.kind == "c" else [x]
        pairs = list(zip(self.parts, values, strict=False))
        if self.capture and not self.parts[0].fold:
            found = COVERED
            for part, y in pairs:
                part.cover_any(y.dtype)
        additions = [part.ready_to_add(y.reshape(-1, columns), index, found) for part, y in pairs]
        with self.change:
            for add in additions:
                add()

    def add(self, x: AnyArray, found: TermRange | None = None) -> None:
        """Add x, whose shape ends with ours. found may come from survey_together()."""
        if x.size:
            self._add(x, math.prod(self.shape), None, found)

    def index_add(self, index: AnyArray, source: AnyArray, name: str, limit: str) -> None:
        """Add each row of the source at the place on our first axis that the index names.

        name and limit describe the index and the size of that axis, for an error.
        """
        if self.capture:
            index.gpu.require_eager("an accumulator's index_add waits to check its index")
        try:
            if source.size:
                self._add(source, math.prod(self.shape[1:]), index)
            elif index.size:
                backend_of(index).survey_terms(None, index, self.shape[0])
        except BadIndex:
            scatters.raise_index_error(name, index, self.shape[0], limit)

    def merge(self, other: "Sums") -> None:
        """Add other sums on our device. Only their first axis may be shorter."""
        pairs = list(zip(self.parts, other.parts, strict=True))
        for part, others in pairs:
            part.make_room_for(others)
        with self.change:
            for part, others in pairs:
                part.merge(others)

    def copy_to(self, like: AnyArray) -> "Sums":
        return Sums(self.shape, [part.copy_to(like) for part in self.parts])

    def result(self, dtype: DType, divisor: int | Array = 1) -> AnyArray:
        if dtype.kind != "c":
            return self.parts[0].result(dtype, divisor).reshape(self.shape)
        real, *imag = (part.result(part_dtype(dtype), divisor) for part in self.parts)
        return from_parts(dtype, real, imag[0] if imag else None).reshape(self.shape)


class BufferedSums:
    """Exact sums to which arrays of their own shape are added one by one.

    On the CPU, narrow floats first go to a float64 a cell, which nearly always holds their sum
    exactly, and moves half the memory that bins would.
    """

    def __init__(self, sums: Sums) -> None:
        self.sums = sums
        self.buffer: Array | None = None

    def __sizeof__(self) -> int:
        return self.sums.__sizeof__() + (0 if self.buffer is None else self.buffer.nbytes)

    def add(self, x: AnyArray, found: TermRange | None = None) -> None:
        if not (isinstance(x, np.ndarray) and x.dtype.kind in "fV" and x.itemsize < 8 and x.size):
            self.sums.add(x, found)
            return
        if self.buffer is None:
            self.buffer = np.zeros(x.size)
        terms = np.ascontiguousarray(x).reshape(-1)
        refused = cpu.add_while_exact(self.buffer, terms)
        if refused is not None:
            self.sums.parts[0].ready_to_add(terms[refused, None], refused)()

    def flushed(self) -> Sums:
        """Move the buffer into the sums, and return them."""
        if self.buffer is not None:
            self.sums.add(self.buffer)
            self.buffer = None
        return self.sums

    def result(self, dtype: DType, divisor: int) -> AnyArray:
        totals = self.sums.parts[0]
        if self.buffer is None or totals.nbytes or divisor > MAX_DIVISOR:
            return self.flushed().result(dtype, divisor)
        out = reductions.reduce(self.buffer, (), dtype, divisor=divisor)
        return out.reshape(self.sums.shape)
