"""Plain float64 sums, which stand only if the processor says that nothing rounded."""

import numpy as np
import pytest
import torch
from hypothesis import given

import reprosum as rs
from reprosum._api import usual
from reprosum.cpu.matmul import thin, zeros
from reprosum.cpu.runtime import inexact
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats
from reprosum.cpu.scatter import few
from tests import oracle
from tests.cases import pick
from tests.helpers import assert_same_bits, hard, kinds, layouts, rngs, shapes, tensor
from tests.routes import NO_SPECIAL_KERNELS, patched

F4 = np.dtype("f4")
# In float64 the last term is lost, and with it what breaks the tie of the first two in float32.
LOST = np.array([1, 2.0**-24, 2.0**-80], F4)


@kernel()
def _adds_exactly(values: Floats) -> int:
    inexact.watch()
    values[0] += values[1]
    return 1 if inexact.was_exact(values) else 0


@pytest.mark.parametrize(("term", "is_exact"), [(2.0**-52, 1), (2.0**-53, 0), (0.0, 1)])
def test_the_flag_tells_whether_a_sum_rounded(term, is_exact):
    values = np.array([1.0, term])
    assert _adds_exactly[()].run((values,)) == is_exact
    assert values[0] == 1.0 + term


@pytest.mark.parametrize("columns", [1, 3, 16, 37, 300])
@pytest.mark.parametrize("place", [0, 50, 99])
def test_one_lost_bit_among_exact_sums_is_noticed(columns, place):
    index, terms = np.arange(3000) % 100, np.zeros((3000, columns), F4)
    terms[:100] = 1
    terms[place : place + 300 : 100, -1] = LOST
    wanted = oracle.scatter(np.zeros((100, columns), F4), 0, index, terms)
    assert wanted[place, -1] != F4.type(LOST.astype("f8").sum())
    assert_same_bits(rs.scatter(terms, index), wanted)
    assert_same_bits(rs.sum(terms.reshape(30, 100, columns), 0), wanted)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("last", [0, LOST[2]])
def test_ties_and_lost_bits_in_a_product(is_sparse, order, last, monkeypatch, ran):
    monkeypatch.setattr(zeros.COST, "value", 0 if is_sparse else 10**6)
    a, b = np.zeros((70, 300), F4, order), np.ones((300, 40), F4)
    a[:, [0, 7, 290]] = *LOST[:2], 0
    a[33, 8] = last
    assert_same_bits(rs.matmul(a, b), oracle.matmul(a, b, F4))
    assert bool(ran["retry_lines"]) == bool(last)


@given(rngs, kinds)
def test_thin_products_with_any_bias(ran, rng, kind):
    ran.clear()
    dtype, rows = pick(rng, oracle.FLOATS[:3]), rng.integers(1, thin.MAX_ROWS + 1)
    length, columns = pick(rng, [(1, 16), (13, 45), (100, 17), (thin.SPAN + 9, 16)])
    x, weight = (hard(rng, kind, (n, length), dtype) for n in (rows, columns))
    bias = hard(rng, kind, pick(rng, [(), (columns,), (rows, 1), (rows, columns)]), dtype)
    ours = rs.linear(x, weight.copy(pick(rng, ["C", "F"])), bias)
    assert_same_bits(ours, oracle.matmul(x, weight.T, dtype, bias))
    assert ran["multiply_thinly"]


@given(rngs, kinds)
def test_a_few_rows_into_a_large_table(rng, kind):
    dtype, rest = pick(rng, oracle.FLOATS), pick(rng, [(), (1,), (3,), (2, 5), (23,)])
    rows = pick(rng, [1, 9, 200])
    table, terms = (hard(rng, kind, (n, *rest), dtype) for n in (9000, rows))
    index = rng.choice(rng.integers(0, 9000, pick(rng, [2, 500])), rows).astype(pick(rng, "iq"))
    named, wanted = np.unique(index), table.copy()
    alpha, slots = pick(rng, [1, 1, -0.1, 3, 1e-300, 1e300]), np.searchsorted(named, index)
    wanted[named] = oracle.scatter(table[named], 0, slots, terms, alpha=alpha)
    as_tensors = tensor(table), 0, tensor(index), tensor(terms)
    assert_same_bits(rs.index_add_(*as_tensors, alpha=alpha), wanted)
    assert_same_bits(rs.index_add_(table, 0, index, terms, alpha=alpha), wanted)


def test_the_short_way_into_a_tensor_declines_whatever_needs_checking():
    table, index, terms = torch.zeros(50), torch.tensor([3, 3]), torch.ones(2)
    with torch.inference_mode():
        frozen = torch.zeros(50)
    for operands in [
        (table, torch.tensor([3, 50]), terms),
        (table, index.float(), terms),
        (table, index, terms.double()),
        (table, index, table[:2]),
        (table, index, terms.to_sparse()),
        (table, index, terms.clone().requires_grad_()),
        (table, index, torch.ones(few.MAX_TERMS.value + 1)),
        (table[::2], index, terms),
        (frozen, index, terms),
    ]:
        assert not usual.add_few_rows(*operands)
    assert not table.any() and table._version == 0
    assert usual.add_few_rows(table, index, terms)
    assert table[3] == 2 and table._version == 1


@given(rngs, kinds, layouts)
def test_sums_before_their_special_kernels_are_compiled(eager_threads, rng, kind, layout):
    x = hard(rng, kind, shapes(rng), pick(rng, oracle.FLOATS))
    axis = pick(rng, [None, *range(x.ndim)])
    with patched(NO_SPECIAL_KERNELS):
        assert_same_bits(rs.sum(layout(x), axis), oracle.reduce(x, axis))
