"""One attempt at a whole product: cut for the threads, and then to fit their scratch."""

from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum._core.summation.slices import MAX_LENGTH
from reprosum.cpu.matmul import thin
from reprosum.cpu.matmul.fused import multiply_fused
from reprosum.cpu.matmul.magnitudes import multiply_twice
from reprosum.cpu.matmul.plain_proof import MAX_COLUMNS
from reprosum.cpu.matmul.product import Bias, Entries, Lines, Product, Sizes, Window, parts_of
from reprosum.cpu.matmul.retrying import follow_up
from reprosum.cpu.matmul.sliced import multiply_in_slices, places_for
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.pool import THREADS
from reprosum.cpu.runtime.primitives import Words, is_given, skip, stack_words
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.teams import ALONE, ANYONE, OWN_POOL, count_tasks, spread
from reprosum.cpu.runtime.vectors import LANES
from reprosum.cpu.runtime.words import MAX_WORDS, invoke, pack

# As levels, these stand for level 0 with the closer bound, and for that of a few rows.
MAGNITUDES, THIN = -1, -2
# Words of scratch in all. A thread that works without BLAS may take the second number for a tile
# of one matrix, and the third for a group of them.
TILE_WORDS = Setting("words of all tiles", 12 << 20)
THREAD_WORDS, _GROUP_WORDS = Setting("words of a thread's tile", 1 << 22), 1 << 19
_CACHED_WORDS = 1 << 20
# Lines longer than this are cut into spans before a tile's sides are cut.
MIN_SPAN = Setting("least span", 4096)
# A fused attempt keeps its panels in cache, and its open entries are looked at every so many lines.
FUSED_LINES, FUSED_COLUMNS = Setting("fused lines", 1 << 15), Setting("fused columns", 512)
# Each split for threads packs the other side again. It is made down to the first size so that no
# thread is idle, and down to the second to even out the load.
MIN_SIDE, _CHEAP_SIDE = Setting("least side of a share", 16), 400


class _Method(NamedTuple):
    address: int  # of a kernel that takes a tile, and perhaps the level and the span
    level: int
    span: int
    tile: Sizes
    may_retry: bool


@portable
def _count_tiles(whole: Sizes, tile: Sizes) -> int:
    items, rows = parts_of(whole.items, tile.items), parts_of(whole.rows, tile.rows)
    return items * rows * parts_of(whole.columns, tile.columns)


@portable
def _tile(whole: Sizes, tile: Sizes, number: int) -> tuple[Sizes, Sizes]:
    """Return where a tile starts, and its sizes."""
    across, down = parts_of(whole.columns, tile.columns), parts_of(whole.rows, tile.rows)
    item, row = number // across // down * tile.items, number // across % down * tile.rows
    column = number % across * tile.columns
    items, rows = min(tile.items, whole.items - item), min(tile.rows, whole.rows - row)
    return Sizes(item, row, column), Sizes(items, rows, min(tile.columns, whole.columns - column))


@portable
def _some_lines(lines: Lines, item: int, row: int, rows: int) -> Lines:
    source, items, _, _, row_stride, length, stride = lines
    return Lines(skip(source, row * row_stride), items, item, rows, row_stride, length, stride)


@kernel()
def _attempt_shares(product: Product, method: _Method, share: Sizes, first: int, last: int) -> int:
    room, left, right, (out, window, bias), items, codes, base, team = product
    team, left_open = OWN_POOL if team == OWN_POOL else ALONE, 0
    for number in range(first, last):
        corner, own = _tile(Sizes(items, left.rows, right.rows), share, number)
        for place in range(_count_tiles(own, method.tile)):
            at, (count, rows, columns) = _tile(own, method.tile, place)
            item, row, column = corner[0] + at[0], corner[1] + at[1], corner[2] + at[2]
            start = item * window.item_stride + row * window.row_stride + column
            offset = (row * bias.row_stride + column * bias.stride) * is_given(bias.values)
            entries = Entries(
                out,
                Window(start, window.item_stride, window.row_stride, rows, columns),
                Bias(skip(bias.values, offset), bias.items, item, bias.row_stride, bias.stride),
            )
            ours, theirs = (
                _some_lines(left, item, row, rows),
                _some_lines(right, item, column, columns),
            )
            tile = Product(room, ours, theirs, entries, count, codes, base, team)
            found = invoke(method.address, (tile, method.level, method.span))
            if found:
                left_open += invoke(find(follow_up, 0, 0), (tile, found, method.may_retry))
    return left_open


