"""Where a call runs: a device and a stream, with the caller's allocator and float64 product."""

from abc import ABC, abstractmethod
from typing import Any

from reprosum.cuda.runtime import driver
from reprosum.cuda.runtime.jit import THREADS, Kernel

# Enough to fill a multiprocessor a whole number of times, whether it holds 2, 3, 4 or 6 at once.
BLOCKS_A_MULTIPROCESSOR = 12


class Gpu(ABC):
    def __init__(self, ordinal: int, stream: int) -> None:
        self.ordinal, self.stream, self.context = ordinal, stream, driver.context_of(ordinal)
        self.capacity = self.context.multiprocessors * BLOCKS_A_MULTIPROCESSOR * THREADS

    @abstractmethod
    def allocate(self, size: int) -> tuple[Any, int]:
        """Return the owner and address of that many bytes, not to be reused off the stream."""

    @abstractmethod
    def export(self, x: Any) -> Any:
        """Return the library's own array for a contiguous one in memory from allocate()."""

    @abstractmethod
    def multiply(self, left: Any, right: Any, out: Any) -> None:
        """Queue out = left @ right.mT, for the library's own 3-D arrays."""

    def launch(self, kernel: Kernel, threads: int, *arguments: Any) -> None:
        kernel.launch(self.context, self.stream, threads, *arguments)

    def sweep(self, kernel: Kernel, count: int, *arguments: Any) -> None:
        """Launch a kernel whose threads share out that many elements by own_range()."""
        self.launch(kernel, min(count, self.capacity), *arguments)
