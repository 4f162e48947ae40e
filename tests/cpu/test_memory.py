"""Scratch stays under twice the bytes of inputs and output, plus 64 MB."""

import tracemalloc

import numpy as np
import pytest
import torch

import reprosum as rs
from tests.helpers import hard

pytestmark = pytest.mark.slow

MB = 2**20


def peak(call):
    """Return a call's result and the most it allocated. Kernels allocate only through NumPy."""
    call()  # compiling allocates too
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_whole_sum_copies_nothing(tmp_path):
    x = np.memmap(tmp_path / "x", "f8", "w+", shape=(160, 160, 160))
    x[:] = 1.5
    x[0, 0, 0] = np.inf  # so that rung 3 runs too
    assert peak(lambda: x.astype("f4"))[1] > 15 * MB
    for view in (
        x,
        x.T,
        x[::2, ::-3, :-1],
        x.view("c16"),
        x.view(">f8"),
        torch.from_numpy(x)[:, ::2],
    ):
        for function in rs.sum, rs.nanmean:
            assert peak(lambda: function(view))[1] < MB / 4  # noqa: B023


@pytest.mark.parametrize(
    ("rows", "cells", "dtype", "kind", "how"),
    [
        (4_000_000, 4_000_000, "f4", "whole range", {}),
        (4_000_000, 15_000_000, "f2", "specials", {}),
        (4_000_000, 20_000_000, "f4", "normal", {"reduce": "mean"}),
        (4_000_000, 1_000_000, "f8", "near overflow", {}),
        (1_000_000, 500_000, "f4", "normal", {"fold": 52}),
    ],
)
def test_scatter_scratch(rows, cells, dtype, kind, how):
    rng = np.random.default_rng(0)
    src, index = hard(rng, kind, rows, dtype), rng.integers(0, cells, rows, np.int32)
    rs.set_num_threads(16)
    out, allocated = peak(lambda: rs.scatter(src, index, 0, cells, **how))
    assert allocated - out.nbytes < 2 * (src.nbytes + index.nbytes + out.nbytes) + 64 * MB


def test_an_expanded_index_is_not_materialised():
    src, index = torch.ones(20_000, 256), torch.arange(20_000) % 10
    zeros, expanded = torch.zeros(10, 256), index[:, None].expand_as(src)
    assert peak(lambda: rs.scatter_add(zeros, 0, expanded, src))[1] < MB


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("shape", [(10**8,), (10**7, 10)])
def test_an_update_in_place_costs_what_its_terms_do(make, shape):
    table, rng = make(np.zeros(shape, "f4")), np.random.default_rng(0)
    index = rng.integers(0, shape[0], (1000, *shape[1:]))
    src = make(np.ones((1000, *shape[1:]), "f4"))
    assert peak(lambda: rs.scatter_add_(table, 0, index, src))[1] < MB
    assert table[(index.flat[0], 0)[: len(shape)]] == 2


@pytest.mark.parametrize(
    ("rows", "length", "columns", "dtype"),
    [(4000, 64, 4000, "f8"), (16, 2_000_000, 16, "f2"), (3000, 3000, 200, "f8")],
)
@pytest.mark.parametrize("threads", [4, 7])
def test_matmul_scratch(rows, length, columns, dtype, threads):
    rs.set_num_threads(threads)
    rng = np.random.default_rng(0)
    a, b = hard(rng, "normal", (rows, length), dtype), hard(rng, "normal", (length, columns), dtype)
    out, allocated = peak(lambda: rs.matmul(a, b))
    assert allocated - out.nbytes < 2 * (a.nbytes + b.nbytes + out.nbytes) + 256 * MB
