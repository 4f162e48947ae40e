"""Families of calls for the functions that are built from the others."""

import math
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

import reprosum as rs
from tests import cases, oracle
from tests.cases import pick
from tests.helpers import hard, shapes
from tools.soak.calls import Call, Draw


def deviation(draw: Draw) -> Call:
    x, ddof = draw.terms(draw.dtype()), pick(draw.rng, [0, 1, 1.5])
    axes = cases.some_axes(draw.rng, x.ndim) or None
    wanted = oracle.moment(x, axes, oracle.part_dtype(x.dtype), ddof, is_root=True)
    return partial(rs.std, ddof=ddof), (x, axes), wanted


def selection(draw: Draw) -> Call:
    """A reduction with where=, or one that leaves out NaN."""
    x = draw.terms(draw.dtype(), (pick(draw.rng, [0, 1, 6]), pick(draw.rng, [0, 1, 5, 40])))
    mask, real = draw.rng.random(x.shape) < 0.7, oracle.part_dtype(x.dtype)
    with np.errstate(invalid="ignore"):
        is_number = x == x
    function, kept, dtype, reference = pick(
        draw.rng,
        [
            (
                partial(rs.sum, initial=3),
                mask,
                x.dtype,
                lambda y: oracle.reduce(np.append(y, y.dtype.type(3))),
            ),
            (rs.mean, mask, x.dtype, partial(oracle.reduce, mean=True)),
            (rs.norm, mask, real, lambda y: oracle.moment(y, 0, real)),
            (
                partial(rs.nanvar, ddof=1),
                mask & is_number,
                real,
                lambda y: oracle.moment(y, 0, real, 1),
            ),
            (
                partial(rs.nanstd, ddof=0),
                mask & is_number,
                real,
                lambda y: oracle.moment(y, 0, real, 0, True),
            ),
        ],
    )
    wanted = np.array([reference(row[own]) for row, own in zip(x, kept, strict=True)], dtype)
    return lambda y, where: function(y, axis=0, where=where), (x.T, mask.T), wanted


def average(draw: Draw) -> Call:
    dtype, shape = draw.dtype(is_real=True), (pick(draw.rng, [1, 4]), pick(draw.rng, [1, 2, 30]))
    x, weights = (
        draw.terms(dtype, shape),
        hard(draw.rng, pick(draw.rng, [draw.kind, "normal"]), shape, dtype),
    )
    values = []
    for row, own in zip(oracle.numbers(x), weights, strict=True):
        own[0] = own[0] if oracle.exact_sum(oracle.numbers(own)) else 1 - 2 * (own[0] == 1)
        above, below = (
            oracle.exact_dot(row, oracle.numbers(own)),
            oracle.exact_sum(oracle.numbers(own)),
        )
        if not isinstance(below, Fraction):
            values.append(math.nan)
        else:
            values.append(
                above / below if isinstance(above, Fraction) else above * (1 if below > 0 else -1)
            )
    return (
        rs.average,
        (x, 1, weights),
        oracle.as_array([oracle.rounded(v, dtype) for v in values], shape[:1], dtype),
    )


def contraction(draw: Draw) -> Call:
    dtype, (i, j, k, m) = draw.dtype(), draw.rng.integers(1, 5, 4).tolist()
    a, b = draw.terms(dtype, (i, j, k)), draw.terms(dtype, (k, m, j))
    if draw.rng.random() < 0.5:
        wanted = oracle.matmul(a.reshape(i, -1), b.transpose(2, 0, 1).reshape(-1, m), dtype)
        return partial(rs.tensordot, axes=([1, 2], [2, 0])), (a, b), wanted
    rows = np.broadcast_to(a.transpose(1, 0, 2)[..., None], (j, i, k, m)).reshape(j, 1, -1)
    columns = np.broadcast_to(b.transpose(2, 0, 1)[:, None], (j, i, k, m)).reshape(j, -1, 1)
    return partial(rs.einsum, "ijk,kmj->j"), (a, b), oracle.matmul(rows, columns, dtype).reshape(j)


