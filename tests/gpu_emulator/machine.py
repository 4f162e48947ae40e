"""The emulated machine: its GPUs' memory, and the CUDA driver's calls.

It is stricter than the real driver. Work must be queued in the right context, on the stream that
the array library calls current, and touch only live memory of that GPU.
"""

import collections
import ctypes
import itertools
import threading
import weakref

import numpy as np
from cuda.bindings import driver as real_driver

from tests.gpu_emulator import kernels

GPUS, MEMORY = 4, 8 << 30

_GAP = 512  # after each allocation, so that running off its end faults
_CAPTURES = itertools.count()


class Graph:
    """Work that was queued during a capture. What it allocated stays, as in a graph's own pool."""

    def __init__(self):
        self.work, self.kept, self.number = [], [], next(_CAPTURES)

    def note(self, work):
        self.work.append(work)

    def replay(self):
        for work in self.work:
            work()


class Machine:
    def __init__(self, seed, multiprocessors, capability):
        self.multiprocessors, self.capability = multiprocessors, capability
        self.rng, self.counts = np.random.default_rng(seed), collections.Counter()
        self.streams = collections.defaultdict(int)  # each GPU's current one
        self.allocations = collections.defaultdict(dict)  # each GPU's, from start to end
        self.orders = []  # of two streams, the second of which was made to wait for the first
        self.kernels_run, self.graph = [], None  # that which is being captured

    def allocate(self, size, ordinal):
        """Return bytes of rubbish, which stay allocated while any view of them lives."""
        if size > MEMORY:
            raise MemoryError(f"the emulated GPU cannot allocate {size} bytes")
        padded = np.full(size + 2 * _GAP, self.rng.choice([0x00, 0x5A, 0x7F, 0xFF]), np.uint8)
        memory = padded[-padded.ctypes.data % _GAP :][:size]
        if size:
            self.register(padded, memory.ctypes.data, size, ordinal)
        if self.graph:
            self.graph.kept.append(memory)
        return memory

    def do(self, work):
        """Run some queued work, unless a graph takes it."""
        if self.graph:
            self.graph.note(work)
        else:
            work()

    def require_no_capture(self, what):
        assert not self.graph, f"{what} while a graph is captured"

    def multiply(self, left, right, out):
        def work():
            self.counts.update(gemms=1 if out.dtype == "f8" else len(out))
            with np.errstate(all="ignore"):  # int8's sums are exact in float64
                out[...] = np.asarray(left, "f8") @ np.asarray(right, "f8")

        self.do(work)

    def register(self, owner, address, size, ordinal):
        live = self.allocations[ordinal]
        if live.get(address) != address + size:
            live[address] = address + size
            weakref.finalize(owner, live.pop, address, None)
            in_use = sum(end - start for start, end in list(live.items()))
            self.counts["peak_bytes"] = max(self.counts["peak_bytes"], in_use)


