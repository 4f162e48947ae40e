"""Adam in one kernel, against torch's own code run op by op in the mode."""

import numpy as np
import pytest
import torch

import reprosum.torch as rt
from reprosum._libraries.torch import compat
from reprosum.cpu import chains
from reprosum.torch._mode import adam
from tests.helpers import KINDS, assert_same_bits, hard

SETTINGS = [
    (torch.optim.AdamW, {}),
    (torch.optim.AdamW, {"lr": 0.7, "betas": (0.3, 0.0), "eps": 0, "weight_decay": 0}),
    (torch.optim.Adam, {}),
    (torch.optim.Adam, {"lr": 1, "weight_decay": 1}),
    (torch.optim.Adam, {"betas": (0.5, 0.9), "weight_decay": 0.3}),
]


@pytest.fixture
def fused(monkeypatch):
    """List the size of each update that the kernel makes."""
    sizes, run = [], chains.run_chain
    monkeypatch.setattr(chains, "run_chain", lambda *given: (sizes.append(given[2]), run(*given)))
    return sizes


def trained(values, optimiser_class, options, lay_out=torch.clone):
    weight = torch.nn.Parameter(lay_out(torch.from_numpy(values[0])))
    optimiser = optimiser_class([weight], **options)
    with rt.reproducible():
        for grad in values[1:]:
            weight.grad = lay_out(torch.from_numpy(grad))
            optimiser.step()
    return [x.detach().numpy() for x in (weight, *optimiser.state[weight].values())]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_bits_as_op_by_op(kind, dtype, fused, eager_threads, monkeypatch):
    values = hard(np.random.default_rng(0), kind, (4, 1003), dtype)
    ours = [trained(values, *each) for each in SETTINGS]
    monkeypatch.setattr(adam, "_fits", lambda _: False)
    for found, each in zip(ours, SETTINGS, strict=True):
        for pair in zip(found, trained(values, *each), strict=True):
            assert_same_bits(*pair)
    assert fused.count(1003) == 3 * len(SETTINGS)


def test_other_layouts_and_variants_go_op_by_op(fused):
    values = hard(np.random.default_rng(0), "normal", (3, 5, 7), "f4")
    transposed = trained(values, torch.optim.AdamW, {}, lambda x: x.T.contiguous().T)
    for options in {"amsgrad": True}, {"maximize": True}, {"lr": torch.tensor(0.1)}:
        trained(values, torch.optim.AdamW, options)
    assert 35 not in fused
    assert_same_bits(transposed[0], trained(values, torch.optim.AdamW, {})[0])
    assert 35 in fused


def test_autograd_sees_the_update():
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    with rt.reproducible():
        loss = (weight * weight).sum()
        torch.optim.Adam([weight]).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_torch_with_another_formula_keeps_its_own():
    calls = []
    options = dict.fromkeys(adam._KNOWN) | dict.fromkeys(adam._NUMBERS, 0.5)
    lists = [[torch.ones(3)] for _ in range(5)] + [[torch.zeros(())]]
    with rt.reproducible(), torch.no_grad():
        adam.step(lambda *given, **_: calls.append(given[0]), *lists, **options)
    assert calls[-1] is lists[0] and lists[0][0].tolist() == [1, 1, 1]


def test_an_untested_torch_with_the_same_formula_is_fused():
    with rt.reproducible(), torch.no_grad():
        original = vars(compat.ADAM[0])[compat.ADAM[1]].__wrapped__
        assert adam._agrees(lambda *lists, **options: original(*lists, **options))
