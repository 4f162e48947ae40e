"""How the CPU does each job: it picks a strategy, tiles the work and climbs the ladder."""

from reprosum._engine.host.arrays import broadcast_to, empty, from_host, memory_of, to_host, zeros
from reprosum._engine.host.formulas import evaluate
from reprosum._engine.host.indices import cells_needed, first_outside, read_entry
from reprosum._engine.host.products import multiply_integers, multiply_lines
from reprosum._engine.host.reductions import reduce_integers, reduce_real
from reprosum._engine.host.scatters import count, scatter, segment, update
from reprosum._engine.host.statistics import reduce_moment, scan, scan_integers
from reprosum._engine.host.totals import (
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

__all__ = [
    "add_folds",
    "add_terms",
    "add_while_exact",
    "broadcast_to",
    "carry_bins",
    "cells_needed",
    "condense",
    "count",
    "empty",
    "evaluate",
    "exact_dot",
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
