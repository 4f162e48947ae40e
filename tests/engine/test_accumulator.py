"""Accumulator on every back end: any grouping gives the oracle's result and the same bytes."""

import copy
import pickle
import sys

import numpy as np
import pytest
import torch

import reprosum as rs
from reprosum._core.summation import limbs
from tests import oracle
from tests.cases import (
    cases,
    draw_index,
    pick,
)
from tests.gpu_emulator import emulated_gpu
from tests.helpers import assert_same_bits, hard, run_python, tensor

SHAPES = [(), (), (1,), (3,), (0,), (2, 5), (9,), (600,)]


def new(backend, shape=(), dtype="f8", fold=None):
    return rs.Accumulator(shape, dtype, like=backend.to_device(np.empty(1)), fold=fold)


def groups(rng, count):
    return np.split(rng.permutation(count), np.sort(rng.integers(0, count + 1, rng.integers(4))))


@pytest.mark.parametrize(
    ("dtype", "fold"),
    [*((d, None) for d in oracle.FLOATS + oracle.COMPLEX), ("f4", 3), ("f8", 2), ("f8", 7)],
    ids=str,
)
def test_any_grouping(backend, dtype, fold, monkeypatch):
    for rng, kind, layout in cases(backend):
        monkeypatch.setattr(limbs, "MAX_LOAD", pick(rng, [64, 2**21]))
        shape = pick(rng, SHAPES)
        x = hard(rng, kind, (pick(rng, [0, 1, 5, 70 if shape != (600,) else 3]), *shape), dtype)
        total, spare = (new(backend, shape, dtype, fold) for _ in range(2))
        for rows in groups(rng, len(x)):
            pick(rng, [total, spare]).add(backend.to_device(layout(x[rows])))
        assert total.merge(spare) is total
        assert_same_bits(backend.to_host(total.result()), oracle.reduce(x, 0, fold=fold))
        assert total.to_bytes() == rs.Accumulator(shape, dtype, fold=fold).add(x).to_bytes()
        if len(x) and not fold:
            mean = backend.to_host(total.result(divide_by=len(x)))
            assert_same_bits(mean, oracle.reduce(x, 0, mean=True))


@pytest.mark.parametrize(("dtype", "fold"), [("f4", None), ("c16", None), ("f8", 3)])
def test_index_add(backend, dtype, fold):
    for rng, kind, layout in cases(backend):
        shape = pick(rng, [(1,), (7,), (4, 3), (3, 2, 9)])
        x = hard(rng, kind, (pick(rng, [0, 9, 100]), *shape[1:]), dtype)
        index, total = draw_index(rng, len(x), shape[0]), new(backend, shape, dtype, fold)
        for rows in groups(rng, len(x)):
            entries = pick(rng, [list, backend.to_device])(index[rows].astype("u2"))
            assert total.index_add(entries, backend.to_device(layout(x[rows]))) is total
        wanted = oracle.scatter(np.zeros(shape, dtype), 0, index, x, fold=fold)
        assert_same_bits(backend.to_host(total.result()), wanted)
        reopened = rs.Accumulator.from_bytes(total.to_bytes(), like=total.result())
        assert_same_bits(backend.to_host(reopened.result()), wanted)


