"""The operands of each kind of call: drawn at random, or stored."""

import json
from pathlib import Path

import numpy as np

import reprosum as rs
from tests.helpers import LAYOUTS, hard, shapes

FUNCTIONS = {
    rs.sum: {},
    rs.mean: {"mean": True},
    rs.nansum: {"skip_nan": True},
    rs.nanmean: {"mean": True, "skip_nan": True},
}
# The dtypes of the terms and the result; and of two factors and the result.
OTHER_RESULTS = [
    ("f4", "f8"),
    ("f8", "f2"),
    ("c8", "c16"),
    ("f4", "c8"),
    ("i8", "f8"),
    ("u8", "f4"),
]
MIXED_FACTORS = [
    ("f4", "f8", None),
    ("f4", "f4", "f8"),
    ("f8", "f8", "f2"),
    ("c8", "f4", None),
    ("f4", "c8", None),
    ("f4", "f4", "c8"),
    ("i8", "i8", "f8"),
]
BATCHES = [((), ()), ((), ()), ((2,), ()), ((), (3,)), ((2,), (2,)), ((2, 1), (3,)), ((0,), (1,))]

# Inputs made for this project, with what ReproBLAS 2.1.0 (Ahrens, Nguyen and Demmel) returned.
REPROBLAS = [
    json.loads(line)
    for line in (Path(__file__).parent / "reproblas.jsonl").read_text().splitlines()
]


def from_hex(values):
    return np.array([float.fromhex(value) for value in values])


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def cases(backend):
    """Yield a generator, each kind of data in turn, and a random layout."""
    for kind in backend.kinds:
        yield backend.rng, kind, pick(backend.rng, list(LAYOUTS.values()))


def stored_as(dtype):
    """Return the floats whose bits make hard integers."""
    return "f8" if dtype in ("i8", "u8") else dtype


def writable(layout, x):
    return x.copy() if layout is LAYOUTS["read-only"] else layout(x)


def some_axes(rng, ndim):
    return tuple(int(axis) for axis in rng.permutation(ndim)[: rng.integers(ndim + 1)])


def draw_alpha(rng, dtype):
    alphas = [1, 1, 1, -1, 0.1, 0, 1e-310, 1e300, np.inf, np.nan]
    return pick(rng, alphas + [0.1 - 3j, 1 + 0j, 1j, complex(1, np.inf)] * (dtype.kind == "c"))


def draw_index(rng, shape, cells):
    """Return indices that are random, sorted, or half on one hub."""
    index, style = rng.integers(0, cells, shape), rng.integers(4)
    if style == 0:
        index[rng.random(shape) < 0.5] = rng.integers(cells)
    return np.sort(index, None).reshape(shape) if style == 1 else index


def draw_element_index(rng, shape, cells, layout):
    """Return an index for scatter_add, which may be smaller than the terms, or expanded."""
    shape = [n if rng.random() < 0.8 else int(rng.integers(n + 1)) for n in shape]
    distinct = [n if rng.random() < 0.7 else min(n, 1) for n in shape]
    return np.broadcast_to(layout(draw_index(rng, distinct, cells)), shape)


def draw_scatter(rng, kind, dtype, most=1200):
    src = hard(rng, kind, shapes(rng, most), dtype)
    dim = int(rng.integers(src.ndim))
    cells = int(rng.choice([1, 2, 5, 40]) if src.size < 100 * src.shape[dim] else 2)
    base_kind = rng.choice([kind, "zeros", "specials"])
    base = hard(rng, base_kind, (*src.shape[:dim], cells, *src.shape[dim + 1 :]), dtype)
    return base, dim, draw_index(rng, src.shape[dim], cells), src


def _masked(value, where):
    def change(rng, x):
        x[..., where(rng, *np.indices(x.shape[-2:]))] = value

    return change


def _peaked(rng, x):
    """Make a few elements of each line dwarf the rest, as in a sharp softmax."""
    with np.errstate(all="ignore"):
        x *= np.exp2(-60 * rng.random(x.shape) ** 0.3).astype(x.dtype)


STRUCTURES = {
    "triangular": _masked(0, lambda rng, i, j: i < j),
    "block-diagonal": _masked(-0.0, lambda rng, i, j: i // 5 != j // 5),
    "sparse": _masked(0, lambda rng, i, j: rng.random(i.shape) < 0.9),
    "an infinite column": _masked(np.inf, lambda rng, i, j: j == 1),
    "a mask": _masked(-np.inf, lambda rng, i, j: i < j),
    "peaked": _peaked,
}


def draw_factors(rng, kind, left, right, most=2500):
    while True:
        rows, columns = rng.choice([0, 1, 1, 2, 3, 5, 9, 18], 2)
        length = rng.choice([0, 1, 2, 7, 8, 9, 33, 70, 300])
        if rows * columns * length < most:
            break
    ours, theirs = BATCHES[rng.integers(len(BATCHES))]
    a = hard(rng, kind, (*ours, rows, length), left)
    b = hard(rng, rng.choice([kind, "normal", "zeros"]), (*theirs, length, columns), right)
    if rng.random() < 0.25:
        for x in a, b.mT:
            pick(rng, list(STRUCTURES.values()))(rng, x)
    return a, b
