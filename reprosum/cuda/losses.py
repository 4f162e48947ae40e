"""Checks the targets of nll_loss, and picks what it needs of each, in one launch."""

import math
from typing import NamedTuple

from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.runtime.elements import read_bits, size_of, write_bits, write_rounded
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.mailbox import Post
from reprosum.cuda.runtime.primitives import divide, is_below, load, own_range, store, store8
from reprosum.cuda.scatter.faults import send


class Given(NamedTuple):
    targets: Address
    scores: Address  # (sample, class, place), if terms are wanted
    weights: Address  # one a class, or none
    code: int
    classes: int
    places: int
    ignored: int


class Picked(NamedTuple):
    """An element for each target. All are zeros for one that does not count."""

    classes: Address
    counts: Address
    weights: Address
    terms: Address  # the negated scores


@Kernel
def pick_each(post: Post, given: Given, size: int, out: Picked) -> None:
    (start, stop), code, width = own_range(size), given.code, size_of(given.code)
    for i in range(start, stop, THREADS):
        target, term = load(given.targets + 8 * i), 0
        is_counted = is_below(target, given.classes) if target != given.ignored else 0
        if not is_counted and target != given.ignored:
            send(post, target, given.classes)
        store(out.classes + 8 * i, target * is_counted)
        store8(out.counts + i, is_counted)
        if is_counted and given.weights:
            write_bits(
                out.weights + i * width, code, read_bits(given.weights + target * width, code)
            )
        else:
            write_rounded(out.weights + i * width, code, float(is_counted))
        if is_counted and given.scores:
            sample, place = divide(i, given.places)
            at = (sample * given.classes + target) * given.places + place
            term = read_bits(given.scores + at * width, code) ^ -1 << 8 * width - 1
        if given.scores:
            write_bits(out.terms + i * width, code, term)


def pick(
    shape: tuple[int, ...],
    ignored: int,
    given: tuple[DeviceArray, DeviceArray | None, DeviceArray | None],
    outs: tuple[DeviceArray, DeviceArray, DeviceArray, DeviceArray | None],
) -> None:
    """The arrays are contiguous, and come as in Given and Picked. shape is that of one sample."""
    gpu, size = given[0].gpu, given[0].size
    post = gpu.post((IndexError, "a loss's target was {}, which is not one of its {} classes"))
    addresses = [0 if x is None else x.address for x in (*given, *outs)]
    rest = walks.code_of(outs[2].dtype), shape[0], math.prod(shape[1:]), ignored
    gpu.sweep(pick_each, size, post, (*addresses[:3], *rest), size, addresses[3:])
