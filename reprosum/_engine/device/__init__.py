"""How a GPU does each job: it sizes the scratch and launches the kernels."""

from reprosum._engine.device.arrays import broadcast_to, empty, memory_of, zeros
from reprosum._engine.device.indices import cells_needed, first_outside, read_entry
from reprosum._engine.device.products import multiply_integers, multiply_lines
from reprosum._engine.device.reductions import reduce_integers, reduce_real
from reprosum._engine.device.scatters import count, scatter, segment, update
from reprosum._engine.device.statistics import reduce_moment, scan, scan_integers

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