class Driver:
    """Stands in for cuda.bindings.driver. Each call returns a status, then its values."""

    CUdevice_attribute = real_driver.CUdevice_attribute
    CUstreamCaptureMode = real_driver.CUstreamCaptureMode

    def __init__(self, machine):
        self.machine, self.threads, self.pinned = machine, threading.local(), []
        machine.require_relaxed = self._require_relaxed
        self.things = [None]  # a handle is a position here

    def _handle(self, thing):
        self.things.append(thing)
        return 0, len(self.things) - 1

    @property
    def contexts(self):
        return vars(self.threads).setdefault("stack", [])

    def current_gpu(self):
        assert self.contexts, "no context is current"
        return self.things[self.contexts[-1]]

    def _queue(self, stream, address=None, size=0):
        ordinal = self.current_gpu()
        assert stream == self.machine.streams[ordinal], f"stream {stream} is not the current one"
        live = list(self.machine.allocations[ordinal].items())
        assert address is None or any(start <= address <= end - size for start, end in live)

    def cuInit(self, flags):
        return (0,)

    def cuDeviceGetCount(self):
        return 0, GPUS

    def cuCtxGetCurrent(self):
        return 0, self.contexts[-1] if self.contexts else 0

    def cuCtxGetDevice(self):
        return 0, self.current_gpu()

    def cuDeviceGet(self, ordinal):
        return 0, ordinal

    def cuDeviceGetAttribute(self, attribute, device):
        major, minor = self.machine.capability
        values = {"MAJOR": major, "MINOR": minor, "COUNT": self.machine.multiprocessors}
        values["RATIO"] = 2 if self.machine.capability in ((8, 0), (9, 0)) else 64
        return 0, values.get(self.CUdevice_attribute(attribute).name.rpartition("_")[2], 0)

    def cuDevicePrimaryCtxRetain(self, device):
        return 0, self.things.index(device) if device in self.things else self._handle(device)[1]

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, self.contexts.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self.threads.mode = getattr(self.threads, "mode", 0), int(mode)
        return 0, self.CUstreamCaptureMode(before)

    def _require_relaxed(self):
        if (
            getattr(self.threads, "mode", 0)
            != self.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        ):
            self.machine.require_no_capture("a call that sets something up")

    def cuStreamIsCapturing(self, stream):
        self.current_gpu()
        return 0, int(bool(self.machine.graph))

    def cuStreamGetCaptureInfo(self, stream):
        self.current_gpu()
        return 0, 1, self.machine.graph.number, None, [], 0

    def cuMemHostAlloc(self, size, flags):
        self._require_relaxed()
        assert flags & real_driver.CU_MEMHOSTALLOC_DEVICEMAP
        self.pinned.append(self.machine.allocate(size, self.current_gpu()))
        return 0, self.pinned[-1].ctypes.data

    def cuMemHostGetDevicePointer(self, host, flags):
        return 0, host

    def cuEventCreate(self, flags):
        return self._handle([])

    def cuEventRecord(self, event, stream):
        self.things[event].append(stream)
        return (0,)

    def cuStreamWaitEvent(self, stream, event, flags):
        self.machine.orders.append((self.things[event][-1], stream))
        return (0,)

    def cuEventDestroy(self, event):
        return (0,)

    def cuModuleLoadData(self, image):
        self._require_relaxed()
        return self._handle((self.current_gpu(), kernels.load(image.decode().rstrip("\0"))))

    def cuModuleGetFunction(self, module, name):
        assert name.decode() == self.things[module][1].program.entry
        return 0, module

    def cuLaunchKernel(self, function, *arguments):
        function = self.things[function]
        blocks, *grid, threads, rows, layers, shared, stream, parameters, extra = arguments
        assert (grid, rows, layers, shared, parameters) == ([1, 1], 1, 1, 0, 0)
        assert function[0] == self.current_gpu(), "the kernel was loaded in another context"
        first, buffer, second, size, end = (ctypes.c_uint64 * 5).from_address(extra)
        assert (first, second, end) == (
            real_driver.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT,
            real_driver.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT,
            real_driver.CU_LAUNCH_PARAM_END_AS_INT,
        )
        packed = ctypes.string_at(buffer, ctypes.c_size_t.from_address(size).value)
        self._queue(stream)
        allocations, totals = self.machine.allocations[function[0]], self.machine.counts

        def work():
            live, seed = (
                np.array(sorted(allocations.copy().items()), np.uint64),
                self.machine.rng.integers(2**63),
            )
            counts = function[1].run(blocks, threads, packed, live, seed)
            hottest = counts.pop("most_on_one_word")
            totals.update(counts, launches=1)
            totals["most_on_one_word"] = max(totals["most_on_one_word"], hottest)
            self.machine.kernels_run.append(function[1].program.entry)

        self.machine.do(work)
        return (0,)

    def cuMemsetD8Async(self, address, byte, size, stream):
        self._queue(stream, address, size)
        self.machine.counts.update(bytes_written=size, fills=1)
        self.machine.do(lambda: ctypes.memset(address, byte, size))
        return (0,)

    def cuMemcpyHtoDAsync(self, address, host, size, stream):
        self._queue(stream, address, size)
        self.machine.require_no_capture("a copy from pageable memory")
        ctypes.memmove(address, host, size)
        return (0,)

    def cuMemcpyDtoHAsync(self, host, address, size, stream):
        """The copy lands only when the host waits for it."""
        self._queue(stream, address, size)
        self.machine.counts.update(bytes_to_host=size)
        self.threads.pending = host, ctypes.string_at(address, size), size
        return (0,)

    def cuCtxSynchronize(self):
        self.current_gpu()
        self.machine.require_no_capture("a wait")
        self.machine.counts.update(device_waits=1)
        return (0,)

    def cuStreamSynchronize(self, stream):
        self._queue(stream)
        self.machine.require_no_capture("a wait")
        self.machine.counts.update(host_reads=1)
        ctypes.memmove(*vars(self.threads).pop("pending"))
        return (0,)
