"""std, average, contractions, add_at, histogram, extremes, sparse arrays and selections."""

import pickle
from functools import partial

import numpy as np
import pytest
import scipy.sparse
import torch

import reprosum as rs
from tests import oracle
from tests.helpers import KINDS, LAYOUTS, assert_same_bits, hard, tensor
from tools.soak import built
from tools.soak.calls import Draw


def drawn(family, rng, kinds=KINDS, repeats=1):
    for kind in [*kinds] * repeats:
        yield family(Draw(rng, kind, 300))


@pytest.mark.parametrize("family", built.FAMILIES)
def test_against_the_oracle_on_each_back_end(backend, family):
    for function, arguments, wanted in drawn(family, backend.rng, backend.kinds):
        assert_same_bits(backend(function, *arguments), wanted)


@pytest.mark.parametrize("family", built.FAMILIES + built.ON_THE_HOST)
@pytest.mark.parametrize("layout", [*LAYOUTS, "tensor"])
def test_against_the_oracle_in_each_layout(family, layout):
    change = LAYOUTS.get(layout, tensor)
    for function, arguments, wanted in drawn(family, np.random.default_rng(len(layout)), repeats=3):
        given = [change(x) if isinstance(x, np.ndarray) else x for x in arguments]
        assert_same_bits(function(*given), wanted)


def test_a_deviation_is_not_the_root_of_a_rounded_variance():
    x = np.random.default_rng(0).standard_normal((500, 5))
    assert (rs.std(x, 1) != np.sqrt(rs.var(x, 1))).any()
    assert_same_bits(rs.std(x, 1), oracle.moment(x, 1, "f8", 0, True))
    assert rs.std([1e308, -1e308]) == 1e308 and rs.std([0.1] * 9) == 0


EINSUMS = {
    "ii": [(3, 3)],
    "ii->i": [(3, 3)],
    "ba": [(2, 3)],
    "iji...->j...": [(2, 3, 2, 4)],
    "...ij,...jk": [(5, 1, 2, 3), (4, 3, 2)],
    "i,j": [(2,), (3,)],
    "ij,ij->i": [(2, 3), (1, 3)],
    ",i->": [(), (3,)],
    "ij, jk -> ki": [(2, 0), (0, 3)],
    "aB,cc": [(2, 3), (4, 4)],
}


@pytest.mark.parametrize("subscripts", EINSUMS)
@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_einsum_reads_subscripts_as_numpy_does(subscripts, dtype):
    rng = np.random.default_rng(0)
    operands = [rng.integers(-9, 9, shape).astype(dtype) for shape in EINSUMS[subscripts]]
    wanted = np.einsum(subscripts, *operands) + np.zeros((), dtype)
    assert_same_bits(rs.einsum(subscripts, *operands), wanted)
    assert_same_bits(rs.einsum(subscripts, *map(tensor, operands)), wanted)


INDICES = [
    1,
    np.array([[0, 1], [1, 1]], "u1"),
    [0, -1, 0],
    ([0, 0], slice(1, None)),
    (..., [2, 2]),
    np.array([True, False]),
    (np.array([[0], [1]]), np.array([1, 1, 2])),
    [],
]


@pytest.mark.parametrize("indices", INDICES, ids=str)
@pytest.mark.parametrize("values", [2, np.float16(3), np.array([1.0])], ids=repr)
@pytest.mark.parametrize("order", "CF")
def test_add_at_takes_numpys_forms(indices, values, order):
    ours, theirs = (np.ones((2, 3), "f4", order) for _ in range(2))
    rs.add_at(ours, indices, values), np.add.at(theirs, indices, values)
    assert_same_bits(ours, theirs)


def test_add_at_does_not_round_wider_values_first():
    a = np.ones(2, "f4")
    rs.add_at(a, [0, 0], np.array([2.0**-24, 2.0**-60]))
    assert a.tolist() == [1 + 2.0**-23, 1]


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
@pytest.mark.parametrize("bins", [7, "auto", [-5, 0, 0.3, 9]], ids=str)
def test_histogram_bins_as_numpy_does(dtype, bins):
    x = (np.random.default_rng(0).integers(-70, 70, 999) / 10).astype(dtype)
    for ours, theirs in zip(rs.histogram(x, bins), np.histogram(x, bins), strict=True):
        assert_same_bits(ours, theirs)


def test_out_names_the_dtype_and_is_returned():
    x, out = np.array([[2.0**-24, 2.0**-60, 1]]), np.empty(1, "f4")
    assert rs.sum(x, 1, out=out) is out and out[0] == 1 + 2.0**-23
    for function in rs.mean, rs.nanmean, rs.nansum, rs.var, rs.std, rs.norm, rs.average:
        assert_same_bits(function(x, axis=1, out=out), function(x, axis=1, dtype="f4"))


def test_sum_takes_any_iterable():
    terms = [1e16, 1.0, -1e16]
    for given in iter(terms), set(terms), dict(enumerate(terms)).values(), (x for x in terms):
        assert rs.sum(given) == 1
    assert rs.sum(iter(())) == 0


def sparse_forms():
    rows, columns = [0, 0, 0, 2, 2], [1, 1, 1, 0, 3]
    values = np.array([1e16, 1, -1e16, 2, 3])
    coo = scipy.sparse.coo_array((values, (rows, columns)), (3, 4))
    csr = scipy.sparse.csr_matrix((values, columns, [0, 3, 3, 5]), (3, 4))
    yield from (
        coo,
        csr,
        scipy.sparse.csc_array((values[[3, 0, 1, 2, 4]], [2, 0, 0, 0, 2], [0, 1, 4, 4, 5]), (3, 4)),
    )
    yield torch.sparse_coo_tensor([rows, columns], values, (3, 4), check_invariants=True)


