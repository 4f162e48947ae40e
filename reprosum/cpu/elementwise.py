"""Applies a formula to arrays, a block at a time: load as float64, evaluate, round and store."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from reprosum._core.elementwise.brackets import BRACKETS
from reprosum._core.elementwise.formula import MAX_OPERANDS, Formula, Operands
from reprosum._core.formats import round_float
from reprosum._core.machine import bits_float, portable
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.axes import TABLE_WORDS, add_axis, axes_in, innermost
from reprosum.cpu.common.layout import Axes, Result, Source, offset_of
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import format_of, item_size, read, write_bits, write_rounded
from reprosum.cpu.runtime.jit import Compiled, Kernel, find, kernel
from reprosum.cpu.runtime.primitives import (
    Floats,
    Words,
    address_of,
    as_floats,
    is_given,
    skip,
    stack_words,
)
from reprosum.cpu.runtime.views import View, size_of
from reprosum.cpu.runtime.words import MAX_WORDS, invoke, pack, unpack

# Fewer elements than this do not repay compiling a second kernel.
BRACKETS_FROM = 4096
_BLOCK = 512
_PITCH = _BLOCK + 8  # keeps the operands out of one cache set
_LOAD_WORDS = 8  # the address of load_block, and its arguments
_UNUSED = (None,) * MAX_OPERANDS


@kernel("source")
def load_block(source: Source, axes: Axes, start: int, count: int, block: Floats) -> int:
    done, size, offset = 0, item_size(source), offset_of(axes, start)
    run, along, runs_left = count, 0, 0  # runs_left counts down to the end of the next axis
    if is_given(axes.earlier):
        along, runs_left = start % axes.size, axes.earlier[1] - start // axes.size % axes.earlier[1]
        run = min(count, axes.size - along)
    while True:
        out = skip(block, done)
        if axes.stride == size:
            for i in range(run):
                out[i] = read(source, offset + i * size)
        elif axes.stride == 0:
            value = read(source, offset)
            for i in range(run):
                out[i] = value
        else:
            for i in range(run):
                out[i] = read(source, offset + i * axes.stride)
        done, runs_left = done + run, runs_left - 1
        if done == count:
            return 0
        offset += axes.earlier[2] - along * axes.stride
        if runs_left == 0:
            offset, runs_left = offset_of(axes, start + done), axes.earlier[1]
        run, along = min(count - done, axes.size), 0


@kernel("result")
def store_block(out: Result, start: int, count: int, block: Floats) -> int:
    for i in range(count):
        write_rounded(out, (start + i) * item_size(out), block[i])
    return 0


@portable
def _operands(blocks: Floats, i: int) -> Operands:
    first, second, third = blocks[i], blocks[_PITCH + i], blocks[2 * _PITCH + i]
    fourth, fifth, sixth = blocks[3 * _PITCH + i], blocks[4 * _PITCH + i], blocks[5 * _PITCH + i]
    return first, second, third, fourth, fifth, sixth


@functools.cache
def compiled(formula: Formula) -> Compiled:
    """Return the kernel that evaluates a formula on a block."""
    evaluate, beyond = formula.evaluate, formula.beyond
    limit, has_limit = formula.limit, formula.has_limit

    def evaluate_block(blocks: Floats, count: int, is_narrow: bool) -> int:
        out = skip(blocks, MAX_OPERANDS * _PITCH)
        for i in range(count):
            out[i] = evaluate(_operands(blocks, i), is_narrow)
        for i in range(count if has_limit else 0):
            if not abs(blocks[i]) < limit:
                out[i] = beyond(_operands(blocks, i), is_narrow)
        return 0

    evaluate_block.__name__ = f"formula_{formula.name}"
    return kernel()(evaluate_block)[()]


@functools.cache
def bracketed(formula: Formula) -> Kernel:
    """Return the kernel that tries a formula's bracket on a block."""
    bracket = BRACKETS[formula]

    def try_block(out: Result, start: int, count: int, blocks: Floats) -> int:
        """Write the results, and return 0 if all are proved."""
        fmt, doubts = format_of(out), 0
        for i in range(count):
            one, other = bracket(_operands(blocks, i))
            bits = round_float(one, fmt)
            doubts |= (bits != round_float(other, fmt)) | (one != one) | (other != other)
            write_bits(out, (start + i) * item_size(out), bits)
        return doubts

    try_block.__name__ = f"bracket_{formula.name}"
    return kernel("result")(try_block)


class _Operands(NamedTuple):
    first: View
    second: View
    third: View
    fourth: View
    fifth: View
    sixth: View


@portable
def _walk(x: View, out: View, order: Words, table: Words) -> Axes:
    """Return an operand's axes, broadcast, in the order in which the result lies in memory."""
    table[0] = 0
    for at in range(out.ndim):
        own = order[at] - out.ndim + x.ndim
        is_real = own >= 0 and x.shape[own] > 1
        add_axis(table, out.shape[order[at]], x.strides[own] if is_real else 0)
    return axes_in(table)


@kernel()
def apply(
    out: View, operands: _Operands, bracket: int, evaluator: int, start: int, stop: int
) -> int:
    """Evaluate elements start to stop - 1.

    The integers are the addresses of try_block, or 0, and of evaluate_block.
    """
    blocks, views = as_floats(stack_words((MAX_OPERANDS + 1) * _PITCH)), stack_words(MAX_WORDS)
    order, among, tables = stack_words(TABLE_WORDS), -1, stack_words(MAX_OPERANDS * TABLE_WORDS)
    loads, arrays = stack_words(MAX_OPERANDS * _LOAD_WORDS), 0
    view_words, storer = pack(views, operands) // MAX_OPERANDS, find(store_block, out.code, 0)
    for at in range(out.ndim):
        order[at] = innermost(out, among)
        among ^= 1 << order[at]
    for number in range(MAX_OPERANDS):
        x, block = unpack(skip(views, number * view_words), out), skip(blocks, number * _PITCH)
        if x.code:
            axes = _walk(x, out, order, skip(tables, number * TABLE_WORDS))
            load = find(load_block, x.code, 0), x.data, axes, 0, 0, block
            pack(skip(loads, arrays * _LOAD_WORDS), load)
            arrays += 1
        for i in range(0 if x.code else min(_BLOCK, stop - start)):
            block[i] = bits_float(address_of(x.data))
    for at in range(start, stop, _BLOCK):
        count = min(_BLOCK, stop - at)
        for first in range(0, arrays * _LOAD_WORDS, _LOAD_WORDS):
            pack(skip(loads, first + _LOAD_WORDS - 3), (at, count))
            invoke(loads[first], skip(loads, first + 1))
        if not bracket or invoke(bracket, (out.data, at, count, blocks)):
            invoke(evaluator, (blocks, count, size_of(out.code) < 8))
            invoke(storer, (out.data, at, count, skip(blocks, MAX_OPERANDS * _PITCH)))
    return 0


def evaluate(formula: Formula, out: Array, operands: Sequence[Array | float]) -> None:
    """Fill out, which has no gaps and no negative strides. The operands broadcast to it."""
    size, bracket = out.size, 0
    if size >= BRACKETS_FROM and out.itemsize < 8 and formula in BRACKETS:
        bracket = bracketed(formula)[encoding_of(out.dtype)].address
    given = out, (*operands, *_UNUSED[len(operands) :]), bracket, compiled(formula).address
    teams.run_over(apply[()], given, size, size)
