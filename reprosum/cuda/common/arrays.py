"""Strided views of device memory, with the part of NumPy's interface that the engine uses."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from reprosum._jobs.dtypes import Array, DType
from reprosum.cuda.common import copies, walks
from reprosum.cuda.common.layout import AXES
from reprosum.cuda.runtime.gpu import Gpu, Owner

Sizes = tuple[int, ...]

_MAX_BYTES = 1 << 62


def _packed_strides(shape: Sizes, step: int) -> Sizes:
    strides: Sizes = ()
    for size in shape[::-1]:
        strides, step = (step, *strides), step * (size or 1)
    return strides


class DeviceArray:
    __slots__ = "address", "dtype", "gpu", "owner", "shape", "size", "strides"

    def __init__(
        self, gpu: Gpu, owner: Owner, address: int, dtype: DType, shape: Sizes, strides: Sizes
    ) -> None:
        self.gpu, self.owner, self.address = gpu, owner, address
        self.dtype, self.shape, self.strides = dtype, shape, strides
        self.size = math.prod(shape)

    @classmethod
    def empty(cls, gpu: Gpu, shape: Sequence[int], dtype: DTypeLike) -> Self:
        shape, dtype = tuple(shape), np.dtype(dtype)
        out = cls(gpu, None, 0, dtype, shape, _packed_strides(shape, dtype.itemsize))
        if out.size * dtype.itemsize > _MAX_BYTES:
            raise MemoryError(f"an array of shape {shape} and dtype {dtype} is too large")
        out.owner, out.address = gpu.reserve(shape, dtype)
        return out

    @classmethod
    def zeros(cls, gpu: Gpu, shape: Sequence[int], dtype: DTypeLike) -> Self:
        return cls.empty(gpu, shape, dtype).fill_bytes(0)

    @classmethod
    def from_host(cls, gpu: Gpu, x: Array) -> Self:
        x = np.asarray(x, x.dtype.newbyteorder("="), order="C")
        out = cls.empty(gpu, x.shape, x.dtype)
        if x.size:
            gpu.write(out.address, x.ctypes.data, x.nbytes)
        return out

    def to_host(self) -> Array:
        """Wait for the stream, and return a copy."""
        x, out = self.contiguous(), np.empty(self.shape, self.dtype)
        if out.size:
            self.gpu.read(out.ctypes.data, x.address, out.nbytes)
        return out

    def export(self) -> Any:
        return self.gpu.export(self.contiguous())

    def fill_bytes(self, byte: int) -> Self:
        """Set every byte of a contiguous array."""
        if self.size:
            self.gpu.fill(self.address, byte, self.nbytes)
        return self

    ndim = property(lambda self: len(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.dtype.itemsize)
    real = property(lambda self: self._part(0), lambda self, x: self._part(0).assign(x))
    imag = property(lambda self: self._part(1), lambda self, x: self._part(1).assign(x))

    @property
    def mT(self) -> Self:
        shape, strides = self.shape, self.strides
        return self.restrided(shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1])

    def __len__(self) -> int:
        return self.shape[0]

    def restrided(
        self, shape: Sizes, strides: Sizes, offset: int = 0, dtype: DTypeLike | None = None
    ) -> Self:
        """View the same memory with another layout. Strides and the offset are in bytes."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        return type(self)(self.gpu, self.owner, self.address + offset, dtype, shape, strides)

    def _part(self, part: int) -> Self:
        size = self.itemsize // 2
        return self.restrided(self.shape, self.strides, part * size, f"f{size}")

    def __getitem__(self, key: Any) -> Self:
        """Take integers that are in range, slices, None and one Ellipsis."""
        keys = key if type(key) is tuple else (key,)
        shape: list[int] = []
        strides: list[int] = []
        offset = axis = 0
        for entry in keys:
            if entry is None:
                shape.append(1)
                strides.append(0)
            elif entry is ...:
                stop = axis + len(self.shape) - len(keys) + keys.count(None) + 1
                shape += self.shape[axis:stop]
                strides += self.strides[axis:stop]
                axis = stop
            else:
                chosen: Any = range(self.shape[axis])[entry]
                stride = self.strides[axis]
                if type(chosen) is range:
                    shape.append(len(chosen))
                    strides.append(stride * chosen.step)
                    chosen = chosen.start
                offset, axis = offset + stride * chosen, axis + 1
        return self.restrided(
            (*shape, *self.shape[axis:]), (*strides, *self.strides[axis:]), offset
        )

    def __setitem__(self, key: Any, x: "DeviceArray") -> None:
        self[key].assign(x)

    def transpose(self, order: Sequence[int]) -> Self:
        shape, strides = [self.shape[i] for i in order], [self.strides[i] for i in order]
        return self.restrided(tuple(shape), tuple(strides))

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        own, kept, shape = self.shape, self.strides, tuple(shape)
        if own == shape:
            return self
        if 1 in own:
            kept = tuple([0 if size == 1 else step for size, step in zip(own, kept, strict=True)])
        return self.restrided(shape, (0,) * (len(shape) - len(own)) + kept)

    def first_row(self, shape: Sizes) -> Self:
        """Return self[:, :1], repeated to a shape that differs from its own only along axis 1."""
        return self.restrided(shape, (self.strides[0], 0, *self.strides[2:]))

    def view(self, dtype: DTypeLike) -> Self:
        """View the bits as another dtype.

        If the size of an element changes, the last axis is contiguous.
        """
        size = np.dtype(dtype).itemsize
        if size == self.itemsize:
            return self.restrided(self.shape, self.strides, 0, dtype)
        shape = (*self.shape[:-1], self.shape[-1] * self.itemsize // size)
        return self.restrided(shape, (*self.strides[:-1], size), 0, dtype)

    def viewed_as(self, shape: Sizes) -> Self | None:
        """Reshape without a copy, or return None."""
        if self.is_contiguous():
            return self.restrided(shape, _packed_strides(shape, self.dtype.itemsize))
        runs, strides, left, stride = iter(walks.join([self])), [], 1, self.itemsize
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, axis = next(runs)
                stride = self.strides[axis]
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.restrided(shape, tuple(strides[::-1]))

    def reshape(self, *sizes: Any) -> Self:
        shape = tuple(sizes if isinstance(sizes[0], int) else sizes[0])
        if -1 in shape:
            shape = tuple(self.size // -math.prod(shape) if n == -1 else n for n in shape)
        view = self.viewed_as(shape)
        return self.copy().reshape(shape) if view is None else view

    def assign(self, x: "DeviceArray", flipped: int = 0) -> None:
        """Copy bits of the same size from an array that broadcasts, inverting some."""
        target, x = self, x.broadcast_to(self.shape)
        word = math.gcd(8, self.itemsize, self.address, x.address, *self.strides, *x.strides)
        if word != self.itemsize or self.dtype.kind == "c":
            target, x = (y[..., None].view(f"u{word}") for y in (target, x))
        axes = walks.join([target, x], reorder=True)
        if len(axes) <= AXES:
            self.gpu.sweep(copies.copy, target.size, *walks.describe(axes, [target, x]), flipped)
            return
        for key in target.split_keys(target.ndim):
            target[key].assign(x[key], flipped)

    def split_keys(self, axes: int) -> list[tuple[slice, ...]]:
        """Return a key for each position along the shortest of the first few axes.

        Axes of size 1 are passed over.
        """
        size, axis = min((size, axis) for axis, size in enumerate(self.shape[:axes]) if size > 1)
        return [(*[slice(None)] * axis, slice(at, at + 1)) for at in range(size)]

    def copy(self, flipped: int = 0) -> Self:
        out = self.empty(self.gpu, self.shape, self.dtype)
        out.assign(self, flipped)
        return out

    def __neg__(self) -> Self:
        """Negate an array of real floats, by flipping the sign bits."""
        return self.copy(-1 << (8 * self.itemsize - 1))

    def is_contiguous(self) -> bool:
        shape, step = self.shape, self.dtype.itemsize
        for axis in range(len(shape) - 1, -1, -1):
            if self.strides[axis] != step and shape[axis] != 1:
                return self.size == 0
            step *= shape[axis]
        return True

    def contiguous(self) -> Self:
        return self if self.is_contiguous() else self.copy()

    def spans(self, other: "DeviceArray") -> bool:
        """Say whether any of a contiguous array lies between this one's first and last bytes."""
        start, stop = self.address, self.address + self.dtype.itemsize
        for size, step in zip(self.shape, self.strides, strict=True):
            start, stop = start + min(step * (size - 1), 0), stop + max(step * (size - 1), 0)
        return other.address < stop and start < other.address + other.nbytes

    def aligned(self) -> Self:
        """Return the array, or a copy whose elements a kernel can load."""
        word = self.itemsize // 2 if self.dtype.kind == "c" else self.itemsize
        return self if math.gcd(word, self.address, *self.strides) == word else self.copy()


broadcast_to, to_host = DeviceArray.broadcast_to, DeviceArray.to_host


def empty(like: DeviceArray, shape: Sequence[int], dtype: DType | type) -> DeviceArray:
    return DeviceArray.empty(like.gpu, shape, dtype)


def zeros(like: DeviceArray, shape: Sequence[int], dtype: DType | type) -> DeviceArray:
    return DeviceArray.zeros(like.gpu, shape, dtype)


def from_host(like: DeviceArray, x: Array) -> DeviceArray:
    return DeviceArray.from_host(like.gpu, x)


class _Unreadable(np.ndarray):
    """An array that never prints its elements: a debugger that did would crash the process."""

    def __repr__(self) -> str:
        return f"<device memory of shape {self.shape}>"

    __str__ = __repr__


def memory_of(x: DeviceArray) -> Array:
    """Return a NumPy array at the same addresses, only to ask whether it overlaps."""
    interface = {
        "data": (x.address or 1, False),
        "shape": x.shape,
        "strides": x.strides,
        "typestr": f"V{x.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(_Unreadable)
