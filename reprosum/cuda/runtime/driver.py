"""The few calls that we make to the CUDA driver. Every one is queued on the caller's stream."""

import ctypes
import functools
import struct
from typing import Any

from cuda.bindings import driver as api

# The keys of cuLaunchKernel's `extra` list.
_END, _BUFFER, _BUFFER_SIZE = 0, 1, 2
_EXTRA = struct.Struct("6Q")


def _checked(name: str, *arguments: Any) -> Any:
    status, *values = getattr(api, name)(*arguments)
    if status != 0:
        raise RuntimeError(f"the CUDA driver's {name} failed with {status!r}")
    return values[0] if values else None


class Context:
    """A GPU's primary context, which torch and CuPy use too.

    It is made current for each call alone: autograd's threads may have none, or another GPU's.
    """

    def __init__(self, ordinal: int) -> None:
        _checked("cuInit", 0)
        device = _checked("cuDeviceGet", ordinal)
        self.handle = _checked("cuDevicePrimaryCtxRetain", device)
        major, minor, multiprocessors = (
            int(_checked("cuDeviceGetAttribute", getattr(api.CUdevice_attribute, name), device))
            for name in (
                "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
                "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
                "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
            )
        )
        self.capability, self.multiprocessors = (major, minor), multiprocessors
        self.functions: dict[str, Any] = {}

    def __enter__(self) -> None:
        _checked("cuCtxPushCurrent", self.handle)

    def __exit__(self, *_: Any) -> None:
        _checked("cuCtxPopCurrent")

    def load(self, image: bytes, entry: str) -> Any:
        with self:
            module = _checked("cuModuleLoadData", image)
            return _checked("cuModuleGetFunction", module, entry.encode())

    def launch(self, stream: int, function: Any, blocks: int, threads: int, packed: bytes) -> None:
        """packed holds the kernel's parameters, each of eight bytes."""
        extra = ctypes.create_string_buffer(_EXTRA.size + len(packed))
        at = ctypes.addressof(extra)
        values, size = at + _EXTRA.size, at + _EXTRA.size - 8
        extra.raw = _EXTRA.pack(_BUFFER, values, _BUFFER_SIZE, size, _END, len(packed)) + packed
        with self:
            _checked("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, 0, at)

    def fill(self, stream: int, address: int, byte: int, size: int) -> None:
        with self:
            _checked("cuMemsetD8Async", address, byte, size, stream)

    def write(self, stream: int, address: int, host: int, size: int) -> None:
        """The driver has taken its copy of pageable memory by the time that this returns."""
        with self:
            _checked("cuMemcpyHtoDAsync", address, host, size, stream)

    def wait_for_all_streams(self) -> None:
        with self:
            _checked("cuCtxSynchronize")

    def read(self, stream: int, host: int, address: int, size: int) -> None:
        with self:
            _checked("cuMemcpyDtoHAsync", host, address, size, stream)
            _checked("cuStreamSynchronize", stream)


@functools.cache
def context_of(ordinal: int) -> Context:
    return Context(ordinal)
