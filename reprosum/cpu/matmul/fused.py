"""An attempt at level 0 in one kernel, which packs, multiplies and proves while all is in cache."""

from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum.cpu.matmul import zeros
from reprosum.cpu.matmul.attempt import Array, Attempt, Product, Region, Shapes, carve, pitch_of
from reprosum.cpu.matmul.gemm import CACHED_ROWS, DEPTH, STRIP_ROWS, Rows, add_product
from reprosum.cpu.matmul.packing import pack_panels, padded
from reprosum.cpu.matmul.plain_proof import Entries, Sums, prove_plainly
from reprosum.cpu.matmul.slicing import Lines, pack, stretch_of, sum_of_squares
from reprosum.cpu.runtime import inexact
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, invoke, skip, stack_words

# Rows are multiplied and proved this many at a time, if the panels must be packed again for each.
TILE_ROWS = 5 * CACHED_ROWS


class _Steps(NamedTuple):
    """The addresses of kernels, and zeros.COST."""

    pack: int
    pack_panels: int
    add_sparse_product: int
    prove_plainly: int
    sparse_cost: int


class _Scratch(NamedTuple):
    lines: Rows
    panels: Floats
    sums: Floats
    row_squares: Floats  # of all items
    column_squares: Floats


@portable
def _tile_rows(length: int) -> int:
    return TILE_ROWS if length > DEPTH else CACHED_ROWS


@portable
def _add_dense(
    packed: Rows, panels: Floats, sums: Sums, row: int, count: int, depth: int, is_first: bool
) -> None:
    """Add the product of some packed lines to the sums from that row on."""
    for i in range(count):
        sums.row_squares[row + i] += sum_of_squares(skip(packed.first, i * packed.pitch), depth)
    region = skip(sums.values, row * sums.pitch)
    inexact.watch()
    add_product(region, packed, panels, count, sums.pitch, depth, is_first, True)
    for i in range(row, row if inexact.was_exact(region) else row + count):
        sums.roundings[i] = max(sums.roundings[i], depth) + (not is_first)


@kernel()
def multiply_plainly(
    left: Lines, right: Lines, items: int, steps: _Steps, entries: Entries, scratch: _Scratch
) -> int:
    """Return how many entries are open."""
    roundings, packed, panels = as_floats(stack_words(TILE_ROWS)), scratch.lines, scratch.panels
    length, width, left_open = left.length, padded(right.rows), 0
    for item in range(items):
        theirs = skip(scratch.column_squares, item * width)
        for top in range(0, left.rows, _tile_rows(length)):
            rows, is_exact = min(_tile_rows(length), left.rows - top), True
            ours = skip(scratch.row_squares, item * left.rows + top)
            sums = Sums(scratch.sums, width, roundings, ours, theirs)
            for i in range(rows):
                ours[i] = roundings[i] = 0.0
            needs_panels = top == 0 or length > DEPTH
            for i in range(width if needs_panels else 0):
                theirs[i] = 0.0
            for start in range(0, length, DEPTH):
                depth = min(DEPTH, length - start)
                if needs_panels:
                    invoke(
                        steps.pack_panels, (stretch_of(right, start, depth), item, panels, theirs)
                    )
                lines = stretch_of(left, start, depth)
                arguments = lines, item, top, rows, panels, sums, steps.sparse_cost, start == 0
                verdict = invoke(steps.add_sparse_product, arguments)
                is_exact &= verdict == zeros.EXACT
                for row in range(0, rows if verdict == zeros.DECLINED else 0, CACHED_ROWS):
                    count = min(CACHED_ROWS, rows - row)
                    invoke(steps.pack, (lines, item, top + row, count, packed.first, packed.pitch))
                    _add_dense(packed, panels, sums, row, count, depth, start == 0)
            for i in range(rows if is_exact else 0):
                roundings[i] = 0.0
            left_open += invoke(steps.prove_plainly, (entries, item, top, rows, sums))
    return left_open


def scratch_shapes(sizes: tuple[int, int, int], length: int) -> Shapes:
    """Return the shapes of the fields of _Scratch."""
    (items, rows, columns), depth = sizes, min(length, DEPTH)
    return [
        (min(rows, CACHED_ROWS), pitch_of(depth)),
        (padded(columns), depth),
        (min(rows, _tile_rows(length)) + STRIP_ROWS, padded(columns)),
        (items, rows),
        (items, padded(columns)),
    ]


class FusedAttempt(Attempt):
    def __init__(self, product: Product, region: Region, memory: Array) -> None:
        super().__init__(product, region)
        sizes = len(region.items), len(region.rows), len(region.columns)
        lines, *others = carve(memory, scratch_shapes(sizes, self.length))
        scratch = _Scratch(Rows(lines, lines.shape[1]), *others)
        source, result, factor = product.encodings
        sparse, prove = zeros.add_sparse_product[source], prove_plainly[result]
        addresses = (each.address for each in (pack[source], pack_panels[factor], sparse, prove))
        steps = _Steps._make([*addresses, zeros.COST])
        arguments = *self.operands(), sizes[0], steps, self.entries, scratch
        self.left_open = self.run(multiply_plainly[()], [arguments], self.size)