@kernel()
def _fit_slices(most: Sizes, level: int, length: int, uses_blas: bool, found: Words) -> int:
    """Put the Sizes of a sliced tile in `found`, and return the length of a span."""
    (items, rows, columns), span = most, min(length, MAX_LENGTH)
    while 2 * span > MIN_SPAN.value and 16 * max(rows, columns) < span:
        span = parts_of(span, 2)  # a small result is cheap to carry, and short spans stay in cache
    budget = group = TILE_WORDS.value
    if not uses_blas:
        budget = min(THREAD_WORDS.value, budget // THREADS.value)
        group = min(_GROUP_WORDS, budget)
    while True:
        used = places_for(Sizes(1, rows, columns), level, span, length, uses_blas).end
        # Repacking the short side of a long, thin tile costs less than leaving the cache.
        is_thin = used > _CACHED_WORDS and max(rows, columns) >= 8 * min(rows, columns)
        if not is_thin and used > budget and span > MIN_SPAN.value:
            span = parts_of(span, 2)
        elif not (is_thin or used > budget) or rows * columns == 1:
            pack(found, (min(max(group // used, 1), items), rows, columns))
            return span
        elif rows >= columns:
            rows = parts_of(rows, 2)
        else:
            columns = parts_of(columns, 2)


@portable
def _share_of(whole: Sizes, length: int) -> Sizes:
    """Cut a product for the threads: by items, then into regions that are near to square."""
    items, rows, columns = whole
    tasks = count_tasks(items * rows * columns * length // 8)
    parts = groups = min(tasks, items)
    while parts < tasks:
        if max(rows, columns) < 2 * (MIN_SIDE.value if parts < THREADS.value else _CHEAP_SIDE):
            break
        is_tall, parts = rows >= columns, 2 * parts
        rows, columns = parts_of(rows, 1 + is_tall), parts_of(columns, 2 - is_tall)
    return Sizes(parts_of(items, groups), rows, columns)


@portable
def _thin_share_of(whole: Sizes, length: int) -> Sizes:
    """Split a thin product for the threads. More shares than threads would read shorter runs."""
    items, rows, columns = whole
    tasks = min(count_tasks(items * rows * columns * length // 4), THREADS.value)
    groups = min(tasks, items)
    return Sizes(parts_of(items, groups), rows, parts_of(columns, tasks // groups * LANES) * LANES)


@portable
def _even_size(size: int, most: int) -> int:
    """Return the size of the fewest equal parts that have at most that many."""
    return parts_of(size, parts_of(size, most))


@kernel()
def attempt(product: Product, level: int, may_retry: bool) -> int:
    """Write each entry or mark it open, and return how many are open."""
    share = whole = Sizes(product.items, product.left.rows, product.right.rows)
    words, length, span = stack_words(MAX_WORDS), product.left.length, 0
    uses_blas = product.team == OWN_POOL
    if level == THIN:
        which, share = thin.multiply_thinly, _thin_share_of(whole, length)
        tile = Sizes(share.items, thin.MAX_ROWS, MAX_COLUMNS)
    else:
        share = share if uses_blas else _share_of(whole, length)
        which, lines = multiply_twice if level else multiply_fused, FUSED_LINES.value
        rows, columns = (
            _even_size(share.rows, lines),
            _even_size(share.columns, FUSED_COLUMNS.value),
        )
        tile = Sizes(max(lines // (rows + columns), 1), rows, columns)
        if level > 0 or (level == 0 and uses_blas):
            span = invoke(find(_fit_slices, 0, 0), (share, level, length, uses_blas, words))
            which, tile = multiply_in_slices, Sizes(words[0], words[1], words[2])
    method = _Method(find(which, 0, 0), level, span, tile, may_retry)
    count, shares = pack(words, (product, method, share)), _count_tiles(whole, share)
    return spread(find(_attempt_shares, 0, 0), words, count, shares, shares, ANYONE)
