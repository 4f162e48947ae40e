"""Fused and bracketed recipes give the bits of their separate steps."""

import numpy as np
import pytest
import torch

import reprosum.torch as rt
from reprosum._core.elementwise.brackets import BRACKETS
from reprosum._core.elementwise.formula import MAX_OPERANDS
from reprosum.cpu import backend as cpu
from reprosum.cpu import elementwise
from reprosum.cpu.layers import depthwise, products, softmax
from reprosum.torch._ops import weighted
from reprosum.torch._ops.indexing import updates
from reprosum.torch._ops.nn import attention_blocks, embeddings, losses, lstm_cell, normalisation
from reprosum.torch._ops.reductions import distances, ranking
from reprosum.torch._ops.reductions import extremes as ordering
from tests import fusions, oracle
from tests.helpers import KINDS, assert_same_bits, hard

# What each family calls only when it is fused. It gives something true if it did the work.
_WITNESSES = {
    "activation": (elementwise, "bracketed", lambda kernel: kernel is not None),
    "softmax": (softmax, "kernel_of", lambda kernel: kernel is not None),
    **dict.fromkeys(
        ("layer_norm", "batch_norm", "group_norm"), (normalisation, "_run_backward", bool)
    ),
    "dropout": (cpu, "drop", lambda out: out is None),
    "lstm": (lstm_cell, "try_fused", bool),
    "nll_loss": (losses, "_is_plain_mean", bool),
    "depthwise": (depthwise, "filter_slopes", bool),
    "attention": (attention_blocks, "backward", bool),
    "cdist": (distances, "_by_kernel", torch.is_tensor),
    "products": (products, "multiply_others", lambda out: out is None),
    "resampling": (weighted, "sum_runs", torch.is_tensor),
    "bags": (embeddings, "sum_runs", torch.is_tensor),
    "extremes": (ordering, "apply", torch.is_tensor),
    "ranking": (ranking, "_best_places", torch.is_tensor),
    "updates": (updates, "_suits", bool),
}
_SEEDS = {
    "batch_norm": 30,
    "group_norm": 30,
    "attention": 16,
    "cdist": 8,
    "depthwise": 40,
    "updates": 40,
    "ranking": 30,
}
_OTHER_DTYPES = [pytest.param(x, marks=pytest.mark.slow) for x in (oracle.BFLOAT16, "f2", "f8")]


@pytest.mark.parametrize("dtype", ["f4", *_OTHER_DTYPES], ids=str)
@pytest.mark.parametrize("family", fusions.FAMILIES)
def test_fused_and_separate_steps_agree_on_hard_data(family, dtype, eager_threads, monkeypatch):
    (module, name, did_work), verdicts = _WITNESSES[family], []
    fused = getattr(module, name)

    def watched(*arguments):
        verdicts.append(did_work(out := fused(*arguments)))
        return out

    monkeypatch.setattr(module, name, watched)
    for seed in range(_SEEDS.get(family, 12) if dtype == "f4" else 3):
        fusions.check(np.random.default_rng(seed), family, dtype, KINDS)
    assert dtype != "f4" or True in verdicts


@pytest.mark.parametrize("formula", BRACKETS, ids=lambda formula: formula.name)
def test_a_bracket_holds_its_formulas_value(formula):
    rng = np.random.default_rng(0)
    spread = rng.standard_normal((600, MAX_OPERANDS)) * rng.choice([1e-3, 1, 8, 60], (600, 1))
    rows = [spread, *(hard(rng, kind, (60, MAX_OPERANDS), "f4") for kind in KINDS)]
    known = 0
    for row in np.concatenate(rows).astype("f4").tolist():
        try:
            (low, high), value = sorted(BRACKETS[formula](row)), formula.evaluate(row, True)
        except (ValueError, ArithmeticError):  # plain Python's way of giving a NaN
            continue
        if low <= high and abs(value) > 1e-200:  # below that, all three round to zero
            known += 1
            assert low <= value <= high, row
    assert known > 600


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_a_row_in_doubt_takes_the_recipes_own_steps(function, monkeypatch):
    x = torch.randn(40, 50) * 5
    with rt.reproducible(), fusions.fusing(False):
        wanted = function(x, -1)
    monkeypatch.setattr(softmax, "TOLERANCE", 0.25)
    with rt.reproducible(), fusions.fusing(True):
        assert_same_bits(function(x, -1), wanted)


def test_foreach_updates_in_place_as_each_op_would():
    tensors = [torch.randn(5), torch.randn(2, 3, dtype=torch.float64), torch.randn(4).bfloat16()]
    for some in tensors[:2], tensors:
        for other in 0.3, torch.tensor(0.3):
            with rt.reproducible():
                wanted = [x * other for x in some]
                torch._foreach_mul_(some, other)
            for pair in zip(some, wanted, strict=True):
                assert_same_bits(*pair)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_product_whose_runs_leave_the_range_of_float64(dtype):
    sizes = (torch.rand(3000, dtype=dtype, generator=torch.manual_seed(0)) * 9).exp()
    found = []
    for is_on in True, False:
        x = torch.cat([sizes, -1 / sizes]).requires_grad_()
        with rt.reproducible(), fusions.fusing(is_on):
            found.append([out := x.prod(), *torch.autograd.grad(out, x)])
    assert abs(out.item() - 1) < 1e-3
    for pair in zip(*found, strict=True):
        assert_same_bits(*pair)