def add_at(draw: Draw) -> Call:
    dtype, count = draw.dtype(), pick(draw.rng, [0, 3, 50])
    base, values = draw.terms(dtype, (3, 4)), draw.terms(dtype, (count, 2))
    rows, columns = draw.rng.integers(-3, 3, (count, 1)), draw.rng.integers(-4, 4, (count, 2))

    def added(a: Any, i: Any, j: Any, terms: Any) -> Any:
        a = a.clone() if hasattr(a, "clone") else a.copy("K")
        rs.add_at(a, (i, j), terms)
        return a

    cells = (rows % 3 * 4 + columns % 4).reshape(-1)
    wanted = oracle.scatter(base.reshape(-1), 0, cells, values.reshape(-1))
    return added, (base, rows, columns, values), wanted.reshape(3, 4)


def histogram(draw: Draw) -> Call:
    weights = draw.terms(draw.dtype(), shapes(draw.rng, 300))
    x = draw.rng.integers(-3, 13, weights.shape) / 2
    inside = [(x >= at) & ((x < at + 1) | ((x == 5) & (at == 4))) for at in range(5)]
    wanted = np.array([oracle.reduce(weights[each]) for each in inside], weights.dtype)
    return lambda y, w: rs.histogram(y, 5, (0, 5), w)[0], (x, weights), wanted


def extremes(draw: Draw) -> Call:
    x = draw.terms(
        draw.dtype(is_real=True), (pick(draw.rng, [0, 1, 40]), pick(draw.rng, [1, 3, 9, 300]))
    )
    index = draw.rng.integers(5, size=pick(draw.rng, [x.shape, (len(x), 1)]))
    name, wanted = pick(draw.rng, ["min", "max"]), np.zeros((6, x.shape[1]), x.dtype)
    sign, values, cells = (
        1 if name == "max" else -1,
        oracle.numbers(x),
        np.broadcast_to(index, x.shape),
    )
    for cell, column in np.ndindex(wanted.shape):
        keys = [
            (True, 0, 0) if v != v else (False, sign * v, sign * math.copysign(1, v))
            for v in values[cells[:, column] == cell, column]
        ]
        if keys:
            wanted[cell, column] = x[cells[:, column] == cell, column][keys.index(max(keys))]
    return partial(rs.scatter, dim_size=6, reduce=name), (x, index), wanted


def products(draw: Draw) -> Call:
    dtype, shape = draw.dtype(), pick(draw.rng, [(3, 4), (40, 2), (2500, 1)])
    x, y = draw.terms(dtype, shape), draw.terms(dtype, shape)

    def accumulate(a: Any, b: Any) -> Any:
        parts = [
            rs.Accumulator(shape[1:], dtype, like=a).add_products(a[at], b[at])
            for at in (slice(1), slice(1, None))
        ]
        return rs.Accumulator.from_bytes(sum(parts).to_bytes(), like=a).result()

    return accumulate, (x, y), oracle.matmul(x.T[:, None], y.T[..., None], dtype).reshape(-1)


def sparse(draw: Draw) -> Call:
    """A CSR matrix with duplicates. SciPy's arrays live on the host alone."""
    dtype, count = pick(draw.rng, ["f4", "f8", "c8"]), pick(draw.rng, [0, 5, 90])
    values, b = draw.terms(dtype, (count,)), draw.terms(dtype, (4, pick(draw.rng, [1, 1, 3])))
    columns, offsets = (
        draw.rng.integers(4, size=count),
        np.sort([0, *draw.rng.integers(count + 1, size=5), count]),
    )
    runs = map(slice, offsets[:-1], offsets[1:])
    wanted = np.concatenate(
        [oracle.matmul(values[None, run], b[columns[run]], dtype) for run in runs]
    )
    matrix = scipy.sparse.csr_array((values, columns, offsets), (6, 4))
    return partial(rs.matmul, matrix), (b,), wanted


FAMILIES = [deviation, selection, average, contraction, add_at, histogram, extremes, products]
ON_THE_HOST = [sparse]
