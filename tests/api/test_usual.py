"""Usual arguments skip the full checks, and must fare just as if they had not."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.autograd import forward_ad

import reprosum as rs
import reprosum.torch as rt
from reprosum._api import usual
from tests.cases import pick
from tests.helpers import array, hard, kinds, layouts, rngs, tensor
from tests.routes import patched

NO_SHORTCUTS = [(usual, "usual_views", lambda *_: None)]


def draw_call(rng, kind):
    """Return a function and arguments that are right about half of the time."""
    dtype = pick(rng, ["f2", "f4", "f8"])

    def nearly(*shape):
        odd = [(*shape, 1), shape[1:], tuple(rng.integers(0, 4, len(shape)))]
        return shape if rng.random() < 0.85 else pick(rng, odd)

    def floats(*shape):
        return hard(rng, kind, nearly(*shape), dtype if rng.random() < 0.93 else "f8")

    def index(*shape):
        entries = rng.integers(0, k + (rng.random() < 0.1), nearly(*shape))
        return entries.astype(pick(rng, ["i8"] * 6 + ["i4", "u1", "f4", "?"]))

    m, n, k = map(int, rng.integers(1, 6, 3))
    axis = pick(rng, [None, 0, 1, -1, 2, -3, True, (0, 1), (), [-1], [None]])
    batch, options = pick(rng, [(), (), (2,)]), {"dim": axis, "keepdim": rng.random() < 0.5}
    calls = [
        *((function, floats(m, n), axis) for function in (rs.sum, rs.mean, rs.var, rs.std)),
        (partial(pick(rng, [rs.sum, rs.mean, rs.norm]), **options), floats(m, n)),
        (partial(rs.sum, **options), floats(m, n), 0),
        (rs.dot, floats(k), floats(k)),
        (rs.matmul, floats(*batch, m, k), floats(*batch, k, n)),
        (rs.matmul, floats(m, k), floats(k)),
        (rs.matmul, floats(k), floats(k, n)),
        (rs.linear, floats(*batch, m, k), floats(n, k), pick(rng, [None, floats(n)])),
        *((f, floats(k, n), 0, index(m), floats(m, n)) for f in (rs.index_add, rs.index_add_)),
        (rs.index_add, floats(n, k), pick(rng, [1, -1, 2]), index(m), floats(n, m)),
        (rs.index_add_, floats(n, k), pick(rng, [1, -1, -3]), index(m), floats(n, m)),
        *(
            (f, floats(k, n), 0, index(m, n), floats(m, n))
            for f in (rs.scatter_add, rs.scatter_add_)
        ),
        (rs.scatter_add_, floats(k), 0, index(m), floats(m)),
        (
            rs.scatter,
            floats(m, n),
            index(m),
            0,
            pick(rng, [None, k, -1]),
            pick(rng, ["sum", "mean"]),
        ),
        (rs.bincount, index(m), floats(m), pick(rng, [0, 9, -1])),
    ]
    return pick(rng, calls)


def outcome(function, arguments, convert):
    given = [convert(x.copy()) if isinstance(x, np.ndarray) else x for x in arguments]
    try:
        found = [out := function(*given)]
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        return type(error), str(error)
    if getattr(out, "requires_grad", False):
        leaves = [x for x in given if getattr(x, "requires_grad", False)]
        upstream = torch.arange(out.numel()).view(out.shape).sin().to(out.dtype)
        found = [out.detach(), *torch.autograd.grad(out, leaves, upstream)]
    return type(out), [(x.dtype, x.shape, x.tobytes()) for x in map(array, found)]


@pytest.mark.parametrize("library", ["NumPy", "torch", "autograd"])
@settings(max_examples=1200)
@given(rngs, kinds, layouts)
def test_the_same_result_or_error(library, rng, kind, layout):
    def convert(x):
        if library == "NumPy":
            return layout(x) if x.ndim and x.dtype.kind == "f" else x
        return tensor(x).requires_grad_(library == "autograd" and x.dtype.kind == "f")

    function, *arguments = draw_call(rng, kind)
    with patched(*NO_SHORTCUTS):
        wanted = outcome(function, arguments, convert)
    assert outcome(function, arguments, convert) == wanted


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_usual_calls_take_the_short_way(make):
    x, index = make((3, 3)), np.arange(3) if make is np.ones else torch.arange(3)
    found = [
        usual.reduce(x, None, None, False, 0),
        usual.product(x, x),
        usual.linear(x, x, x[0]),
        usual.add(x, 0, index, x, usual.Call.INDEX_ADD),
        usual.scatter(x, index, 0, None, "mean"),
        usual.bincount(index, x[0], 0),
    ]
    assert [float(each.sum()) for each in found] == [9, 27, 36, 18, 9, 3]


def test_the_lazy_negative_bit_and_gradients_are_seen():
    x = torch.ones(4, dtype=torch.complex64) * 1j
    assert rs.sum(x.imag) == 4 and rs.sum(x.conj().imag) == -4
    assert rs.sum(x.requires_grad_().imag).requires_grad


@pytest.mark.filterwarnings("ignore")
def test_a_product_in_the_mode_keeps_its_tangent():
    x, weight = torch.ones(2, 3), torch.ones(4, 3)
    with rt.reproducible(), forward_ad.dual_level():
        out = torch.nn.functional.linear(forward_ad.make_dual(x, 2 * x), weight)
        assert forward_ad.unpack_dual(out).tangent.tolist() == [[6] * 4] * 2
