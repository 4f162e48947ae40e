"""A whole product as sums of products, with no packing: for tiny ones, and the last rung."""

from reprosum._core.formats import FLOAT64
from reprosum._core.machine import portable
from reprosum.cpu.common.axes import TABLE_WORDS, add_axis, axes_in
from reprosum.cpu.common.layout import Axes, Codes, Factors, Layout, Terms, Work, unscaled_target
from reprosum.cpu.matmul.product import Lines, Product
from reprosum.cpu.matmul.retrying import RETRY_SHARE, STRIDED_COST, is_strided
from reprosum.cpu.runtime.elements import encoded_at
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import Words, is_given, skip, stack_words, words_at
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.views import precision_of
from reprosum.cpu.runtime.words import invoke
from reprosum.cpu.sums import passes

# Sums of this many products try the quick estimate first. Shorter ones are too often ties.
QUICK_FROM = Setting("least length of a quick estimate", 64)
# In place of a fold, it asks for rungs 1 and 2. With 0, rung 3 writes the open entries.
ESTIMATE = -1


@portable
def _layout(lines: Lines, rows: int, columns: int, is_left: bool, table: Words) -> Layout:
    """Describe the lines of one side, for outputs (item, row, column)."""
    items, table[0] = lines.items, 0
    add_axis(table, rows, lines.row_stride * is_left)
    add_axis(table, items.size, items.stride)
    for axis in range(items.earlier[0] if is_given(items.earlier) else 0):
        add_axis(table, items.earlier[1 + 2 * axis], items.earlier[2 + 2 * axis])
    along = Axes(lines.length, lines.stride, words_at(0))
    return Layout(axes_in(table), 1, columns, lines.row_stride * (not is_left), along, lines.length)


@kernel()
def multiply_directly(product: Product, fold: int) -> int:
    """Write the entries of a contiguous result, and return how many are open."""
    room, left, right, entries, items, (source, result, factor, position), base, _ = product
    tables, none, size = stack_words(2 * TABLE_WORDS), encoded_at(0), items * left.rows * right.rows
    terms = Terms(right.source, _layout(right, left.rows, right.rows, False, tables), none, none)
    ours = _layout(left, left.rows, right.rows, True, skip(tables, TABLE_WORDS))
    target, codes = (
        unscaled_target(entries.out, base, max(fold, 0)),
        Codes(factor, result, source, position),
    )
    work = Work(room, terms, target, Factors(left.source, ours, 0), codes, size)
    if fold != ESTIMATE:
        return invoke(find(passes.resolve, 0, 0), (work,))
    # A quick estimate of short products is a naive float64 sum.
    is_short = precision_of(source) + precision_of(factor) <= FLOAT64.precision
    is_precise = not is_short or precision_of(result) < FLOAT64.precision
    is_quick = is_precise & (left.length >= QUICK_FROM.value)
    while True:
        left_open = invoke(find(passes.estimate_products, 0, 0), (work, is_quick))
        cost = left_open * (STRIDED_COST if is_strided(product) else 1)
        if not is_quick or cost <= RETRY_SHARE * size:
            return left_open
        is_quick = False
