"""The GPU's side of _jobs/backend.py, gathered from each job's strategy."""

# ruff: noqa: F401

from reprosum.cuda.accumulator.strategy import (
    add_folds,
    add_terms,
    carry_bins,
    condense,
    merge_folds,
    merge_words,
    round_bins,
    round_folds,
    survey_terms,
)
from reprosum.cuda.chains import run_chain
from reprosum.cuda.common.arrays import broadcast_to, empty, from_host, memory_of, to_host, zeros
from reprosum.cuda.elementwise import evaluate
from reprosum.cuda.layers import map_rows, norm_gradients, normalise
from reprosum.cuda.matmul.strategy import multiply, multiply_integers
from reprosum.cuda.scatter.indices import cells_needed, first_outside, read_entry
from reprosum.cuda.scatter.strategy import count, scatter, segment, update
from reprosum.cuda.statistics.strategy import reduce_moment, scan, scan_integers
from reprosum.cuda.sums.strategy import reduce_integers, reduce_real
