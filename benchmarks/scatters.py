"""The scatter cases."""

from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch

import reprosum as rs
from benchmarks.harness import Case, Race, array, draw, require_same_bits, tensor
from tests import oracle


def scatter(
    rows: float,
    width: int,
    cells: float,
    dtype: Any,
    kind: str = "normal",
    hub: bool = False,
    fold: int | None = None,
    sort: bool = False,
) -> Race:
    rng, lanes = np.random.default_rng(1), (width,) if width > 1 else ()
    src, index = draw(kind, (int(rows), *lanes), dtype), rng.integers(0, int(cells), int(rows))
    if sort:
        index.sort()
    if hub:
        index[rng.random(len(index)) < 0.5] = 0
    zeros = np.zeros((int(cells), *lanes), dtype)
    base, terms, flat = tensor(zeros), tensor(src), torch.from_numpy(index)
    expanded = flat[:, None].expand_as(terms) if lanes else flat

    def check(out: torch.Tensor) -> None:
        for cell in [0, *rng.integers(0, int(cells), 20)]:
            where = (cell, rng.integers(width)) if lanes else (cell,)
            found = src[(index == cell, *where[1:])]
            require_same_bits(array(out)[where], oracle.reduce(found, fold=fold))
        order = torch.from_numpy(rng.permutation(len(index)))
        require_same_bits(out, rs.index_add(base, 0, flat[order], terms[order], fold=fold))

    peers = {
        "torch scatter_add": lambda: torch.scatter_add(base, 0, expanded, terms),
        "torch index_add": lambda: torch.index_add(base, 0, flat, terms),
    }
    if rows > 100:
        peers["np.add.at"] = lambda: np.add.at(zeros.copy(), index, src)
        if not lanes:
            peers["np.bincount"] = lambda: np.bincount(index, src, int(cells))
    else:
        del peers["torch index_add"]
    return Race(lambda: rs.scatter_add(base, 0, expanded, terms, fold=fold), peers, check)


def update(cells: int, rows: int) -> Race:
    table, theirs = torch.zeros(cells), torch.zeros(cells)
    index, src = torch.randint(cells, (rows,)), torch.randn(rows)

    def check(out: torch.Tensor) -> None:
        require_same_bits(out[index[0]], oracle.reduce(array(src[index == index[0]])))

    peers = {"torch scatter_add_": lambda: theirs.scatter_add_(0, index, src)}
    return Race(lambda: rs.scatter_add_(table, 0, index, src), peers, check)


def _case(target: float | None, rows: str, width: int, cells: str, dtype: Any, **how: Any) -> Case:
    shape = f"{rows} x {width}" if width > 1 else rows
    wording = {"kind": ", {}", "hub": ", half on one hub", "fold": ", fold={}"}
    notes = "".join(wording[key].format(value) for key, value in how.items())
    name = f"scatter {np.dtype(dtype).name}, {shape} into {cells}{notes}"
    return Case(name, target, partial(scatter, float(rows), width, float(cells), dtype, **how))


_TABLE: list[tuple[float, str, int, str, Any, dict[str, Any]]] = [
    (0.9, "1e7", 1, "1e5", np.float32, {}),
    (1.0, "1e7", 1, "1e5", np.float64, {}),
    (1.3, "1e7", 1, "1e3", np.float32, {}),
    (1.3, "1e7", 1, "1e6", np.float32, {}),
    (0.9, "1e6", 64, "1e5", np.float32, {}),
    (0.9, "1e6", 16, "1e4", np.float32, {}),
    (1.2, "2e6", 3, "1e5", np.float32, {}),
    (1.5, "1e6", 64, "1e5", ml_dtypes.bfloat16, {}),
    (1.5, "1e6", 64, "1e5", np.float64, {}),
    (1.5, "1e6", 64, "1e5", np.float32, {"hub": True}),
    (2, "1e7", 1, "1e5", np.float64, {"fold": 3}),
]

CASES = [
    *(_case(*row, **how) for *row, how in _TABLE),
    _case(2, "1e6", 64, "1e5", np.float32, kind="lognormal"),
    _case(8, "100", 1, "10", np.float32),
    Case("scatter in place, 1000 into 1e8", None, partial(update, 10**8, 1000)),
    _case(None, "1e6", 1, "1e5", np.float32),
    _case(None, "1e8", 1, "1e5", np.float32),
    *(_case(15, *row, **how, kind="whole range") for _, *row, how in _TABLE),
]
