import collections

import pytest
from hypothesis import HealthCheck, settings

import reprosum as rs
from reprosum._engine.host import dense, ladder, products, scatters, slices, small
from reprosum.cpu import gemm, grouping, moments, passes, prefixes, schedule, table_pass
from tests.backends import BACKENDS, open_backend

# No deadline: an example may compile a kernel.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=3000)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def two_threads():
    rs.set_num_threads(2)


@pytest.fixture(params=BACKENDS)
def backend(request):
    with open_backend(request.param) as backend:
        yield backend


@pytest.fixture
def eager_threads(monkeypatch):
    """Make arrays that the oracle can manage split into tasks as large ones do."""
    monkeypatch.setattr(schedule, "MIN_TASK", 8)
    monkeypatch.setattr(schedule, "MIN_PIECE", 2)


@pytest.fixture
def ran(monkeypatch):
    """Count the calls of each pass, by name."""
    counts = collections.Counter()

    def watch(module, name):
        function = getattr(module, name)

        def counted(*arguments):
            result = function(*arguments)
            declined = result is None and module in (small, table_pass)
            counts[name] += not declined
            return result

        monkeypatch.setattr(module, name, counted)

    for name in "estimate_sums", "resolve_open", "fold_sums":
        watch(passes, name)
    watch(table_pass, "scatter_into_tables")
    watch(grouping, "group_rows")
    watch(scatters, "_update_named_cells")
    watch(dense, "_scatter_block")
    watch(small, "scatter")
    watch(gemm.Attempt, "retry")
    watch(slices, "_second_round")
    watch(moments, "resolve_moments")
    watch(prefixes, "resolve_prefixes")
    return counts


_GENERAL = [(small, "is_plain", lambda *form: False)]
_SORTED = [*_GENERAL, (table_pass, "scatter_into_tables", lambda *arguments: None)]
STRATEGIES = {
    "chosen": [],
    "tables": [*_GENERAL, (dense, "NARROW", 10**9)],
    "sorted": [*_SORTED, (dense, "FLAT_BLOCK", 64), (dense, "FEW_TERMS", 0)],
    "sparse": [*_GENERAL, (scatters, "SPARSE_FROM", 0), (scatters, "SPARSE_RATIO", 0)],
}


@pytest.fixture(params=STRATEGIES)
def strategy(request, monkeypatch):
    """Force each way of scattering in turn."""
    for patch in STRATEGIES[request.param]:
        monkeypatch.setattr(*patch)
    return request.param


_SLICED = [(products, "_is_direct", lambda *sizes: False)]
_BLAS = [*_SLICED, (slices, "SMALL", 0)]
MULTIPLIERS = {
    "direct": [(products, "_is_direct", lambda *sizes: True), (ladder, "QUICK_FROM", 10**9)],
    "quick": [(products, "_is_direct", lambda *sizes: True), (ladder, "QUICK_FROM", 0)],
    "small": _SLICED,
    "blas": [*_BLAS, (gemm, "CHUNK", 4)],
    "tiled": [*_BLAS, (slices, "TILE_WORDS", 1500), (slices, "MIN_PANEL", 16)],
}


@pytest.fixture(params=MULTIPLIERS)
def multiplier(request, monkeypatch):
    """Force each way of multiplying matrices in turn."""
    for patch in MULTIPLIERS[request.param]:
        monkeypatch.setattr(*patch)
    return request.param
