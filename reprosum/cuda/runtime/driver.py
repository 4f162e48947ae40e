"""The few calls that we make to the CUDA driver. The functions need a context to be current.

cuda.core could launch kernels, but it would convert every argument at each launch.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from cuda.bindings import driver as api

from reprosum.cuda.runtime.mailbox import Mailbox

# The keys of cuLaunchKernel's `extra` list.
_END, _BUFFER, _BUFFER_SIZE = 0, 1, 2
# A launch is read from a buffer: that list, the size of the parameters at this offset, then those.
SIZE_OFFSET, _MOST_PARAMETERS = 40, 4096
_FOR_EVERY_GPU = 3  # CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP
_WITHOUT_TIMING = 2

Function = Any  # the driver's handle for a loaded kernel

# A launch borrows a buffer, since another thread or a signal's handler may launch meanwhile.
_idle_buffers: list[tuple[Any, int]] = []


def _fail(name: str, status: object) -> NoReturn:
    raise RuntimeError(f"the CUDA driver's {name} failed with {status!r}")


def _checked(name: str, *arguments: object) -> Any:
    answer = getattr(api, name)(*arguments)
    if answer[0]:
        _fail(name, answer[0])
    return answer[-1]


class Context:
    """A GPU's primary context, which torch and CuPy use too.

    It is made current for each call alone: autograd's threads may have none, or another GPU's.
    """

    def __init__(self, ordinal: int) -> None:
        _checked("cuInit", 0)
        device = _checked("cuDeviceGet", ordinal)
        self.handle = _checked("cuDevicePrimaryCtxRetain", device)
        major, minor, multiprocessors, ratio = (
            int(_checked("cuDeviceGetAttribute", getattr(api.CUdevice_attribute, name), device))
            for name in (
                "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
                "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
                "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
                "CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO",
            )
        )
        self.capability, self.multiprocessors = (major, minor), multiprocessors
        self.float64_slowness = ratio  # float32's rate over float64's
        self.functions: dict[str, Function] = {}
        with self, outside_capture():
            host = int(_checked("cuMemHostAlloc", Mailbox.BYTES, _FOR_EVERY_GPU))
            self.mailbox = Mailbox(host, int(_checked("cuMemHostGetDevicePointer", host, 0)))

    def __enter__(self) -> None:
        if status := api.cuCtxPushCurrent(self.handle)[0]:
            _fail("cuCtxPushCurrent", status)

    def __exit__(self, *_: object) -> None:
        if status := api.cuCtxPopCurrent()[0]:
            _fail("cuCtxPopCurrent", status)


@functools.cache
def context_of(ordinal: int) -> Context:
    return Context(ordinal)


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Allow the calls that set things up, which a graph under capture would otherwise forbid."""
    relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = _checked("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        _checked("cuThreadExchangeStreamCaptureMode", before)


def is_capturing(stream: int) -> bool:
    return bool(_checked("cuStreamIsCapturing", stream))


def capture_of(stream: int) -> int:
    """Return a number that names the capture which the stream is in, or 0 if it is in none."""
    if not is_capturing(stream):
        return 0
    status, _, number, *_ = api.cuStreamGetCaptureInfo(stream)
    if status:
        _fail("cuStreamGetCaptureInfo", status)
    return int(number) + 1


def load(image: bytes, entry: str) -> Function:
    return _checked("cuModuleGetFunction", _checked("cuModuleLoadData", image), entry.encode())


def _new_buffer() -> tuple[Any, int]:
    words = (ctypes.c_uint64 * ((SIZE_OFFSET + _MOST_PARAMETERS) // 8 + 1))()
    size = ctypes.addressof(words) + SIZE_OFFSET
    words[:5] = [_BUFFER, size + 8, _BUFFER_SIZE, size, _END]
    return memoryview(words), ctypes.addressof(words)


def launch(
    stream: int,
    function: Function,
    blocks: int,
    threads: int,
    pack: Callable[..., None],
    arguments: tuple[object, ...],
) -> None:
    """Queue a kernel. pack(buffer, *arguments) writes its parameters."""
    try:
        buffer = _idle_buffers.pop()
    except IndexError:
        buffer = _new_buffer()
    pack(buffer[0], *arguments)
    status = api.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, 0, buffer[1])[0]
    _idle_buffers.append(buffer)
    if status:
        _fail("cuLaunchKernel", status)


def fill(stream: int, address: int, byte: int, size: int) -> None:
    if status := api.cuMemsetD8Async(address, byte, size, stream)[0]:
        _fail("cuMemsetD8Async", status)


def write(stream: int, address: int, host: int, size: int) -> None:
    """Copy to the device. The driver has taken its copy of pageable memory when this returns."""
    _checked("cuMemcpyHtoDAsync", address, host, size, stream)


def read(stream: int, host: int, address: int, size: int) -> None:
    """Copy to the host, and wait for the stream."""
    _checked("cuMemcpyDtoHAsync", host, address, size, stream)
    _checked("cuStreamSynchronize", stream)


def read_word(stream: int, address: int) -> int:
    word = ctypes.c_int64()
    read(stream, ctypes.addressof(word), address, 8)
    return word.value


def wait_for_all_streams() -> None:
    _checked("cuCtxSynchronize")


def order(first: int, then: int) -> None:
    """Make one stream's later work wait for another's work so far. The host does not wait."""
    event = _checked("cuEventCreate", _WITHOUT_TIMING)
    _checked("cuEventRecord", event, first)
    _checked("cuStreamWaitEvent", then, event, 0)
    _checked("cuEventDestroy", event)
