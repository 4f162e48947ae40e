"""The ladder of a matrix product: tiles it, and picks how many slices each tile needs."""

from collections.abc import Iterator

import numpy as np

from reprosum._core.formats import FLOAT32
from reprosum._core.slices import MAX_LENGTH
from reprosum._engine.dtypes import Array
from reprosum._engine.host.axes import coalesce
from reprosum._engine.host.ladder import RESOLVE_SHARE, make_target, open_outputs
from reprosum._engine.tiling import halved, tiles
from reprosum.cpu import pool, schedule
from reprosum.cpu.gemm import Attempt, Block, Matrices, Product, scratch_words
from reprosum.cpu.layout import Target, make_axes
from reprosum.cpu.passes import Encodings

# Matrices with no more products than this each are multiplied without BLAS.
SMALL = 1 << 19
# Words of scratch for a tile of large matrices, and for each thread's group of small ones.
TILE_WORDS = 12 << 20
GROUP_WORDS = 1 << 19
CACHED_WORDS = 1 << 20
# Lines longer than this are cut into panels before a tile's sides are cut.
MIN_PANEL = 4096
MAX_LEVEL = 6
# Beyond this length, one slice leaves so many float64 entries open that two are quicker.
_ONE_SLICE_LENGTH = 1280
# An entry costs about 8 times as much in a direct estimate as in a float64 product. Above this
# share of open entries, a few more products are cheaper.
RETRY_SHARE = 0.35
_SAMPLE_LINES = 16


def _matrices(lines: Array) -> Matrices:
    return Matrices(
        lines, make_axes(coalesce(list(zip(lines.shape[:-2], lines.strides, strict=False))))
    )


def _first_level(encodings: Encodings, length: int) -> int:
    if encodings.result.precision > FLOAT32.precision:
        return 1 if length <= _ONE_SLICE_LENGTH else 2
    return 0 if encodings.stay_in_range else 1


def _tile_sizes(product: Product, block: Block, level: int) -> tuple[tuple[int, int, int], int]:
    """Return a tile's items, rows and columns, and the length of a panel."""
    items, rows, columns = map(len, block)
    panel = min(product.left.array.shape[-1], MAX_LENGTH)
    while 2 * panel > MIN_PANEL and 16 * max(rows, columns) < panel:
        panel = halved(panel)  # a small result is cheap to carry, and short panels stay in cache
    budget = min(GROUP_WORDS, TILE_WORDS // pool.get_threads()) if product.is_small else TILE_WORDS
    # Repacking the short side of a long, thin tile costs less than leaving the cache.
    while scratch_words(product, level, (1, rows, columns), panel) > CACHED_WORDS:
        if rows >= 8 * columns:
            rows = halved(rows)
        elif columns >= 8 * rows:
            columns = halved(columns)
        else:
            break
    while (words := scratch_words(product, level, (1, rows, columns), panel)) > budget:
        if panel > MIN_PANEL:
            panel = halved(panel)
        elif rows >= max(columns, 2):
            rows = halved(rows)
        elif columns > 1:
            columns = halved(columns)
        else:
            break
    return (min(max(budget // words, 1), items), rows, columns), panel


def _tiles(block: Block, sizes: tuple[int, int, int]) -> Iterator[Block]:
    for tile in tiles([len(part) for part in block], sizes):
        yield Block(*(part[cut] for part, cut in zip(block, tile, strict=True)))


def _level_for_sample(product: Product, block: Block, failed: int) -> int | None:
    """Return the least level that settles a sample of the open entries, if one does."""
    is_open = open_outputs(block.of(product.target.out))
    item = int(is_open.sum(axis=(1, 2)).argmax())
    rows, columns = (
        part.start
        + found[np.linspace(0, len(found) - 1, min(len(found), _SAMPLE_LINES), dtype=int)]
        for part, found in (
            (block.rows, is_open[item].any(1).nonzero()[0]),
            (block.columns, is_open[item].any(0).nonzero()[0]),
        )
    )
    item += block.items.start
    at = np.unravel_index(item, product.left.array.shape[:-2])
    left, right = product.left.array[at][rows], product.right.array[at][columns]
    out = np.empty((1, len(rows), len(columns)), product.target.out.dtype)
    base = product.target.base
    base = None if base is None else np.ascontiguousarray(base[item][np.ix_(rows, columns)])
    sample = Product(
        _matrices(left), _matrices(right), make_target(out, base), product.encodings, True
    )
    whole = Block(*map(range, out.shape))
    for level in range(failed + 1, MAX_LEVEL + 1):
        if (
            sum(attempt.left_open for attempt in _attempts(sample, whole, level))
            <= RESOLVE_SHARE * out.size
        ):
            return level
    return None


def _attempts(product: Product, block: Block, level: int) -> Iterator[Attempt]:
    """Attempt each tile in turn. Each attempt's scratch is reused by the next."""
    sizes, panel = _tile_sizes(product, block, level)
    scratch = np.empty(scratch_words(product, level, sizes, panel))
    for tile in _tiles(block, sizes):
        yield Attempt(product, tile, level, panel, scratch)


def _first_round(product: Product, block: Block, level: int) -> tuple[int, list[tuple[Block, int]]]:
    """Return how many entries are left for rung 3, and the tiles that want a higher level."""
    left_open, hard = 0, []
    for attempt in _attempts(product, block, level):
        entries = attempt.block.of(product.target.out).size
        was_retried = 0 < attempt.left_open <= RETRY_SHARE * entries
        if was_retried:
            attempt.retry()
        if attempt.left_open > RESOLVE_SHARE * entries:
            higher = _level_for_sample(product, attempt.block, level)
            if higher is not None:
                hard.append((attempt.block, higher))
                continue
            if not was_retried:
                attempt.retry()
        left_open += attempt.left_open
    return left_open, hard


def _second_round(product: Product, block: Block, level: int) -> int:
    left_open = 0
    for attempt in _attempts(product, block, level):
        if attempt.left_open:
            attempt.retry()
        left_open += attempt.left_open
    return left_open


def _climb(product: Product, block: Block) -> int:
    level = _first_level(product.encodings, product.left.array.shape[-1])
    left_open, hard = _first_round(product, block, level)
    return left_open + sum(_second_round(product, *tile) for tile in hard)


def multiply(left: Array, right: Array, target: Target, encodings: Encodings) -> int:
    """Multiply lines by lines, (*batch, line, inner). Return how many entries are left open."""
    items, rows, columns = target.out.shape
    work = rows * columns * left.shape[-1]
    product = Product(_matrices(left), _matrices(right), target, encodings, work <= SMALL)
    tasks = min(schedule.count_tasks(items * work // 8), items) if product.is_small else 1
    blocks = [
        Block(range(*cut), range(rows), range(columns))
        for cut in schedule.even_cuts(0, items, tasks)
    ]
    return sum(pool.run_all(lambda block: _climb(product, block), blocks))
