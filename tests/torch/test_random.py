"""Philox, the random ops, and samples()."""

import contextlib
import math
import operator

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import reprosum as rs
import reprosum.torch as rt
from reprosum._core.elementwise.philox import philox

COUNT = 200_000
# From Random123's kat_vectors: counter, key, answer.
KNOWN = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN)
def test_known_answers(counter, key, answer):
    assert list(philox(tuple(counter), *key)) == answer


def test_an_element_is_philox_of_its_index_under_the_generators_key():
    key = int(
        torch.empty((), dtype=torch.int64).random_(generator=torch.Generator().manual_seed(5))
    )
    words = [philox((i, 0, 0, 0), key % 2**32, key >> 32) for i in range(24)]
    with rt.reproducible():
        for x in torch.empty(24).double(), torch.empty(4, 3, 2).double().permute(2, 1, 0):
            x.uniform_(generator=torch.Generator().manual_seed(5))
            assert x.flatten().tolist() == [(a << 21 | b >> 11) / 2**53 for a, b, _, _ in words]


def step(edges):
    return lambda x: (x.double()[:, None] >= torch.tensor(edges)).double().mean(1)


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda: torch.empty(COUNT).uniform_(-1, 3), lambda x: (x + 1) / 4),
        (lambda: torch.randn(COUNT), torch.special.ndtr),
        (lambda: torch.normal(torch.ones(COUNT), 2), lambda x: torch.special.ndtr((x - 1) / 2)),
        (lambda: torch.empty(COUNT).exponential_(2), lambda x: 1 - (-2 * x).exp()),
        (lambda: torch.empty(COUNT).log_normal_(0, 1), lambda x: torch.special.ndtr(x.log())),
        (
            lambda: nn.init.trunc_normal_(torch.empty(COUNT), a=0, b=9),
            lambda x: torch.erf(x / 2**0.5),
        ),
        (lambda: torch.randint(-2, 3, (COUNT,)), step([-2, -1, 0, 1, 2])),
        (lambda: torch.randint(2**62, (COUNT,)), lambda x: x / 2**62),
        (lambda: torch.full((COUNT,), 0.25).bernoulli(), step([0, 0, 0, 1])),
        (lambda: functional.dropout(torch.ones(COUNT), 0.75), step([0, 0, 0, 4])),
        (lambda: torch.tensor([0, 1.0, 3, 0]).multinomial(COUNT, True), step([1, 2, 2, 2])),
        (
            lambda: torch.tensor([0, 1.0, 3]).expand(COUNT, 3).multinomial(2)[:, 0],
            step([1, 2, 2, 2]),
        ),
        (lambda: torch.randperm(10 * COUNT)[:COUNT], lambda x: x / (10 * COUNT)),
    ],
)
def test_distributions(draw, distribution):
    """Kolmogorov's bound at a level of 1e-4, and no correlation between neighbours."""
    with rt.reproducible():
        x = draw()
    values, counts = x.double().unique(return_counts=True)
    assert (counts.cumsum(0) / COUNT - distribution(values)).abs().max() < 2.3 / math.sqrt(COUNT)
    assert abs(torch.stack([x[1:], x[:-1]]).double().corrcoef()[0, 1]) < 4 / math.sqrt(COUNT)


def test_ranges():
    with rt.reproducible():
        assert torch.rand(COUNT, dtype=torch.bfloat16).max() < 1
        assert sorted(torch.randperm(99).tolist()) == list(range(99))
        assert torch.empty(9999, dtype=torch.uint8).random_().unique().tolist() == list(range(256))
        assert torch.empty(99, dtype=torch.int64).random_(-(2**63), None).min() < -(2**62)
        with pytest.raises(RuntimeError):
            torch.tensor(1.5).bernoulli()


def test_seeds_saved_states_and_generators():
    with rt.reproducible():
        state, first = torch.get_rng_state(), torch.rand(9)
        assert not torch.equal(first, torch.rand(9))
        torch.set_rng_state(state)
        own = torch.rand(9, generator=torch.Generator().manual_seed(0))
        assert torch.equal(torch.rand(9), first) and torch.equal(own, first)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    layers, x = nn.Sequential(nn.Dropout(), nn.Linear(9, 9), nn.Dropout()), torch.randn(3, 9)
    grads = []
    for run in layers, lambda y: checkpoint(layers, y, use_reentrant=is_reentrant):
        leaf = x.clone().requires_grad_()
        with rt.samples([4, 5, 6], step=1), rt.reproducible():
            run(leaf).sum().backward()
        grads.append(leaf.grad)
    assert torch.equal(*grads)


