"""Runs a chain over arrays, a short block at a time."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from reprosum._core.elementwise.chains import MAX_ARRAYS, Chain, Elements, Numbers
from reprosum._core.machine import portable
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.layout import Result
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import item_size, read, write_rounded
from reprosum.cpu.runtime.jit import Kernel, kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, skip, stack_words
from reprosum.cpu.runtime.words import pack, unpack

# Copies on the stack are known to be apart, so their loop vectorises. With so few elements, the
# loads of one block overlap the arithmetic of the last.
_BLOCK = 32


class _Rows(NamedTuple):
    first: Result
    pitch: int


_Arrays = NamedTuple("_Arrays", [(f"array{n}", _Rows) for n in range(MAX_ARRAYS)])  # type: ignore[misc]
_UNUSED = ((None, 0),) * MAX_ARRAYS


@portable
def _elements(x: Floats) -> Elements:
    first, second, third, fourth = x[0], x[_BLOCK], x[2 * _BLOCK], x[3 * _BLOCK]
    return first, second, third, fourth, x[4 * _BLOCK], x[5 * _BLOCK], x[6 * _BLOCK], x[7 * _BLOCK]


@portable
def _load(array: Result, block: Floats, count: int) -> None:
    for i in range(count):
        block[i] = read(array, i * item_size(array))


@portable
def _store(array: Result, block: Floats, count: int) -> None:
    for i in range(count):
        write_rounded(array, i * item_size(array), block[i])


@functools.cache
def kernel_of(chain: Chain) -> Kernel:
    function, operands, results = chain

    def run(arrays: _Arrays, length: int, numbers: Numbers, start: int, stop: int) -> int:
        x, table = as_floats(stack_words(MAX_ARRAYS * _BLOCK)), stack_words(2 * MAX_ARRAYS)
        (row, column), size = divmod(start, length), item_size(arrays[0].first)
        pack(table, arrays)
        for i in range(operands * _BLOCK):
            x[i] = 1.0
        while start < stop:
            count = min(_BLOCK, length - column, stop - start)
            for k in range(operands):
                first, pitch = unpack(skip(table, 2 * k), arrays[0])
                if count == _BLOCK:  # unrolled
                    _load(skip(first, row * pitch + column * size), skip(x, k * _BLOCK), _BLOCK)
                else:
                    _load(skip(first, row * pitch + column * size), skip(x, k * _BLOCK), count)
            for i in range(_BLOCK):
                found = function(_elements(skip(x, i)), numbers, size == 4)
                for k in range(results):
                    x[(operands + k) * _BLOCK + i] = found[k]
            for k in range(operands, operands + results):
                first, pitch = unpack(skip(table, 2 * k), arrays[0])
                if count == _BLOCK:
                    _store(skip(first, row * pitch + column * size), skip(x, k * _BLOCK), _BLOCK)
                else:
                    _store(skip(first, row * pitch + column * size), skip(x, k * _BLOCK), count)
            start, column = start + count, column + count
            row, column = (row + 1, 0) if column == length else (row, column)
        return 0

    run.__name__ = f"chain_{function.__name__}"
    return kernel("result")(run)


def run_chain(chain: Chain, arrays: Sequence[Array], length: int, numbers: Numbers) -> None:
    size, rows = arrays[0].size, [(x, x.strides[0] if x.ndim else 0) for x in arrays]
    compiled = kernel_of(chain)[encoding_of(arrays[0].dtype)]
    teams.run_over(compiled, ((*rows, *_UNUSED[len(rows) :]), length, numbers), size, 4 * size)
