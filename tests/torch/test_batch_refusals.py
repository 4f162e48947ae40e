"""global_batch refuses what would follow the split, and nothing else."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import reprosum.torch as rt
from reprosum.torch._batch import independence
from tests import batches

X = torch.randn(12, 5, 4, generator=torch.Generator().manual_seed(0))
IDS = list(range(6))


@pytest.fixture(autouse=True)
def in_the_mode():
    with rt.reproducible():
        torch.manual_seed(0)
        yield


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def step(model, losses, *count, ids=IDS, **options):
    with rt.global_batch(model) as batch, rt.samples(ids, step=0, **options):
        batch.backward(losses(model, X[ids]), *count)


def contrastive(model, x, reduction="none"):
    scores = model(x[:, 0]) @ model(x[:, 1]).T
    return functional.cross_entropy(scores, torch.arange(len(x)), reduction=reduction)


def balanced(model, x):
    shares = model(x).softmax(-1)
    return shares[..., 0] + shares.mean((0, 1)).square().sum()


def centred(model, x):
    hidden = model[0](x)
    return model[2](hidden - hidden.mean(0)).square()


def nodes_of_one_graph(model, x):
    hidden = model[0](X[:, 0])
    return model[2](torch.ones(12, 12).tril() @ hidden)[: len(x)].square().sum(1)


COUPLED = {
    "contrastive": contrastive,
    "summed": lambda *given: contrastive(*given, "sum"),
    "balanced": balanced,
    "centred": centred,
    "flat": lambda *given: centred(*given).flatten(),
    "running": lambda model, x: model(x).cumsum(0).square(),
    "one graph": nodes_of_one_graph,
    "checkpointed": lambda model, x: contrastive(
        lambda y: checkpoint(model, y, use_reentrant=False), x
    ),
    "after batch norm": lambda model, x: contrastive(
        nn.Sequential(model, nn.BatchNorm1d(4, affine=False)), x
    ),
}


@pytest.mark.parametrize("name", COUPLED)
def test_samples_that_depend_on_each_other(name):
    model = layers()
    step(model, lambda model, x: model(x).square())
    grads = [x.grad for x in model.parameters()]
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=r"depend on each other.* \d\.(weight|bias)"):
            step(model, COUPLED[name], 6)
    assert all(x.grad is grad for x, grad in zip(model.parameters(), grads, strict=True))


def test_a_contrastive_loss_without_samples():
    model = layers()
    with pytest.raises(NotImplementedError, match="say so with"), rt.global_batch(model) as batch:
        batch.backward(contrastive(model, X))


def within_samples(model, x):
    hidden = model[0](x)
    return model[2](hidden + hidden.mean(1, keepdim=True)).square().sum(2)


@pytest.mark.parametrize("count", [2, 4, 5])
@pytest.mark.parametrize(
    "arranged",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x.T.flatten(),
        lambda x: x.sum(),
        lambda x: x[0, : len(x)],
        lambda x: x[x > x.median()],
        lambda x: torch.cat([x[:, 0], x[:, 1]]),
    ],
)
def test_independent_samples_pass_however_their_losses_lie(arranged, count):
    model = layers()
    step(model, lambda *given: arranged(within_samples(*given)), 1, ids=IDS[:count])
    assert model[0].weight.grad.any()


def test_the_check_is_rare_and_runs_no_hook_or_checkpoint(monkeypatch):
    model, calls, checks, real = layers(), [], [], independence._shared_elements
    monkeypatch.setattr(independence, "_shared_elements", lambda *x: checks.append(1) or real(*x))
    model[1].register_forward_hook(lambda *_: calls.append("forward"))

    def losses(model, x):
        out = checkpoint(model, x, use_reentrant=False)
        out.register_hook(lambda _: calls.append("backward"))
        return out.square()

    for _ in range(independence.EVERY + 1):
        calls.clear()
        step(model, losses)
        assert calls == ["forward", "backward", "forward"]
    assert len(checks) == 2


LABELS = torch.tensor([0, 1, 2, -100, -100]).repeat(6, 1)


@pytest.mark.parametrize(
    ("losses", "text"),
    [
        (lambda model, x: model(x).mean(), "one number"),
        (lambda model, x: functional.mse_loss(model(x), x) * 2, "one number"),
        (
            lambda model, x: functional.cross_entropy(model(x).mT, LABELS, reduction="none"),
            "padding",
        ),
        (lambda model, x: model(x).square().sum(2) * (LABELS >= 0), "padding"),
    ],
)
def test_a_count_that_would_follow_the_split_must_be_given(losses, text):
    with pytest.raises(ValueError, match=text):
        step(layers(), losses, ragged=True)
    step(layers(), losses, 18, ragged=True)


def test_the_mean_of_a_single_sample_needs_no_count():
    model = layers()
    step(model, lambda model, x: model(x).mean(), ids=[3])
    assert model[2].bias.grad.tolist() == [0.25] * 4


class Patched(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4, 4), requires_grad=False)
        self.rows, self.write = nn.Parameter(torch.randn(2, 4)), write

    def forward(self, x):
        weight = self.write(self.table, self.rows)
        return functional.linear(functional.embedding(x.argmax(-1), weight), weight).square()


@pytest.mark.parametrize(
    "write",
    [
        lambda table, rows: table.index_copy(0, torch.tensor([1, 2]), rows),
        lambda table, rows: table.index_add(0, torch.tensor([1, 1]).int(), rows),
        lambda table, rows: table.index_put((torch.tensor([3, 0]),), rows),
    ],
)
def test_a_weight_that_is_made_with_a_literal(write):
    model, losses = Patched(write), lambda model, ids, _: (model(X[ids]), None)
    found = [batches.gradients(model, losses, x) for x in (batches.WHOLE, *batches.SPLITS)]
    assert len({rt.fingerprint(each) for each in found}) == 1
    model.zero_grad()
    model(X).mean().backward()
    torch.testing.assert_close(found[0]["rows"], model.rows.grad)


OUTSIDE = torch.tensor([1, 2])


@pytest.mark.parametrize(
    "write",
    [lambda table, rows: table.index_copy(0, OUTSIDE, rows), lambda _, rows: rows[[0, 1, 1, 0]]],
)
def test_a_weight_that_is_made_with_what_may_be_data(write):
    with pytest.raises(NotImplementedError, match=r"rows through aten\.index.*make it a buffer"):
        step(Patched(write), lambda model, x: model(x))


def test_a_module_that_holds_a_tuple_without_a_length():
    class Irreps(tuple):
        def __len__(self):
            raise NotImplementedError

    model = layers()
    model.irreps = Irreps([Irreps([1, 2])])
    step(model, lambda model, x: model(x))
    assert model[2].bias.grad.tolist() == [0.25] * 4


def test_max_norm_is_refused_for_what_it_does():
    with pytest.raises(NotImplementedError, match=r"embedding_renorm_.* changed weight in place"):
        step(nn.Embedding(4, 3, max_norm=1), lambda model, x: model(x.argmax(-1)))


def test_a_frozen_table_with_max_norm_takes_only_one_part():
    model = nn.Sequential(nn.Embedding(4, 3, max_norm=1).requires_grad_(False), nn.Linear(3, 1))
    with pytest.raises(NotImplementedError, match=r"0\.weight"):
        batches.gradients(model, lambda *x: (model(X[x[1]].argmax(-1)), None), batches.SPLITS[0])


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


@pytest.mark.parametrize(
    ("run", "name"),
    [(lambda model, x: model(x), "randn_like"), (lambda model, x: x @ model.weight, "dropout")],
)
def test_random_numbers_outside_samples_are_refused_once_the_batch_is_split(run, name):
    def train(parts):
        with rt.global_batch(model) as batch:
            for x in X.chunk(parts):
                batch.backward(functional.dropout(run(model, x), 0.5 * (name == "dropout")))

    model = Noisy(4, 4)
    train(1)
    with pytest.raises(RuntimeError, match=f"{name} drew .* inside samples"):
        train(2)


def test_a_loader_may_draw_outside_samples():
    def gradient(size):
        torch.manual_seed(0)
        model = layers()
        with rt.global_batch(model) as batch:
            for ids in torch.randperm(12).split(size):
                batch.backward(model(X[ids]).square())
        return rt.fingerprint([x.grad for x in model.parameters()])

    assert gradient(12) == gradient(5)


def test_masks_that_follow_the_padding_are_refused():
    def gradient(lengths, pairs, ragged):
        model = nn.Linear(4, 4)
        nn.init.eye_(model.weight), nn.init.zeros_(model.bias)
        with rt.global_batch(model) as batch:
            for at, length in enumerate(lengths):
                with rt.samples([at], step=0, ragged=ragged):
                    hidden = model(X[at : at + 1, :length])
                    out = functional.dropout(hidden @ hidden.mT if pairs else hidden)
                    batch.backward(out[:, :3, :3].square().sum((1, 2)))
        return model.weight.grad

    for options in (True, True), (False, False):
        assert torch.equal(gradient([3, 5], *options), gradient([5, 5], *options))
    with pytest.raises(ValueError, match="ragged=True"):
        gradient([3, 5], True, False)
