import collections
import gc
import re

import pytest
from hypothesis import HealthCheck, settings

import reprosum as rs
from reprosum.cpu.matmul import attempt, levels, thin
from reprosum.cpu.runtime import pool, tiers
from reprosum.cpu.scatter import dense, grouping, small, table_pass
from reprosum.cpu.scatter import strategy as scatters
from reprosum.cpu.statistics import moments, prefixes
from reprosum.cpu.sums import passes
from tests.backends import BACKENDS, open_backend
from tests.routes import EAGER_THREADS, MULTIPLIERS, STRATEGIES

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
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=12)
settings.load_profile("seeded")
tiers.TERMS = 0  # or what a test reaches would depend on the cache and on the tests before it

_PROCESS_STARTERS = {"run_python", "run_script", "launch", "subprocess"}
_LONGEST = {"test_sweep.py", "test_layouts.py", "test_fusions.py", "test_batch_trainer.py"}


def pytest_collection_modifyitems(items):
    """Whatever uses the GPU emulator, starts a process or has a complex oracle is slow."""
    # Short files come last, so that the workers end together.
    items.sort(key=lambda x: (x.path.parent.name == "torch") * (1 + (x.path.name not in _LONGEST)))
    for item in items:
        code = getattr(getattr(item, "function", None), "__code__", None)
        starts_process = _PROCESS_STARTERS & set(getattr(code, "co_names", ()))
        if (
            starts_process
            or re.search(r"emulat|\[.*complex", item.nodeid)
            or item.path.parent.name == "cuda"
        ):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # Compiling makes many objects, and each full collection would walk all of torch's as well.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def two_threads():
    rs.set_num_threads(2)
    for forget in pool.on_change:  # a plan from another test would go round this one's patches
        forget()


@pytest.fixture(params=BACKENDS)
def backend(request):
    with open_backend(request.param) as backend:
        yield backend


@pytest.fixture
def eager_threads(monkeypatch):
    """Make arrays that the oracle can manage split into tasks as large ones do."""
    for patch in EAGER_THREADS:
        monkeypatch.setattr(*patch)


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
    watch(dense, "_scatter_flattened")
    watch(small, "scatter")
    watch(attempt.Attempt, "retry_with")
    watch(levels, "_redo")
    watch(thin, "_multiply_share")
    watch(moments, "resolve_moments")
    watch(prefixes, "resolve_prefixes")
    return counts


@pytest.fixture(params=STRATEGIES)
def strategy(request, monkeypatch):
    """Force each way of scattering in turn."""
    for patch in STRATEGIES[request.param]:
        monkeypatch.setattr(*patch)
    return request.param


@pytest.fixture(params=MULTIPLIERS)
def multiplier(request, monkeypatch):
    """Force each way of multiplying matrices in turn."""
    for patch in MULTIPLIERS[request.param]:
        monkeypatch.setattr(*patch)
    return request.param
