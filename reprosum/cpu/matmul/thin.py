"""Level 0 for a few rows times a matrix, which is read once and never packed."""

from reprosum._core.machine import multiply_add, portable
from reprosum.cpu.common.layout import Source
from reprosum.cpu.matmul.gemm import Strip
from reprosum.cpu.matmul.plain_proof import MAX_COLUMNS, Sums, prove_by_norms
from reprosum.cpu.matmul.product import Lines, Product, line_at, pitch_of, stretch_of
from reprosum.cpu.matmul.slicing import pack, sum_of_squares
from reprosum.cpu.runtime.elements import gather_lanes, item_size, read_lanes
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, skip, stack_words
from reprosum.cpu.runtime.room import release, scratch
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.vectors import LANES, Vector, add_lanes, broadcast, load, store
from reprosum.cpu.runtime.words import invoke

MAX_ROWS = 3
# With fewer columns than this, threads must share each one's terms, as the direct kernels do.
MIN_COLUMNS = Setting("least columns of a thin product", 16)
SPAN = 4096
# Positions that are added in registers, where the matrix's lines lie side by side.
_BATCH = 6
_PITCH = MAX_COLUMNS + LANES


@portable
def _add_batch(
    source: Source,
    stride: int,
    factors: Floats,
    count: int,
    columns: int,
    out: tuple[Floats, Floats],
) -> None:
    """Add that many positions of whole vectors of columns."""
    (sums, squares), size = out, item_size(source)
    for one in range(0, columns, 2 * LANES):
        two = min(one + LANES, columns - LANES)  # an odd last vector is done twice over
        a = b = broadcast(0.0)
        c, d = load(squares, one), load(squares, two)
        for i in range(count):
            x, at = broadcast(factors[i]), i * stride
            y, z = read_lanes(source, at + one * size), read_lanes(source, at + two * size)
            a, b = multiply_add(x, y, a), multiply_add(x, z, b)
            c, d = multiply_add(y, y, c), multiply_add(z, z, d)
        a, b = a + load(sums, one), b + load(sums, two)
        store(sums, one, a)
        store(sums, two, b)
        store(squares, one, c)
        store(squares, two, d)


@portable
def _add_pair(
    x: Floats, first: Source, second: Source, length: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """Return x times each of two adjacent runs of whole vectors, and their squares."""
    one = two = one_squares = two_squares = broadcast(0.0)
    for i in range(0, length, LANES):
        at = i * item_size(first)
        factor, y, z = load(x, i), read_lanes(first, at), read_lanes(second, at)
        one, one_squares = multiply_add(factor, y, one), multiply_add(y, y, one_squares)
        two, two_squares = multiply_add(factor, z, two), multiply_add(z, z, two_squares)
    return one, two, one_squares, two_squares


@kernel("source")
def add_thin_product(packed: Strip, rows: int, lines: Lines, item: int, sums: Sums) -> int:
    """Add the packed rows times an item's lines. Return the most roundings that a term meets."""
    origin, size, length = line_at(lines, item, 0), item_size(lines.source), lines.length
    done = lines.rows & -LANES if lines.row_stride == size else 0
    unused = as_floats(stack_words(MAX_COLUMNS))  # a branch in the loop would cost more
    for i in range(done if rows > 1 else 0):
        unused[i] = 0.0
    for start in range(0, length if done else 0, _BATCH):
        source, count = skip(origin, start * lines.stride), min(_BATCH, length - start)
        for row in range(rows):
            factors = skip(packed.first, row * packed.pitch + start)
            out = skip(sums.values, row * sums.pitch), unused if row else sums.column_squares
            if count == _BATCH:  # unrolled
                _add_batch(source, lines.stride, factors, _BATCH, done, out)
            else:
                _add_batch(source, lines.stride, factors, count, done, out)
    whole = length & -LANES if lines.stride == size else 0
    # Two columns at a time, from places far apart, so that each is one long stream of memory.
    half = (lines.rows - done + 1) // 2
    for column in range(done, done + half):
        other = min(column + half, lines.rows - 1)
        first, second = (
            skip(origin, column * lines.row_stride),
            skip(origin, other * lines.row_stride),
        )
        for row in range(rows):
            x, own = skip(packed.first, row * packed.pitch), skip(sums.values, row * sums.pitch)
            one, two, one_squares, two_squares = _add_pair(x, first, second, whole)
            for i in range(whole, length, LANES):
                y = gather_lanes(first, i * lines.stride, lines.stride, length - i)
                z = gather_lanes(second, i * lines.stride, lines.stride, length - i)
                one, one_squares = multiply_add(load(x, i), y, one), multiply_add(y, y, one_squares)
                two, two_squares = multiply_add(load(x, i), z, two), multiply_add(z, z, two_squares)
            is_pair = column + half < lines.rows
            own[column] += add_lanes(one)
            if is_pair:
                own[other] += add_lanes(two)
            if row == 0:
                sums.column_squares[column] += add_lanes(one_squares)
                sums.column_squares[other] += add_lanes(two_squares) if is_pair else 0.0
    return _BATCH + -(-length // _BATCH)  # which also covers adding up the lanes


@kernel()
def multiply_thinly(product: Product) -> int:
    """Write each entry or mark it open, and return how many are open."""
    room, left, right, entries, items, (source, result, factor, _), _, _ = product
    pitch, prove = pitch_of(min(left.length, SPAN)), find(prove_by_norms, result, 0)
    memory, packer = scratch(room, MAX_ROWS * pitch), find(pack, source, 0)
    packed, add = Strip(as_floats(memory), pitch), find(add_thin_product, factor, 0)
    values = as_floats(stack_words((MAX_ROWS + 1) * _PITCH))
    roundings, ours = as_floats(stack_words(MAX_ROWS)), as_floats(stack_words(MAX_ROWS))
    rows, left_open = left.rows, 0
    sums = Sums(values, _PITCH, roundings, ours, skip(values, rows * _PITCH))
    for item in range(items):
        for row in range(rows + 1):
            for i in range(right.rows):
                values[row * _PITCH + i] = 0.0
        for row in range(rows):
            ours[row] = roundings[row] = 0.0
        for start in range(0, left.length, SPAN):
            span = min(SPAN, left.length - start)
            invoke(packer, (stretch_of(left, start, span), item, 0, rows, packed))
            arguments = packed, rows, stretch_of(right, start, span), item, sums
            most = invoke(add, arguments)
            for row in range(rows):
                ours[row] += sum_of_squares(skip(packed.first, row * packed.pitch), span)
                roundings[row] += most
        left_open += invoke(prove, (entries, item, 0, rows, sums))
    release(room, memory)
    return left_open
