"""An attempt at level 0 in one kernel, which packs, multiplies and proves while all is in cache."""

from reprosum._core.machine import portable
from reprosum.cpu.matmul import zeros
from reprosum.cpu.matmul.gemm import CACHED_ROWS, DEPTH, STRIP_ROWS, Strip, add_product
from reprosum.cpu.matmul.packing import pack_panels, padded
from reprosum.cpu.matmul.plain_proof import Sums, prove_by_norms
from reprosum.cpu.matmul.product import Product, pitch_of, stretch_of
from reprosum.cpu.matmul.slicing import pack, sum_of_squares
from reprosum.cpu.runtime import inexact
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, skip, stack_words
from reprosum.cpu.runtime.room import release, scratch, whole_lines
from reprosum.cpu.runtime.words import invoke

# Rows are multiplied and proved this many at a time, if the panels must be packed again for each.
TILE_ROWS = 5 * CACHED_ROWS


@portable
def _add_dense(
    packed: Strip, panels: Floats, sums: Sums, row: int, count: int, depth: int, is_first: bool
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
def multiply_fused(product: Product) -> int:
    """Write each entry or mark it open, and return how many are open."""
    room, left, right, entries, items, (source, result, factor, _), _, _ = product
    length, width, left_open = left.length, padded(right.rows), 0
    tile_rows, most = TILE_ROWS if length > DEPTH else CACHED_ROWS, min(length, DEPTH)
    lines = whole_lines(min(left.rows, CACHED_ROWS) * pitch_of(most))
    memory = scratch(room, lines + width * (1 + most + min(left.rows, tile_rows) + STRIP_ROWS))
    packed, theirs = Strip(as_floats(memory), pitch_of(most)), skip(as_floats(memory), lines)
    panels, ours = skip(theirs, width), as_floats(stack_words(TILE_ROWS))
    sums = Sums(skip(panels, width * most), width, as_floats(stack_words(TILE_ROWS)), ours, theirs)
    packer, panel_packer = find(pack, source, 0), find(pack_panels, factor, 0)
    add_sparse, prove = find(zeros.add_sparse_product, source, 0), find(prove_by_norms, result, 0)
    for item in range(items):
        for top in range(0, left.rows, tile_rows):
            rows, is_exact = min(tile_rows, left.rows - top), True
            for i in range(rows):
                ours[i] = sums.roundings[i] = 0.0
            needs_panels = top == 0 or length > DEPTH
            for i in range(width if needs_panels else 0):
                theirs[i] = 0.0
            for start in range(0, length, DEPTH):
                depth = min(DEPTH, length - start)
                if needs_panels:
                    invoke(panel_packer, (stretch_of(right, start, depth), item, panels, theirs))
                part = stretch_of(left, start, depth)
                verdict = invoke(add_sparse, (part, item, top, rows, panels, sums, start == 0))
                is_exact &= verdict == zeros.EXACT
                for row in range(0, rows if verdict == zeros.DECLINED else 0, CACHED_ROWS):
                    count = min(CACHED_ROWS, rows - row)
                    invoke(packer, (part, item, top + row, count, packed))
                    _add_dense(packed, panels, sums, row, count, depth, start == 0)
            for i in range(rows if is_exact else 0):
                sums.roundings[i] = 0.0
            left_open += invoke(prove, (entries, item, top, rows, sums))
    release(room, memory)
    return left_open
