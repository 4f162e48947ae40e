"""The back ends, behind one interface: the CPU, the emulator, and a real GPU through CuPy."""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tests.helpers import KINDS

# Settings under which small arrays take the routes of large ones.
TIGHT = {
    "matmul.strategy": {
        "DIRECT": SimpleNamespace(admit=lambda items, rows, columns, _: rows * columns == 1)
    },
    "matmul.levels": {"CHUNK": 16, "SCRATCH_ALLOWANCE": 1 << 14},
    "scatter.strategy": {"SPARSE_FROM": 0, "GATHERED_FROM": 4},
    "scatter.gather_pass": {"CHUNK_BITS": 1, "MIN_CHUNKS": 2},
    "scatter.table_pass": {"TABLE_ALLOWANCE": 1 << 14},
    "scatter.table": {"HUBS_FROM": 0, "HUB_WORDS": 16, "MAX_DEPOSITS": 20, "QUICK_FROM": 0},
    "sums.ladder": {"MIN_RUN": 2, "LONG_AXIS": 4, "FEW_TERMS": 0},
    "statistics.strategy": {"MAX_STATES": 200, "MAX_OUTPUTS": 300},
}
BY_INT8 = {
    "matmul.strategy": TIGHT["matmul.strategy"],
    "matmul.levels": {"SLOW_FLOAT64": 0, "INTEGER_LENGTH": 0, "INTEGER_PRODUCTS": 0},
}
_BY_ATOMICS = {"scatter.strategy": {"GATHERED_FROM": 2**62}}
_GATHERED = {"scatter.strategy": {"GATHERED_FROM": 1}}
# Settings that send scatters down one route each.
GPU_ROUTES = {
    "tables": _BY_ATOMICS | {"scatter.table": {"QUICK_FROM": 2**62}},
    "quick": _BY_ATOMICS | {"scatter.table": {"QUICK_FROM": 0}},
    "hubs": _BY_ATOMICS | {"scatter.table": {"QUICK_FROM": 0, "HUBS_FROM": 0}},
    "unlinked": _BY_ATOMICS | {"scatter.table_pass": {"MAX_LINKED": 0}},
    "tiled": _BY_ATOMICS | {"scatter.table_pass": {"MAX_LINKED": 0, "TABLE_ALLOWANCE": 1 << 11}},
    "gathered": _GATHERED | {"scatter.gather_pass": {"MIN_CHUNKS": 2**62}},
    "chunked": _GATHERED | {"scatter.gather_pass": {"CHUNK_BITS": 2, "MIN_CHUNKS": 1}},
    "sparse": {"scatter.strategy": {"SPARSE_FROM": 0, "SPARSE_RATIO": 0}},
}


@contextlib.contextmanager
def forced(settings):
    with contextlib.ExitStack() as stack:
        for module, changes in settings.items():
            stack.enter_context(mock.patch.multiple(f"reprosum.cuda.{module}", **changes))
        yield


def without_terms():
    """Make an entry of a product come out as zero if its planes leave it open."""
    from reprosum.cuda.matmul import levels

    def none(left, right, described=levels._direct_terms):
        return described(left[..., :0], right[..., :0])

    return mock.patch.object(levels, "_direct_terms", none)


def on_hardware(*names):
    """Return these parameters, marked, if this machine has a CUDA driver."""
    try:
        ctypes.CDLL("libcuda.so.1")  # find_library would miss one that only LD_LIBRARY_PATH has
    except OSError:
        return []
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


BACKENDS = ["cpu", "emulator-1", "emulator-2", "emulator-3-tight"]
BACKENDS += on_hardware("cupy-4", "cupy-5-tight")


class Backend:
    def __init__(self, seed, to_device, to_host, gpu=None):
        self.gpu = gpu  # the emulated one
        self.kinds = list(KINDS)[seed % 2 :: 2] if seed < 3 else list(KINDS)  # to save time
        self.rng, self.to_device, self.to_host = np.random.default_rng(seed), to_device, to_host

    def __call__(self, function, *arguments, **options):
        """Call a function with its NumPy arrays on the device, and fetch the result."""
        moved = [self.to_device(x) if isinstance(x, np.ndarray) else x for x in arguments]
        return self.to_host(function(*moved, **options))


def _to_cupy(cupy, x):
    """Copy an array with its strides."""
    if x.size == 0:
        return cupy.empty(x.shape, x.dtype)
    lowest = x[(*[slice(-1, None) if stride < 0 else slice(1) for stride in x.strides], None)]
    first, last = np.lib.array_utils.byte_bounds(x)
    span = np.lib.stride_tricks.as_strided(lowest.reshape(1).view(np.uint8), (last - first,), (1,))
    pointer = cupy.asarray(span.copy()).data + (x.ctypes.data - first)
    return cupy.ndarray(x.shape, x.dtype, pointer, x.strides)


def _real_gpu():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("there is no GPU")
    return lambda x: _to_cupy(cupy, x), lambda x: np.array(x.get(), order="C")


@contextlib.contextmanager
def open_backend(name):
    kind, *options = name.split("-")
    with contextlib.ExitStack() as stack:
        if kind == "cpu":
            yield Backend(0, lambda x: x, np.asarray)
            return
        if kind == "cupy":
            moves = _real_gpu()
        else:
            from tests.gpu_emulator import emulated_gpu

            gpu = stack.enter_context(
                emulated_gpu(int(options[0]), multiprocessors=int(options[0]))
            )
            moves = gpu.to_device, gpu.to_host, gpu
        for option in options[1:]:
            stack.enter_context(forced(TIGHT if option == "tight" else GPU_ROUTES[option]))
        yield Backend(int(options[0]), *moves)
