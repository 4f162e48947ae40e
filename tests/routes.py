"""Settings, as (module, name, value), that send small arrays down each of the CPU's routes."""

from reprosum._jobs.tiling import DirectLimits
from reprosum.cpu.common import schedule
from reprosum.cpu.matmul import attempt, levels, regions, sliced, thin
from reprosum.cpu.matmul import strategy as products
from reprosum.cpu.runtime import tiers
from reprosum.cpu.scatter import dense, small, table_pass
from reprosum.cpu.scatter import strategy as scatters
from reprosum.cpu.sums import ladder

EAGER_THREADS = [(schedule, "MIN_TASK", 8), (schedule, "MIN_PIECE", 2)]
NO_SPECIAL_KERNELS = tiers, "is_due", lambda *_: False

_GENERAL = [(small, "is_plain", lambda *form: False)]
_SORTED = [*_GENERAL, (table_pass, "scatter_into_tables", lambda *arguments: None)]
STRATEGIES = {
    "chosen": [],
    "tables": [*_GENERAL, (dense, "NARROW", 10**9)],
    "sorted": [*_SORTED, (dense, "FLAT_TERMS", 64), (dense, "FEW_TERMS", 0)],
    "sparse": [*_GENERAL, (scatters, "SPARSE_FROM", 0), (scatters, "SPARSE_RATIO", 0)],
}

_NOT_THIN, _NOT_DIRECT = (thin, "MIN_COLUMNS", 2**62), (products, "DIRECT", DirectLimits(0, 0, 0))
_DIRECT = [_NOT_THIN, (products, "DIRECT", products.DIRECT._replace(products=2**62))]
_SLICED = [_NOT_THIN, _NOT_DIRECT]
_BLAS = [*_SLICED, (levels, "SMALL", 0), (levels, "RIVALS_BLAS", False)]
_SMALL_BLOCKS = [
    (regions, "FUSED_LINES", 12),
    (regions, "FUSED_COLUMNS", 10),
    (regions, "MIN_SIDE", 2),
    (regions, "THREAD_WORDS", 5000),
    (regions, "MIN_SPAN", 32),
]


def _magnitudes_for_level_0(product):
    return levels.first_level(product) or regions.MAGNITUDES


MULTIPLIERS = {
    "direct": [*_DIRECT, (ladder, "QUICK_FROM", 10**9)],
    "quick": [*_DIRECT, (ladder, "QUICK_FROM", 0)],
    "small": _SLICED,
    "blas": [*_BLAS, (sliced, "CHUNK", 4)],
    "tiled": [*_BLAS, (regions, "TILE_WORDS", 1500), (regions, "MIN_SPAN", 16)],
    "own": [*_SLICED, (levels, "SMALL", 0), (levels, "RIVALS_BLAS", True), *_SMALL_BLOCKS],
    "entries": [*_SLICED, NO_SPECIAL_KERNELS],
    "patterns": [*_SLICED, (attempt, "LINES_A_RETRY", 10**9)],
    "magnitudes": [*_SLICED, (levels, "_level_foreseen", _magnitudes_for_level_0)],
    "thin": [_NOT_DIRECT, (thin, "MIN_COLUMNS", 1)],
}
