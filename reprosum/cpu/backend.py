"""The CPU's side of _jobs/backend.py, gathered from each job's strategy."""

# ruff: noqa: F401

from reprosum.cpu.accumulator.strategy import (
    add_folds,
    add_terms,
    add_while_exact,
    carry_bins,
    condense,
    exact_dot,
    merge_folds,
    merge_words,
    round_bins,
    round_folds,
    survey_terms,
)
from reprosum.cpu.chains import run_chain
from reprosum.cpu.common.arrays import broadcast_to, empty, from_host, memory_of, to_host, zeros
from reprosum.cpu.elementwise import evaluate
from reprosum.cpu.layers.norms import norm_gradients, normalise
from reprosum.cpu.layers.softmax import map_rows
from reprosum.cpu.matmul.strategy import multiply, multiply_integers
from reprosum.cpu.scatter.few import add_rows
from reprosum.cpu.scatter.indices import cells_needed, first_outside, read_entry
from reprosum.cpu.scatter.strategy import count, scatter, segment, update
from reprosum.cpu.statistics.strategy import reduce_moment, scan, scan_integers
from reprosum.cpu.sums.strategy import reduce_integers, reduce_real
