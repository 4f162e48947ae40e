"""global_batch in one process: its values, its rules and its refusals."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import reprosum.torch as rt
from reprosum.torch._exact import pending
from tests import batches, oracle
from tests.helpers import KINDS, array, assert_same_bits, hard, tensor
from tests.oracle import BFLOAT16

SPLIT = [slice(7, 12), slice(0, 1), slice(1, 7)]


@pytest.fixture(autouse=True)
def in_the_mode():
    with rt.reproducible():
        torch.manual_seed(0)
        yield


@pytest.fixture(params=["kept", "folded", "some of each"])
def either_way(request, monkeypatch):
    if request.param != "kept":
        monkeypatch.setattr(pending, "BYTES_A_PARAMETER", 0)
        monkeypatch.setattr(pending, "LEAST_BYTES", 0 if request.param == "folded" else 700)


def sums_of_products(left, right, dtype, count):
    """Return left.T @ right / count."""
    values = [
        oracle.products(a, b, dtype, count)
        for a in oracle.numbers(left).T
        for b in oracle.numbers(right).T
    ]
    return oracle.as_array(values, (left.shape[1], right.shape[1]), dtype)


class Seeded(torch.autograd.Function):
    """Gives a result any gradient, even one that is not finite."""

    @staticmethod
    def forward(ctx, out, grad):
        ctx.grad = grad
        return torch.zeros_like(out)

    @staticmethod
    def backward(ctx, _):
        return ctx.grad, None


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, BFLOAT16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_the_oracles_on_hard_data(kind, dtype):
    rng = np.random.default_rng(3)
    x, g, h = (hard(rng, kind, (12, 3, n), dtype) for n in (5, 4, 5))
    tokens = rng.integers(4, size=(12, 3))
    weight, bias, scale = (tensor(np.ones(n, dtype)).requires_grad_() for n in ((4, 5), 4, 5))
    with rt.global_batch([weight, bias, scale]) as batch:
        for part in SPLIT:
            outs = (
                (functional.linear(tensor(x[part]), weight, bias), g),
                (functional.embedding(tensor(tokens[part]), weight), h),
                (tensor(x[part]) * scale, h),
            )
            losses = [Seeded.apply(out, tensor(grad[part])) for out, grad in outs]
            batch.backward(torch.cat(losses, -1), count=len(x[part]) + 1)
    x, g, h, tokens = (each.reshape(36, -1) for each in (x, g, h, tokens))
    rows = []
    for row in range(4):
        looked_up = h[tokens[:, 0] == row]
        left = np.concatenate([g[:, row : row + 1], np.ones((len(looked_up), 1), dtype)])
        rows.append(sums_of_products(left, np.concatenate([x, looked_up]), dtype, 15))
    assert_same_bits(weight.grad, np.concatenate(rows))
    assert_same_bits(bias.grad, sums_of_products(np.ones((36, 1), dtype), g, dtype, 15)[0])
    assert_same_bits(scale.grad, sums_of_products(x, h, dtype, 15).diagonal())


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("kind", ["cancelling", "ties", "whole range"])
def test_a_convolutions_gradient_is_the_oracles(kind):
    rng = np.random.default_rng(4)
    x, g = hard(rng, kind, (12, 2, 7), np.float32), hard(rng, kind, (12, 3, 3), np.float32)
    layer = nn.Conv1d(2, 3, 3, stride=2, bias=False)
    with rt.global_batch(layer) as batch:
        for part in SPLIT:
            batch.backward(Seeded.apply(layer(tensor(x[part])), tensor(g[part])))
    windows = np.lib.stride_tricks.sliding_window_view(x, 3, 2)[:, :, ::2].swapaxes(1, 2)
    wanted = sums_of_products(g.mT.reshape(36, 3), windows.reshape(36, 6), np.float32, g.size)
    assert_same_bits(layer.weight.grad, wanted.reshape(3, 2, 3))


def test_long_sums_of_wide_layers_are_the_same_kept_or_folded(monkeypatch):
    layer, x = nn.Linear(70, 1100), torch.randn(12, 400, 70) * torch.randn(12, 400, 1).mul(4).exp()

    def losses(model, ids, _):
        return model(x[ids]).sin(), None

    kept = batches.gradients(layer, losses, batches.WHOLE)
    monkeypatch.setattr(pending, "LEAST_BYTES", 0)
    assert batches.differing(batches.gradients(layer, losses, batches.SPLITS[0]), kept) == []
    g, flat = layer(x).cos().flatten(0, 1)[:, 1022:1026], x.flatten(0, 1)[:, :3]
    wanted = sums_of_products(array(g), array(flat), np.float32, 12 * 400 * 1100)
    assert_same_bits(kept["weight"][1022:1026, :3], wanted)


def test_an_infinity_beside_a_zero_gradient_still_gives_nan():
    layer, x = nn.Linear(2, 1, bias=False), torch.tensor([[1.0, 2.0], [math.inf, 3.0], [4.0, 5.0]])
    with rt.global_batch(layer) as batch:
        batch.backward(Seeded.apply(layer(x), torch.tensor([[3.0], [0.0], [0.0]])))
    assert math.isnan(layer.weight.grad[0, 0]) and layer.weight.grad[0, 1] == 2


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("kind", ["cancelling", "ties", "specials"])
def test_a_few_rows_of_a_large_table_are_the_oracles(kind, is_tied):
    rng = np.random.default_rng(5)
    g, tokens = hard(rng, kind, (12, 3, 4), np.float32), rng.integers(5, size=(12, 3)) * 20
    table = nn.Embedding(100, 4, padding_idx=20)
    with rt.global_batch(table) as batch:
        for part in SPLIT:
            batch.backward(Seeded.apply(table(tensor(tokens[part])), tensor(g[part])), 3)
        if is_tied:
            batch.backward(torch.zeros(1, 4) @ table.weight.T, 0)
    picks = (tokens.reshape(36, 1) == np.arange(100)) & (np.arange(100) != 20)
    columns = [g.reshape(36, 4)[pick].T.tolist() for pick in picks.T]
    wanted = [oracle.total(terms, np.float32, 9) for row in columns for terms in row]
    assert_same_bits(table.weight.grad, oracle.as_array(wanted, (100, 4), np.float32))


def test_a_transformed_tensor_is_rounded_once_and_sent_back_once():
    weight, x = torch.randn(50, requires_grad=True), torch.randn(12, 50)
    with rt.global_batch([weight]) as batch:
        for part in SPLIT:
            batch.backward(x[part] * -weight.exp(), count=len(x[part]))
    means = sums_of_products(np.ones((12, 1)), array(x), np.float32, 12)[0]
    assert_same_bits(weight.grad, -tensor(means) * weight.exp())


def test_the_loss_is_exact_and_old_gradients_are_replaced():
    used, unused = torch.ones((), requires_grad=True), torch.ones(2, requires_grad=True)
    used.grad, unused.grad = torch.ones(()), torch.ones(2)
    x = hard(np.random.default_rng(0), "cancelling", (12,), np.float32)
    with rt.global_batch(iter([used, unused, used])) as batch:
        for part in *SPLIT, slice(0):
            batch.backward(used * tensor(x[part]), torch.tensor(2.0))
        with pytest.raises(RuntimeError, match="only after"):
            _ = batch.loss
    wanted = np.float32(oracle.total(x.tolist(), np.float32, 8))
    assert_same_bits(batch.loss, wanted)
    assert_same_bits(used.grad, wanted)
    assert unused.grad is None


def test_a_plain_backward_is_not_divided():
    weight = torch.ones((), requires_grad=True)
    with rt.global_batch([weight]) as batch:
        for part in [1e8, 3.0], [-1e8]:
            (weight * torch.tensor(part)).sum().backward()
        (2 * weight).backward()
    assert (weight.grad, batch.loss) == (5, 2)


def test_a_block_without_parts_gives_no_gradients():
    layer = nn.Linear(2, 2)
    with rt.global_batch(layer) as batch:
        pass
    assert layer.weight.grad is None and math.isnan(batch.loss)


def test_hooks_see_the_whole_gradient_once_and_other_leaves_get_theirs():
    weight, x = torch.ones(2, requires_grad=True), torch.ones(3, 2, requires_grad=True)
    seen = []
    weight.register_hook(lambda grad: grad * 10)
    weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.tolist()))
    with rt.global_batch([weight]) as batch:
        for _ in range(2):
            batch.backward(x * (2 * weight))
    assert seen == [[10, 10]] and x.grad.tolist() == [[4, 4]] * 3


def test_a_refilled_input_buffer_does_no_harm():
    layer, x, buffer = nn.Linear(4, 3), torch.randn(12, 4), torch.empty(1, 4)
    wanted = batches.gradients(layer, lambda f, ids, _: (f(x[ids]), None), batches.WHOLE)
    found = batches.gradients(
        layer, lambda f, ids, _: (f(buffer.copy_(x[ids])), None), batches.SPLITS[1]
    )
    assert batches.differing(found, wanted) == []


def test_gradients_are_laid_out_like_their_parameters():
    layer = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    with rt.global_batch(layer) as batch:
        batch.backward(layer(torch.randn(2, 3, 4, 4)))
    assert layer.weight.grad.stride() == layer.weight.stride()


@pytest.mark.parametrize("builder", batches.MODELS)
def test_a_model_trains_to_one_hash_for_any_split(builder):
    wanted = batches.trained(builder, batches.WHOLE)
    assert [batches.trained(builder, parts) for parts in batches.SPLITS] == [wanted] * 3
    batches.assert_any_split_agrees(*batches.built(builder), splits=[])


def test_what_is_held_does_not_grow_with_the_parts(monkeypatch):
    monkeypatch.setattr(pending, "LEAST_BYTES", 1 << 17)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    storages, held = [], []
    model[1].register_forward_hook(lambda *x: storages.append(weakref.ref(x[2].untyped_storage())))
    with rt.global_batch(model) as batch:
        for _ in range(60):
            batch.backward(model(torch.randn(32, 64)))
            held.append(sum(each() is not None for each in storages))
    gc.collect()
    assert 1 < max(held[30:]) <= max(held[:30]) < 15
    assert not any(each() for each in storages)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x = x
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return None, (grad * ctx.x).sum(0)


REFUSED = {
    "Opaque": lambda x, w: Opaque.apply(x, w[0]),
    "aten.masked_fill": lambda x, w: x.masked_fill(x > 0, w[0, 0]),
    "aten.embedding": lambda x, w: functional.embedding((x > 0).long(), w, scale_grad_by_freq=True),
    "aten.mul.*outside the model": lambda x, w: x @ (w * torch.ones(4, 4)),
    "aten.add.*outside the model": lambda x, w: x + (w[0] + torch.ones(4)).exp(),
    "aten.native_dropout.*random": lambda x, w: x @ torch.native_dropout(w, 0.5, True)[0],
}


@pytest.mark.parametrize("op", REFUSED)
def test_an_inexact_way_raises_and_names_the_parameter_and_the_op(op):
    layer = nn.Linear(4, 4)
    layer.weight.grad = before = torch.ones(4, 4)
    refused = pytest.raises(NotImplementedError, match=f"reaches weight through {op}")
    with refused, rt.global_batch(layer) as batch:
        batch.backward(layer(torch.randn(3, 4)))
        batch.backward(REFUSED[op](torch.randn(3, 4), layer.weight))
    assert layer.weight.grad is before and layer.bias.grad is None


def test_a_transform_that_changes_between_parts_raises():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(40, 40))
    refused = pytest.raises(NotImplementedError, match="original in different ways")
    with refused, rt.global_batch(layer) as batch:
        for _ in range(2):
            batch.backward(layer(torch.randn(3, 40)))


@pytest.mark.parametrize(
    ("layer", "error", "text"),
    [
        (nn.BatchNorm1d(4), RuntimeError, "needs the whole batch at once"),
        (nn.InstanceNorm1d(4, track_running_stats=True), NotImplementedError, "running_mean"),
    ],
)
def test_statistics_of_several_parts_raise(layer, error, text):
    model = nn.Sequential(nn.Linear(5, 5), layer)
    with rt.global_batch(model) as batch:
        batch.backward(model(torch.randn(3, 4, 5)))
    with pytest.raises(error, match=text), rt.global_batch(model) as batch:
        for _ in range(2):
            batch.backward(model(torch.randn(3, 4, 5)))


def _swallow_a_failure(batch, layer, x):
    hidden = layer(x)
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        batch.backward(layer(hidden))


MISUSES = [
    (RuntimeError, "use only one", lambda b, f, x: (b.backward(f(x)), f(x).sum().backward())),
    (RuntimeError, "use only one", lambda b, f, x: (f(x).sum().backward(), b.backward(f(x)))),
    (RuntimeError, "do not nest", lambda b, f, x: rt.global_batch(f).__enter__()),
    (RuntimeError, "only some of its terms", _swallow_a_failure),
    (
        NotImplementedError,
        "bias exists only after",
        lambda b, f, x: torch.autograd.grad(f(x).sum(), f.bias),
    ),
    (TypeError, "but is float", lambda b, f, x: b.backward(1.0)),
    (TypeError, "count", lambda b, f, x: b.backward(f(x), 1.5)),
    (ValueError, "not be negative", lambda b, f, x: b.backward(f(x), -1)),
    (ValueError, "add up to 0", lambda b, f, x: b.backward(f(x), 0)),
]


@pytest.mark.parametrize(("error", "text", "misuse"), MISUSES)
def test_misuse_raises_and_leaves_the_gradients(error, text, misuse):
    layer = nn.Linear(2, 2)
    layer.weight.grad = before = torch.ones(2, 2)
    with pytest.raises(error, match=text), rt.global_batch(layer) as batch:
        misuse(batch, layer, torch.ones(3, 2))
    assert layer.weight.grad is before and layer.bias.grad is None
    layer(torch.ones(3, 2)).sum().backward()
    assert layer.bias.grad.tolist() == [3, 3]


def test_a_graph_cannot_be_used_after_its_block():
    layer = nn.Linear(2, 2)
    with rt.global_batch(layer) as batch:
        losses = layer(torch.ones(3, 2))
    with pytest.raises(RuntimeError, match="inside its global_batch"):
        batch.backward(losses)
    with pytest.raises(RuntimeError, match="before the block ends"):
        losses.sum().backward()


@pytest.mark.parametrize(
    ("given", "error", "text"),
    [
        (3, TypeError, "a model or parameters"),
        ([], ValueError, "empty"),
        (nn.ReLU(), ValueError, "no parameters"),
        (nn.LazyLinear(3), TypeError, "weight is a UninitializedParameter"),
        ([torch.ones(2, requires_grad=True) * 2], ValueError, "must be a leaf"),
    ],
)
def test_bad_parameters_raise(given, error, text):
    with pytest.raises(error, match=text):
        rt.global_batch(given)
