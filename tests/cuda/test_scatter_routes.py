"""Each of the GPU's ways to scatter, forced, against the oracle."""

import itertools

import numpy as np
import pytest

import reprosum as rs
from tests import oracle
from tests.backends import GPU_ROUTES, forced, on_hardware, open_backend
from tests.helpers import KINDS, assert_same_bits, hard

# A kernel that each route must reach.
MARKS = {
    "tables": "add_terms",
    "quick": "add_flat_float32_by_int64",
    "hubs": "merge_spares",
    "unlinked": "add_terms",
    "tiled": "survey_index",
    "gathered": "gather_cells",
    "chunked": "total_chunks",
    "sparse": "hash_entries",
}


@pytest.fixture(params=["emulator-4", *on_hardware("cupy-4")])
def backend(request):
    with open_backend(request.param) as backend:
        yield backend


@pytest.mark.parametrize("route", GPU_ROUTES)
def test_every_kind_of_data(backend, route):
    rng, forms = backend.rng, itertools.product([1, 3, 1], ["f4", "f8"])
    for kind, (width, dtype) in zip([*KINDS] * 2, itertools.cycle(forms)):
        rows, cells = rng.integers(200, 700), rng.integers(2, 60)
        index = np.where(rng.random(rows) < 0.4, 1, rng.integers(0, cells, rows))
        src, base = hard(rng, kind, (rows, width), dtype), hard(rng, kind, (cells, width), dtype)
        with forced(GPU_ROUTES[route]):
            added = backend(rs.index_add_, base.copy(), 0, index, src)
            means = backend(rs.scatter, src, index, 0, cells, "mean")
        assert_same_bits(added, oracle.scatter(base, 0, index, src))
        assert_same_bits(means, oracle.scatter(np.zeros_like(base), 0, index, src, mean=True))
    assert backend.gpu is None or backend.gpu.ran(MARKS[route])


@pytest.mark.parametrize("route", GPU_ROUTES)
def test_a_bad_index_writes_nothing(backend, route):
    base, src = np.arange(50, dtype="f4"), backend.to_device(np.ones(403, "f4"))
    target = backend.to_device(base.copy())
    for at, entry in (0, 50), (250, -1), (402, 2**32 + 1):
        index = np.arange(403) % 50
        index[at] = entry
        with forced(GPU_ROUTES[route]), pytest.raises(IndexError, match=rf"\[{at}\] is {entry},"):
            rs.index_add_(target, 0, backend.to_device(index), src)
    assert_same_bits(backend.to_host(target), base)


@pytest.mark.parametrize(("dtype", "entries", "width"), [("f4", "i4", 1), ("f8", "i8", 3)])
def test_terms_that_the_sample_misses(backend, dtype, entries, width):
    """Each cell's total depends on one term far above the bins, or far below them."""
    rng, rows = backend.rng, 20_000 // width
    index, src = rng.integers(0, 400, rows), hard(rng, "normal", (rows, width), dtype)
    half = 2.0 ** -(np.finfo(dtype).nmant + 1)
    special = [[1e30, 1], [1e30, -1e30, 3], [1, half, 1e-40], [1, half, -1e-40], [1e-40], [np.inf]]
    places = iter(rng.permutation(rows))
    for cell, terms in enumerate(special, 400):
        for term, at in zip(terms, places, strict=False):
            index[at], src[at] = cell, term
    base = np.full((410, width), -0.0, dtype)
    got = backend(rs.index_add, base, 0, index.astype(entries), src)
    assert_same_bits(got, oracle.scatter(base, 0, index, src))
    assert got[402, 0] > got[403, 0] == 1 and np.signbit(got[409, 0])
    assert backend.gpu is None or backend.gpu.ran(f"by_{np.dtype(entries)}")


def test_orders_that_plain_atomics_would_tell_apart(backend):
    rng = backend.rng
    src, index = hard(rng, "lognormal", 20_000, "f4"), rng.integers(0, 30, 20_000)
    ours, plain = set(), set()
    for order in rng.permutation(len(src)), rng.permutation(len(src)):
        np.add.at(out := np.zeros(30, "f4"), index[order], src[order])
        plain.add(out.tobytes())
        ours.add(backend(rs.scatter, src[order], index[order], 0, 30).tobytes())
    assert len(plain) == 2
    assert ours == {oracle.scatter(np.zeros(30, "f4"), 0, index, src).tobytes()}
