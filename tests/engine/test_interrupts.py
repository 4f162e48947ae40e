"""Ctrl-C at any line leaves sums as before, as after, or refusing to be used."""

import itertools
import sys

import numpy as np
import pytest
import torch

import reprosum as rs
import reprosum.torch as rt
from reprosum.cpu import backend as cpu
from tests.helpers import ROOT

PACKAGE = str(ROOT / "reprosum")
TERMS = np.arange(1.0, 13).reshape(3, 4)


def interrupted(call, line):
    """Raise KeyboardInterrupt before the package's line-th line. Say whether it got that far."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def outcomes(build, change, read):
    """Return what can be read after an interrupt at each line in turn."""
    whole = build()
    before = read(build())
    change(whole)
    names, found = {before: "before", read(whole): "after"}, set()
    for line in itertools.count():
        subject = build()
        if not interrupted(lambda subject=subject: change(subject), line):
            return found
        try:
            found.add(names.get(read(subject), "half added"))
        except RuntimeError as error:
            assert "interrupted" in str(error)
            found.add("refused")


@pytest.mark.parametrize(("dtype", "fold"), [("f4", None), ("c16", None), ("f8", 3)])
@pytest.mark.parametrize("method", ["add", "index_add", "merge"])
def test_accumulator(method, dtype, fold):
    terms = (TERMS * (1 + 1j if dtype == "c16" else 1)).astype(dtype)

    def build():
        return rs.Accumulator(terms.shape, dtype, fold=fold).add(terms)

    given = {"add": [terms], "index_add": [[2, 0, 0], terms], "merge": [build()]}[method]
    found = outcomes(build, lambda total: getattr(total, method)(*given), rs.Accumulator.to_bytes)
    assert found == {"before", "after", "refused"}


def test_grad_accumulator():
    def build():
        weights = [torch.zeros(2, requires_grad=True) for _ in range(2)]
        sum(weights).sum().backward()
        return weights, rt.GradAccumulator(weights)

    def read(subject):
        waiting = [weight.grad is not None for weight in subject[0]]
        subject[1].finish()
        return repr([waiting, [weight.grad for weight in subject[0]]])

    assert outcomes(build, lambda subject: subject[1].add(), read) - {"after"} == {
        "before",
        "refused",
    }


@pytest.mark.parametrize("cells", [3, 10**5])
def test_an_in_place_scatter(cells):
    found = outcomes(
        lambda: np.ones((cells, 4), "c16"),
        lambda target: rs.index_add_(target, 0, [2, 0, 0], TERMS * (1 + 1j)),
        lambda target: target[:3].tobytes(),
    )
    assert found == {"before", "after"}


def test_a_lack_of_memory_for_more_bins_loses_nothing(monkeypatch):
    total = rs.Accumulator((), "c16").add(1 + 1j)

    def refuse(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(cpu, "zeros", refuse)
        total.add(1 + 1e300j)
    assert total.result() == 1 + 1j
