"""Where a call runs: a device and a stream, with the caller's allocator and matrix product."""

import ctypes
import os
from abc import ABC, abstractmethod
from typing import Any

from reprosum.cuda.runtime import driver
from reprosum.cuda.runtime.jit import THREADS, Kernel, flatten
from reprosum.cuda.runtime.mailbox import Message, Post
from reprosum.cuda.runtime.recording import Fill, Gemm, Launch, Owner, current

# Enough to fill a multiprocessor a whole number of times, whether it holds 2, 3, 4 or 6 at once.
BLOCKS_A_MULTIPROCESSOR = 12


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
        self.ordinal, self.stream, self.context = ordinal, stream, driver.context_of(ordinal)
        if self.context.mailbox.words[0] and not (current.recording or self.is_capturing()):
            raise_posted_fault(ordinal)

    @property
    def capacity(self) -> int:
        """How many threads fill the device."""
        return self.context.multiprocessors * BLOCKS_A_MULTIPROCESSOR * THREADS

    @abstractmethod
    def reserve(self, size: int) -> tuple[Owner, int]:
        """Return the owner and address of that many bytes, not to be reused off the stream."""

    @abstractmethod
    def export(self, x: Any) -> Any:
        """Return the library's own array for a contiguous one in memory from reserve()."""

    @abstractmethod
    def queue_product(self, product: Gemm, owners: tuple[Owner, Owner, Owner]) -> None:
        """Queue a product. The owners are those of the three matrices, from reserve()."""

    def allocate(self, size: int) -> tuple[Owner, int]:
        owner, address = self.reserve(size)
        if current.recording:
            current.recording.note_allocation(owner, address, size)
        return owner, address

    def multiply(self, product: Gemm, owners: tuple[Owner, Owner, Owner]) -> None:
        if not product.is_integer:
            require_classical_products()
        if current.recording:
            current.recording.note(product)
        else:
            self.queue_product(product, owners)

    def launch(self, kernel: Kernel, threads: int, *arguments: object) -> None:
        """Run at least that many threads, in whole blocks."""
        if not threads:
            return
        blocks, values = -(-threads // THREADS), flatten(arguments, [])
        if current.recording:
            current.recording.note(Launch(kernel, blocks, values))
            return
        function = kernel.loaded_in(self.context)
        words = driver.launch_words(kernel.parameters.pack(*values))
        with self.context:
            driver.launch(self.stream, [(function, blocks, THREADS, ctypes.addressof(words))])

    def sweep(self, kernel: Kernel, count: int, *arguments: object) -> None:
        """Launch a kernel whose threads share out that many elements by own_range()."""
        self.launch(kernel, min(count, self.capacity), *arguments)

    def fill(self, address: int, byte: int, size: int) -> None:
        if current.recording:
            current.recording.note(Fill(address, byte, size))
            return
        with self.context:
            driver.fill(self.stream, address, byte, size)

    def reports_late(self) -> bool:
        return self.may_report_late or (not current.recording and self.is_capturing())

    def note_post(self) -> None:  # noqa: B027
        """Hear that a kernel has been queued which may leave a fault in the mailbox."""

    def post(self, message: Message) -> Post:
        """Return what a kernel needs to leave this fault in the mailbox."""
        if current.recording:
            current.recording.may_post = True
        else:
            self.note_post()
        return Post(self.context.mailbox.address, self.context.mailbox.number_of(message))

    def is_capturing(self) -> bool:
        with self.context:
            return driver.is_capturing(self.stream)

    def require_eager(self, reason: str) -> None:
        """Refuse what neither a plan nor a CUDA graph could repeat."""
        if current.recording:
            current.recording.spoil()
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

    def wait_for_all_streams(self) -> None:
        self.require_eager("this call waits for the GPU")
        with self.context:
            driver.wait_for_all_streams()

    def wait_for(self, other: "Gpu") -> None:
        """Hold our later work until that of another stream of this device, so far, is done."""
        with self.context:
            driver.order(other.stream, self.stream)
