"""Each family draws one call, and returns (function, arguments, the oracle's result)."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

import reprosum as rs
from tests import cases, oracle
from tests.cases import pick, stored_as
from tests.helpers import KINDS, hard, shapes

Call = tuple[Any, tuple[Any, ...], np.ndarray]

_FOLDS = [2, 3, 3, 9, 52]


class Draw(NamedTuple):
    rng: np.random.Generator
    kind: str  # of hard data
    most: int  # terms

    def dtype(self, is_real: bool = False) -> np.dtype:
        return pick(self.rng, oracle.FLOATS + ([] if is_real else oracle.COMPLEX))

    def dtypes(self) -> tuple[Any, Any]:
        """Return the terms' and the result's, which are most often the same."""
        is_mixed = self.rng.random() < 0.2
        return pick(self.rng, cases.OTHER_RESULTS) if is_mixed else (self.dtype(),) * 2

    def terms(self, dtype: Any, shape: Any = None) -> np.ndarray:
        shape = shapes(self.rng, self.most) if shape is None else shape
        return hard(self.rng, self.kind, shape, stored_as(dtype)).view(dtype)

    def scatter(self, dtype: Any) -> tuple[np.ndarray, int, np.ndarray, np.ndarray]:
        base, dim, index, src = cases.draw_scatter(self.rng, self.kind, stored_as(dtype), self.most)
        return base, dim, index.astype(pick(self.rng, ["i8", "i8", "i4", "u1"])), src.view(dtype)


def reduction(draw: Draw) -> Call:
    (source, result), function = draw.dtypes(), pick(draw.rng, list(cases.FUNCTIONS))
    x = draw.terms(source)
    axes = pick(draw.rng, [None, *[cases.some_axes(draw.rng, x.ndim)] * 2])
    wanted = oracle.reduce(x, axes, result, **cases.FUNCTIONS[function])
    return partial(function, dtype=result), (x, axes), wanted


def cumsum(draw: Draw) -> Call:
    source, result = draw.dtypes()
    x = draw.terms(source, shapes(draw.rng, draw.most // 2))  # the oracle rounds every prefix
    axis = int(draw.rng.integers(x.ndim))
    return partial(rs.cumsum, dtype=result), (x, axis), oracle.cumsum(x, axis, result)


def moment(draw: Draw) -> Call:
    x, ddof = draw.terms(draw.dtype()), pick(draw.rng, [None, None, 0, 1, 1.5])
    axes, function = cases.some_axes(draw.rng, x.ndim), partial(rs.var, ddof=ddof)
    wanted = oracle.moment(x, axes, oracle.part_dtype(x.dtype), ddof)
    return partial(rs.norm if ddof is None else function, axis=axes), (x,), wanted


def index_add(draw: Draw) -> Call:
    base, dim, index, src = draw.scatter(draw.dtype())
    function = pick(draw.rng, [rs.index_add, rs.index_add_])
    alpha = cases.draw_alpha(draw.rng, src.dtype)
    wanted = oracle.scatter(base, dim, index, src, alpha)
    return partial(function, alpha=alpha), (base, dim, index, src), wanted


def scatter_add(draw: Draw) -> Call:
    base, dim, _, src = draw.scatter(draw.dtype())
    index = cases.draw_element_index(draw.rng, src.shape, base.shape[dim], np.copy)
    function = pick(draw.rng, [rs.scatter_add, rs.scatter_add_])
    return function, (base, dim, index, src), oracle.scatter(base, dim, index, src)


def scatter(draw: Draw) -> Call:
    """Either scatter or segment_csr."""
    (source, result), reduce = draw.dtypes(), pick(draw.rng, ["sum", "mean"])
    base, dim, index, src = draw.scatter(source)
    wanted = oracle.scatter(np.zeros(base.shape, result), dim, index, src, mean=reduce == "mean")
    if draw.rng.random() < 0.6:
        return partial(rs.scatter, dtype=result), (src, index, dim, base.shape[dim], reduce), wanted
    order = np.argsort(index)
    offsets = np.searchsorted(index[order], np.arange(base.shape[dim] + 1))
    arguments = src.take(order, dim), offsets, dim, reduce
    return partial(rs.segment_csr, dtype=result), arguments, wanted


def bincount(draw: Draw) -> Call:
    x = cases.draw_index(draw.rng, int(draw.rng.integers(draw.most)), pick(draw.rng, [1, 7, 40]))
    weights, minlength = draw.terms(draw.dtype(is_real=True), len(x)), pick(draw.rng, [0, 50])
    zeros = np.zeros(max(x.max(initial=-1) + 1, minlength))
    return rs.bincount, (x, weights, minlength), oracle.scatter(zeros, 0, x, weights)


def fold(draw: Draw) -> Call:
    base, dim, index, x = draw.scatter(draw.dtype(is_real=True))
    bins, alpha = pick(draw.rng, _FOLDS), pick(draw.rng, [None, None, 1, 1, 0.1])
    if alpha is None:
        axis = pick(draw.rng, [None, dim])
        return partial(rs.sum, fold=bins), (x, axis), oracle.reduce(x, axis, fold=bins)
    wanted = oracle.scatter(base, dim, index, x, alpha, fold=bins)
    return partial(rs.index_add, alpha=alpha, fold=bins), (base, dim, index, x), wanted


def dot(draw: Draw) -> Call:
    x, y = draw.terms(draw.dtype(), (2, int(draw.rng.integers(2 * draw.most))))
    return rs.dot, (x, y), oracle.matmul(x[None], y[:, None], x.dtype)[0, 0]


def matmul(draw: Draw) -> Call:
    is_mixed = draw.rng.random() < 0.2
    left, right, result = pick(draw.rng, cases.MIXED_FACTORS) if is_mixed else [draw.dtype()] * 3
    a, b = cases.draw_factors(draw.rng, draw.kind, *map(stored_as, (left, right)), 3 * draw.most)
    a, b = a.view(left), b.view(right)
    wanted = oracle.matmul(a, b, result or np.result_type(a, b))
    return partial(rs.matmul, dtype=result), (a, b), wanted


def large_matmul(draw: Draw) -> Call:
    """Cross the edges of the kernels' tiles. The oracle has time only for a grid of entries."""
    rows, columns, length = (pick(draw.rng, [5, 9, 27, 101, 260, 530]) for _ in range(3))
    if rows * columns * length > 300 * draw.most:
        return matmul(draw)
    dtype = draw.dtype(is_real=True)
    a, b = draw.terms(dtype, (rows, length)), draw.terms(dtype, (length, columns))
    if draw.rng.random() < 0.3:
        a[draw.rng.random(a.shape) < 0.95] = 0
    grid = tuple(slice(None, None, -(size // 3 + 1)) for size in (rows, columns))
    wanted = oracle.matmul(a[grid[0]], b[:, grid[1]], dtype)
    return lambda *factors: rs.matmul(*factors)[grid], (a, b), wanted


def linear(draw: Draw) -> Call:
    dtype = draw.dtype()
    x, b = cases.draw_factors(draw.rng, draw.kind, dtype, dtype, 3 * draw.most)
    weight = draw.terms(dtype, b.shape[:-3:-1])
    bias = hard(draw.rng, pick(draw.rng, list(KINDS)), len(weight), dtype)
    return rs.linear, (x, weight, bias), oracle.matmul(x, weight.T, dtype, bias)


def accumulator(draw: Draw) -> Call:
    """Two parts of the terms, of which one goes through bytes."""
    x = draw.terms(draw.dtype())
    bins = None if x.dtype.kind == "c" else pick(draw.rng, [None, None, pick(draw.rng, _FOLDS)])
    cut, is_mean = int(draw.rng.integers(len(x) + 1)), bool(len(x) % 2 and not bins)

    def accumulate(terms: Any) -> Any:
        first, second = (
            rs.Accumulator(x.shape[1:], x.dtype, like=terms, fold=bins).add(part)
            for part in (terms[:cut], terms[cut:])
        )
        first.merge(rs.Accumulator.from_bytes(second.to_bytes()))
        return first.result(divide_by=len(x) if is_mean else 1)

    return accumulate, (x,), oracle.reduce(x, 0, mean=is_mean, fold=bins)


FAMILIES = [
    *[reduction, index_add, scatter_add, scatter] * 2,
    *[cumsum, moment, bincount, fold, dot, matmul, large_matmul, linear, accumulator],
]
