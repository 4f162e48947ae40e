"""Floating-point sums, scatters and products that return the exact result, rounded once."""

from reprosum._api.accumulator import Accumulator
from reprosum._api.products import dot, linear, matmul
from reprosum._api.reductions import mean, nanmean, nansum, sum
from reprosum._api.scatters import (
    bincount,
    index_add,
    index_add_,
    scatter,
    scatter_add,
    scatter_add_,
    segment_csr,
)
from reprosum._api.statistics import cumsum, norm, var
from reprosum._api.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Accumulator",
    "bincount",
    "cumsum",
    "dot",
    "get_num_threads",
    "index_add",
    "index_add_",
    "linear",
    "matmul",
    "mean",
    "nanmean",
    "nansum",
    "norm",
    "scatter",
    "scatter_add",
    "scatter_add_",
    "segment_csr",
    "set_num_threads",
    "sum",
    "var",
]