@pytest.mark.parametrize("a", list(sparse_forms()), ids=lambda x: type(x).__name__)
def test_duplicates_are_terms_of_their_own(a):
    dense, b = np.array([[0, 1.0, 0, 0], [0, 0, 0, 0], [2, 0, 0, 3]]), np.arange(12.0).reshape(4, 3)
    for axis in None, 0, -1:
        assert_same_bits(rs.sum(a, axis, keepdims=True), dense.sum(axis, keepdims=True))
    for other in b, b[:, 1]:
        assert_same_bits(rs.matmul(a, other), dense @ other)
    for other in b, b[1]:
        assert_same_bits(rs.matmul(other, a), other @ dense)


def through_sparse(a, b):
    return rs.matmul(b.T, a.to_sparse().t()) + rs.sum(a.to_sparse(), 1)


DIFFERENTIABLE = {
    "std": lambda a, b: rs.std(a, 1) + rs.std(torch.complex(a, b.T), 1),
    "nanstd": lambda a, b: rs.nanstd(a.masked_fill(torch.eye(3, 4) > 0, torch.nan), 0) * b[:, 0],
    "where": lambda a, b: rs.sum(a, 0, where=torch.eye(3, 4) == 0, initial=b[0, 0]),
    "average": lambda a, b: rs.average(a, 1, b[:, 0].exp()),
    "einsum": lambda a, b: rs.einsum("ij,kl->jl", a, b) + rs.tensordot(a, b, 1)[0],
    "max": lambda a, b: rs.scatter(a * b.T, torch.tensor([[0, 3, 0, 1]]), 1, reduce="max"),
    "histogram": lambda a, b: rs.histogram(torch.arange(12.0).view(3, 4), 5, weights=a * b.T)[0],
    "add_at": lambda a, b: (rs.add_at(c := a.clone(), ([0, 0, -1], 1), b[0]), c)[1],
    "sparse": through_sparse,
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(name):
    torch.manual_seed(0)
    operands = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (4, 3))
    ]
    assert torch.autograd.gradcheck(DIFFERENTIABLE[name], operands)


def test_accumulators_add_without_changing_either():
    first, second = (rs.Accumulator().add(x) for x in ([1e16, 1], -1e16))
    assert (first + second).result() == sum([second, first]).result() == 1
    assert (first.result(), second.result()) == (1e16, -1e16) and 0 + first is not first
    tiny = pickle.loads(
        pickle.dumps(rs.Accumulator().add_products([5e-324, 1e308], [5e-324, 1e308]))
    )
    assert tiny.add_products(-1e308, 1e308).add_products(0.5, 5e-324).result() == 5e-324
    with pytest.raises(TypeError):
        first + 1


def test_products_of_long_integers_are_exact():
    x = hard(np.random.default_rng(0), "normal", (9, 2), "f8").view("i8")
    wanted = [float(sum(int(v) ** 2 for v in column)) for column in x.T]
    assert rs.Accumulator(2).add_products(x, x).result().tolist() == wanted
    assert rs.average([2**62 + 1, -(2**62)], weights=[1, 1]) == 0.5


ONES = np.ones((2, 3))
BAD = [
    (ValueError, "one or two operands", partial(rs.einsum, "i,i,i", *ONES.T)),
    (ValueError, "has sizes 3 and 2", partial(rs.einsum, "ij,jk", ONES, ONES)),
    (ValueError, "do not describe", partial(rs.einsum, "i", ONES)),
    (ValueError, "no operand has", partial(rs.einsum, "ij->k", ONES)),
    (ValueError, "do not match", partial(rs.tensordot, ONES, ONES, 1)),
    (ZeroDivisionError, "add up to zero", partial(rs.average, [1, 2], weights=[1, -1])),
    (ValueError, "neither the shape", partial(rs.average, ONES, 0, [1, 2, 3])),
    (TypeError, "must hold bools", partial(rs.sum, ONES, where=[1, 0, 1])),
    (ValueError, "where has shape", partial(rs.var, ONES, where=[True, False])),
    (ValueError, "out has shape", partial(rs.sum, ONES, 0, out=np.empty(2))),
    (TypeError, "cannot hold", partial(rs.sum, ONES, 0, out=np.empty(3, int))),
    (IndexError, r"index\[1, 0\] is -1", partial(rs.scatter, ONES, [[0], [-1]], reduce="max")),
    (IndexError, "dim_size is 1", partial(rs.scatter, ONES, [[0], [1]], 0, 1)),
    (ValueError, "does not broadcast", partial(rs.scatter, ONES, [[0, 1]])),
    (TypeError, "no maximum", partial(rs.scatter, [1j], [0], reduce="max")),
    (TypeError, "sparse array", partial(rs.mean, scipy.sparse.eye_array(2))),
    (TypeError, "both sparse", partial(rs.matmul, *[scipy.sparse.eye_array(2)] * 2)),
    (
        IndexError,
        "outside its shape",
        partial(rs.matmul, scipy.sparse.csr_array(([1.0], [7], [0, 1]), (1, 2)), ONES[:, 0]),
    ),
    (ValueError, "only an exact sum", partial(rs.Accumulator(fold=3).add_products, 1.0, 1.0)),
]


@pytest.mark.parametrize(("error", "text", "call"), BAD)
def test_bad_input_is_named(error, text, call):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.parametrize(
    ("error", "indices", "values"),
    [(IndexError, np.array([0, 2]), 1), (ValueError, [0, 1], [1, 2]), (TypeError, [0], 1j)],
)
def test_a_bad_add_at_changes_nothing(error, indices, values):
    with pytest.raises(error):
        rs.add_at(a := ONES.copy(), indices, values)
    assert_same_bits(a, ONES)
