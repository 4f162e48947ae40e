"""An attempt in three passes over a tile: pack and slice, multiply in float64, and prove."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from reprosum._core.machine import portable
from reprosum._core.summation import slices
from reprosum._core.summation.slices import PLANE_NORMS, count_planes
from reprosum._jobs.dtypes import Array
from reprosum.cpu.common.finish import finish_tile
from reprosum.cpu.common.layout import Axes, unscaled_target
from reprosum.cpu.matmul.gemm import DEPTH, roundings
from reprosum.cpu.matmul.packing import multiply_planes, pack_panels, padded
from reprosum.cpu.matmul.product import (
    Lines,
    Product,
    Sizes,
    parts_of,
    pitch_of,
    stretch_of,
    tasks_for,
)
from reprosum.cpu.matmul.proving import Partials, prove
from reprosum.cpu.matmul.slicing import Planes, pack, prepare
from reprosum.cpu.runtime import words
from reprosum.cpu.runtime.elements import NATIVE_FLOAT64, as_encoded
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import (
    Floats,
    as_floats,
    no_floats,
    skip,
    stack_words,
    words_at,
)
from reprosum.cpu.runtime.room import ASK, release, scratch, whole_lines
from reprosum.cpu.runtime.shared import Setting, callback
from reprosum.cpu.runtime.teams import OWN_POOL, spread
from reprosum.cpu.runtime.views import CODES
from reprosum.cpu.runtime.words import MAX_WORDS, invoke

CHUNK = Setting("length of a chunk for BLAS", slices.CHUNK)
_FLOAT64 = CODES[NATIVE_FLOAT64]


class _Places(NamedTuple):
    """Where things start in an attempt's scratch, after the left side's planes and facts."""

    right: int
    products: int
    carried: int
    panels: int
    end: int
    chunks: int


@portable
def _side_words(level: int, is_right: bool, lines: int, span: int) -> int:
    planes = count_planes(level, is_right)
    return whole_lines((planes * (pitch_of(span) + 1) + PLANE_NORMS) * lines)


@portable
def places_for(sizes: Sizes, level: int, span: int, length: int, uses_blas: bool) -> _Places:
    items, rows, columns = sizes
    # Chunks are worth their products' memory while that is less than the operands'.
    chunks = min(span // CHUNK.value, span * (rows + columns) // (rows * columns))
    chunks, size = max(chunks * uses_blas * (level == 0), 1), items * rows * columns
    right = _side_words(level, False, items * rows, span)
    products = right + _side_words(level, True, items * columns, span)
    carried = products + whole_lines((level + 1) * (level + 2) // 2 * chunks * size)
    panels = carried + whole_lines(3 * size * (span < length))
    end = panels + (0 if uses_blas else min(span, DEPTH) + 1) * padded(columns)
    return _Places(right, products, carried, panels, end, chunks)


@portable
def _prepared(
    product: Product, is_right: bool, level: int, start: int, length: int, memory: Floats
) -> Planes:
    lines, codes = product.right if is_right else product.left, product.codes
    count, pitch, given = product.items * lines.rows, pitch_of(length), stack_words(MAX_WORDS)
    values = count_planes(level, is_right) * count * pitch
    planes = Planes(memory, skip(memory, values), count, pitch)
    packer = find(pack, codes.factor if is_right else codes.source, 0)
    used = words.pack(given, (stretch_of(lines, start, length), packer, planes, level, is_right))
    spread(find(prepare, 0, 0), given, used, count, tasks_for(product.team, values), product.team)
    return planes


@portable
def _is_all_zeros(planes: Planes, plane: int) -> bool:
    norms, is_zero = skip(planes.facts, (PLANE_NORMS + plane) * planes.lines), plane > 0
    for line in range(planes.lines if is_zero else 0):
        is_zero &= norms[line] == 0
    return is_zero


def _array_at(address: int, items: int, rows: int, length: int, pitch: int) -> Array:
    memory: Any = (ctypes.c_double * (items * rows * pitch)).from_address(address)
    return np.ndarray((items, rows, length), "f8", memory, 0, (8 * rows * pitch, 8 * pitch, 8))


@callback
def _by_blas(a: int, b: int, out: int, items: int, rows: int, columns: int, *inner: int) -> int:
    left, right = _array_at(a, items, rows, *inner), _array_at(b, items, columns, *inner)
    with np.errstate(all="ignore"):  # a line that is not finite spoils only its own entries
        np.matmul(left, right.mT, out=_array_at(out, items, rows, columns, columns))
    return 0


@portable
def _multiply(
    product: Product, a: Floats, b: Floats, length: int, pitch: int, out: Floats, panels: Floats
) -> None:
    items, rows, columns = product.items, product.left.rows, product.right.rows
    if product.team == OWN_POOL:
        invoke(ASK.value, (_by_blas.value, 8, a, b, out, items, rows, columns, length, pitch))
        return
    each = Axes(items, 8 * pitch * columns, words_at(0))
    theirs = Lines(as_encoded(b), each, 0, columns, 8 * pitch, length, 8)
    arguments = a, pitch, theirs, find(pack_panels, _FLOAT64, 0), out, items, rows, panels
    invoke(find(multiply_planes, 0, 0), arguments)


@kernel()
def multiply_in_slices(product: Product, level: int, span: int) -> int:
    """Write the entries, a span of the inner dimension at a time. Return how many are open."""
    room, left, right, (out, window, _), items, codes, base, team = product
    sizes, size = Sizes(items, left.rows, right.rows), items * left.rows * right.rows
    at = places_for(sizes, level, span, left.length, team == OWN_POOL)
    held, given, left_open = scratch(room, at.end), stack_words(MAX_WORDS), 0
    memory, finish = as_floats(held), find(finish_tile, codes.result, 0)
    products, carried = skip(memory, at.products), skip(memory, at.carried)
    for start in range(0, left.length, span):
        length, number = min(span, left.length - start), 0
        theirs = _prepared(product, True, level, start, length, skip(memory, at.right))
        ours = _prepared(product, False, level, start, length, memory)
        chunk, pitch = parts_of(length, at.chunks), ours.pitch
        for pair in range((level + 1) * (level + 2) // 2):
            i, j = slices.plane_pair(level, pair)
            is_needed = not (_is_all_zeros(ours, i) or _is_all_zeros(theirs, j))
            for first in range(0, length * is_needed, chunk):
                a = skip(ours.values, i * ours.lines * pitch + first)
                b = skip(theirs.values, j * theirs.lines * pitch + first)
                own, panels = skip(products, number * size), skip(memory, at.panels)
                _multiply(product, a, b, min(chunk, length - first), pitch, own, panels)
                number += 1
        most = chunk if team == OWN_POOL else roundings(length)
        between, is_last = (
            carried if span < left.length else no_floats(),
            start + span >= left.length,
        )
        partials = Partials(products, number, level, most, between, start == 0, is_last)
        count = words.pack(
            given, (unscaled_target(out, base, 0), finish, window, partials, ours, theirs)
        )
        tasks = tasks_for(team, number * size)
        left_open = spread(find(prove, 0, 0), given, count, ours.lines, tasks, team)
    release(room, held)
    return left_open
