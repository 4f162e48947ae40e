"""Where a call runs: a device and a stream, with the caller's allocator and matrix product."""

import os
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from reprosum._jobs.dtypes import AnyArray, DType
from reprosum.cuda.runtime import driver
from reprosum.cuda.runtime.jit import THREADS, Kernel
from reprosum.cuda.runtime.mailbox import Message, Post

Owner = Any  # the array library's object that keeps an allocation alive

# Enough to fill a multiprocessor a whole number of times, whether it holds 2, 3, 4 or 6 at once.
BLOCKS_A_MULTIPROCESSOR = 12
_BYTE = np.dtype(np.uint8)


def require_classical_products() -> None:
    """Refuse an emulating cuBLAS: our bounds assume that it multiplies and adds in float64."""
    if os.environ.get("CUBLAS_EMULATE_DOUBLE_PRECISION", "0") not in ("", "0"):
        raise RuntimeError(
            "CUBLAS_EMULATE_DOUBLE_PRECISION lets cuBLAS compute float64 products with fewer bits, "
            "so reprosum cannot prove its results; unset it before the program starts"
        )


def raise_posted_fault(ordinal: int) -> None:
    """Raise the fault that a kernel has left in the mailbox. It waits only if there is one."""
    context = driver.context_of(ordinal)
    if context.mailbox.words[0]:
        with context:
            driver.wait_for_all_streams()  # or the message could be half written
        if fault := context.mailbox.take():
            raise fault


def wait_for_faults(ordinal: int) -> None:
    with driver.context_of(ordinal):
        driver.wait_for_all_streams()
    raise_posted_fault(ordinal)


class Gpu(ABC):
    """A device and a stream. Each array library subclasses it.

    Making one raises the fault that a kernel has left in the mailbox, if there is one.
    """

    # Whether the caller will look in the mailbox, so that a check need not wait.
    may_report_late = False

    def __init__(self, ordinal: int, stream: int) -> None:
        self.ordinal, self.stream = ordinal, stream
        self.context = context = driver.context_of(ordinal)
        # How many threads fill the device.
        self.capacity = context.multiprocessors * BLOCKS_A_MULTIPROCESSOR * THREADS
        if context.mailbox.words[0] and not self.is_capturing():
            raise_posted_fault(ordinal)

    @abstractmethod
    def reserve(self, shape: tuple[int, ...], dtype: DType) -> tuple[Owner, int]:
        """Return the owner and address of a contiguous array, not to be reused off the stream."""

    @abstractmethod
    def export(self, x: AnyArray) -> Any:
        """Return the library's own array for a contiguous one in memory from reserve()."""

    @abstractmethod
    def multiply(self, left: AnyArray, right: AnyArray, out: AnyArray) -> None:
        """Queue out = left @ right.mT, for contiguous (item, line, inner) from reserve().

        It is in float64, or else from int8 to int32 with every size a multiple of 32.
        """

    def scratch(self, size: int, is_cleared: bool = False) -> tuple[Owner, int]:
        """Reserve that many bytes. Keep the owner until the last launch that uses them."""
        owner, address = self.reserve((size,), _BYTE)
        if is_cleared and size:
            self.fill(address, 0, size)
        return owner, address

    def launch(self, kernel: Kernel, threads: int, *arguments: object) -> None:
        """Run at least that many threads, in whole blocks."""
        if threads:
            function, blocks = kernel.loaded_in(self.context), -(-threads // THREADS)
            with self.context:
                driver.launch(self.stream, function, blocks, THREADS, kernel.pack, arguments)

    def sweep(self, kernel: Kernel, count: int, *arguments: object) -> None:
        """Launch a kernel whose threads share out that many elements by own_range()."""
        self.launch(kernel, min(count, self.capacity), *arguments)

    def fill(self, address: int, byte: int, size: int) -> None:
        with self.context:
            driver.fill(self.stream, address, byte, size)

    def reports_late(self) -> bool:
        return self.may_report_late or self.is_capturing()

    def note_post(self) -> None:  # noqa: B027
        """Hear that a kernel has been queued which may leave a fault in the mailbox."""

    def post(self, message: Message) -> Post:
        """Return what a kernel needs to leave this fault in the mailbox."""
        self.note_post()
        return Post(self.context.mailbox.address, self.context.mailbox.number_of(message))

    def is_capturing(self) -> bool:
        with self.context:
            return driver.is_capturing(self.stream)

    def capture(self) -> int:
        with self.context:
            return driver.capture_of(self.stream)

    def require_eager(self, reason: str) -> None:
        """Refuse what a CUDA graph could not repeat."""
        if self.is_capturing():
            raise RuntimeError(f"a CUDA graph is being captured, but {reason}")

    def write(self, address: int, host: int, size: int) -> None:
        self.require_eager("this call copies from the host; put its index on the GPU first")
        with self.context:
            driver.write(self.stream, address, host, size)

    def read(self, host: int, address: int, size: int) -> None:
        self.require_eager(
            "this call needs a value from the GPU, as a scatter does that is given no dim_size"
        )
        with self.context:
            driver.read(self.stream, host, address, size)

    def read_word(self, address: int) -> int:
        """Wait for the stream, which is not being captured, and return an int64."""
        with self.context:
            return driver.read_word(self.stream, address)

    def wait_for_all_streams(self) -> None:
        self.require_eager("this call waits for the GPU")
        with self.context:
            driver.wait_for_all_streams()

    def wait_for(self, other: "Gpu") -> None:
        """Hold our later work until that of another stream of this device, so far, is done."""
        with self.context:
            driver.order(other.stream, self.stream)
