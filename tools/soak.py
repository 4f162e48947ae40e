"""Random hard cases against the oracle. Usage: python -m tools.soak [CASES [FIRST_SEED]]

A case is one call. In one of ten, the operands lie against pages that fault when touched.
"""

import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import reprosum as rs
from tests import oracle
from tests.helpers import KINDS, LAYOUTS, assert_same_bits, fenced, hard, shapes

_DTYPES = oracle.FLOATS + oracle.COMPLEX
_BATCH = 1000


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _reduction(rng, draw, x, axis):
    name, fold = _pick(rng, ["sum", "mean", "nansum", "nanmean"]), _pick(rng, [None, None, 2, 3])
    if "mean" in name or x.dtype.kind == "c" or not fold:
        wanted = oracle.reduce(x, axis, mean="mean" in name, skip_nan="nan" in name)
        return getattr(rs, name), (x, axis), wanted
    return functools.partial(rs.sum, fold=fold), (x, axis), oracle.reduce(x, axis, fold=fold)


def _statistic(rng, draw, x, axis):
    ddof, real = _pick(rng, [None, 0, 1]), oracle.part_dtype(x.dtype)
    function = rs.norm if ddof is None else functools.partial(rs.var, ddof=ddof)
    return functools.partial(function, axis=axis), (x,), oracle.moment(x, axis, real, ddof)


def _cumsum(rng, draw, x, axis):
    return rs.cumsum, (x, axis), oracle.cumsum(x, axis, x.dtype)


def _scatter(rng, draw, x, axis):
    base, alpha = draw((*x.shape[:axis], 2, *x.shape[axis + 1 :])), _pick(rng, [None, 1, 0.1])
    index = rng.integers(0, 2, x.shape if alpha is None else x.shape[axis])
    function = rs.scatter_add if alpha is None else functools.partial(rs.index_add, alpha=alpha)
    return function, (base, axis, index, x), oracle.scatter(base, axis, index, x, alpha or 1)


def _product(rng, draw, x, axis):
    a, weight = np.atleast_2d(x), draw((_pick(rng, [1, 2, 5]), x.shape[-1]))
    bias = draw(len(weight))
    return rs.linear, (a, weight, bias), oracle.matmul(a, weight.T, x.dtype, bias)


def _accumulator(rng, draw, x, axis):
    def accumulate(terms):
        first, second = (rs.Accumulator(x.shape[1:], x.dtype).add(terms[at::2]) for at in range(2))
        return first.merge(rs.Accumulator.from_bytes(second.to_bytes())).result()

    return accumulate, (x,), oracle.reduce(x, 0)


def run_batch(seed: int) -> int:
    rng, families = (
        np.random.default_rng(seed),
        [_reduction, _statistic, _cumsum, _scatter, _product],
    )
    for case in range(_BATCH):
        draw = functools.partial(hard, rng, _pick(rng, list(KINDS)), dtype=_pick(rng, _DTYPES))
        x = draw(
            shapes(rng, 1200)
            if case % 250 == 0
            else tuple(rng.integers(1, (12, 3))[: 1 + case % 2])
        )
        family = _pick(rng, [*families, _reduction, _scatter, _accumulator])
        function, arguments, wanted = family(rng, draw, x, int(rng.integers(x.ndim)))
        layout = _pick(rng, list(LAYOUTS.values()))
        if case % 10 == 0:
            layout = functools.partial(fenced, at_end=bool(rng.integers(2)))
        try:
            placed = [layout(y) if isinstance(y, np.ndarray) and y.size else y for y in arguments]
            assert_same_bits(function(*placed), wanted)
        except Exception as error:
            raise AssertionError(f"case {case} of seed {seed}, in {family.__name__}") from error
    return _BATCH


def beyond_32_bits() -> None:
    """A real array, whose last element decides a tie."""
    x = np.ones(2**31 + 2**23, np.float16)
    x[-1] = 129.5
    assert rs.sum(x, dtype="f4") == len(x) + 256 and rs.sum(x, dtype="f8") == len(x) + 128.5


def main(cases: int = 1_000_000, first_seed: int = 0) -> None:
    seeds = range(first_seed, first_seed - -cases // _BATCH)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        count = sum(pool.map(run_batch, seeds))
    beyond_32_bits()
    print(f"{count:,} cases and one array of over 2**31 elements had the oracle's bits")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
