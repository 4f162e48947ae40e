"""The memory of an op in the mode follows its work, not the size of a table or of all pairs."""

import pytest
import torch
from torch.nn import functional

import reprosum.torch as rt
from benchmarks.cliffs import calls, cases
from benchmarks.cliffs.ops import SMALL, peak_bytes, with_gradient
from reprosum.torch._ops import table
from reprosum.torch._ops.nn import attention, attention_blocks
from reprosum.torch._ops.reductions import distances
from tests import fusions, oracle
from tests.helpers import assert_same_bits, run_script

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def peak_in_mode(call):
    with rt.reproducible():
        call()  # compiling allocates too
        return peak_bytes(call)


@pytest.mark.parametrize("name", cases.UPDATES)
def test_a_small_update_takes_no_copy_of_its_table(name):
    rows = 200_000
    assert peak_in_mode(cases.update(cases.UPDATES[name], rows)) < rows * 64 * 4 / 10


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"is_causal": True}, {"dropout_p": 0.1}], ids=str)
def test_attention_holds_a_block_of_scores(options, monkeypatch):
    monkeypatch.setattr(attention_blocks, "BLOCK", 1 << 14)
    monkeypatch.setattr(attention_blocks, "MOST_KEPT", 0)

    def peak(length):
        given = [torch.randn(1, length, 8, requires_grad=True) for _ in range(3)]
        attend = functional.scaled_dot_product_attention
        return peak_in_mode(lambda: attend(*given, **options).sum().backward())

    monkeypatch.setattr(attention, "BLOCKS_FROM", 1 << 62)
    assert peak(1024) > 3 * peak(512)
    monkeypatch.setattr(attention, "BLOCKS_FROM", 1)
    assert peak(1024) < 2.2 * peak(512)


def test_distances_hold_a_block_of_differences(monkeypatch):
    monkeypatch.setattr(distances, "BLOCK", 1 << 16)
    x = torch.randn(300, 64, requires_grad=True)
    assert peak_in_mode(lambda: torch.cdist(x, x).sum().backward()) < 300 * 300 * 64 * 4 / 4


def _attend(x):
    return functional.scaled_dot_product_attention(x, x, x, is_causal=True)


@pytest.mark.parametrize("function", [_attend, lambda x: torch.cdist(x, x)])
def test_a_node_of_blocks_takes_batched_gradients_and_warns_outside_the_mode(function):
    x, found = torch.randn(12, 12, requires_grad=True), []
    upstream = torch.randn(3, 12, 12)
    for is_on in False, True:
        with fusions.fusing(is_on):
            with rt.reproducible():
                found += torch.autograd.grad(function(x), x, upstream, is_grads_batched=True)
            with rt.reproducible():
                out = function(x)
            with pytest.warns(UserWarning, match="outside reproducible"):
                (theirs,) = torch.autograd.grad(out, x, upstream[0])
        torch.testing.assert_close(theirs, found[-1][0])
    assert_same_bits(*found)


def test_a_distance_on_a_tie_is_left_to_the_exact_norm():
    on_a_tie = [1.0, 2.0**-12, 2.0**-12, 2.0**-24]  # the root is 1 + 2**-24
    points = torch.tensor([[*on_a_tie, 0], [*on_a_tie, 2.0**-60]])
    with rt.reproducible(), fusions.fusing(True):
        found = torch.cdist(points, torch.zeros(1, 5))
    assert found.view(-1).tolist() == [1, 1 + 2.0**-23]


def test_a_bag_that_loses_a_bit_is_summed_again():
    rows = torch.tensor([1, 2.0**-24, 2.0**-200, 2.0**200, -(2.0**200)], dtype=torch.float64)
    weight = torch.stack([rows, rows.flip(0)], 1).repeat(1, 20)
    for table_of in weight, weight.clamp(-(2.0**120), 2.0**120).float() + 2.0**-140:
        with rt.reproducible(), fusions.fusing(True):
            found = functional.embedding_bag(torch.arange(5)[None], table_of, mode="sum")
        assert_same_bits(found[0], oracle.reduce(table_of.numpy(), 0))


@pytest.mark.slow
def test_the_benchmark_calls_every_replaced_op():
    with rt.reproducible() as mode:
        for function in calls.CALLS.values():
            with_gradient(function, SMALL)()
    called = {name.removeprefix("aten.") for names in mode.report().values() for name in names}
    rules = {**table.REPLACED, **table.COMPOSITES}
    reached = {rule.compute for name, rule in rules.items() if {name, f"{name}_"} & called}
    missed = [name for name, rule in rules.items() if rule.compute not in reached]
    assert [name for name in missed if hasattr(torch.ops.aten, name)] == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_rollouts_log_probabilities_are_the_trainers(dtype):
    printed = run_script("examples/rollout.py", "--dtype", dtype)
    theirs, ours = (int(line.split()[1]) for line in printed.splitlines())
    assert ours == 0 < theirs
