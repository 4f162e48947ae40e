"""Exact sums inside your own Numba code, on the CPU and on a GPU.

Importing this also lets `@njit` functions call `reprosum.sum` and its relatives.
"""

from reprosum.numba import _adding, _functions  # noqa: F401 - they teach Numba our functions
from reprosum.numba._cells import accumulator, add, add_product, clear, result, zeros

__all__ = ["accumulator", "add", "add_product", "clear", "result", "zeros"]
