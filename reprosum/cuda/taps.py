"""Gather with weights: each cell is the exact sum of some rows, each times its weight."""

from typing import NamedTuple

from numba import cuda, types

from reprosum._core.machine import portable
from reprosum._core.summation import wide
from reprosum._core.summation.wide import WORDS
from reprosum.cuda.common import finish, walks
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.common.layout import View
from reprosum.cuda.runtime.elements import read, size_of
from reprosum.cuda.runtime.jit import Address, Kernel
from reprosum.cuda.runtime.mailbox import Post
from reprosum.cuda.runtime.primitives import divide, is_below, load, load_float, thread_number
from reprosum.cuda.scatter.faults import send
from reprosum.cuda.sums import exact
from reprosum.cuda.sums.estimates import absorb_product
from reprosum.cuda.sums.settling import stays_open


class Runs(NamedTuple):
    rows: View
    height: int  # of the rows
    offsets: Address  # these three are int64
    sources: Address
    divisors: Address  # or 0
    weights: Address  # float64, or 0


@portable
def _factors(runs: Runs, tap: int, column: int, post: Post) -> tuple[float, float]:
    source, rows = load(runs.sources + 8 * tap), runs.rows
    if not is_below(source, runs.height):
        send(post, source, runs.height)
        return 0.0, 0.0
    x = read(rows.address + source * rows.first + column * rows.second, rows.code)
    return x, load_float(runs.weights + 8 * tap) if runs.weights else 1.0


@Kernel
def sum_runs(runs: Runs, post: Post, out: Address, size: int, width: int) -> None:
    """A thread writes each output."""
    state, code = cuda.local.array(WORDS, types.int64), runs.rows.code
    if thread_number() >= size:
        return
    (cell, column), value = divide(thread_number(), width), (0.0, 0.0, 0.0)
    start, stop = load(runs.offsets + 8 * cell), load(runs.offsets + 8 * cell + 8)
    divisor = max(load(runs.divisors + 8 * cell), 1) if runs.divisors else 1
    output = finish.Output(out + thread_number() * size_of(code), code, 0, divisor, 1.0)
    for tap in range(start, stop):
        value = absorb_product(value, *_factors(runs, tap, column, post))
    if stays_open(output, value, False):
        exact.clear(state)
        for tap in range(start, stop):
            wide.add_product(state, *_factors(runs, tap, column, post))
            exact.carry_if_due(state, tap + 1)
        finish.write_exact(output, state)


def add_rows(
    rows: DeviceArray,
    offsets: DeviceArray,
    sources: DeviceArray,
    weights: DeviceArray | None,
    divisors: DeviceArray | None,
    out: DeviceArray,
) -> None:
    """Fill out, (cell, column), from the taps between each two offsets. Only rows has strides."""
    view = View(rows.address, walks.code_of(rows.dtype), rows.strides[0], rows.strides[1], 0, 0)
    addresses = (0 if x is None else x.address for x in (offsets, sources, divisors, weights))
    post = out.gpu.post((IndexError, "an index was {}, but its table has {} rows"))
    runs = Runs._make([view, len(rows), *addresses])
    out.gpu.launch(sum_runs, out.size, runs, post, out.address, out.size, out.shape[1])
