"""Notes what a call would queue, without queueing it."""

import threading
from typing import Any, NamedTuple, NoReturn

from reprosum.cuda.runtime.jit import Kernel

# A plan holds all of its scratch at once. Calls beyond these limits keep the GPU busy anyway.
MAX_BYTES, MAX_STEPS = 1 << 30, 64

Owner = Any  # the array library's object that keeps an allocation alive


class Unplannable(Exception):
    """The call depends on values, or does something that a plan cannot repeat."""


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    values: list[Any]


class Fill(NamedTuple):
    address: int
    byte: int
    size: int


class Check(NamedTuple):
    """The call fails if this word is not zero."""

    address: int


class Gemm(NamedTuple):
    """out = left @ right.mT, for contiguous (item, line, inner).

    It is in float64, or else from int8 to int32 with every size a multiple of 32.
    """

    left: int
    right: int
    out: int
    items: int
    rows: int
    columns: int
    length: int
    is_integer: bool = False


Step = Launch | Fill | Check | Gemm


class Recording:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.allocations: dict[range, Owner] = {}  # held, so that no address is reused
        self.is_spoiled = self.may_post = False

    def spoil(self) -> NoReturn:
        """Give up: the call gets no plan, even if it catches the exception."""
        self.is_spoiled = True
        raise Unplannable

    def note(self, step: Step) -> None:
        self.steps.append(step)
        if len(self.steps) > MAX_STEPS:
            self.spoil()

    def note_allocation(self, owner: Owner, address: int, size: int) -> None:
        self.allocations.setdefault(range(address, address + size), owner)
        if sum(map(len, self.allocations)) > MAX_BYTES:
            self.spoil()


class _PerThread(threading.local):
    recording: Recording | None = None


current = _PerThread()
