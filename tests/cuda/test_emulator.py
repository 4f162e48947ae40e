"""Controls: faulty kernels must fail on the emulator, and their mended forms pass."""

import re
from unittest import mock

import numpy as np
import pytest
from llvmlite import ir
from numba import cuda

from reprosum._core.machine import float_bits
from reprosum._libraries.cupy import view_of
from reprosum.cuda.runtime import jit, primitives
from reprosum.cuda.runtime.jit import THREADS, Kernel
from reprosum.cuda.runtime.primitives import instruction, load, load_float, store, thread_number
from reprosum.cuda.runtime.teams import team_sum
from tests.cuda.test_kernels import FUSABLE
from tests.gpu_emulator import KernelFault, emulated_gpu


def _emit_float_atomic(builder, address, bits):
    kind = ir.FunctionType(ir.DoubleType(), [ir.IntType(64), ir.DoubleType()])
    arguments = [address, builder.bitcast(bits, ir.DoubleType())]
    return builder.asm(kind, "atom.global.add.f64 $0, [$1], $2;", "=d,l,d", arguments, True)


float_atomic = instruction(float, 2, _emit_float_atomic)


@Kernel
def scatter_plainly(out: int, terms: int, as_floats: bool) -> None:
    cell, bits = out + 8 * (thread_number() & 3), load(terms + 8 * thread_number())
    if as_floats:
        float_atomic(cell, bits)
    else:
        primitives.atomic_add(cell, bits)


@Kernel
def reverse(out: int, terms: int, has_barrier: bool) -> None:
    primitives.store_shared(thread_number(), load(terms + 8 * thread_number()))
    if has_barrier:
        cuda.syncthreads()
    store(out + 8 * thread_number(), primitives.load_shared(THREADS - 1 - thread_number()))


@Kernel
def square_less_one(out: int, terms: int, unused: int) -> None:
    store(out, float_bits(load_float(terms) * load_float(terms) - 1))


@Kernel
def sum_warp(out: int, terms: int, threads: int) -> None:
    if thread_number() < threads:
        store(out, team_sum(load(terms + 8 * thread_number()), 32))


def run(kernel, terms, option, seed=1):
    with emulated_gpu(seed) as gpu, mock.patch.object(jit, "cache_folders", list):
        out, terms = gpu.to_device(np.zeros_like(terms)), view_of(gpu.to_device(terms))
        terms.gpu.launch(kernel, len(terms), view_of(out).address, terms.address, option)
        return gpu.to_host(out)


def test_a_float_atomic_scatter_depends_on_the_seed():
    terms = np.random.default_rng(0).standard_normal(4 * THREADS)
    for as_floats, distinct in (True, 4), (False, 1):
        answers = {run(scatter_plainly, terms, as_floats, seed).tobytes() for seed in range(4)}
        assert len(answers) == distinct


def test_a_missing_barrier():
    terms = np.arange(THREADS)
    assert run(reverse, terms, True).tolist() == terms[::-1].tolist()
    assert run(reverse, terms, False).tolist() != terms[::-1].tolist()


@pytest.mark.parametrize("fused_by", ["NVVM", "ptxas"])
def test_a_fused_multiply_add(fused_by, monkeypatch):
    x, lower = 1 + 2.0**-30, jit.lower
    assert run(square_less_one, np.array([x]), 0)[0] == x * x - 1

    def lower_loosely(code, capability, option):
        if fused_by == "NVVM":
            return lower(code, capability)
        ptx = lower(code, capability, option).replace(b".rn.f64", b".f64")
        assert re.search(FUSABLE, ptx.decode())
        return ptx

    monkeypatch.setattr(jit, "lower", lower_loosely)
    assert run(square_less_one, np.array([x]), 0)[0] == 2.0**-29 + 2.0**-60


def test_an_exit_before_a_shuffle_and_a_stray_access():
    assert run(sum_warp, np.arange(32), 32)[0] == 496
    with pytest.raises(KernelFault, match="deadlock"):
        run(sum_warp, np.arange(32), 31)
    with pytest.raises(KernelFault, match="out of bounds"):
        run(sum_warp, np.arange(31), 32)
