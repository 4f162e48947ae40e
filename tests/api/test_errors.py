"""Bad input gets the contract's error, names its cause, and changes nothing."""

import re

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import reprosum as rs
from tests.helpers import assert_same_bits, tensor

both_libraries = pytest.mark.parametrize(
    "make", [np.array, lambda x: tensor(np.array(x))], ids=["numpy", "torch"]
)


def raises(error, text):
    return pytest.raises(error, match=re.escape(text))


@both_libraries
@pytest.mark.usefixtures("eager_threads", "strategy")
@pytest.mark.parametrize(("dtype", "fold"), [("f8", None), ("f8", 3), ("i8", None)])
@pytest.mark.parametrize("bad", [-1, 5, 2**61, -(2**63)])
def test_a_bad_index_anywhere(make, dtype, fold, bad):
    reason = "an index cannot be negative" if bad < 0 else "dimension 0 of input has size 5"
    for width, at in (1, 0), (1, 42), (1, 99), (9, 57):
        before = np.arange(5 * width, dtype=dtype).reshape(5, width)
        target, src, index = make(before), make(np.ones((100, width), dtype)), np.arange(100) % 5
        index[at] = bad
        with raises(IndexError, f"index[{at}] is {bad}, but {reason}"):
            rs.index_add_(target, 0, make(index), src, fold=fold)
        full = np.zeros((100, width), int)
        full[:, -1] = index
        with raises(IndexError, f"index[{at}, {width - 1}] is {bad}, but {reason}"):
            rs.scatter_add_(target, 0, make(full), src, fold=fold)
        assert_same_bits(target, before)


