"""Calls and whole training steps in a CUDA graph, on the emulator and on a real GPU."""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import reprosum as rs
import reprosum.torch as rt
from reprosum._core.summation import limbs
from reprosum._selftest import recipes
from tests import oracle
from tests.backends import on_hardware
from tests.gpu_emulator import emulated_gpu
from tests.gpu_emulator.torch_graphs import NotCapturable
from tests.helpers import KINDS, assert_same_bits, hard


@pytest.fixture(params=["emulator", *on_hardware("cuda")])
def device(request):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        with torch.cuda.stream(torch.cuda.Stream()):  # torch warms up off the default stream
            yield "cuda"
        return
    capturable = mock.patch("torch.optim.adam._get_capturable_supported_devices", lambda: ["cpu"])
    with emulated_gpu(seed=1) as gpu, gpu.tensors_and_graphs(), capturable:
        yield "cpu"


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return graph, out


def _graph_network(kind, device, **options):
    with warnings.catch_warnings(action="ignore"):  # a GPU's machine may lack it
        graph_models = pytest.importorskip("torch_geometric.nn.models")
    model = getattr(graph_models, kind)(16, 16, 2, dropout=0.2, add_self_loops=False, **options)
    model, x = model.to(device), torch.randn(30, 16).to(device)
    edges, labels = torch.randint(30, (2, 200)).to(device), torch.randint(16, (30,)).to(device)
    return model, lambda: functional.cross_entropy(model(x, edges), labels)


