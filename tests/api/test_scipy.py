"""SciPy's sparse arrays, whose stored entries are each a term."""

import numpy as np
import pytest
import scipy.sparse

import reprosum as rs
from tests import oracle
from tests.helpers import KINDS, assert_same_bits, hard


def in_format(form, values, rows, columns, shape):
    """Keep the duplicates, which SciPy's own conversions would add up."""
    if form == "coo":
        return scipy.sparse.coo_array((values, (rows, columns)), shape)
    major, minor, count = (rows, columns, shape[0]) if form == "csr" else (columns, rows, shape[1])
    order, offsets = major.argsort(), np.r_[0, np.bincount(major, minlength=count).cumsum()]
    return getattr(scipy.sparse, f"{form}_array")((values[order], minor[order], offsets), shape)


def drawn(rng, kind, dtype):
    shape, count = tuple(map(int, rng.integers(1, 9, 2))), int(rng.choice([0, 1, 9, 300]))
    return hard(rng, kind, count, dtype), *(rng.integers(n, size=count) for n in shape), shape


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_a_matrix_times_a_vector(form, dtype):
    rng = np.random.default_rng(0)
    for kind in [*KINDS] * 3:
        values, rows, columns, shape = entries = drawn(rng, kind, dtype)
        x, a = hard(rng, kind, shape[1], dtype), in_format(form, *entries)
        lines = [(values[rows == at][None], x[columns[rows == at], None]) for at in range(shape[0])]
        wanted = np.array([oracle.matmul(*pair, dtype)[0, 0] for pair in lines])
        assert_same_bits(rs.matmul(a, x), wanted)
        assert_same_bits(rs.matmul(x, a.T), wanted)


@pytest.mark.parametrize("form", ["csc", "coo"])
def test_a_bad_index_is_reported(form):
    a = scipy.sparse.eye_array(3, format=form)
    (a.indices if form == "csc" else a.coords[1])[1] = 3
    with pytest.raises(IndexError, match="outside its shape"):
        rs.matmul(a, np.ones(3))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_duplicates_get_their_exact_sum(form, dtype):
    rng = np.random.default_rng(0)
    for kind in KINDS:
        values, rows, columns, shape = entries = drawn(rng, kind, dtype)
        cells, a = rows * shape[1] + columns, in_format(form, *entries)
        got, wanted = (
            rs.sum_duplicates(a),
            oracle.scatter(np.zeros(shape, dtype).ravel(), 0, cells, values),
        )
        assert type(got) is type(a) and got.has_canonical_format and a.nnz == len(values)
        assert got.nnz == len(set(cells))
        assert_same_bits(got.toarray().ravel(), wanted)


def test_scipys_own_sum_follows_the_order():
    def assembled(values, add):
        return add(scipy.sparse.coo_matrix((values, ([0] * 3, [0] * 3)))).toarray().item()

    orders = [1e16, 1.0, -1e16], [1e16, -1e16, 1.0]
    assert {assembled(x, lambda a: a.tocsr()) for x in orders} == {0, 1}
    assert {assembled(x, rs.sum_duplicates) for x in orders} == {1}


@pytest.mark.parametrize("dtype", ["i1", "?", "c16"])
@pytest.mark.parametrize("form", ["coo", "bsr", "lil", "dok", "dia"])
def test_other_formats_and_dtypes_are_kept(form, dtype):
    a = scipy.sparse.coo_matrix((np.ones(3, dtype), ([0, 1, 1], [1, 0, 0]))).asformat(form)
    got = rs.sum_duplicates(a)
    assert (type(got), got.dtype) == (type(a), a.dtype) and (got.toarray() == a.toarray()).all()


def test_a_vast_shape_and_a_dense_argument():
    a = scipy.sparse.coo_array(([1.0, 2, 4], ([2**40, 0, 2**40], [5, 2**40, 5])), (2**41, 2**41))
    assert rs.sum_duplicates(a).data.tolist() == [2, 5]
    with pytest.raises(TypeError, match="ndarray, but must be one of SciPy's"):
        rs.sum_duplicates(np.eye(2))
