"""Checks a loss's targets in one launch."""

from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.mailbox import Post
from reprosum.cuda.runtime.primitives import is_below, load, own_range, store, store8
from reprosum.cuda.scatter.faults import send


@Kernel
def check_each(
    post: Post, targets: Address, size: int, count: int, ignored: int, out: Address, counts: Address
) -> None:
    start, stop = own_range(size)
    for i in range(start, stop, THREADS):
        target = load(targets + 8 * i)
        is_counted = is_below(target, count) if target != ignored else 0
        if not is_counted and target != ignored:
            send(post, target, count)
        store(out + 8 * i, target * is_counted)
        store8(counts + i, is_counted)


def check_targets(
    targets: DeviceArray, count: int, ignored: int, out: DeviceArray, counts: DeviceArray
) -> None:
    """Write each target's class, or 0 if it does not count, and whether it does."""
    gpu, text = targets.gpu, "a loss's target was {}, which is not one of its {} classes"
    given = targets.address, targets.size, count, ignored, out.address, counts.address
    gpu.sweep(check_each, targets.size, gpu.post((IndexError, text)), *given)