class _Mixed(nn.Module):
    """The layers of a transformer and of a convolutional network."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8, padding_idx=0)
        self.encode = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.look = nn.Sequential(
            nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(2),
            nn.ReLU6(),
            nn.MaxPool2d(2),
            nn.Upsample(size=5, mode="bilinear"),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
        )

    def forward(self, tokens):
        x = checkpoint(self.encode, self.embed(tokens), use_reentrant=False)
        return self.look(x[:, None])[tokens[0, :3] % 2, :]


def _mixed(device):
    model, tokens = _Mixed().to(device), torch.randint(20, (2, 6)).to(device)
    labels = torch.tensor([3, -100, 7]).to(device)
    return model, lambda: functional.cross_entropy(model(tokens), labels)


BUILDERS = {
    "GCN": lambda device: _graph_network("GCN", device),
    "GAT": lambda device: _graph_network("GAT", device, heads=2),
    "mixed": _mixed,
}


def train(name, device, is_captured=False, capturable=True):
    with rt.reproducible():
        torch.manual_seed(0)
        model, loss = BUILDERS[name](device)
        optimiser = torch.optim.AdamW(model.parameters(), 0.01, capturable=capturable)
        optimiser._warned_capturable_if_run_uncaptured = True

        def step():
            optimiser.zero_grad()
            loss().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()

        step()
        step = captured(step)[0].replay if is_captured else step
        return [(step(), rt.fingerprint(model))[1] for _ in range(2)]


@pytest.fixture(scope="module")
def on_the_cpu():
    return train("mixed", "cpu", capturable=False)


def test_training_gives_the_cpus_bits(on_the_cpu, device):
    assert train("mixed", device, capturable=False) == on_the_cpu


@pytest.mark.parametrize("name", BUILDERS)
def test_replays_train_to_the_bits_of_eager_steps(device, name):
    eager = train(name, device)
    assert train(name, device, is_captured=True) == eager and len(set(eager)) == 2


@pytest.mark.parametrize("has_overflowed", [0.0, 1.0])
def test_fused_adam_is_captured_with_a_scalers_verdict(device, has_overflowed):
    def trained(is_captured):
        weight = torch.ones(5, device=device, requires_grad=True)
        optimiser = torch.optim.AdamW([weight], 0.1, fused=True, capturable=True)
        optimiser._warned_capturable_if_run_uncaptured = True
        optimiser.grad_scale, optimiser.found_inf = torch.tensor([2.0, 0.0], device=device)
        weight.grad = torch.arange(5.0, device=device)
        with rt.reproducible():
            optimiser.step()
            step, before = (
                captured(optimiser.step)[0].replay if is_captured else optimiser.step,
                weight + 0,
            )
            optimiser.found_inf.fill_(has_overflowed)
            step()
            assert torch.equal(weight, before) == has_overflowed
            return rt.fingerprint([weight, weight.grad, optimiser])

    assert trained(True) == trained(False)


def test_an_average_and_a_histogram_replay(device):
    x, weights = torch.ones(2, 3, 40, device=device)

    def call():
        return (
            rs.average(x, 1, weights),
            rs.histogram(x, 5, (-1, 1.1), weights),
            rs.histogram(x, [0, 1, 3]),
        )

    graph, out = captured(call)
    x.normal_(), weights.uniform_()
    graph.replay()
    assert rt.fingerprint(out) == rt.fingerprint(call())
    weights[1] = 0
    graph.replay()
    with pytest.raises(ZeroDivisionError, match="add up to zero"):
        rs.sum(x)


def test_each_replay_draws_anew_even_outside_the_mode(device):
    x = torch.ones(200, device=device)
    with rt.reproducible():
        torch.manual_seed(0)
        wanted = [torch.dropout(x, 0.5, True).cpu() for _ in range(3)]
        torch.manual_seed(0)
        graph, out = captured(lambda: torch.dropout(x, 0.5, True))
    for mask in wanted:
        graph.replay()
        assert_same_bits(out.cpu(), mask)
    assert not torch.equal(*wanted[:2])


def test_draws_that_a_replay_could_not_renew_are_refused(device):
    x = torch.ones(2, 3, device=device)

    def in_the_mode():
        with rt.reproducible():
            torch.rand_like(x)

    with pytest.raises(NotImplementedError, match="enter the mode before the capture begins"):
        captured(in_the_mode)
    with rt.reproducible():
        with rt.samples([0, 1], step=0), pytest.raises(NotImplementedError, match="same ids"):
            captured(lambda: torch.rand_like(x))
        y = checkpoint(torch.dropout, x.requires_grad_(), 0.5, True, use_reentrant=False).sum()
        with pytest.raises(NotImplementedError, match="backward pass of a CUDA graph"):
            captured(y.backward)


@pytest.mark.parametrize("width", [1, 16])
def test_a_bad_index_in_a_replay_writes_nothing_and_the_next_call_raises(device, width):
    target, src = torch.zeros(5, width, device=device), torch.ones(3, width, device=device)
    index = torch.tensor([0, 1, 1], device=device)
    rs.index_add_(target, 0, index, src, alpha=3)
    graph, _ = captured(lambda: rs.index_add_(target, 0, index, src))
    graph.replay()
    assert target[:, 0].tolist() == [4, 8, 0, 0, 0]
    index[2] = 7
    graph.replay()
    assert target[:, 0].tolist() == [4, 8, 0, 0, 0]
    with pytest.raises(IndexError, match=r"replay of a graph.* index was 7, but .* has size 5"):
        rs.sum(target)
    assert rs.sum(target) == 12 * width


def test_the_next_replay_reports_a_bad_class(device):
    x, labels = torch.ones(3, 4, device=device), torch.tensor([0, 1, 2], device=device)
    with rt.reproducible():
        graph, loss = captured(lambda: functional.nll_loss(x, labels, reduction="sum"))
    labels[0] = 4
    graph.replay()
    assert loss.item() == -2
    with pytest.raises(IndexError, match="not one of its 4 classes"):
        graph.replay()


def _updated(x, index, **options):
    return x.clone().index_put_((index, index.flip(0) - 3), x[0, : len(index)], **options)


def _gradient_of_segments(x, index):
    y = x.detach().requires_grad_()
    return torch.autograd.grad(rs.segment_csr(y, index.sort()[0], 1, "mean").square().sum(), y)[0]


RULES = {
    "index_put": _updated,
    "index_put, adding": lambda x, index: _updated(x, index, accumulate=True),
    "scatter": lambda x, index: x.scatter(1, index.expand(3, -1), x),
    "topk": lambda x, index: x.round().topk(2)[1],
    "maximum": lambda x, index: torch.maximum(x * 0, -x * 0),
    "addmm": lambda x, index: torch.addmm(x[:, :3], x, x.T, alpha=0.1, beta=0.3),
    "nearest": lambda x, index: functional.interpolate(x[None], scale_factor=2),
    "entropy": lambda x, index: functional.binary_cross_entropy(x.sigmoid(), x.abs().clamp(max=1)),
    "segments": _gradient_of_segments,
}


@pytest.mark.parametrize("name", RULES)
def test_rules_that_would_ask_about_values(device, name, monkeypatch):
    monkeypatch.setattr("reprosum.torch._ops.reductions.ranking.SELECTION_FROM", 1)
    x, index = torch.zeros(3, 40, device=device), torch.tensor([0, 1, 2, 0], device=device)
    with rt.reproducible():
        graph, out = captured(lambda: RULES[name](x, index))
        x.normal_()
        index.copy_(torch.tensor([2, 1, 2, 2]))
        graph.replay()
        assert_same_bits(out.cpu(), RULES[name](x, index).cpu())


# The selftest's checks that hold an op which docs/cuda.md says cannot be captured.
READ_ON_THE_HOST = {
    *("scatter prod", "segment prod", "histc", "histograms", "samples", "transforms"),
    *("elimination", "triangles", "reflections", "spectra", "quantisation", "gamma functions"),
    *("sparse functions", "sparse mean"),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", [*recipes.VALUES, *recipes.WITH_GRADIENTS])
def test_each_recipe_replays_on_new_values_or_fails_to_be_captured(name):
    def call():
        if name in recipes.VALUES:
            return recipes.VALUES[name](*given)
        leaves = [x.detach().requires_grad_() for x in given]
        outs = tree_leaves(recipes.WITH_GRADIENTS[name](*leaves))
        return outs, torch.autograd.grad(outs, leaves, outs, allow_unused=True)

    with emulated_gpu(seed=1) as gpu, gpu.tensors_and_graphs(), rt.reproducible():
        torch.manual_seed(0)
        given = torch.randn(2, 4, 6, 5, 8)
        if name in READ_ON_THE_HOST:
            with pytest.raises((NotCapturable, NotImplementedError)):
                captured(call)
            return
        graph, out = captured(call)
        given.normal_()
        with torch.random.fork_rng([]):
            graph.replay()
        assert rt.fingerprint(out) == rt.fingerprint(call())


def test_every_core_call_replays_on_hard_data():
    rng, index = np.random.default_rng(0), np.arange(70) % 7
    calls = [rs.sum, rs.var, rs.cumsum, lambda y: rs.var(y, 0), lambda y: rs.matmul(y, y)]
    with emulated_gpu(seed=1) as gpu:
        x, entries = gpu.to_device(np.zeros((70, 70))), gpu.to_device(index)
        with gpu.capture() as graph:
            outs = [call(x) for call in calls]
            sums = rs.scatter(x, entries, 0, 7), rs.scatter(x[:, 0], entries, 0, 7)
        assert not gpu.launches
        x.values[:] = values = hard(rng, "near overflow", (70, 70), "f8")
        graph.replay()
        for call, out in zip(calls, outs, strict=True):
            assert_same_bits(gpu.to_host(out), call(values))
        wanted = oracle.scatter(np.zeros((7, 70)), 0, index, values)
        assert_same_bits(gpu.to_host(sums[0]), wanted)
        assert_same_bits(gpu.to_host(sums[1]), wanted[:, 0])
        total = rs.Accumulator(like=x)
        for call, message in [
            (lambda: rs.scatter(x, entries), "no dim_size"),
            (lambda: rs.scatter(x, index, 0, 7), "copies from the host"),
            (lambda: total.add(entries), "accumulator was made before"),
            (lambda: rs.Accumulator(7, like=x).index_add(entries, x[0]), "check its index"),
        ]:
            with gpu.capture(), pytest.raises(RuntimeError, match=f"being captured.*{message}"):
                call()


@pytest.mark.parametrize("dtypes", [("f8", "f8"), ("f4", "f2"), ("i8", "f4"), ("c8", "c16")])
def test_an_accumulator_that_lives_in_a_capture(gpu, dtypes, monkeypatch):
    def results(x, y):
        total = rs.Accumulator(3, "complex128" if x.dtype.kind == "c" else "float64", like=x)
        total.add_products(x, y).add(x)
        return [total.result(), total.merge(total).result(divide_by=7)]

    monkeypatch.setattr(limbs, "MAX_LOAD", 64)
    rng, given = np.random.default_rng(0), [gpu.to_device(np.ones((20, 3), x)) for x in dtypes]
    with gpu.capture() as graph:
        outs = results(*given)
    for kind in KINDS:
        for x in given:
            is_integer = x.dtype.kind == "i"
            drawn = rng.integers(-(2**63), 2**63, x.shape) >> rng.integers(64, size=x.shape)
            x.values[:] = drawn if is_integer else hard(rng, kind, x.shape, x.dtype)
        graph.replay()
        for got, wanted in zip(outs, results(*map(gpu.to_host, given)), strict=True):
            assert_same_bits(gpu.to_host(got), wanted)


def test_a_k_fold_accumulator_in_a_capture(gpu):
    values = hard(np.random.default_rng(0), "whole range", (50,), "f8")
    x = gpu.to_device(values)
    with gpu.capture() as graph:
        out = rs.Accumulator(like=x, fold=3).add(x).result()
    for _ in range(2):
        graph.replay()
        assert_same_bits(gpu.to_host(out), rs.sum(values, fold=3))


def test_an_accumulator_cannot_leave_its_capture(gpu):
    x = gpu.to_device(np.ones(3))
    with gpu.capture():
        total = rs.Accumulator(like=x).add(x)
    with pytest.raises(RuntimeError, match="only that capture can use it"):
        total.result()
    with gpu.capture(), pytest.raises(RuntimeError, match="only that capture can use it"):
        total.add(x)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("doublings", [30, 90])
def test_a_captured_sum_that_outgrows_its_bins_is_reported(gpu, doublings, dtype, monkeypatch):
    def doubled(x):
        total = rs.Accumulator(like=x).add_products(x, x)
        for _ in range(doublings):
            total.merge(total)
        return total.result()

    monkeypatch.setattr(limbs, "MAX_LOAD", 16)
    x = gpu.to_device(largest := np.full(1, np.finfo(dtype).max))
    with gpu.capture() as graph:
        out = doubled(x)
    graph.replay()
    try:
        rs.sum(x)
    except OverflowError as error:
        assert doublings > 30 and "outgrew its bins" in str(error)
    else:
        assert doublings == 30 and gpu.to_host(out) == doubled(largest)
