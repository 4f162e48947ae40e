"""Settings, as (module, name, value), that send small arrays down each of the CPU's routes."""

from reprosum._engine.host import blocks, dense, ladder, products, scatters, slices, small
from reprosum.cpu import gemm, schedule, table_pass

EAGER_THREADS = [(schedule, "MIN_TASK", 8), (schedule, "MIN_PIECE", 2)]

_GENERAL = [(small, "is_plain", lambda *form: False)]
_SORTED = [*_GENERAL, (table_pass, "scatter_into_tables", lambda *arguments: None)]
STRATEGIES = {
    "chosen": [],
    "tables": [*_GENERAL, (dense, "NARROW", 10**9)],
    "sorted": [*_SORTED, (dense, "FLAT_BLOCK", 64), (dense, "FEW_TERMS", 0)],
    "sparse": [*_GENERAL, (scatters, "SPARSE_FROM", 0), (scatters, "SPARSE_RATIO", 0)],
}

_SLICED = [(products, "_is_direct", lambda *sizes: False)]
_BLAS = [*_SLICED, (slices, "SMALL", 0), (slices, "RIVALS_BLAS", False)]
_SMALL_BLOCKS = [
    (blocks, "FUSED_LINES", 12),
    (blocks, "FUSED_COLUMNS", 10),
    (blocks, "MIN_SIDE", 2),
    (blocks, "THREAD_WORDS", 5000),
    (blocks, "MIN_SPAN", 32),
]
MULTIPLIERS = {
    "direct": [(products, "_is_direct", lambda *sizes: True), (ladder, "QUICK_FROM", 10**9)],
    "quick": [(products, "_is_direct", lambda *sizes: True), (ladder, "QUICK_FROM", 0)],
    "small": _SLICED,
    "blas": [*_BLAS, (gemm, "CHUNK", 4)],
    "tiled": [*_BLAS, (blocks, "TILE_WORDS", 1500), (blocks, "MIN_SPAN", 16)],
    "own": [*_SLICED, (slices, "SMALL", 0), (slices, "RIVALS_BLAS", True), *_SMALL_BLOCKS],
}
