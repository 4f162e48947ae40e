"""How the CPU does each job: it picks a strategy, tiles the work and climbs the ladder."""

from reprosum._engine.host.arrays import broadcast_to, empty, memory_of, zeros
from reprosum._engine.host.indices import cells_needed, first_outside, read_entry
from reprosum._engine.host.products import multiply_integers, multiply_lines
from reprosum._engine.host.reductions import reduce_integers, reduce_real
from reprosum._engine.host.scatters import count, scatter, segment, update
from reprosum._engine.host.statistics import reduce_moment, scan, scan_integers

__all__ = [
    "broadcast_to",
    "cells_needed",
    "count",
    "empty",
    "first_outside",
    "memory_of",
    "multiply_integers",
    "multiply_lines",
    "read_entry",
    "reduce_integers",
    "reduce_moment",
    "reduce_real",
    "scan",
    "scan_integers",
    "scatter",
    "segment",
    "update",
    "zeros",
]
