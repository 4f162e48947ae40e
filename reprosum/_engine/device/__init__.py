"""How a GPU does each job: it sizes the scratch and launches the kernels."""

from reprosum._engine.device.arrays import broadcast_to, empty, from_host, memory_of, to_host, zeros
from reprosum._engine.device.formulas import evaluate
from reprosum._engine.device.indices import cells_needed, first_outside, read_entry
from reprosum._engine.device.products import multiply_integers, multiply_lines
from reprosum._engine.device.reductions import reduce_integers, reduce_real
from reprosum._engine.device.scatters import count, scatter, segment, update
from reprosum._engine.device.statistics import reduce_moment, scan, scan_integers
from reprosum._engine.device.totals import (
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

__all__ = [
    "add_folds",
    "add_terms",
    "broadcast_to",
    "carry_bins",
    "cells_needed",
    "condense",
    "count",
    "empty",
    "evaluate",
    "first_outside",
    "from_host",
    "memory_of",
    "merge_folds",
    "merge_words",
    "multiply_integers",
    "multiply_lines",
    "read_entry",
    "reduce_integers",
    "reduce_moment",
    "reduce_real",
    "round_bins",
    "round_folds",
    "scan",
    "scan_integers",
    "scatter",
    "segment",
    "survey_terms",
    "to_host",
    "update",
    "zeros",
]