def test_a_sample_has_its_own_values_anywhere():
    layers = (
        nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=True),
        nn.LSTM(8, 8, 2, dropout=0.3, batch_first=True),
    )
    x = torch.randn(1, 5, 8)

    def rows(ids, **options):
        batch = x.expand(len(ids), -1, -1)
        with rt.reproducible(), rt.samples(torch.tensor(ids), **{"step": 0} | options):
            found = [
                layers[0](batch),
                layers[0](batch),
                layers[1](batch)[0],
                torch.rand(2 * len(ids)),
            ]
            found.append(layers[0].self_attn(batch, batch, batch)[0])
        return [
            tuple(rt.fingerprint(y.view(len(ids), -1)[i] if y.ndim == 1 else y[i]) for y in found)
            for i in range(len(ids))
        ]

    state, whole = torch.get_rng_state(), rows([7, 2**32 + 7, 3, 0])
    assert rows([3]) == whole[2:3] and rows([0, 7]) == [whole[3], whole[0]]
    everything = [digest for row in whole + rows([3], step=1) + rows([3], seed=1) for digest in row]
    assert len(set(everything)) == len(everything) and torch.equal(state, torch.get_rng_state())


def test_misuse_of_samples():
    state = torch.get_rng_state()
    message = r"shape \(4, 3\).* multiple of len\(ids\), which is 3"
    with pytest.raises(ValueError, match=message), rt.reproducible(), rt.samples([1, 2, 3], step=0):
        functional.dropout(torch.ones(4, 3))
    assert torch.equal(state, torch.get_rng_state())
    with pytest.warns(match="without reproducible"), rt.samples([1], step=0):
        pass
    with pytest.raises(TypeError, match="ids must hold integers"), rt.samples([0.5], step=0):
        pass


def repeated_by_hand(layers, x):
    """As other libraries' checkpoints and reversible layers do it."""

    class Repeated(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.state, context.x = torch.get_rng_state(), x.detach().requires_grad_()
            return layers(x)

        @staticmethod
        def backward(context, grad):
            with torch.random.fork_rng([]), torch.enable_grad():
                torch.set_rng_state(context.state)
                return torch.autograd.grad(layers(context.x), context.x, grad)

    return Repeated.apply(x)


CHECKPOINTS = {
    "reentrant": lambda layers, x: checkpoint(layers, x, use_reentrant=True),
    "not reentrant": lambda layers, x: checkpoint(layers, x, use_reentrant=False),
    "by hand": repeated_by_hand,
}


@pytest.mark.parametrize("way", CHECKPOINTS)
@pytest.mark.parametrize("ids", [([4, 9], None), ([4, 9], [1, 2]), (None, [1, 2])], ids=str)
def test_a_checkpoint_repeats_the_masks_of_a_block_that_has_ended(way, ids):
    def block(given):
        return contextlib.nullcontext() if given is None else rt.samples(given, step=1)

    def gradient_and_next_draw(run):
        torch.manual_seed(0)
        x = torch.randn(2, 40, requires_grad=True)
        with block(ids[0]):
            out = run(lambda y: torch.dropout(y, 0.5, True).square(), x)
        with block(ids[1]):
            out.sum().backward()
            return rt.fingerprint([x.grad, torch.rand(2, 3)])

    with rt.reproducible():
        assert gradient_and_next_draw(CHECKPOINTS[way]) == gradient_and_next_draw(operator.call)


@pytest.mark.filterwarnings("ignore:backward")
@pytest.mark.parametrize("way", ["reentrant", "not reentrant"])
def test_a_checkpoint_is_not_repeated_in_plain_torch(way):
    with rt.reproducible():
        out = CHECKPOINTS[way](lambda y: y * torch.rand(9), torch.ones(9, requires_grad=True))
    with pytest.raises(RuntimeError, match="inside the block"):
        out.backward(torch.ones(9))


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("last", ["linear", "attention", "LSTM", "cdist", "sum"])
def test_a_checkpoint_is_repeated_in_the_mode_whichever_node_asks_first(last, is_reentrant):
    endings = {
        "linear": lambda y: torch.nn.functional.linear(y, y[0]),
        "attention": lambda y: torch.nn.functional.scaled_dot_product_attention(y, y, y),
        "LSTM": lambda y: torch.lstm_cell(y[0], (y[1], y[2]), y.flatten(0, 1), y.flatten(0, 1))[0],
        "cdist": lambda y: torch.cdist(y, y),
        "sum": lambda y: rs.var(y, 0),
    }

    def block(x):
        return endings[last](torch.dropout(x.sin(), 0.5, True))

    def gradient(run):
        torch.manual_seed(0)
        run(x := torch.randn(4, 6, 6, requires_grad=True)).square().sum().backward()
        return x.grad

    with rt.reproducible():
        repeated = gradient(lambda x: checkpoint(block, x, use_reentrant=is_reentrant))
        assert torch.equal(repeated, gradient(block))