BAD_CALLS = [
    (
        IndexError,
        "index[1] is 2, but dim_size is 2",
        lambda a: rs.scatter(a([1.0, 2]), [0, 2], 0, 2),
    ),
    (IndexError, "index[0] is 0, but dim_size is 0", lambda a: rs.scatter(a([1.0]), [0], 0, 0)),
    (IndexError, "index[0] is -3", lambda a: rs.scatter(a([1.0]), [-3], reduce="mean")),
    (IndexError, "index[0] is 3", lambda a: rs.scatter(a(np.ones((1, 0))), [3], 0, 2)),
    (IndexError, str(2**64 - 1), lambda a: rs.scatter(a([1.0]), np.uint64([2**64 - 1]), 0, 2)),
    (IndexError, str(2**70), lambda a: rs.scatter(a([1.0]), [2**70], 0, 2)),
    (IndexError, "x[1] is -1", lambda a: rs.bincount(a([0, -1]))),
    (IndexError, "x[1] is -1", lambda a: rs.bincount([0, -1], a([1.0, 2]))),
    (IndexError, "indptr[1] is 3", lambda a: rs.segment_csr(a([1.0, 2]), [0, 3])),
    (IndexError, "indptr[0] is -1", lambda a: rs.segment_csr(a([1.0, 2]), [-1, 2])),
    (IndexError, "axis is 1, but x has 1 dimensions", lambda a: rs.sum(a([1.0]), 1)),
    (IndexError, "dim is -2", lambda a: rs.mean(a(1.0), dim=-2)),
    (IndexError, "dim is 1, but input", lambda a: rs.scatter_add(a([1.0]), 1, [0], a([1.0]))),
    (ValueError, "names an axis twice", lambda a: rs.sum(a([[1.0]]), (0, -2))),
    (ValueError, "indptr[2] is 1 after 2", lambda a: rs.segment_csr(a([1.0, 2]), [0, 2, 1])),
    (ValueError, "indptr is empty", lambda a: rs.segment_csr(a([1.0]), [])),
    (ValueError, "indptr must be 1-D", lambda a: rs.segment_csr(a([1.0]), [[0, 1]])),
    (ValueError, "index has 2 entries", lambda a: rs.scatter(a([1.0]), [0, 0])),
    (ValueError, "does not broadcast", lambda a: rs.scatter(a([[1.0]]), [[0, 0]])),
    (ValueError, "x has 1 entries", lambda a: rs.bincount(a([0]), a([1.0, 2]))),
    (ValueError, "larger than src's", lambda a: rs.scatter_add(a([1.0]), 0, [0, 0], a([1.0]))),
    (
        ValueError,
        "larger than input's",
        lambda a: rs.scatter_add(a([[1.0]]), 0, [[0, 0]], a([[1.0, 2]])),
    ),
    (
        ValueError,
        "same number of dimensions",
        lambda a: rs.scatter_add(a([[1.0]]), 0, [0], a([[1.0]])),
    ),
    (
        ValueError,
        "source has shape (1, 2)",
        lambda a: rs.index_add(a([[1.0]]), 0, [0], a([[1.0, 2]])),
    ),
    (ValueError, "dim_size cannot be negative", lambda a: rs.scatter(a([1.0]), [0], 0, -1)),
    (ValueError, "minlength cannot be negative", lambda a: rs.bincount(a([0]), None, -1)),
    (ValueError, "'median'", lambda a: rs.scatter(a([1.0]), [0], reduce="median")),
    *[
        (ValueError, f"but is {k!r}", lambda a, k=k: rs.sum(a([1.0]), fold=k))
        for k in (0, 1, 53, 2.5, True, "3")
    ],
    (
        ValueError,
        "a mean is always exact",
        lambda a: rs.scatter(a([1.0]), [0], reduce="mean", fold=3),
    ),
    (ValueError, "int64", lambda a: rs.sum(a([1]), dtype="float64", fold=3)),
    (ValueError, "complex128", lambda a: rs.sum(a([1j]), fold=3)),
    (TypeError, "index must hold integers", lambda a: rs.scatter(a([1.0]), a([0.0]))),
    (TypeError, "index must hold integers", lambda a: rs.scatter(a([1.0]), a([True]))),
    (
        TypeError,
        "but src has dtype",
        lambda a: rs.scatter_add(a([1.0]), 0, [0], a(np.float32([1]))),
    ),
    (TypeError, "cannot hold the sum of x", lambda a: rs.sum(a([1.0]), dtype="int64")),
    (TypeError, "cannot hold the sum of x", lambda a: rs.sum(a([1j]), dtype="float64")),
    (TypeError, "cannot hold the mean of x", lambda a: rs.mean(a([1]), dtype="int64")),
    (TypeError, "dtype is 'nonsense'", lambda a: rs.sum(a([1.0]), dtype="nonsense")),
    (
        TypeError,
        "alpha must be an integer",
        lambda a: rs.index_add(a([1]), 0, [0], a([1]), alpha=2.0),
    ),
    (
        TypeError,
        "alpha must be a real",
        lambda a: rs.index_add(a([1.0]), 0, [0], a([1.0]), alpha=1j),
    ),
    (TypeError, "axis must be an integer", lambda a: rs.sum(a([1.0]), 0.0)),
    (TypeError, "synonyms", lambda a: rs.sum(a([1.0]), 0, dim=0)),
    (TypeError, "weights must be real", lambda a: rs.bincount([0], a([1j]))),
    (ValueError, "inner sizes, 1 and 2, differ", lambda a: rs.dot(a([1.0]), a([1.0, 2]))),
    (ValueError, "x has shape (1, 1)", lambda a: rs.dot(a([[1.0]]), a([1.0]))),
    (ValueError, "at least one dimension", lambda a: rs.matmul(a(1.0), a([1.0]))),
    (
        ValueError,
        "do not broadcast",
        lambda a: rs.matmul(a(np.ones((2, 1, 1))), a(np.ones((3, 1, 1)))),
    ),
    (ValueError, "bias must broadcast", lambda a: rs.linear(a([1.0]), a([[1.0]]), a([1.0, 2]))),
    (ValueError, "weight must be", lambda a: rs.linear(a([1.0]), a([[[1.0]]]))),
    (ValueError, "int64", lambda a: rs.dot(a([1]), a([1.0]), fold=3)),
    (TypeError, "cannot hold the product", lambda a: rs.matmul(a([1.0]), a([1]), dtype="int64")),
    (TypeError, "cannot hold", lambda a: rs.var(a([1]), dtype="int64")),
    (TypeError, "synonyms", lambda a: rs.var(a([1.0]), ddof=0, correction=0)),
    (ValueError, "but is nan", lambda a: rs.var(a([1.0]), ddof=np.nan)),
    (IndexError, "axis is 1", lambda a: rs.cumsum(a([1.0]), 1)),
    (MemoryError, "", lambda a: rs.matmul(a(np.ones((2**24, 0))), a(np.ones((0, 2**24))))),
    (MemoryError, "", lambda a: rs.scatter(a([1.0]), [2**50])),
    (MemoryError, "", lambda a: rs.bincount(a([2**50]))),
]