@pytest.mark.parametrize("fold", [None, 3])
@pytest.mark.parametrize("lanes", [1, 3])
def test_long_sums(backend, lanes, fold):
    for kind in "normal", "whole range", "specials":
        x = hard(backend.rng, kind, (40_000 // lanes, lanes), "f8")
        total = new(backend, lanes, fold=fold).add(backend.to_device(x))
        assert_same_bits(backend.to_host(total.result()), rs.sum(x, 0, fold=fold))


def test_terms_of_other_dtypes_count_exactly(backend):
    total = new(backend, 9, "c8")
    for value, dtype in (
        (2**63 + 1, "u8"),
        (-(2**63), "i8"),
        (True, "?"),
        (2.0**-24, "f2"),
        (1j, "c16"),
    ):
        total.add(backend.to_device(np.full(9, value, dtype)))
    total.add(backend.to_device(np.full(9, -2.0)))
    assert_same_bits(backend.to_host(total.result()), np.full(9, 2.0**-24 + 1j, "c8"))


def test_no_number_of_merges_overflows(backend):
    x = np.array([1e300, -np.nextafter(2, 0), 5e-324, 0])
    total, opposite = (new(backend, 4).add(backend.to_device(y)) for y in (x, -x))
    for doublings in range(1, 1201):
        total.merge(total), opposite.merge(opposite)
        if doublings in (40, 1200):
            assert_same_bits(backend.to_host(total.result(divide_by=2**doublings)), x)
    reopened = rs.Accumulator.from_bytes(total.to_bytes())
    assert reopened.result().tolist() == [np.inf, -np.inf, 2.0**126, 0]
    total.add(backend.to_device(x)).merge(opposite)
    assert_same_bits(backend.to_host(total.result()), x)
    assert total.to_bytes() == rs.Accumulator(4).add(x).to_bytes()


def test_a_k_fold_sum_says_when_it_is_full():
    total = rs.Accumulator(fold=3).add(2.0**24 - 2.0**-15)
    for _ in range(73):
        total.merge(total)
    with pytest.raises(OverflowError, match=r"2\*\*73"):
        total.merge(total)
    assert rs.Accumulator.from_bytes(total.to_bytes()).result() == 2.0**97 - 2.0**58


def test_more_terms_than_a_total_holds():
    count, term = 2**24 + 5, 2.0**40 - 1
    total = rs.Accumulator(2).index_add(np.broadcast_to(1, count), np.broadcast_to(term, count))
    assert total.result(divide_by=count).tolist() == [0, term]


def test_only_the_bins_that_are_needed_are_stored():
    x = hard(np.random.default_rng(0), "normal", (8, 10_000), "f4")
    sizes = [sys.getsizeof(rs.Accumulator(10_000).add(y)) // 10_000 for y in (x[:0], x * 0, x)]
    assert sizes[:2] == [0, 0] and 8 <= sizes[2] <= 24


def test_errors_change_nothing(backend):
    total, move = new(backend, (3, 2), "f4"), backend.to_device
    before = total.add(move(np.ones((3, 2)))).to_bytes()
    for error, message, call in [
        (
            IndexError,
            r"index\[1\] is 3, .* size 3",
            lambda: total.index_add([0, 3], move(np.ones((2, 2)))),
        ),
        (IndexError, "is -1", lambda: total.index_add(move(np.array([-1])), move(np.ones((1, 2))))),
        (
            TypeError,
            "index must hold integers",
            lambda: total.index_add([0.0], move(np.ones((1, 2)))),
        ),
        (
            ValueError,
            r"must be \(n,\) and \(n, 2\)",
            lambda: total.index_add([0], move(np.ones(2))),
        ),
        (ValueError, r"x has shape \(2,\)", lambda: total.add(move(np.ones(2)))),
        (TypeError, "x has dtype complex", lambda: total.add(move(np.ones((3, 2), "c8")))),
        (ValueError, "float64.*does not match", lambda: total.merge(rs.Accumulator((3, 2)))),
        (ValueError, "fold=3", lambda: total.merge(rs.Accumulator((3, 2), "f4", fold=3))),
        (TypeError, "other has type int", lambda: total.merge(0)),
        (ValueError, "divide_by must be positive", lambda: total.result(divide_by=0)),
        (TypeError, "divide_by must be an integer", lambda: total.result(divide_by=2.0)),
        (TypeError, "dtype is int64", lambda: rs.Accumulator((), "i8")),
        (ValueError, "fold is 3", lambda: rs.Accumulator((), "c8", fold=3)),
        (ValueError, "fold is 3", lambda: rs.Accumulator(fold=3).add(1)),
        (ValueError, "fold is 3", lambda: rs.Accumulator(fold=3).result(divide_by=2)),
        (ValueError, "cannot be negative", lambda: rs.Accumulator((-1,))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert total.to_bytes() == before


@pytest.mark.parametrize("dtype", oracle.FLOATS + oracle.COMPLEX, ids=str)
def test_tensors_and_pickles(dtype):
    x = hard(np.random.default_rng(0), "normal", (7, 4), dtype)
    terms = tensor(x).requires_grad_()
    total = rs.Accumulator(4, terms.dtype, like=terms).add(terms.T.contiguous().T)
    for other in total, pickle.loads(pickle.dumps(total)), copy.copy(total):
        assert other.dtype == terms.dtype and not other.result().requires_grad
        assert_same_bits(other.result(), tensor(oracle.reduce(x, 0)))
    other.index_add(torch.tensor([0]), terms[0, :1])
    assert total.to_bytes() == rs.Accumulator(4, terms.dtype).add(x).to_bytes() != other.to_bytes()


def test_devices_and_streams():
    with emulated_gpu(seed=1) as gpu:
        x = np.arange(3.0)
        first, second = (rs.Accumulator(3, like=gpu.to_device(x, n)) for n in range(2))
        gpu.streams[1] = 0xABCD
        first.merge(second.add(gpu.to_device(x, 1))).merge(rs.Accumulator(3).add(x))
        with pytest.raises(ValueError, match="x is on the CPU, but the accumulator is on GPU 0"):
            first.add(x)
        out = pickle.loads(pickle.dumps(second.merge(first))).result()
        assert out.device.id == 1 and gpu.to_host(out).tolist() == [0, 3, 6]


def test_flush_to_zero_and_bfloat16_in_a_new_process():
    data = rs.Accumulator((), oracle.BFLOAT16).add(1.5).to_bytes()
    code = f"""
import numpy as np, reprosum as rs
print(rs.Accumulator.from_bytes({data!r}).result().dtype)
import torch
tiny = np.full((40, 9), 1, "i8").view("f8")
torch.set_flush_denormal(True)
print(rs.Accumulator(9).add(tiny).add(tiny[0]).index_add([0], tiny[0, :1]).result().view("i8")[:2])
"""
    assert run_python(code).splitlines() == ["bfloat16", "[42 41]"]


def test_plain_accumulation_depends_on_the_grouping():
    rng = np.random.default_rng(0)
    x = hard(rng, "normal", 1000, "f4")
    assert len({sum(x[rows].sum() for rows in groups(rng, 1000)) for _ in range(9)}) > 1
