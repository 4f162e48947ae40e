import gc
import re

import pytest
from hypothesis import HealthCheck, settings

import reprosum as rs
from reprosum.cpu.runtime import tiers
from tests import tiers as tiers_of_tests
from tests.backends import BACKENDS, open_backend
from tests.routes import EAGER_THREADS, MULTIPLIERS, STRATEGIES, Ran, patched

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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Whatever uses the GPU emulator, starts a process or has a complex oracle is slow."""
    # Short files come last, so that the workers end together.
    items.sort(key=lambda x: (x.path.parent.name == "torch") * (1 + (x.path.name not in _LONGEST)))
    is_soak, is_slow = map(tiers_of_tests.matcher, (tiers_of_tests.SOAK, tiers_of_tests.SLOW))
    for item in items:
        if is_soak(item.nodeid):
            item.add_marker(pytest.mark.soak)
        code = getattr(getattr(item, "function", None), "__code__", None)
        starts_process = _PROCESS_STARTERS & set(getattr(code, "co_names", ()))
        if (
            starts_process
            or is_slow(item.nodeid)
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


@pytest.fixture(params=BACKENDS)
def backend(request):
    with open_backend(request.param) as backend:
        yield backend


@pytest.fixture
def eager_threads():
    """Make arrays that the oracle can manage split into tasks as large ones do."""
    with patched(*EAGER_THREADS):
        yield


@pytest.fixture
def ran(monkeypatch):
    return Ran(monkeypatch)


@pytest.fixture(params=STRATEGIES)
def strategy(request):
    """Force each way of scattering in turn."""
    with patched(*STRATEGIES[request.param]):
        yield request.param


@pytest.fixture(params=MULTIPLIERS)
def multiplier(request):
    """Force each way of multiplying matrices in turn."""
    with patched(*MULTIPLIERS[request.param]):
        yield request.param
