"""Cuts a matrix product into regions: for the threads, and then to fit their scratch."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from reprosum._core.summation.slices import MAX_LENGTH
from reprosum._jobs.tiling import halved, tiles
from reprosum.cpu.common import schedule
from reprosum.cpu.matmul import fused, magnitudes, sliced
from reprosum.cpu.matmul.attempt import Attempt, Product, Region, words_for
from reprosum.cpu.runtime import pool, recording

# As a level, it stands for level 0 with the closer bound.
MAGNITUDES = -1
# Words of scratch in all. A thread that works without BLAS may take the second number for a tile
# of one matrix, and the third for a group of them.
TILE_WORDS = 12 << 20
THREAD_WORDS, GROUP_WORDS = 1 << 22, 1 << 19
CACHED_WORDS = 1 << 20
# Lines longer than this are cut into spans before a tile's sides are cut.
MIN_SPAN = 4096
# A fused attempt keeps facts about all its lines, and its panels in cache.
FUSED_LINES, FUSED_COLUMNS = 1 << 15, 512
# Each cut for threads packs the other side again. It is made down to the first size so that no
# thread is idle, and down to the second to even out the load.
MIN_SIDE, _CHEAP_SIDE = 16, 400


def has_room_to_slice() -> bool:
    """In smaller tiles, slicing each line again would cost more than our kernel saves."""
    return TILE_WORDS // pool.get_threads() >= THREAD_WORDS // 2


def _tile_sizes(product: Product, region: Region, level: int) -> tuple[tuple[int, int, int], int]:
    """Return a tile's items, rows and columns, and the length of a span."""

    def words(rows: int, columns: int, span: int) -> int:
        return words_for(sliced.scratch_shapes(product, level, (1, rows, columns), span))

    items, rows, columns = map(len, region)
    span = min(product.left.array.shape[-1], MAX_LENGTH)
    while 2 * span > MIN_SPAN and 16 * max(rows, columns) < span:
        span = halved(span)  # a small result is cheap to carry, and short spans stay in cache
    budget = group = TILE_WORDS
    if not product.uses_blas:
        budget = min(THREAD_WORDS, TILE_WORDS // pool.get_threads())
        group = min(GROUP_WORDS, budget)
    # Repacking the short side of a long, thin tile costs less than leaving the cache.
    while words(rows, columns, span) > CACHED_WORDS:
        if rows >= 8 * columns:
            rows = halved(rows)
        elif columns >= 8 * rows:
            columns = halved(columns)
        else:
            break
    while (used := words(rows, columns, span)) > budget:
        if span > MIN_SPAN:
            span = halved(span)
        elif rows >= max(columns, 2):
            rows = halved(rows)
        elif columns > 1:
            columns = halved(columns)
        else:
            break
    return (min(max(group // used, 1), items), rows, columns), span


def tiles_of(region: Region, sizes: Sequence[int]) -> Iterator[Region]:
    for tile in tiles([len(part) for part in region], sizes):
        yield Region(*(part[cut] for part, cut in zip(region, tile, strict=True)))


def _even_size(size: int, most: int) -> int:
    """Return the size of the fewest equal parts that have at most that many."""
    return -(-size // -(-size // most))


def _fused_attempts(product: Product, region: Region, level: int) -> Iterator[Attempt]:
    attempt = fused.FusedAttempt if level == 0 else magnitudes.MagnitudeAttempt
    shapes = fused.scratch_shapes if level == 0 else magnitudes.scratch_shapes
    items, rows, columns = map(len, region)
    rows, columns = _even_size(rows, FUSED_LINES), _even_size(columns, FUSED_COLUMNS)
    sizes = min(max(FUSED_LINES // (rows + columns), 1), items), rows, columns
    words = words_for(shapes(sizes, product.left.array.shape[-1]))
    scratch = recording.scratch((words,), np.float64)
    for tile in tiles_of(region, sizes):
        yield attempt(product, tile, scratch)


def attempts(product: Product, region: Region, level: int) -> Iterator[Attempt]:
    """Attempt each tile in turn. Each attempt's scratch is reused by the next."""
    if level == MAGNITUDES or not (level or product.uses_blas):
        yield from _fused_attempts(product, region, level)
        return
    sizes, span = _tile_sizes(product, region, level)
    scratch = recording.scratch(
        (words_for(sliced.scratch_shapes(product, level, sizes, span)),), np.float64
    )
    for tile in tiles_of(region, sizes):
        yield sliced.PackedAttempt(product, tile, level, span, scratch)


def shares(whole: Region, length: int) -> list[Region]:
    """Cut a product for the threads: by items, then into regions that are near to square."""
    sizes = [len(part) for part in whole]
    tasks = schedule.count_tasks(math.prod(sizes) * length // 8)
    parts = [min(tasks, sizes[0]), 1, 1]
    while math.prod(parts) < tasks:
        side = max(1, 2, key=lambda axis: sizes[axis] // parts[axis])
        least = MIN_SIDE if math.prod(parts) < pool.get_threads() else _CHEAP_SIDE
        if sizes[side] // parts[side] < 2 * least:
            break
        parts[side] *= 2
    return list(tiles_of(whole, [-(-size // n) for size, n in zip(sizes, parts, strict=True)]))