@both_libraries
@pytest.mark.parametrize(("error", "text", "call"), BAD_CALLS)
def test_bad_arguments(make, error, text, call):
    with pytest.raises(error) as caught:
        call(make)
    assert text in str(caught.value)


class LazyArray:
    __module__ = "dask.array.core"

    def __array__(self, *arguments, **options):
        raise AssertionError("computed silently")


@pytest.mark.parametrize(
    ("x", "text"),
    [
        (["a"], "<U1"),
        ([None], "object"),
        (np.ones(1, np.longdouble), str(np.dtype(np.longdouble))),
        (np.zeros(1, "V2"), "V2"),
        (np.zeros(1, "m8[s]"), "timedelta64"),
        (np.ma.array([1.0]), "masked"),
        (LazyArray(), "Dask"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.zeros(1, dtype=torch.float8_e5m2), "float8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_arrays(x, text):
    with pytest.raises(TypeError, match=f"^x .*{text}"):
        rs.mean(x)


def test_mixed_libraries_and_devices():
    with raises(TypeError, "src has type ndarray"):
        rs.scatter_add(torch.zeros(1), 0, [0], np.zeros(1, "f4"))
    with raises(TypeError, "input has type ndarray"):
        rs.scatter_add(np.zeros(1, "f4"), 0, [0], torch.zeros(1))
    for function in rs.scatter_add, rs.scatter_add_:
        with raises(ValueError, "input is on cpu, but src is on meta"):
            function(torch.zeros(1), 0, [0], torch.zeros(1, device="meta"))


def test_targets_that_cannot_be_updated():
    memory, ones = np.zeros(12), np.ones(2)
    with raises(TypeError, "input has type list"):
        rs.index_add_([0.0], 0, [0, 0], ones)
    with raises(ValueError, "read-only"):
        rs.index_add_(np.broadcast_to(memory, 12), 0, [0, 0], ones)
    for target in as_strided(memory, (3, 3), (8, 16)), torch.zeros(3).expand(3, 3):
        with raises(ValueError, "overlaps itself"):
            rs.index_add_(target, 0, [0], target[:1] + 1)
    with raises(ValueError, "shares memory with source"):
        rs.index_add_(memory[:4], 0, [0, 0], memory[3:5])
    with raises(ValueError, "shares memory with source"):
        rs.index_add_(torch.from_numpy(memory[3:5]), 0, [0] * 4, torch.from_numpy(memory[:4]))
    counts = np.zeros(2, int)
    with raises(ValueError, "shares memory with index"):
        rs.scatter_add_(counts, 0, counts, counts + 1)
    assert not memory.any()


@both_libraries
def test_interleaved_views_do_not_overlap(make):
    memory = make([1.0, 2, 3, 4])
    rs.index_add_(memory[::2], 0, [0, 0], memory[1::2])
    assert memory.tolist() == [7, 2, 3, 4]
    woven = as_strided(np.zeros(8), (2, 3), (24, 16))
    assert rs.index_add_(woven, 0, [1], np.ones((1, 3))).tolist() == [[0] * 3, [1] * 3]


def test_thread_counts():
    rs.set_num_threads(np.int64(5))
    with raises(ValueError, "at least 1"):
        rs.set_num_threads(0)
    with raises(TypeError, "must be an integer"):
        rs.set_num_threads(1.5)
    assert rs.get_num_threads() == 5
