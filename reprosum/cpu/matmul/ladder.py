"""The compiled way through a matrix product: its first attempt, the retries and the last rung."""

from typing import NamedTuple

from reprosum._core.formats import FLOAT32
from reprosum._core.machine import portable
from reprosum._core.summation.slices import MAX_LENGTH
from reprosum.cpu.common.axes import TABLE_WORDS, add_axis, axes_in
from reprosum.cpu.common.finish import stay_in_range
from reprosum.cpu.common.layout import SHORT_POSITIONS, Axes, Codes, Result
from reprosum.cpu.matmul import gemm, thin
from reprosum.cpu.matmul.attempts import THIN, THREAD_WORDS, TILE_WORDS, attempt
from reprosum.cpu.matmul.direct import ESTIMATE, multiply_directly
from reprosum.cpu.matmul.packing import pack_panels
from reprosum.cpu.matmul.product import Bias, Entries, Lines, Product, Window, bias_at
from reprosum.cpu.matmul.retrying import STRIDED_COST, retry
from reprosum.cpu.runtime.elements import encoded_at, item_size, read_integer, write_bits
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.pool import THREADS
from reprosum.cpu.runtime.primitives import Words, address_of, is_given, skip, stack_words
from reprosum.cpu.runtime.room import Room, scratch
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.teams import ANYONE, OWN_POOL
from reprosum.cpu.runtime.tiers import is_due
from reprosum.cpu.runtime.views import View, count_of, precision_of, size_of
from reprosum.cpu.runtime.words import invoke
from reprosum.cpu.sums.ladder import mark_open

# Packing repays only if each element is used more often than the first number, and a matrix has
# more products than the second, and all of them more than the third.
DIRECT_USES = Setting("uses of an element in a direct product", 3)
DIRECT_PRODUCTS = Setting("products in a direct matrix", 1024)
DIRECT_IN_ALL = Setting("products in a direct batch", 1 << 15)
# Matrices with no more products than this each are multiplied without BLAS on any CPU.
SMALL = Setting("products in a small matrix", 1 << 19)
RIVALS_BLAS = Setting("our kernel rivals BLAS", gemm.SUITS_THIS_CPU)
# An entry costs about this many times as much on rung 3 as in a float64 product.
RESOLVE_COST = 500
# Looking for a higher level costs about as much as this many terms on rung 3.
HARD_FROM = Setting("terms that repay a higher level", 1 << 14)
# The share of float64 entries that one slice leaves open grows as the length times a term's
# roundings. Beyond this, two slices are quicker.
_ONE_SLICE_DOUBT = 1280**2

# In place of a level: pick the method and go as far as is cheap, or finish what is open.
CHOSEN, LAST, RESOLVING = -3, -4, -5


class Step(NamedTuple):
    level: int
    uses_blas: bool = False
    may_retry: bool = True
    left_open: int = 0  # for LAST


