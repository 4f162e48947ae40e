"""Runs reprosum's CUDA path with no GPU: the real compiler's PTX, on the CPU, in shuffled order.

    with emulated_gpu(seed=1) as gpu:
        total = gpu.to_host(reprosum.sum(gpu.to_device(x)))

It stands in for the CUDA driver, the assembler and CuPy. It finds races between threads, missing
barriers, stray accesses and reads of memory that was never written. It models no machine code,
weak memory ordering or speed, and has not been compared with hardware.
"""

import contextlib
import functools
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np

from reprosum.cuda.runtime import driver, jit
from tests.gpu_emulator import cupy_stand_in, stub_driver
from tests.gpu_emulator.kernels import KernelFault
from tests.gpu_emulator.machine import Driver, Graph, Machine
from tests.gpu_emulator.torch_stand_in import tensors_on_gpu

__all__ = ["KernelFault", "emulated_gpu"]


class EmulatedGpu:
    def __init__(self, machine):
        self.machine, self.cupy = machine, cupy_stand_in.make_module(machine)
        self.counts, self.streams = machine.counts, machine.streams

    @property
    def launches(self):
        return self.counts["launches"]

    def ran(self, name):
        return any(name in entry for entry in self.machine.kernels_run)

    def to_device(self, x, ordinal=0):
        """Return a copy with the same strides."""
        with self.cupy.cuda.Device(ordinal):
            return self.cupy.asarray(x)

    def to_host(self, x):
        return np.array(x.values, order="C")

    @contextlib.contextmanager
    def capture(self):
        """Capture calls on CuPy's arrays. Tensors have torch.cuda.graph, as below."""
        self.machine.graph = Graph()
        try:
            yield self.machine.graph
        finally:
            self.machine.graph = None

    @contextlib.contextmanager
    def tensors_and_graphs(self, ordinal=0):
        from tests.gpu_emulator.torch_graphs import graphs_on

        with self.tensors(ordinal), graphs_on(self.machine, ordinal):
            yield

    def tensors(self, ordinal=0, is_checked=True):
        """Return a context in which every torch tensor is on that GPU."""
        return tensors_on_gpu(self.machine, ordinal, is_checked)


@contextlib.contextmanager
def _module_replaced(name, module):
    """mock.patch.dict would also forget every module that is imported meanwhile."""
    had, original = name in sys.modules, sys.modules.get(name)
    sys.modules[name] = module
    try:
        yield
    finally:
        del sys.modules[name]
        if had:
            sys.modules[name] = original


@contextlib.contextmanager
def emulated_gpu(seed=0, multiprocessors=1, capability=(9, 0), stub=None):
    """stub is "working" or "idle", for a process of its own: see stub_driver.py."""
    machine = Machine(seed, multiprocessors, capability)
    gpu, api = EmulatedGpu(machine), Driver(machine)

    def current_device():
        api.current_gpu()
        return SimpleNamespace(compute_capability=capability)

    with contextlib.ExitStack() as stack:
        patches = [
            mock.patch.object(driver, "context_of", functools.cache(driver.Context)),
            mock.patch.object(jit, "assemble", lambda name, ptx, capability: ptx),
            _module_replaced("cupy", gpu.cupy),
        ]
        if stub:
            stub_driver.install(api, stub == "idle")
        else:
            patches.append(mock.patch.object(driver, "api", api))
        if stub != "working":
            patches.append(mock.patch("numba.cuda.dispatcher.get_current_device", current_device))
        for patch in patches:
            stack.enter_context(patch)
        yield gpu
