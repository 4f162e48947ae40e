"""The CUDA back end's only door.

It has this side of _jobs/backend.py, and what an array library's adapter builds on.
"""

# ruff: noqa: F401

from reprosum.cuda import losses, taps
from reprosum.cuda.accumulator.strategy import (
    add_folds,
    add_terms,
    carry_bins,
    condense,
    merge_folds,
    merge_words,
    round_bins,
    round_folds,
    survey_each,
    survey_terms,
)
from reprosum.cuda.chains import run_chain, run_chain_on_each
from reprosum.cuda.common.arrays import (
    DeviceArray,
    broadcast_to,
    empty,
    from_host,
    memory_of,
    to_host,
    zeros,
)
from reprosum.cuda.common.constants import constant
from reprosum.cuda.dropout import drop
from reprosum.cuda.elementwise import evaluate
from reprosum.cuda.layers import map_rows, norm_gradients, normalise
from reprosum.cuda.matmul.strategy import multiply, multiply_integers
from reprosum.cuda.runtime.driver import outside_capture
from reprosum.cuda.runtime.gpu import (
    Gpu,
    raise_posted_fault,
    require_classical_products,
    wait_for_faults,
)
from reprosum.cuda.scatter.faults import defer as defer_fault
from reprosum.cuda.scatter.indices import cells_needed, first_outside, read_entry
from reprosum.cuda.scatter.strategy import count, scatter, segment, update
from reprosum.cuda.statistics import norms
from reprosum.cuda.statistics.averages import average
from reprosum.cuda.statistics.strategy import reduce_moment, scan, scan_integers
from reprosum.cuda.sums.strategy import reduce_integers, reduce_real
