"""Lists the rows of each cell together. The sums are exact, so any order will do."""

from reprosum.cuda.common.layout import View
from reprosum.cuda.runtime.elements import read_integer
from reprosum.cuda.runtime.gpu import Gpu
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.primitives import advance, load, store, thread_in_block, thread_number
from reprosum.cuda.runtime.teams import team_max, team_scan
from reprosum.cuda.scatter.faults import Check, accepts, has_failed


@Kernel
def count_rows(index: View, check: Check, rows: int, bounds: Address, ranks: Address) -> None:
    """Count each cell's rows in the second of its bounds, and number them within the cell."""
    row = thread_number()
    if row < rows:
        entry = read_integer(index.address + row * index.first, index.code)
        if accepts(check, entry):
            store(ranks + 8 * row, advance(bounds + 16 * entry + 8, 1))


@Kernel
def place_cells(cells: int, bounds: Address) -> None:
    """Turn counts into starts and stops. Blocks take their positions from a word after the last."""
    own = bounds + 16 * thread_number()
    count = load(own + 8) if thread_number() < cells else 0
    before, total = team_scan((0, count), THREADS)
    first = advance(bounds + 16 * cells, total) if thread_in_block() == 0 and total else 0
    start = team_max(first, THREADS) + before
    if count:
        store(own, start)
        store(own + 8, start + count)


@Kernel
def list_rows(
    index: View, check: Check, rows: int, bounds: Address, ranks: Address, order: Address
) -> None:
    row = thread_number()
    if row < rows and not has_failed(check.report):
        entry = read_integer(index.address + row * index.first, index.code)
        store(order + 8 * (load(bounds + 16 * entry) + load(ranks + 8 * row)), row)


def group_rows(
    gpu: Gpu, index: View, check: Check, rows: int, bounds: Address, order: Address
) -> None:
    """Write each cell's start and stop among some positions, and the row at each position.

    bounds has two words of zeros for each cell, and one more. order has two words for each row.
    """
    ranks = order + 8 * rows
    gpu.launch(count_rows, rows, index, check, rows, bounds, ranks)
    gpu.launch(place_cells, check.cells, check.cells, bounds)
    gpu.launch(list_rows, rows, index, check, rows, bounds, ranks, order)
