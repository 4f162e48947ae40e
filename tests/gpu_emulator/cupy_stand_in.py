"""As much of CuPy as reprosum and the tests use, over the emulated machine's memory."""

import contextvars
import ctypes
import sys
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np

_selected = contextvars.ContextVar("selected", default=(0,))  # a stack of ordinals


@dataclass(frozen=True)
class Device:
    id: int
    cublas_handle = property(lambda self: ("blas", self.id))

    def __enter__(self):
        _selected.set((*_selected.get(), self.id))

    def __exit__(self, *_):
        _selected.set(_selected.get()[:-1])


class MemoryPointer:
    def __init__(self, memory, device):
        self.memory, self.device, self.ptr = memory, device, memory.ctypes.data

    def __add__(self, offset):
        return MemoryPointer(self.memory[offset:], self.device)


class ndarray:
    """Its values are out of NumPy's reach, as a GPU's are. It has what our code asks of CuPy's."""

    def __init__(self, shape, dtype, memptr=None):
        buffer = None if memptr is None else memptr.memory
        assert buffer is not None or 0 in shape
        self.values = np.ndarray(shape, dtype, buffer)
        self.device = Device(_selected.get()[-1]) if memptr is None else memptr.device

    @classmethod
    def over(cls, values, device):
        array = cls.__new__(cls)
        array.values, array.device = values, device
        return array

    def __getattr__(self, name):
        if name in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes", "flags"):
            return getattr(self.values, name)
        raise AttributeError(name)

    def __array__(self, *_, **__):
        raise TypeError("a device array cannot be read implicitly")

    def __len__(self):
        return len(self.values)

    def _result(self, values):
        """A view stays where it is, and anything else is given device memory."""
        if np.may_share_memory(values, self.values):
            return self.over(values, self.device)
        with self.device:
            return sys.modules["cupy"].asarray(values)

    def __getitem__(self, key):
        keys = _unwrapped(key if isinstance(key, tuple) else (key,))
        return self._result(self.values[keys if any(x is ... for x in keys) else (*keys, ...)])

    def __setitem__(self, key, values):
        self.values[_unwrapped(key)] = _unwrapped(values)

    def __bool__(self):
        return bool(self.values)

    def transpose(self, *order):
        return self._result(self.values.transpose(*order))

    def astype(self, dtype, copy=True):
        assert self.device.id == _selected.get()[-1]
        with np.errstate(all="ignore"):
            return sys.modules["cupy"].asarray(self.values.astype(dtype))

    T = property(transpose)
    data = property(lambda self: MemoryPointer(self.values, self.device))


def _unwrapped(x):
    if isinstance(x, list | tuple):
        return type(x)(map(_unwrapped, x))
    return x.values if isinstance(x, ndarray) else x


def _by_numpy(function):
    def call(*arguments, **options):
        first = arguments[0][0] if isinstance(arguments[0], list) else arguments[0]
        with np.errstate(all="ignore"):
            return first._result(np.asarray(function(*_unwrapped(arguments), **options)))

    return call


for _name in [
    "reshape",
    "copy",
    "diagonal",
    "sum",
    "min",
    "max",
    "__le__",
    "__ge__",
    "__eq__",
    "__lt__",
    "__and__",
    "__add__",
    "__mul__",
]:
    setattr(ndarray, _name, _by_numpy(getattr(np.ndarray, _name)))


def make_module(machine):
    def alloc(size):
        ordinal = _selected.get()[-1]
        return MemoryPointer(machine.allocate(size, ordinal), Device(ordinal))

    def asarray(x):
        """Unlike CuPy's, this keeps the strides and the misalignment, for the tests' sake."""
        x = np.asarray(x)
        x = x.astype(x.dtype.newbyteorder("="), copy=False) if not x.dtype.isnative else x
        first, last = np.lib.array_utils.byte_bounds(x) if x.size else (x.ctypes.data,) * 2
        skew = first % x.itemsize
        pointer = alloc(last - first + skew) + skew
        offset = x.ctypes.data - first
        values = np.ndarray(x.shape, x.dtype, pointer.memory, offset, x.strides if x.size else None)
        distinct = tuple(slice(None if stride else 1) for stride in x.strides)
        values[distinct] = x[distinct]
        return ndarray.over(values, pointer.device)

    def matrices(address, dtype, items, stride, rows, columns, leading):
        """cuBLAS's matrices lie column by column."""
        each, live = np.dtype(dtype).itemsize, machine.allocations
        size = each * ((items - 1) * stride + (columns - 1) * leading + rows)
        assert leading >= rows
        assert any(a <= address <= z - size for a, z in live[_selected.get()[-1]].copy().items())
        memory, steps = (ctypes.c_char * size).from_address(address), (stride, 1, leading)
        return np.ndarray((items, rows, columns), dtype, memory, 0, [each * x for x in steps])

    def gemm(handle, turn_a, turn_b, m, n, k, alpha, a, lda, of_a, b, ldb, of_b, beta, *rest):
        c, ldc, of_c, items, *dtypes = rest
        short, long = dtypes or ("f8", "f8")
        factors = [np.frombuffer(ctypes.string_at(x, 8), long)[0] for x in (alpha, beta)]
        assert handle == ("blas", _selected.get()[-1]) and factors == [1, 0]
        assert turn_a and not turn_b
        a, b = (
            matrices(a, short, items, of_a, k, m, lda),
            matrices(b, short, items, of_b, k, n, ldb),
        )
        machine.multiply(a.mT, b, matrices(c, long, items, of_c, m, n, ldc))

    def typed_gemm(*given):
        """cuBLAS wants int8's addresses and leading dimensions to be multiples of 4."""
        assert [given[at] for at in (8, 12, 17, 21, 22)] == [3, 3, 10, 72, -1]
        assert not any(given[at] % 4 for at in (7, 9, 11, 13))
        gemm(*(x for at, x in enumerate(given[:21]) if at not in (8, 12, 17)), "i1", "i4")

    def get_current_stream():
        return SimpleNamespace(ptr=machine.streams[_selected.get()[-1]])

    module = ModuleType("cupy")
    module.ndarray, module.asarray = ndarray, asarray
    for name in (
        "where",
        "zeros_like",
        "moveaxis",
        "concatenate",
        "broadcast_to",
        "searchsorted",
        "ones_like",
    ):
        setattr(module, name, _by_numpy(getattr(np, name)))
    module.cuda = SimpleNamespace(Device=Device, alloc=alloc, get_current_stream=get_current_stream)
    module.cuda.cublas = SimpleNamespace(CUBLAS_OP_N=0, CUBLAS_OP_T=1, dgemmStridedBatched=gemm)
    module.cuda.cublas.gemmStridedBatchedEx = typed_gemm
    return module
