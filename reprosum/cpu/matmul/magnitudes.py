"""Level 0 with a closer bound: a second product adds up the magnitudes of each entry's terms.

That is far below the product of the lines' norms when their large elements do not meet.
"""

from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum.cpu.matmul.attempt import Array, Attempt, Product, Region, Shapes, carve, pitch_of
from reprosum.cpu.matmul.gemm import CACHED_ROWS, DEPTH, STRIP_ROWS, Rows, add_product, roundings
from reprosum.cpu.matmul.packing import pack_panels, padded
from reprosum.cpu.matmul.plain_proof import Entries, Sums, prove_plainly
from reprosum.cpu.matmul.slicing import Lines, pack, stretch_of
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, invoke, skip, stack_words

_TILE_ROWS = 2 * CACHED_ROWS


class _Steps(NamedTuple):
    """The addresses of kernels."""

    pack: int
    pack_panels: int
    prove_plainly: int


class _Scratch(NamedTuple):
    lines: Rows
    panels: Floats
    sums: Floats
    magnitudes: Floats
    unused_squares: Floats


@portable
def _drop_signs(values: Floats, count: int) -> None:
    for i in range(count):
        values[i] = abs(values[i])


@kernel()
def multiply_twice(
    left: Lines, right: Lines, items: int, steps: _Steps, entries: Entries, scratch: _Scratch
) -> int:
    """Return how many entries are open."""
    (packed, panels, sums, magnitudes, unused), width = scratch, padded(right.rows)
    facts, left_open = as_floats(stack_words(2)), 0
    facts[0], facts[1] = roundings(left.length), 1.0
    for item in range(items):
        for top in range(0, left.rows, _TILE_ROWS):
            rows = min(_TILE_ROWS, left.rows - top)
            for i in range(width):
                unused[i] = 0.0
            for start in range(0, left.length, DEPTH):
                depth = min(DEPTH, left.length - start)
                invoke(steps.pack_panels, (stretch_of(right, start, depth), item, panels, unused))
                lines = stretch_of(left, start, depth)
                invoke(steps.pack, (lines, item, top, rows, packed.first, packed.pitch))
                for out in sums, magnitudes:
                    add_product(out, packed, panels, rows, width, depth, start == 0, True)
                    _drop_signs(packed.first, rows * packed.pitch)
                    _drop_signs(panels, width * depth)
            for row in range(rows):  # as a row of norm 1, whose columns' norms are the magnitudes
                sizes = skip(magnitudes, row * width)
                for i in range(width):
                    sizes[i] *= sizes[i]
                own = Sums(skip(sums, row * width), width, facts, skip(facts, 1), sizes)
                left_open += invoke(steps.prove_plainly, (entries, item, top + row, 1, own))
    return left_open


def scratch_shapes(sizes: tuple[int, int, int], length: int) -> Shapes:
    """Return the shapes of the fields of _Scratch."""
    rows, width, depth = min(sizes[1], _TILE_ROWS), padded(sizes[2]), min(length, DEPTH)
    return [(rows, pitch_of(depth)), (width, depth), *[(rows + STRIP_ROWS, width)] * 2, (width,)]


class MagnitudeAttempt(Attempt):
    def __init__(self, product: Product, region: Region, memory: Array) -> None:
        super().__init__(product, region)
        sizes = len(region.items), len(region.rows), len(region.columns)
        lines, *others = carve(memory, scratch_shapes(sizes, self.length))
        source, result, factor = product.encodings
        kernels = pack[source], pack_panels[factor], prove_plainly[result]
        steps = _Steps(*(each.address for each in kernels))
        scratch = _Scratch(Rows(lines, lines.shape[1]), *others)
        arguments = *self.operands(), sizes[0], steps, self.entries, scratch
        self.left_open = self.run(multiply_twice[()], [arguments], self.size)
