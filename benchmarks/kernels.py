"""Users' Numba kernels: our cells against a plain buffer for each thread, and calls in @njit."""

from functools import partial
from typing import Any

import numba
import numpy as np
from numba import njit, prange
from scipy.spatial import KDTree

import reprosum as rs
import reprosum.numba as rn
from benchmarks.harness import Case, Race, draw, require_same_bits

CALLS = 1000


@njit(inline="always")
def _add_plainly(buffer, index, value):
    buffer[index] += value


def _forces_by(add: Any) -> Any:
    @njit(inline="always")
    def add_pair(out, places, i, j):
        x, y = places[i, 0] - places[j, 0], places[i, 1] - places[j, 1]
        z = places[i, 2] - places[j, 2]
        inverse = 1 / (x * x + y * y + z * z)
        sixth = inverse * inverse * inverse
        scale = 48 * inverse * sixth * (sixth - 0.5)
        add(out, (i, 0), scale * x)
        add(out, (i, 1), scale * y)
        add(out, (i, 2), scale * z)
        add(out, (j, 0), -scale * x)
        add(out, (j, 1), -scale * y)
        add(out, (j, 2), -scale * z)

    @njit(inline="always")
    def add_atom(out, given, i):
        places, starts, neighbours = given
        for at in range(starts[i], starts[i + 1]):
            add_pair(out, places, i, neighbours[at])

    return add_atom


def _deposit_by(add: Any) -> Any:
    @njit(inline="always")
    def add_particle(out, given, n):
        places, side = given[0], given[1][0]
        i, j, k = int(places[n, 0]), int(places[n, 1]), int(places[n, 2])
        u, v, w = places[n, 0] - i, places[n, 1] - j, places[n, 2] - k
        for a in range(2):
            for b in range(2):
                for c in range(2):
                    weight = (u if a else 1 - u) * (v if b else 1 - v) * (w if c else 1 - w)
                    add(out, ((i + a) & side - 1, (j + b) & side - 1, (k + c) & side - 1), weight)

    return add_particle


def _race(body_by: Any, shape: tuple[int, ...], count: int, *given: np.ndarray) -> Race:
    """Each side clears its memory, adds, and makes the result."""
    exactly, plainly = body_by(rn.add), body_by(_add_plainly)

    @njit(parallel=True)
    def fill_cells(cells, given):
        for n in prange(count):
            exactly(cells, given, np.int64(n))

    @njit(parallel=True)
    def fill_buffers(buffers, given):
        for thread in prange(len(buffers)):
            own = buffers[thread]
            for n in range(count * thread // len(buffers), count * (thread + 1) // len(buffers)):
                plainly(own, given, np.int64(n))

    numba.set_num_threads(2)
    cells, buffers = rn.zeros(shape), np.zeros((2, *shape))

    def ours() -> Any:
        rn.clear(cells)
        fill_cells(cells, given)
        return rn.result(cells)

    def theirs() -> Any:
        buffers[...] = 0
        fill_buffers(buffers, given)
        return buffers.sum(0)

    def check(found: np.ndarray) -> None:
        np.testing.assert_allclose(found, theirs(), 1e-6, 1e-9)
        numba.set_num_threads(1)
        require_same_bits(ours(), found)
        numba.set_num_threads(2)

    return Race(ours, {"plain buffers": theirs}, check)


def _forces() -> Race:
    """A liquid of density 0.8, with a cut-off of 2.5."""
    lattice = np.indices((31, 31, 32)).reshape(3, -1).T[:30_000] * 0.8 ** (-1 / 3)
    places = np.ascontiguousarray(lattice + 0.05 * draw("normal", lattice.shape, "f8"))
    pairs = KDTree(places).query_pairs(2.5, output_type="ndarray")
    first, second = pairs[np.lexsort(pairs.T[::-1])].T
    starts = np.searchsorted(first, np.arange(len(places) + 1))
    return _race(_forces_by, places.shape, len(places), places, starts, second.copy())


def _deposit() -> Race:
    places = np.random.default_rng(0).uniform(0, 64, (3 * 10**6, 3))
    return _race(_deposit_by, (64, 64, 64), len(places), places, np.array([64]))


def _calls(ours: Any, theirs: Any, operands: int) -> Race:
    def looped(function: Any) -> Any:
        @njit
        def run(x, y):
            out = np.empty(CALLS)
            for at in range(CALLS):
                row = at & len(x) - 1
                out[at] = function(*(x[row], y[row])[:operands])
            return out

        return partial(run, x, y)

    x, y = draw("normal", (2, 2, 1000), "f8")
    wanted = ours(*(x[0], y[0])[:operands])
    peers = {"NumPy in @njit": looped(theirs)}
    return Race(looped(ours), peers, lambda out: require_same_bits(out[0], wanted), calls=CALLS)


CASES = [
    Case("Lennard-Jones forces in prange, 30,000 atoms", 2, _forces),
    Case("cloud-in-cell deposit in prange, 3e6 particles on 64^3", 3, _deposit),
    Case("sum of 1,000 in @njit", 1, partial(_calls, rs.sum, np.sum, 1)),
    Case("dot of 1,000 in @njit", 4, partial(_calls, rs.dot, np.dot, 2)),
]
