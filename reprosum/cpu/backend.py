"""The CPU back end's only door.

It has this side of _jobs/backend.py, the jobs that only the CPU does, and the settings of threads.
"""

# ruff: noqa: F401

from reprosum.cpu import fourier, variants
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
from reprosum.cpu.chains import run_chain, run_chain_on_each
from reprosum.cpu.checksums import MULTIPLIER, add_checksum
from reprosum.cpu.common.arrays import broadcast_to, empty, from_host, memory_of, to_host, zeros
from reprosum.cpu.elementwise import evaluate
from reprosum.cpu.layers import bags, depthwise, distances, products, scans
from reprosum.cpu.layers.dropout import drop
from reprosum.cpu.layers.norms import norm_gradients, normalise
from reprosum.cpu.layers.softmax import map_rows
from reprosum.cpu.linalg import panels, rotations
from reprosum.cpu.linalg.lines import run as run_on_matrices
from reprosum.cpu.matmul.compressed import multiply as multiply_compressed
from reprosum.cpu.matmul.compressed import multiply_listed
from reprosum.cpu.matmul.strategy import multiply, multiply_integers
from reprosum.cpu.runtime.dlpack import viewer
from reprosum.cpu.runtime.interrupts import interrupts_held
from reprosum.cpu.runtime.jit import Kernel
from reprosum.cpu.runtime.nans import has_nan
from reprosum.cpu.runtime.pool import THREADS, run_all, share_threads_with
from reprosum.cpu.runtime.primitives import NumbaType
from reprosum.cpu.scatter.extremes import find_extremes
from reprosum.cpu.scatter.few import add_rows
from reprosum.cpu.scatter.indices import cells_needed, first_outside, read_entry, sort_by_cell
from reprosum.cpu.scatter.strategy import count, scatter, segment, update
from reprosum.cpu.statistics.strategy import reduce_moment, scan, scan_integers
from reprosum.cpu.sums.ladder import open_outputs
from reprosum.cpu.sums.strategy import reduce_integers, reduce_real
from reprosum.cpu.user_code import calls, cells
from reprosum.cpu.user_code.calls import NO_AXIS, Job
from reprosum.cpu.user_code.lowering import run as run_for_user
