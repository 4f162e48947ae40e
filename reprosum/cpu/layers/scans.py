"""Running products by doubling: each element meets the one 1, 2, 4... places before it."""

import numpy as np

from reprosum._core.machine import portable
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.layout import Result
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import item_size, read, write_rounded
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats
from reprosum.cpu.runtime.vectors import LANES, load, store


@portable
def multiply_running(line: Floats, length: int) -> None:
    """Replace a line by its running products.

    It works from the end, so that each element meets what the other held a step ago.
    """
    step = 1
    while step < length:
        whole = (length - step) & -LANES
        for i in range(length - LANES, length - whole - 1, -LANES):
            store(line, i, load(line, i - step) * load(line, i))
        for i in range(length - whole - 1, step - 1, -1):
            line[i] *= line[i - step]
        step *= 2


@kernel("result")
def running_products(x: Result, out: Result, count: int, length: int, line: Floats) -> int:
    size = item_size(x)
    for first in range(0, count * length, length):
        for i in range(length):
            line[i] = read(x, (first + i) * size)
        multiply_running(line, length)
        for i in range(length):
            write_rounded(out, (first + i) * size, line[i])
    return 0


def multiply_along(x: Array, out: Array) -> None:
    """Write each row's running products. Both are contiguous, of one shape and dtype, not empty."""
    tasks = [(*share, *share[0].shape, np.empty(x.shape[-1])) for share in teams.row_shares(x, out)]
    teams.launch(running_products[encoding_of(x.dtype)], tasks)
