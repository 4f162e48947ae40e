"""The public functions, for the layers above that are built on them."""

from reprosum._api.accumulator import Accumulator
from reprosum._api.add_at import add_at
from reprosum._api.contractions import einsum, tensordot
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
from reprosum._api.sparse import sum_duplicates
from reprosum._api.statistics import cumsum, nanstd, nanvar, norm, std, var
from reprosum._api.threads import get_num_threads, set_num_threads
from reprosum._api.weighted import average, histogram

__all__ = [
    "Accumulator",
    "add_at",
    "average",
    "bincount",
    "cumsum",
    "dot",
    "einsum",
    "get_num_threads",
    "histogram",
    "index_add",
    "index_add_",
    "linear",
    "matmul",
    "mean",
    "nanmean",
    "nanstd",
    "nansum",
    "nanvar",
    "norm",
    "scatter",
    "scatter_add",
    "scatter_add_",
    "segment_csr",
    "set_num_threads",
    "std",
    "sum",
    "sum_duplicates",
    "tensordot",
    "var",
]
