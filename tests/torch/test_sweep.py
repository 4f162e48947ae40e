"""A seeded slice of the sweep. `make soak` runs all of it."""

import contextlib

import pytest
import torch

from reprosum.torch._mode import dispatch
from reprosum.torch._mode.routes import route_of
from reprosum.torch._ops.safe import SAFE
from reprosum.torch._ops.table import Kind, Rule, Unsupported, always
from tests.sweep import checks, runs
from tests.sweep.extras import EXTRAS
from tools import ops_page

pytestmark = pytest.mark.slow

# They move no value, and torch has them only with a GPU.
NEED_A_GPU = {"_pin_memory", "record_stream"}


def test_nothing_changes_a_bit_and_every_safe_op_is_covered():
    found = runs.sweep(runs.NAMES, most=2)
    assert found.faults == []
    assert all(found.comparisons[check.__name__] > 100 for check in checks.CHECKS)
    assert found.ran >= set(EXTRAS)
    assert (len(found.sampled - found.refused), len(found.sampled)) == ops_page.OP_INFO_COUNTS
    covered = {name.removeprefix("aten.").removesuffix("_") for name in found.safe}
    assert SAFE - covered == NEED_A_GPU


def test_the_checks_find_plain_torchs_differences():
    names = ["sum", "abs", "multi_dot", "whole tensordot"]
    faults = "\n".join(runs.sweep(names, 4, contextlib.nullcontext).faults)
    for kind in "other strides", "permuted", "alone", "duplicates":
        assert kind in faults


def test_another_cpu():
    compared, ours, torchs = runs.on_another_cpu(most=1)
    assert compared > 900 and ours == [] and len(torchs) > 10


def test_a_rule_that_crashes_is_a_fault_but_a_refusal_is_not(monkeypatch):
    def faults_when(error):
        def compute(*_, **__):
            raise error

        op = torch.ops.aten.exp.default
        route = route_of(op)._replace(rule=Rule(compute, Kind.RECIPE, always))
        monkeypatch.setitem(dispatch._routes, id(op), route)
        return runs.sweep(["exp"], 1).faults

    assert faults_when(Unsupported()) == []
    assert "crashed with KeyError" in faults_when(KeyError())[0]
