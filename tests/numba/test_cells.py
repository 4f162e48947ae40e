"""Cells on the CPU, against the oracle."""

import copy
import math
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numba import njit, prange
from numba.core.errors import TypingError

import reprosum as rs
import reprosum.numba as rn
from reprosum._core.summation import planes
from reprosum.cpu.user_code import cells as on_cpu
from tests import oracle
from tests.helpers import KINDS, assert_same_bits, hard, run_python, run_script

DTYPES = "f4", "f8"


@njit(nogil=True)
def add_in_turn(cells, index, values):
    for at in range(len(values)):
        rn.add(cells, index[at], values[at])


@njit(parallel=True, fastmath=True)
def add_in_parallel(cells, index, values):
    for at in prange(len(values)):
        rn.add(cells, index[at], values[at])


@njit(parallel=True)
def add_products(cells, x, y):
    for row in prange(len(x)):
        for column in range(x.shape[1]):
            rn.add_product(
                cells, (row % np.uint64(2), np.int8(column)), x[row, column], y[row, column]
            )


def case(seed, kind, dtype, terms=400, size=7):
    rng = np.random.default_rng(seed)
    index, values = rng.integers(size, size=terms), hard(rng, kind, (terms,), dtype)
    return rng, index, values, oracle.scatter(np.zeros(size, dtype), 0, index, values)


@given(st.integers(0, 2**32), st.sampled_from(list(KINDS)), st.sampled_from(DTYPES))
def test_any_order_and_thread_count(seed, kind, dtype):
    rng, index, values, wanted = case(seed, kind, dtype)
    cells = rn.zeros(len(wanted), dtype)
    for threads in 1, numba.config.NUMBA_NUM_THREADS:
        numba.set_num_threads(threads)
        order = rng.permutation(len(index))
        add_in_parallel(cells, index[order] - len(wanted) * (threads > 1), values[order])
        assert_same_bits(rn.result(cells), wanted)
        assert_same_bits(rn.accumulator(cells).result(), wanted)
        rn.clear(cells)
    assert_same_bits(rs.scatter_add(np.zeros_like(wanted), 0, index, values), wanted)


def test_plain_additions_follow_the_order():
    rng, index, values, _ = case(0, "normal", "f8")
    order = rng.permutation(len(index))
    assert (np.bincount(index, values) != np.bincount(index[order], values[order])).any()


@given(st.integers(0, 2**32), *[st.sampled_from(list(KINDS))] * 2, st.sampled_from(DTYPES))
def test_products_are_not_rounded(seed, first, second, dtype):
    rng, cells = np.random.default_rng(seed), rn.zeros((2, 3), dtype)
    x, y = hard(rng, first, (30, 3), dtype), hard(rng, second, (30, 3), dtype)
    add_products(cells, x, y)
    for result in dtype, "f8":
        wanted = [oracle.matmul(x[at::2].T, y[at::2], np.dtype(result)).diagonal() for at in (0, 1)]
        assert_same_bits(rn.result(cells, result), np.array(wanted))


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_at_both_ends_of_the_range(dtype):
    info, cells = np.finfo(dtype), rn.zeros(2, dtype)
    least = info.smallest_subnormal
    for x, y in (info.max, info.max), (least, 0.5), (-info.max, info.max), (least, least):
        rn.add_product(cells, 1, x, y)
    total = rs.Accumulator.from_bytes(rn.accumulator(cells).to_bytes())
    assert rn.result(cells).tolist() == total.result().tolist() == [0, least]  # just past a tie


@pytest.mark.parametrize("threads", [3, 40])
def test_many_threads_at_once_even_more_than_have_copies(threads):
    _, index, values, wanted = case(1, "normal", "f8", 20_000)
    cells, together = rn.zeros(len(wanted)), threading.Barrier(threads)
    cells.words[on_cpu._COPIES] = min(cells.words[on_cpu._COPIES], 6)

    def work(at):
        together.wait()
        add_in_turn(cells, index[at::threads], values[at::threads])
        together.wait()

    for _ in range(2):
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(threads)))
        assert_same_bits(rn.result(cells), wanted)
        assert bool(on_cpu.contents_of(cells.words).planes) == (threads > 6)
        rn.clear(cells)


def test_a_value_is_first_converted_and_python_adds_as_a_kernel_does():
    values, compiled, plain = (
        np.array([1 + 2.0**-30, -1, 1e300]),
        *(rn.zeros(2, "f4") for _ in "ab"),
    )
    add_in_turn(compiled, np.array([0, 0, 1]), values)
    add_in_turn.py_func(plain, np.array([0, 0, 1]), values)
    assert rn.result(compiled).tolist() == rn.result(plain).tolist() == [0, math.inf]


def test_a_thread_that_flushes_subnormals():
    _, index, values, _ = case(2, "normal", "f8")
    values, cells = values * 2.0**-1015, rn.zeros(7)
    torch.set_flush_denormal(True)
    try:
        add_in_turn(cells, index, values)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(rn.result(cells), oracle.scatter(np.zeros(7), 0, index, values))


def test_a_term_that_does_not_change_in_a_loop_is_added_each_time():
    @njit(parallel=True)
    def count(cells, times):
        for _ in prange(times):
            rn.add(cells, (), True)

    count(cells := rn.zeros(()), 1000)
    assert_same_bits(rn.result(cells), np.array(1000.0))


