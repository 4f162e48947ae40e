"""Running products by doubling: each element meets the one 1, 2, 4... places before it."""

import numpy as np

from reprosum._core.machine import portable
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.layout import Result
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import item_size, read, write_rounded
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, skip
from reprosum.cpu.runtime.vectors import LANES, broadcast, load, store, where_below


@portable
def _double(line: Floats, step: int, length: int) -> None:
    """From the end, so that each element meets what the other held before this step."""
    whole = (length - step) & -LANES
    for i in range(length - LANES, length - whole - 1, -LANES):
        store(line, i, load(line, i - step) * load(line, i))
    for i in range(length - whole - 1, step - 1, -1):
        line[i] *= line[i - step]


@kernel("result")
def running_products(x: Result, out: Result, count: int, length: int, line: Floats) -> int:
    size = item_size(x)
    for first in range(0, count * length, length):
        for i in range(length):
            line[i] = read(x, (first + i) * size)
        step = 1
        while step < length:
            _double(line, step, length)
            step *= 2
        for i in range(length):
            write_rounded(out, (first + i) * size, line[i])
    return 0


@kernel()
def running_scaled_products(fractions: Floats, exponents: Floats, count: int, length: int) -> int:
    """In place. A fraction from 0.5 up to 1 in size stays so, and its exponent takes the rest."""
    half, one = broadcast(0.5), broadcast(1.0)
    for first in range(0, count * length, length):
        line, powers, step = skip(fractions, first), skip(exponents, first), 1
        while step < length:
            _double(line, step, length)
            for i in range(length - 1, step - 1, -1):
                powers[i] += powers[i - step]
            for i in range(0, length & -LANES, LANES):
                x = load(line, i)
                store(line, i, x + where_below(abs(x), half, x))
                store(powers, i, load(powers, i) - where_below(abs(x), half, one))
            for i in range(length & -LANES, length):
                if abs(line[i]) < 0.5:
                    line[i], powers[i] = 2 * line[i], powers[i] - 1
            step *= 2
    return 0


def multiply_along(x: Array, out: Array) -> None:
    """Both are contiguous, of one shape and dtype, and not empty. The products run along rows."""
    tasks = [(*share, *share[0].shape, np.empty(x.shape[-1])) for share in teams.row_shares(x, out)]
    teams.launch(running_products[encoding_of(x.dtype)], tasks)


def multiply_scaled_along(fractions: Array, exponents: Array) -> None:
    """Do likewise in place, on float64."""
    tasks = [(*share, *share[0].shape) for share in teams.row_shares(fractions, exponents)]
    teams.launch(running_scaled_products[()], tasks)
