"""Runs a chain over arrays, an element a thread at a time."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from reprosum._core.elementwise.chains import MAX_ARRAYS, Chain, Numbers
from reprosum._core.machine import portable
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.runtime.elements import FLOAT32, FLOAT64, read, size_of, write_rounded
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.primitives import divide, own_range


class Rows(NamedTuple):
    first: Address
    pitch: int


Arrays = NamedTuple("Arrays", [(f"array{n}", Rows) for n in range(MAX_ARRAYS)])  # type: ignore[misc]


@portable
def _at(rows: Rows, row: int, column: int, code: int) -> int:
    return rows.first + row * rows.pitch + column * size_of(code)


@portable
def _read(rows: Rows, row: int, column: int, code: int) -> float:
    return read(_at(rows, row, column, code), code)


@functools.cache
def kernel_of(chain: Chain) -> Kernel:
    function, operands, results = chain

    def run(arrays: Arrays, size: int, length: int, numbers: Numbers, given_code: int) -> None:
        (start, stop), code = own_range(size), FLOAT32 if given_code == FLOAT32 else FLOAT64
        for number in range(start, stop, THREADS):
            row, column = divide(number, length)
            # The compiler drops the loads that the chain does not use.
            elements = (
                _read(arrays[0], row, column, code),
                _read(arrays[1], row, column, code),
                _read(arrays[2], row, column, code),
                _read(arrays[3], row, column, code),
                _read(arrays[4], row, column, code),
                _read(arrays[5], row, column, code),
                _read(arrays[6], row, column, code),
                _read(arrays[7], row, column, code),
            )
            found = function(elements, numbers, code == FLOAT32)
            for k in range(results):
                write_rounded(_at(arrays[operands + k], row, column, code), code, found[k])

    run.__name__ = function.__name__
    return Kernel(run)


def run_chain(chain: Chain, arrays: Sequence[DeviceArray], length: int, numbers: Numbers) -> None:
    first, rows = arrays[0], [Rows(x.address, x.strides[0] if x.ndim else 0) for x in arrays]
    rows += rows[:1] * (MAX_ARRAYS - len(rows))
    given = Arrays(*rows), first.size, length, numbers, walks.code_of(first.dtype)
    first.gpu.sweep(kernel_of(chain), first.size, *given)
