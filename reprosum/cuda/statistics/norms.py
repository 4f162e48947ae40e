"""The Euclidean norms of many arrays at once, as gradient clipping needs."""

from collections.abc import Sequence

from numba import cuda, types

from reprosum._core.machine import portable
from reprosum._core.summation import estimate, moments, wide
from reprosum._core.summation.wide import WORDS
from reprosum.cuda.common import finish, walks
from reprosum.cuda.common.arrays import DeviceArray, empty
from reprosum.cuda.common.layout import KEEP_NAN, Shape, Task, Terms, View
from reprosum.cuda.common.lists import (
    ADDRESSES,
    FIRST_BLOCK,
    SIZE,
    STRETCH,
    Listing,
    listed,
    own_stretch,
    word_of,
)
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.primitives import block_number, quotient, thread_in_block
from reprosum.cuda.runtime.teams import team_max, team_merge
from reprosum.cuda.sums import exact
from reprosum.cuda.sums.estimates import estimate_terms
from reprosum.cuda.sums.settling import stays_open

# One block takes rung 3 of an array, so a larger one should go alone.
MOST_ELEMENTS = 1 << 22


@portable
def _squares(address: int, code: int, count: int) -> Terms:
    first, along = View(address, code, 0, 0, 0, 0), View(0, code, elements.size_of(code), 0, 0, 0)
    return Terms(Shape(count, count, 1, 1), first, along, first, along, KEEP_NAN, 0)


@Kernel
def estimate_stretches(listing: Listing, code: int, states: Address) -> None:
    group, start, stop = own_stretch(listing)
    address, task = (
        word_of(listing, group, ADDRESSES),
        Task(0, 0, start + thread_in_block(), THREADS),
    )
    value = estimate_terms(_squares(address, code, stop), (0, 0, 0, 0), task, address)
    value = team_merge(value, THREADS)
    if thread_in_block() == 0:
        elements.write_estimate(states + 24 * block_number(), value)


@Kernel
def finish_norms(listing: Listing, code: int, states: Address, out: Address) -> None:
    """A block writes each array's norm."""
    state, group, member = cuda.local.array(WORDS, types.int64), block_number(), thread_in_block()
    first, size = word_of(listing, group, FIRST_BLOCK), word_of(listing, group, SIZE)
    value, output = (
        (0.0, 0.0, 0.0),
        finish.Output(out + group * elements.size_of(code), code, 0, 1, 1.0),
    )
    for block in range(first + member, first + quotient(size - 1, STRETCH) + 1, THREADS):
        value = estimate.merge(*value, elements.read_estimate(states + 24 * block))
    root = moments.square_root(*team_merge(value, THREADS))
    if team_max(int(member == 0 and stays_open(output, root, False)), THREADS):
        terms = _squares(word_of(listing, group, ADDRESSES), code, size)
        exact.clear(state)
        exact.add_terms(state, terms, (0, 0, 0, 0), Task(0, 0, member, THREADS), 1.0)
        exact.merge_team(state, THREADS)
        if member == 0:
            bits = wide.square_root(state, 1, 1, elements.format_of(code))
            elements.write_bits(output.address, code, bits)


def norms_of(arrays: Sequence[DeviceArray]) -> DeviceArray:
    """The arrays are contiguous floats of one dtype, and none is empty."""
    (table, listing, threads), code = listed([[x] for x in arrays]), walks.code_of(arrays[0].dtype)
    states = empty(table, (threads // THREADS,), walks.ESTIMATE)
    out = empty(table, (len(arrays),), arrays[0].dtype)
    out.gpu.launch(estimate_stretches, threads, listing, code, states.address)
    out.gpu.launch(finish_norms, len(arrays) * THREADS, listing, code, states.address, out.address)
    return out
