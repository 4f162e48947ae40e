"""Runs a chain over arrays, in one loop along each row."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from reprosum._core.elementwise.chains import MAX_ARRAYS, Chain, Numbers
from reprosum._core.machine import portable
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.layout import Result
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import item_size, read, write_rounded
from reprosum.cpu.runtime.jit import Kernel, kernel


class _Pitched(NamedTuple):
    first: Result
    pitch: int


_Arrays = NamedTuple("_Arrays", [(f"array{n}", _Pitched) for n in range(MAX_ARRAYS)])  # type: ignore[misc]


@portable
def _read(rows: _Pitched, at: tuple[int, int]) -> float:
    return read(rows.first, at[0] * rows.pitch + at[1] * item_size(rows.first))  # type: ignore[no-any-return]


@portable
def _write(rows: _Pitched, at: tuple[int, int], x: float) -> None:
    write_rounded(rows.first, at[0] * rows.pitch + at[1] * item_size(rows.first), x)


@functools.cache
def kernel_of(chain: Chain) -> Kernel:
    follow = chain.through(_read, _write)

    def run(arrays: _Arrays, length: int, numbers: Numbers, start: int, stop: int) -> int:
        is_single = item_size(arrays.array0.first) == 4  # type: ignore[attr-defined]
        for row in range(start // length, -(-stop // length)):
            for column in range(max(start - row * length, 0), min(stop - row * length, length)):
                follow(arrays, (row, column), numbers, is_single)
        return 0

    run.__name__ = f"chain_{chain.function.__name__}"
    return kernel("result")(run)


def run_chain(chain: Chain, arrays: Sequence[Array], length: int, numbers: Numbers) -> None:
    size, rows = arrays[0].size, [(x, x.strides[0] if x.ndim else 0) for x in arrays]
    compiled = kernel_of(chain)[encoding_of(arrays[0].dtype)]
    given = (*rows, *rows[:1] * (MAX_ARRAYS - len(rows))), length, numbers
    teams.run_over(compiled, given, size, size * len(chain.targets))


def run_chain_on_each(chain: Chain, groups: Sequence[Sequence[Array]], numbers: Numbers) -> None:
    for arrays in groups:
        run_chain(chain, arrays, arrays[0].size, numbers)
