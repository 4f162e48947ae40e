"""How kernels report a bad index, and how the host hears of it.

Every kernel that writes a result comes after those that read the index, and looks at the report.
"""

from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum.cuda.runtime.gpu import Gpu
from reprosum.cuda.runtime.jit import Address, Kernel
from reprosum.cuda.runtime.mailbox import Message, Post
from reprosum.cuda.runtime.primitives import is_below, load, store, thread_number

# The first words of a report, which start as zeros. VALUE is any one of the bad entries.
FAULT, VALUE = range(2)


class Check(NamedTuple):
    report: Address
    cells: int


@portable
def accepts(check: Check, entry: int) -> bool:
    """Say whether an entry is in range, and report it if not."""
    if is_below(entry, check.cells):
        return True
    store(check.report + 8 * FAULT, 1)
    store(check.report + 8 * VALUE, entry)
    return False


@portable
def has_failed(report: int) -> bool:
    return report != 0 and load(report + 8 * FAULT) != 0


@portable
def send(post: Post, value: int, limit: int) -> None:
    store(post.mailbox + 8, value)
    store(post.mailbox + 16, limit)
    store(post.mailbox, post.message)


@Kernel
def post_fault(check: Check, post: Post) -> None:
    if thread_number() == 0 and has_failed(check.report):
        send(post, load(check.report + 8 * VALUE), check.cells)


def defer(gpu: Gpu, report: int, message: Message, limit: int = 0) -> None:
    """Have any fault in this report left in the mailbox, for a later call to raise."""
    gpu.launch(post_fault, 1, Check(report, limit), gpu.post(message))
