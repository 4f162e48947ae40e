"""Level 0 with a closer bound: a second product adds up the magnitudes of each entry's terms.

That is far below the product of the lines' norms when their large elements do not meet.
"""

from reprosum._core.machine import portable
from reprosum.cpu.matmul.gemm import CACHED_ROWS, DEPTH, STRIP_ROWS, Strip, add_product, roundings
from reprosum.cpu.matmul.packing import pack_panels, padded
from reprosum.cpu.matmul.plain_proof import Sums, prove_by_norms
from reprosum.cpu.matmul.product import Product, pitch_of, stretch_of
from reprosum.cpu.matmul.slicing import pack
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, skip, stack_words
from reprosum.cpu.runtime.room import release, scratch
from reprosum.cpu.runtime.words import invoke

_TILE_ROWS = 2 * CACHED_ROWS


@portable
def _drop_signs(values: Floats, count: int) -> None:
    for i in range(count):
        values[i] = abs(values[i])


@kernel()
def multiply_twice(product: Product) -> int:
    """Write each entry or mark it open, and return how many are open."""
    room, left, right, entries, items, (source, result, factor, _), _, _ = product
    height, width, most = min(left.rows, _TILE_ROWS), padded(right.rows), min(left.length, DEPTH)
    plane = (height + STRIP_ROWS) * width
    memory = scratch(room, 2 * plane + width * (1 + most) + height * pitch_of(most))
    sums, magnitudes = as_floats(memory), skip(as_floats(memory), plane)
    unused, panels = skip(magnitudes, plane), skip(magnitudes, plane + width)
    packed, prove = (
        Strip(skip(panels, width * most), pitch_of(most)),
        find(prove_by_norms, result, 0),
    )
    packer, panel_packer = find(pack, source, 0), find(pack_panels, factor, 0)
    facts, left_open = as_floats(stack_words(2)), 0
    facts[0], facts[1] = roundings(left.length), 1.0
    for item in range(items):
        for top in range(0, left.rows, _TILE_ROWS):
            rows = min(_TILE_ROWS, left.rows - top)
            for i in range(width):
                unused[i] = 0.0
            for start in range(0, left.length, DEPTH):
                depth = min(DEPTH, left.length - start)
                invoke(panel_packer, (stretch_of(right, start, depth), item, panels, unused))
                lines = stretch_of(left, start, depth)
                invoke(packer, (lines, item, top, rows, packed.first, packed.pitch))
                for out in sums, magnitudes:
                    add_product(out, packed, panels, rows, width, depth, start == 0, True)
                    _drop_signs(packed.first, rows * packed.pitch)
                    _drop_signs(panels, width * depth)
            for row in range(rows):  # as a row of norm 1, whose columns' norms are the magnitudes
                sizes = skip(magnitudes, row * width)
                for i in range(width):
                    sizes[i] *= sizes[i]
                own = Sums(skip(sums, row * width), width, facts, skip(facts, 1), sizes)
                left_open += invoke(prove, (entries, item, top + row, 1, own))
    release(room, memory)
    return left_open
