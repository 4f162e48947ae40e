"""Settings, as (module, name, value), that send small arrays down each of the CPU's routes."""

import collections
import contextlib

import pytest

from reprosum.cpu.common import schedule
from reprosum.cpu.matmul import attempts, direct, ladder, levels, retrying, sliced, thin
from reprosum.cpu.runtime import teams, tiers
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.scatter import dense, few, grouping, table_pass
from reprosum.cpu.scatter import strategy as scatters
from reprosum.cpu.statistics import moments, prefixes
from reprosum.cpu.sums import exact, passes

EAGER_THREADS = [(teams, "MIN_TASK", 8), (schedule, "MIN_PIECE", 2)]
NO_SPECIAL_KERNELS = tiers, "ARE_ALLOWED", 0

_NOT_FEW = few, "MAX_TERMS", 0
STRATEGIES = {
    "chosen": [],
    "tables": [_NOT_FEW, (dense, "NARROW", 10**9)],
    "sorted": [
        _NOT_FEW,
        (table_pass, "ALLOWANCE", -(2**50)),
        (scatters, "FLAT_TERMS", 64),
        (dense, "FEW_TERMS", 0),
    ],
    "sparse": [_NOT_FEW, (scatters, "SPARSE_FROM", 0), (scatters, "SPARSE_RATIO", 0)],
}

_NOT_THIN = thin, "MIN_COLUMNS", 2**62
_NOT_DIRECT = [(ladder, f"DIRECT_{name}", 0) for name in ("USES", "PRODUCTS", "IN_ALL")]
_DIRECT = [_NOT_THIN, (ladder, "DIRECT_PRODUCTS", 2**62)]
_SLICED = [_NOT_THIN, *_NOT_DIRECT, (ladder, "HARD_FROM", 0)]
_BLAS = [*_SLICED, (ladder, "SMALL", 0), (ladder, "RIVALS_BLAS", 0)]
_SMALL_BLOCKS = [
    (attempts, "FUSED_LINES", 12),
    (attempts, "FUSED_COLUMNS", 10),
    (attempts, "MIN_SIDE", 2),
    (attempts, "THREAD_WORDS", 5000),
    (attempts, "MIN_SPAN", 32),
    (levels, "TILE_ENTRIES", 100),
]


def foreseeing(level_of):
    return [(levels, "LOOK_AHEAD_FROM", 0), (levels, "level_foreseen", level_of)]


MULTIPLIERS = {
    "direct": [*_DIRECT, (direct, "QUICK_FROM", 10**9)],
    "quick": [*_DIRECT, (direct, "QUICK_FROM", 0)],
    "small": _SLICED,
    "blas": [*_BLAS, (sliced, "CHUNK", 4)],
    "tiled": [*_BLAS, (attempts, "TILE_WORDS", 1500), (attempts, "MIN_SPAN", 16)],
    "own": [*_SLICED, (ladder, "SMALL", 0), (ladder, "RIVALS_BLAS", 1), *_SMALL_BLOCKS],
    "entries": [*_SLICED, NO_SPECIAL_KERNELS],
    "patterns": [*_SLICED, (retrying, "LINES_A_RETRY", 10**9)],
    "magnitudes": [*_SLICED, *foreseeing(lambda x: x.first_level() or attempts.MAGNITUDES)],
    "thin": [*_NOT_DIRECT, (thin, "MIN_COLUMNS", 1)],
}


@contextlib.contextmanager
def patched(*patches):
    """A kernel would not see a new object in a Setting's place."""
    with pytest.MonkeyPatch.context() as patch:
        for module, name, value in patches:
            old = getattr(module, name)
            patch.setattr(*((old, "value") if isinstance(old, Setting) else (module, name)), value)
        yield


_KERNELS = [
    passes.estimate_sums,
    exact.sum_exactly,
    table_pass.scatter_into_tables,
    grouping.group_rows,
    retrying.retry_lines,
    thin.multiply_thinly,
    moments.resolve_moments,
    prefixes.resolve_prefixes,
]
_FUNCTIONS = (scatters, "_update_named_cells"), (levels, "attempt"), (levels, "_level_for_sample")


class Ran:
    """How often strategies have picked some kernels, and some functions have run, by name."""

    def __init__(self, monkeypatch):
        self._calls = collections.Counter()
        for module, name in _FUNCTIONS:
            monkeypatch.setattr(module, name, self._counted(getattr(module, name)))
        self.clear()

    def _counted(self, function):
        def counted(*arguments):
            self._calls[function.__name__] += 1
            return function(*arguments)

        return counted

    def _totals(self):
        return self._calls + collections.Counter({x.function.__name__: x.uses for x in _KERNELS})

    def clear(self):
        self._before = self._totals()

    def names(self):
        return set(self._totals() - self._before)

    def __getitem__(self, name):
        known = {x.function.__name__ for x in _KERNELS} | {x for _, x in _FUNCTIONS}
        assert name in known
        return self._totals()[name] - self._before[name]