@pytest.mark.parametrize(("size", "bad"), [(5, 5), (5, -6), (5, 2**40), (0, 0), (5, -(2**63))])
def test_a_bad_index_writes_nothing_and_is_reported(size, bad):
    cells = rn.zeros(size)
    add_in_parallel(cells, np.array([bad] * 9), np.ones(9))
    text = f"an index is {bad}, but axis 0 of the cells has size {size}"
    for call in rn.result, rn.accumulator, lambda x: rn.add(x, bad, 1):
        with pytest.raises(IndexError, match=text):
            call(cells)
    assert not cells.words[on_cpu._FIRST_COPY :].any()
    rn.clear(cells)
    assert_same_bits(rn.result(cells), np.zeros(size))


def test_an_inner_index_cannot_reach_the_next_row():
    add_products(cells := rn.zeros((2, 3)), np.ones((1, 4)), np.ones((1, 4)))
    with pytest.raises(IndexError, match="is 3, but axis 1"):
        rn.result(cells)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_word_that_could_wrap_is_reported(sign):
    cells = rn.zeros(1)
    rn.add(cells, 0, 1e-300)
    plane = min(on_cpu.contents_of(cells.words).planes.items())[1]
    plane[0] = sign * (2**62 - 2**40)
    rn.add(cells, 0, 1e-300)
    assert rn.result(cells) * sign > 0
    plane[0] = sign * (2**62 + 1)
    rn.add(cells, 0, 1e-300)
    with pytest.raises(OverflowError, match="more than 2"):
        rn.result(cells)


def test_ordinary_terms_touch_no_plane_and_others_only_their_own():
    _, index, values, _ = case(3, "normal", "f8", 50_000)
    add_in_parallel(cells := rn.zeros(7), index, values)
    assert not on_cpu.contents_of(cells.words).planes
    rn.add(cells, 0, 1e-290)
    assert len(on_cpu.contents_of(cells.words).planes) == 3
    assert (planes.SINGLE.planes, planes.DOUBLE.planes) == (22, 136)  # as the manual says


def test_cells_merge_through_accumulators():
    _, index, values, wanted = case(4, "whole range", "f4")
    sent = []
    for part in slice(100), slice(100, None):
        add_in_turn(cells := rn.zeros(7, np.float32), index[part], values[part])
        sent.append(pickle.dumps(rn.accumulator(cells)))
    assert_same_bits(pickle.loads(sent[0]).merge(pickle.loads(sent[1])).result(), wanted)


def test_cells_like_a_tensor_give_tensors():
    add_in_turn(cells := rn.zeros(2, torch.float32, torch.ones(1)), np.array([1]), np.array([3.0]))
    for found in rn.result(cells), rn.accumulator(cells).result():
        assert found.dtype is torch.float32 and found.tolist() == [0, 3]
    assert rn.result(cells, torch.bfloat16).dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x: rn.add(np.zeros(3), 0, 1.0), "cells has type"),
        (lambda x: rn.add(x, 0.0, 1.0), "index (has type|holds a) float"),
        (lambda x: rn.add(x, (0, 0), 1.0), "index has 2 integers"),
        (lambda x: rn.add(x, 0, 1j), "value has type complex"),
        (lambda x: rn.add_product(x, 0, 1.0, "2"), "y has type"),
    ],
)
def test_a_wrong_argument_is_named(call, text):
    for function, error in (call, TypeError), (njit(call), TypingError):
        with pytest.raises(error, match=text):
            function(rn.zeros(3))


def test_what_cells_refuse():
    cells = rn.zeros(3)
    with pytest.raises(TypingError, match="pass it as an argument"):
        njit(lambda: rn.add(cells, 0, 1.0))()
    with pytest.raises(TypeError, match="accumulator"):
        copy.deepcopy(cells)
    with pytest.raises(TypeError, match="float16"):
        rn.zeros(3, "float16")
    with pytest.raises(ValueError, match="shape"):
        rn.zeros(-1)


SCRIPT = """
import numba, numpy as np, reprosum as rs, reprosum.numba as rn
@numba.njit(parallel=True, cache=True)
def fill(cells, x):
    for row in numba.prange(len(x)):
        rn.add(cells, row % 2, rs.dot(x[row], x[row]) * (1e9 - 2e9 * (row % 3 == 0)))
x = np.random.default_rng(0).standard_normal((500, 9))
fill(cells := rn.zeros(2), x)
print(rn.result(cells).tobytes().hex(), len(fill.stats.cache_hits) if hasattr(fill, "stats") else 0)
"""


def test_each_threading_layer_a_cached_kernel_and_no_jit(tmp_path):
    (script := tmp_path / "user.py").write_text(SCRIPT)
    settings = [{"NUMBA_THREADING_LAYER": x} for x in ("workqueue", "omp", "tbb")]
    settings[2]["LD_LIBRARY_PATH"] = f"{sys.prefix}/lib"  # where pip puts TBB
    runs = [run_script(str(script), **x).split() for x in (*settings, {"NUMBA_DISABLE_JIT": "1"})]
    assert len({bits for bits, _ in runs}) == 1
    assert [hits for _, hits in runs] == ["0", "1", "1", "0"]


def test_numbas_simulator_of_cuda():
    code = """
from numba import cuda
import reprosum.numba as rn
kernel = cuda.jit(lambda cells: rn.add(cells, 0, (1e16, 1.0, -1e16)[cuda.grid(1) % 3]))
kernel[2, 6](cells := rn.zeros(1))
print(rn.result(cells))
"""
    assert run_python(code, NUMBA_ENABLE_CUDASIM="1") == "[4.]"
