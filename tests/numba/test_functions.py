"""Our functions in @njit give what they give in Python: bits, dtypes and errors."""

import functools
from unittest import mock

import numpy as np
import pytest
from numba import njit, prange
from numba.core.errors import TypingError

import reprosum as rs
import reprosum.numba
from reprosum.cpu.runtime import room
from reprosum.cpu.user_code import calls
from tests import oracle
from tests.helpers import KINDS, assert_same_bits, hard
from tests.routes import patched

compiled = functools.cache(njit(nogil=True))


def whole(x):
    return rs.sum(x), rs.mean(x), rs.var(x), rs.std(x, ddof=1), rs.norm(x), rs.cumsum(x)


def along(x, axis):
    moments = rs.var(x, axis, ddof=0.5), rs.std(x, axis=axis), rs.norm(x, axis=axis)
    return rs.sum(x, axis), rs.mean(x, axis, dtype=np.float32), moments, rs.cumsum(x, axis)


def products(a, b):
    stacked = rs.matmul(a[:, None], b[None]), rs.matmul(a[0], b[None])
    return rs.matmul(a, b), rs.matmul(a, b[:, 0]), rs.dot(a[0], b[:, 0]), stacked


def scatters(a, index, values):
    a, b = a.copy(), a.copy()
    rs.add_at(a, index, values)
    rs.add_at(b, (index, -1), 0.1)
    counted = np.abs(index)
    return a, b, rs.bincount(counted, values[:, 0], minlength=3), rs.bincount(counted)


def assert_alike(got, wanted):
    if isinstance(wanted, tuple):
        for pair in zip(got, wanted, strict=True):
            assert_alike(*pair)
    else:  # Numba gives Python's own numbers
        assert_same_bits(got if isinstance(got, np.ndarray) else type(wanted)(got), wanted)


def check(function, *arguments):
    assert_alike(compiled(function)(*arguments), function(*arguments))


@pytest.fixture
def in_python():
    with mock.patch.object(calls, "_in_python", [mock.Mock(wraps=calls._in_python[-1])]) as held:
        yield held[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["f8", pytest.param("f4", marks=pytest.mark.soak)])
def test_hard_data_in_any_layout(kind, dtype):
    rng = np.random.default_rng(0)
    x, y = hard(rng, kind, (80, 70), dtype), hard(rng, kind, (35, 60), dtype)
    for view in x[::2, :35], x[39::-1, ::2], x[:0, :35]:
        check(whole, view := np.lib.stride_tricks.as_strided(view))
        for axis in 0, -1:
            check(along, view, axis)
    check(products, x[:40, :35], y)
    for lowest in 0, -5:
        check(scatters, x[:5, :60].copy(), rng.integers(lowest, 5, 35), y)
    assert_same_bits(np.array(compiled(whole)(x[:, ::2])[0], dtype), oracle.reduce(x[:, ::2]))


def test_ordinary_floats_never_ask_python(in_python):
    @njit
    def everything(x, index):
        rs.add_at(x[:3], index, x[3:] * 2)
        along_rows = rs.sum(x, 0), rs.var(x, 1), rs.cumsum(x, 0), rs.bincount(index, x[3:, 0])
        return rs.mean(x), rs.norm(x), rs.dot(x[0], x[1]), rs.matmul(x, x.T), along_rows

    x, index = np.random.default_rng(0).standard_normal((9, 8), "f4"), np.arange(6) % 3
    assert_alike(everything(x.copy(), index), everything.py_func(x, index))
    assert not in_python.called
    compiled(whole)(x[:0].astype("f8")[:, ::2])
    assert in_python.called


@pytest.mark.parametrize(
    "dtype",
    ["i4", "c16", *(pytest.param(x, marks=pytest.mark.soak) for x in ("?", "u1", "i8", "c8"))],
)
def test_other_dtypes(dtype):
    def several(x):
        return (
            rs.sum(x),
            rs.mean(x, 0),
            rs.var(x, 1),
            rs.cumsum(x),
            rs.matmul(x, x.T),
            rs.norm(x, axis=0),
        )

    check(several, (np.arange(12).reshape(3, 4) * 37 % 11).astype(dtype))


def test_in_the_body_of_a_prange_with_scratch_from_python():
    @njit(parallel=True, fastmath=True)
    def spreads(x):
        out = np.empty(len(x))
        for at in prange(len(x)):
            out[at] = rs.var(x[at], ddof=at % 2 * 0.5)
        return out

    x = np.random.default_rng(0).standard_normal((200, 300)) + 1e6
    for usable in 0, room.USABLE_WORDS.value:
        with patched((room, "USABLE_WORDS", usable)):
            assert_same_bits(spreads(x), spreads.py_func(x))
    assert not any(room._dicts)
    assert (spreads(x)[::2] != x[::2].var(1)).any()


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (along, (np.ones((4, 4))[:, ::2], 2)),
        (along, (np.ones((4, 4))[:, ::2], -3)),
        (products, (np.ones((2, 6))[:, ::2], np.ones((4, 2)))),
        (scatters, (np.ones((2, 2)), np.array([0, 2]), np.ones((2, 2)))),
        (scatters, (np.ones((2, 2)), np.array([0, 1]), np.ones((3, 2)))),
    ],
)
def test_errors_are_pythons(function, arguments):
    with pytest.raises((ValueError, IndexError)) as wanted:
        function(*arguments)
    with pytest.raises(wanted.type) as got:
        compiled(function)(*arguments)
    assert str(got.value) == str(wanted.value)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: rs.sum([1.0]), "x has type list"),
        (lambda x: rs.sum(x, (0, 1)), "axis has type"),
        (lambda x: rs.sum(x, keepdims=True), "keepdims"),
        (lambda x: rs.mean(x, where=x > 0), "where"),
        (lambda x: rs.var(x, dtype="f4"), "dtype has type"),
        (lambda x: rs.dot(x[0], x), "y has 2 dimensions"),
        (lambda x: rs.bincount(x[0]), "x has type .* array of integers"),
        (lambda x: rs.add_at(x, slice(1), 1.0), "indices has type slice"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, text):
    with pytest.raises(TypingError, match=text):
        njit(function)(np.ones((2, 2)))


def test_the_numbers_in_a_users_cached_code_stay():
    """A user's cache outlives an upgrade of ours."""
    codes = [calls.code_of(np.dtype(name)) for name in ("f4", "f8", "i8", "u1", "?", "c8")]
    assert codes == [6176, 13632, 79168, 133128, 198664, -8]
    assert (calls.Job.add_at, calls.ENTRY.symbol) == (9, "reprosum entry of users' calls")
