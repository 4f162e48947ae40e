"""Tries a product's open entries again: by their patterns, and then one by one."""

from reprosum._core.machine import portable
from reprosum._core.summation.slices import PLANE_NORMS
from reprosum.cpu.common.finish import PLANE, Finisher, finisher_for
from reprosum.cpu.common.layout import Axes, unscaled_target
from reprosum.cpu.matmul import patterns
from reprosum.cpu.matmul.product import (
    Entries,
    Lines,
    Product,
    bias_at,
    line_at,
    pitch_of,
    tasks_for,
)
from reprosum.cpu.matmul.slicing import Planes, pack, prepare
from reprosum.cpu.runtime import words
from reprosum.cpu.runtime.elements import NATIVE_FLOAT64, as_encoded, item_size
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, is_given, skip, stack_words, words_at
from reprosum.cpu.runtime.room import release, scratch
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.teams import spread
from reprosum.cpu.runtime.views import CODES, is_float, size_of
from reprosum.cpu.runtime.words import MAX_WORDS, invoke
from reprosum.cpu.sums.dot_products import dot_closely
from reprosum.cpu.sums.exact import is_open

# An entry costs about 8 times as much in a direct estimate as in a float64 product. Above this
# share of open entries, a few more products are cheaper.
RETRY_SHARE = 0.35
# Retrying an entry costs about as much as finding the patterns of this many lines. 0 finds none.
LINES_A_RETRY = Setting("lines for the cost of a retry", 2)
# Lines that are not runs cost this many times as much to retry. Up to that many words are packed.
STRIDED_COST, _MAX_PACKED = 8, 1 << 21
_FLOAT64 = CODES[NATIVE_FLOAT64]


@kernel("result")
def retry_lines(
    entries: Entries, finisher: Finisher, dot: int, left: Lines, right: Lines, first: int, last: int
) -> int:
    """Estimate each open entry by dot_closely, at that address. Return how many stay open."""
    tile, left_open, (out, window, bias) = as_floats(stack_words(3 * PLANE)), 0, entries
    for line in range(first, last):
        item, row = divmod(line, window.rows)
        start = window.first + item * window.item_stride + row * window.row_stride
        any_open = False
        for column in range(window.columns):  # this loop vectorises, and the next seldom runs
            any_open |= is_open(out, start + column)
        for column in range(window.columns if any_open else 0):
            if is_open(out, start + column):
                x, y = line_at(left, item, row), line_at(right, item, column)
                invoke(dot, (x, left.stride, y, right.stride, left.length, tile))
                base = bias.values
                if is_given(base):
                    base = skip(bias_at(bias, item, row), column * bias.stride)
                target = unscaled_target(skip(out, (start + column) * item_size(out)), base, 0)
                left_open += invoke(finisher.address, (target, 0, 1, tile, finisher.overflow_free))
    return left_open


@portable
def is_strided(product: Product) -> bool:
    source, _, factor, _ = product.codes
    return (product.left.stride != size_of(source)) | (product.right.stride != size_of(factor))


@portable
def _packed(lines: Lines, items: int, code: int, values: Floats) -> Lines:
    """Return the lines packed as float64. The values have room for them, and then their facts."""
    count, pitch = items * lines.rows, pitch_of(lines.length)
    planes = Planes(values, skip(values, count * pitch), count, pitch)
    invoke(find(prepare, 0, 0), (lines, find(pack, code, 0), planes, 0, False, 0, count))
    each = Axes(items, 8 * pitch * lines.rows, words_at(0))
    return Lines(as_encoded(values), each, 0, lines.rows, 8 * pitch, lines.length, 8)


@kernel()
def retry(product: Product, left_open: int) -> int:
    """Estimate each open entry on its own, and return how many stay open."""
    room, left, right, entries, items, codes, _, team = product
    source, factor, lines = codes.source, codes.factor, items * (left.rows + right.rows)
    is_packed = is_strided(product) & (left_open > lines) & (lines * left.length <= _MAX_PACKED)
    each, given = pitch_of(left.length) + PLANE_NORMS, stack_words(MAX_WORDS)
    memory = scratch(room, lines * each * is_packed)
    if is_packed:
        right = _packed(right, items, factor, as_floats(memory))
        left = _packed(left, items, source, as_floats(skip(memory, items * right.rows * each)))
        source = factor = _FLOAT64
    dot = find(dot_closely, source, factor)
    count = words.pack(given, (entries, finisher_for(codes), dot, left, right))
    tasks = tasks_for(team, items * left.rows * right.rows // 8 + left_open * left.length)
    address = find(retry_lines, codes.result, 0)
    left_open = spread(address, given, count, items * left.rows, tasks, team)
    release(room, memory)
    return left_open


@kernel()
def follow_up(product: Product, left_open: int, may_retry: bool) -> int:
    """Settle exact zeros and infinities if so many entries are open that this may repay."""
    room, left, right, entries, items, (source, result, factor, _), _, _ = product
    size = left.rows * right.rows
    few = (left.rows + right.rows + size // 64) // max(LINES_A_RETRY.value, 1)
    # A long integer may be packed as NaN.
    if is_float(source) & is_float(factor) & (left_open > few * items) and LINES_A_RETRY.value:
        bits = scratch(room, patterns.words_for(left) + patterns.words_for(right))
        ours = patterns.Side(left, find(pack, source, 0), bits)
        theirs = patterns.Side(right, find(pack, factor, 0), skip(bits, patterns.words_for(left)))
        arguments = entries, items, ours, theirs, find(patterns.describe, 0, 0), few
        left_open = invoke(find(patterns.settle_by_pattern, result, 0), arguments)
        release(room, bits)
    if may_retry and 0 < left_open <= RETRY_SHARE * items * size:
        return invoke(find(retry, 0, 0), (product, left_open))
    return left_open