@portable
def needs_blas(rows: int, columns: int, length: int, is_sliced: bool) -> bool:
    """Say whether BLAS should multiply.

    In small tiles, slicing each line again would cost more than our kernel saves.
    """
    is_cramped = is_sliced & (TILE_WORDS.value // THREADS.value < THREAD_WORDS.value // 2)
    is_beaten = is_cramped | (RIVALS_BLAS.value == 0) | (length > MAX_LENGTH)
    return is_beaten & (rows * columns * length > SMALL.value)


@portable
def first_level(codes: Codes, length: int, uses_blas: bool) -> int:
    if precision_of(codes.result) > FLOAT32.precision:
        roundings = length if uses_blas else gemm.roundings(length)
        return 1 if roundings <= _ONE_SLICE_DOUBT // length else 2
    return 0 if stay_in_range(codes) else 1


@kernel("result")
def _lay_out(bias: Bias, items: int, rows: int, columns: int, base: Result) -> int:
    for line in range(items * rows):
        values, size = bias_at(bias, line // rows, line % rows), item_size(base)
        for i in range(columns):
            write_bits(base, (line * columns + i) * size, read_integer(values, i * bias.stride))
    return 0


@portable
def _stride(x: View, from_end: int) -> int:
    """Return an axis's stride, or 0 to broadcast one that is missing or has one element."""
    axis = x.ndim - from_end
    return x.strides[axis] if axis >= 0 and x.shape[axis] > 1 else 0


@portable
def _items(x: View, out: View, batch: int, table: Words) -> Axes:
    table[0] = 0
    for at in range(batch):
        add_axis(table, out.shape[batch - 1 - at], _stride(x, 3 + at))
    return axes_in(table)


@portable
def _operands(a: View, b: View, bias: View, out: View, tables: Words) -> tuple[Lines, Lines, Bias]:
    """Describe a, b and the bias. A line's elements count as adjacent if there is only one."""
    batch, length, is_column = max(a.ndim, b.ndim, 2) - 2, a.shape[a.ndim - 1], b.ndim == 1
    rows, columns = (
        a.shape[a.ndim - 2] if a.ndim > 1 else 1,
        1 if is_column else b.shape[b.ndim - 1],
    )
    ours = _stride(a, 1) if length > 1 else size_of(a.code)
    theirs = _stride(b, 2 - is_column) if length > 1 else size_of(b.code)
    left = Lines(a.data, _items(a, out, batch, tables), 0, rows, _stride(a, 2), length, ours)
    each = _items(b, out, batch, skip(tables, TABLE_WORDS))
    right = Lines(b.data, each, 0, columns, _stride(b, 1) * (not is_column), length, theirs)
    each = _items(bias, out, batch, skip(tables, 2 * TABLE_WORDS))
    return left, right, Bias(bias.data, each, 0, _stride(bias, 2), _stride(bias, 1))


@kernel()
def multiply(room: Room, a: View, b: View, bias: View, out: View, fold: int, step: Step) -> int:
    """Fill out with a @ b + bias, and return how many entries are left for a higher level.

    The factors broadcast as in NumPy, and the bias is for factors of two dimensions or more. None
    is empty. For a given level, out may be some whole items of a result or a tile of one, with the
    bias laid out as it is.
    """
    left, right, added = _operands(a, b, bias, out, stack_words(3 * TABLE_WORDS))
    codes, size = Codes(a.code, out.code, b.code, SHORT_POSITIONS), size_of(out.code)
    rows, columns, length, level = left.rows, right.rows, left.length, step.level
    items, is_whole = count_of(out) // (rows * columns), level <= CHOSEN
    row_stride, base = columns, bias.data
    if not is_whole:
        row_stride = _stride(out, 2) // size
    elif columns == 1 and rows > 1:  # the kernels vectorise across columns
        left, right, rows, columns, row_stride = right, left, 1, rows, rows
        codes = Codes(b.code, out.code, a.code, SHORT_POSITIONS)
        added = Bias(bias.data, added.items, 0, 0, added.row_stride)

    uses_blas, is_direct, entries = step.uses_blas, False, items * rows * columns
    if level == CHOSEN and not fold:
        level, work = first_level(codes, length, False), rows * columns * length
        is_adjacent = size_of(codes.factor) in (right.stride, right.row_stride)
        is_thin = (rows <= thin.MAX_ROWS) & (columns >= thin.MIN_COLUMNS.value) & is_adjacent
        # At level 0, packing repays however short the lines are.
        uses = min(rows, columns, length) if level else min(rows, columns)
        is_tiny = (work <= DIRECT_PRODUCTS.value) | (items * work <= DIRECT_IN_ALL.value)
        if is_thin & (level == 0) & (length <= MAX_LENGTH):
            level = THIN
        elif is_tiny | (uses <= DIRECT_USES.value):
            is_direct = True
        elif level == 0 and not is_due(pack_panels, codes.factor, 0, items * work):
            level = LAST  # the kernels that the open entries need anyway can do them all
            step = Step(
                LAST, False, True, invoke(find(mark_open, out.code, 0), (out.data, entries))
            )
        else:
            uses_blas = needs_blas(rows, columns, length, level > 0)
            level = first_level(codes, length, uses_blas)

    window, team = Window(0, rows * columns, row_stride, rows, columns), ANYONE
    left_open, is_laid_out = step.left_open, not (is_whole and is_given(base))
    while True:
        # Only the kernels of level 0 read a bias where it lies.
        if not is_laid_out and (fold | is_direct | uses_blas | (level > 0) | (level == RESOLVING)):
            base, is_laid_out = encoded_at(address_of(scratch(room, entries * size // 8 + 1))), True
            invoke(find(_lay_out, out.code, 0), (added, items, rows, columns, base))
        team = OWN_POOL if uses_blas else ANYONE
        product = Product(
            room, left, right, Entries(out.data, window, added), items, codes, base, team
        )
        if fold or level == RESOLVING:
            return invoke(find(multiply_directly, 0, 0), (product, fold))
        if level == LAST:
            left_open, level = invoke(find(retry, 0, 0), (product, left_open)), RESOLVING
        elif is_direct:
            left_open, level = invoke(find(multiply_directly, 0, 0), (product, ESTIMATE)), LAST
        else:
            left_open = invoke(find(attempt, 0, 0), (product, level, step.may_retry))
            is_many = left_open * RESOLVE_COST > entries
            if not is_whole or (
                is_many and level != THIN and left_open * length >= HARD_FROM.value
            ):
                return left_open
            is_direct = left_open * STRIDED_COST > entries and level == THIN
            level = CHOSEN if is_direct else LAST
        if not left_open:
            return 0
