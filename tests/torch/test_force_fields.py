"""Losses on a gradient, and losses with several divisors."""

import runpy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import reprosum.torch as rt
from tests.helpers import ROOT
from tests.launcher import launch

X = torch.linspace(-3, 4, 6 * 4 * 5).view(6, 4, 5).square().sin()
LAYERS = {
    "LayerNorm": lambda: nn.LayerNorm(5),
    "RMSNorm": lambda: nn.RMSNorm(5),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
    "InstanceNorm": lambda: nn.InstanceNorm1d(4, affine=True),
    "PReLU": lambda: nn.PReLU(4),
    "Conv": lambda: nn.Sequential(
        nn.Conv1d(4, 2, 2, 2, groups=2), nn.ConvTranspose1d(2, 4, 2, 2, 0, 1)
    ),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 5)),
    "BatchNorm, eval": lambda: nn.BatchNorm1d(4).eval(),
    "BatchNorm": lambda: nn.BatchNorm1d(4),
}


def by_autograd(energy, x):
    energies = energy(x := x.clone().requires_grad_())
    return energies, torch.autograd.grad(energies.sum(), x, create_graph=True)[0]


def by_func(energy, x):
    def total(x):
        return (energies := energy(x)).sum(), energies

    return torch.func.grad(total, has_aux=True)(x)[::-1]


def built(name):
    with rt.reproducible():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 5), LAYERS[name](), nn.Tanh(), nn.Linear(5, 1))
        for x in model[1].parameters():
            nn.init.uniform_(x, 0.5, 1.5)
    return model


def losses(model, ids, derive=by_autograd):
    energies, forces = derive(lambda x: model(x).sum((1, 2)), X[ids])
    return [energies.square(), (forces - 1).square()]


def gradients(name, parts, derive=by_autograd):
    with rt.reproducible(), rt.global_batch(model := built(name)) as batch:
        for ids in parts:
            with rt.samples(ids, step=0):
                batch.backward(losses(model, ids, derive))
    return [batch.loss, *(x.grad for x in model.parameters())]


WHOLE = [[*range(6)]]


@pytest.mark.parametrize("derive", [by_autograd, by_func])
@pytest.mark.parametrize("name", LAYERS)
def test_a_loss_on_forces_has_torchs_gradients_in_any_split(name, derive):
    got, model = gradients(name, WHOLE, derive), built(name)
    loss = sum(x.mean() for x in losses(model, WHOLE[0]))
    wanted = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(got, [loss, *wanted], rtol=1e-4, atol=1e-4)
    parts = [[4, 1, 0, 5, 3, 2]] if name == "BatchNorm" else [[4], [0, 5, 2], [3, 1]]
    assert rt.fingerprint(gradients(name, parts, derive)) == rt.fingerprint(got)


def test_a_part_may_have_nothing_for_a_mean():
    weight = torch.ones((), requires_grad=True)
    with rt.reproducible(), rt.global_batch([weight]) as batch:
        batch.backward([weight * torch.tensor([1e8, 3.0]), weight * torch.zeros(0)])
        batch.backward([weight * torch.tensor([-1e8]), weight * torch.ones(3)], [None, 2])
        with pytest.raises(ValueError, match="count must list as many"):
            batch.backward([weight * X, weight * X], 3)
    assert weight.grad == batch.loss == 2.5


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_other_transforms_are_refused_by_name():
    with (
        pytest.raises(NotImplementedError, match=r"torch\.func"),
        rt.reproducible(),
        rt.global_batch(model := built("LayerNorm")) as batch,
    ):
        batch.backward(torch.func.jacrev(lambda x: model(x).sum())(X).square())


def example(*arguments):
    return runpy.run_path(str(ROOT / "examples" / "force_field.py"))["main"](*arguments)


def test_the_example_has_one_hash_for_any_split_and_order_of_edges():
    assert example(None, False) == example(3, True)


def on_three_ranks():
    parts = [[[0, 1, 2, 3]], [], [[5, 4]]][dist.get_rank()]
    return rt.fingerprint(gradients("BatchNorm", parts)), example(2, True)


@pytest.mark.slow
def test_ranks_agree_with_one_process():
    wanted = rt.fingerprint(gradients("BatchNorm", WHOLE)), example(None, False)
    assert launch("tests.torch.test_force_fields:on_three_ranks", 3) == [wanted] * 3
