"""The commonest calls on tensors, each on several kinds of data."""

import numpy as np
import torch

import reprosum as rs
from tests import oracle
from tests.cases import pick
from tests.helpers import array, assert_same_bits, hard, tensor


def _sum(rng, dtype):
    shape, axis, is_mean = rng.integers(1, 60, 2), pick(rng, [None, 0, 1]), rng.random() < 0.4
    return (
        lambda kind: [hard(rng, kind, shape, dtype)],
        lambda x: (rs.mean if is_mean else rs.sum)(x, axis),
        lambda x: oracle.reduce(x, axis, mean=is_mean),
    )


def _linear(rng, dtype):
    (rows, length, columns), count = rng.integers(1, 24, 3), rng.integers(2, 4)
    shapes = [(rows, length), (columns, length), (columns,)][:count]
    return (
        lambda kind: [hard(rng, kind, shape, dtype) for shape in shapes],
        rs.linear,
        lambda x, weight, bias=None: oracle.matmul(x, weight.T, dtype, bias),
    )


def _scatter(rng, dtype):
    rows, cells, columns = rng.integers(1, 300), rng.integers(1, 40), pick(rng, [1, 3, 9, 20])

    def draw(kind):
        index = rng.integers(0, cells, rows)
        base, src = (hard(rng, kind, (n, columns), dtype) for n in (cells, rows))
        return [base, np.sort(index) if rng.random() < 0.5 else index, src]

    return (
        draw,
        lambda base, index, src: rs.index_add(base, 0, index, src),
        lambda base, index, src: oracle.scatter(base, 0, index, src),
    )


FAMILIES = {"sum": _sum, "linear": _linear, "scatter": _scatter}


def check(rng, family, dtype, kinds):
    draw, ours, wanted = FAMILIES[family](rng, np.dtype(dtype))
    flip = torch.clone if rng.random() < 0.7 else lambda x: x.t().contiguous().t()
    for operands in map(draw, kinds):
        assert_same_bits(array(ours(*(flip(tensor(x)) for x in operands))), wanted(*operands))
