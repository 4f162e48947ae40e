"""The calls that replace torch_scatter's, SciPy's and NumPy's."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch

import reprosum as rs
from benchmarks.harness import Case, Race
from reprosum import torch_scatter

with warnings.catch_warnings(action="ignore"):
    from torch_geometric import utils


def _close_to(peer: Any) -> Any:
    def check(found: Any) -> None:
        found = found[0] if isinstance(found, tuple) else found
        np.testing.assert_allclose(found, peer(), rtol=1e-3, atol=1e-4)

    return check


def _graph(name: str, cells: int) -> Race:
    torch.manual_seed(0)
    src, index = torch.randn(100_000, 64), torch.randint(cells, (100_000,))
    peers = {
        "max": partial(utils.scatter, src, index, 0, cells, "max"),
        "softmax": partial(utils.softmax, src, index, None, cells),
    }
    ours = partial(getattr(torch_scatter, f"scatter_{name}"), src, index, 0, dim_size=cells)
    return Race(ours, {"PyG": peers[name]}, _close_to(peers[name]))


def _csr(dtype: str, side: int, is_banded: bool, form: str = "csr") -> Race:
    rng, entries = np.random.default_rng(0), 10**7
    offsets = np.arange(0, entries + 1, entries // side, np.int32)
    columns = rng.integers(1000 if is_banded else side, size=(side, entries // side))
    columns = np.sort((columns + np.arange(side)[:, None]) % side).astype(np.int32).reshape(-1)
    a = scipy.sparse.csr_array((rng.standard_normal(entries, dtype), columns, offsets))
    a = a.asformat(form)
    x = rng.standard_normal(a.shape[1], dtype)
    return Race(partial(rs.matmul, a, x), {"SciPy": lambda: a @ x}, _close_to(lambda: a @ x))


def _add_at(cells: int) -> Race:
    rng = np.random.default_rng(0)
    index, values = rng.integers(cells, size=10**7), rng.standard_normal(10**7)

    def added(function: Any) -> np.ndarray:
        function(a := np.zeros(cells), index, values)
        return a

    peer = partial(added, np.add.at)
    return Race(partial(added, rs.add_at), {"NumPy": peer}, _close_to(peer))


CASES = [
    *(
        Case(f"moving scatter_{name}, 1e5 x 64 into {cells:,}", 1, partial(_graph, name, cells))
        for name in ("max", "softmax")
        for cells in (1000, 10_000)
    ),
    *(
        Case(f"moving CSR times a vector, 1e7 entries, {name}", 1.5, partial(_csr, *options))
        for name, *options in [
            ("float64, 10 a row, scattered", "f8", 10**6, False),
            ("float64, 10 a row, banded", "f8", 10**6, True),
            ("float64, 100 a row", "f8", 10**5, False),
            ("float32, 100 a row", "f4", 10**5, False),
        ]
    ),
    *(
        Case(
            f"moving {form.upper()} times a vector, 1e7 entries, {name}", 5, partial(_csr, *x, form)
        )
        for form in ("csc", "coo")
        for name, *x in [
            ("float64, 10 a row, scattered", "f8", 10**6, False),
            ("float64, 10 a row, banded", "f8", 10**6, True),
            ("float32, 100 a row", "f4", 10**5, False),
        ]
    ),
    *(
        Case(f"moving add_at, float64, 1e7 into {n:,}", 1, partial(_add_at, n))
        for n in (10**4, 10**6)
    ),
]
