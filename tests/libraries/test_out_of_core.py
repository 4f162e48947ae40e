"""Moments and products of Dask arrays, xarray, and accumulators under MPI."""

import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import xarray

import reprosum as rs
from tests import oracle
from tests.helpers import KINDS, ROOT, assert_same_bits, hard

pytestmark = pytest.mark.slow


def computed(x):
    assert isinstance(x, da.Array)
    return x.compute(scheduler="synchronous")


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("kind", KINDS)
def test_moments_stay_lazy_and_are_the_oracles(kind, dtype):
    x = hard(np.random.default_rng(0), kind, (23, 4), dtype)
    lazy, real = da.from_array(x, ((9, 0, 1, 13), (3, 1))), oracle.part_dtype(x.dtype)
    for axis in None, 0, 1, ():
        assert_same_bits(computed(rs.var(lazy, axis, ddof=1)), oracle.moment(x, axis, real, 1))
        assert_same_bits(computed(rs.std(lazy, axis)), oracle.moment(x, axis, real, 0, True))
        assert_same_bits(computed(rs.norm(lazy, axis=axis)), oracle.moment(x, axis, real))


@pytest.mark.parametrize(
    "shapes",
    [((5, 9), (9, 4)), ((2, 1, 3, 9), (4, 9, 2)), ((9,), (9, 4)), ((5, 9), (9,)), ((1, 9), (9, 1))],
)
def test_matmul_stays_lazy(shapes):
    a, b = (hard(np.random.default_rng(0), "cancelling", shape, "f4") for shape in shapes)
    for given in (da.from_array(a, 2), da.from_array(b, 3)), (a, da.from_array(b, 4)):
        assert_same_bits(computed(rs.matmul(*given)), rs.matmul(a, b))


def test_a_chunked_data_array_reduces_to_the_same_bits():
    x = np.random.default_rng(0).standard_normal((400, 30)) + 1e6
    chunked = [xarray.DataArray(x, dims=("time", "place")).chunk(time=n) for n in (7, 100)]
    for each in chunked:
        assert_same_bits(computed(each.reduce(rs.std, "time").data), rs.std(x, 0))
    assert not np.array_equal(*(each.std("time").values for each in chunked))


@pytest.mark.parametrize("function", [rs.sum, rs.mean, rs.std])
@pytest.mark.parametrize("axis", [None, 0])
def test_lazy_results_can_be_stacked_as_a_groupby_does(function, axis):
    x = np.arange(12.0).reshape(4, 3)
    stacked = da.stack([function(da.from_array(x, 2), axis)] * 2)
    assert_same_bits(computed(stacked), np.stack([function(x, axis)] * 2))


UNDER_MPI = """
import numpy as np, reprosum as rs
from mpi4py import MPI
comm = MPI.COMM_WORLD
x, y = (z[comm.rank :: comm.size] for z in np.random.default_rng(0).standard_normal((2, 9999)))
ours, theirs = comm.allreduce(rs.Accumulator().add_products(x, y)), comm.allreduce(x @ y)
if comm.rank == 0:
    print(comm.size, float(ours.result()).hex(), float(theirs).hex())
"""


def test_accumulators_add_up_under_mpi():
    start, rest = (
        [Path(sys.executable).with_name("mpiexec"), "-n"],
        [sys.executable, "-c", UNDER_MPI],
    )
    runs = (
        subprocess.check_output([*start, n, *rest], cwd=ROOT, text=True, timeout=300) for n in "123"
    )
    sizes, ours, theirs = zip(*(each.split() for each in runs), strict=True)
    wanted = oracle.products(*np.random.default_rng(0).standard_normal((2, 9999)).tolist(), "f8")
    assert sizes == ("1", "2", "3") and set(ours) == {float(wanted).hex()} and len(set(theirs)) > 1
