"""The recipes: their accuracy, their stored hashes on both back ends, and fingerprint."""

import hashlib
import struct

import pytest
import torch
from torch import nn
from torch.nn import functional

import reprosum.torch as rt
from reprosum import _selftest
from reprosum._selftest import recipes
from reprosum.torch._ops import table
from tests.gpu_emulator import emulated_gpu

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LABELS = torch.arange(6 * 16).view(6, 16) % 5
# Each takes two tensors of shape (6, 5, 16).
ACCURATE = {
    **{
        name: lambda x, y, name=name: getattr(functional, name)(x)
        for name in ("gelu", "silu", "elu", "softplus", "sigmoid", "mish")
    },
    "softmax": lambda x, y: x.softmax(2),
    "log_softmax": lambda x, y: x.log_softmax(2),
    "logsumexp": lambda x, y: x.logsumexp(2),
    "cross_entropy": lambda x, y: functional.cross_entropy(x, LABELS),
    "bce": lambda x, y: functional.binary_cross_entropy_with_logits(x, (y > 0).to(x.dtype)),
    "mse": functional.mse_loss,
    "std": lambda x, y: (x + 30).std(2),
    "norm": lambda x, y: torch.linalg.vector_norm(x, 3, 2),
    "layer_norm": lambda x, y: functional.layer_norm(x, [16], y[0, 0], y[0, 1]),
    "batch_norm": lambda x, y: functional.batch_norm(x, None, None, y[0, :, 0], y[1, :, 0], True),
    "group_norm": lambda x, y: functional.group_norm(x, 1, y[0, :, 0], y[1, :, 0]),
    "rms_norm": lambda x, y: functional.rms_norm(x, [16], y[0, 0], 1e-6),
    "attention": lambda x, y: functional.scaled_dot_product_attention(x[None], y[None], y[None]),
    "lerp": lambda x, y: x.lerp(y, 0.3),
    "addcdiv": lambda x, y: x.addcdiv(y, y.abs() + 1, value=0.3),
    "bicubic": lambda x, y: functional.interpolate(x[None], (7, 23), mode="bicubic"),
    "grid_sample": lambda x, y: functional.grid_sample(
        x[None], y[None, ..., :2] / 4, align_corners=False
    ),
}


def with_gradient(call, x, y, upstream):
    x = x.detach().requires_grad_()
    out = call(x, y)
    return out.detach(), torch.autograd.grad(out, x, upstream[: out.numel()].view(out.shape))[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ACCURATE)
def test_at_most_torchs_error_plus_one_ulp_of_the_largest(name, dtype):
    torch.manual_seed(0)
    errors = torch.zeros(2, 2)
    for _ in range(8):
        given = [(torch.randn(shape) * 2).to(dtype) for shape in ((6, 5, 16), (6, 5, 16), 1000)]
        true = with_gradient(ACCURATE[name], *(x.double() for x in given))
        theirs = with_gradient(ACCURATE[name], *given)
        with rt.reproducible():
            ours = with_gradient(ACCURATE[name], *given)
        for number, wanted in enumerate(true):
            ulp = wanted.abs().max().log2().floor().exp2() * torch.finfo(dtype).eps
            found = [(each[number] - wanted).abs().max() / ulp for each in (ours, theirs)]
            errors[number] = errors[number].maximum(torch.stack(found))
    assert (errors[:, 0] <= errors[:, 1] + 1).all(), errors


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {}),
        (nn.LSTMCell, {}),
        (nn.GRUCell, {"bias": False}),
    ],
)
def test_recurrent_layers_agree_with_torch(kind, options):
    torch.manual_seed(0)
    layer, x = kind(3, 4, **options, dtype=torch.float64), torch.randn(5, 5, 3, dtype=torch.float64)
    packed = nn.utils.rnn.pack_padded_sequence(x, [2, 5, 1, 5, 3], enforce_sorted=False)

    def results(given):
        outs = [y for y in torch.utils._pytree.tree_leaves(layer(given)) if y.is_floating_point()]
        return outs, torch.autograd.grad(outs, list(layer.parameters()), [y.detach() for y in outs])

    for given in [x[0]] if "Cell" in kind.__name__ else [x, x[0], packed]:
        with rt.reproducible():
            ours = results(given)
        torch.testing.assert_close(ours, results(given))


@pytest.mark.parametrize(
    "kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop]
)
def test_foreach_optimisers_give_the_plain_ones_bits(kind):
    def train(foreach):
        weights = [torch.linspace(-1, 2, n).requires_grad_() for n in (3, 50)]
        optimiser = kind(weights, lr=0.1, weight_decay=0.1, foreach=foreach)
        for _ in range(3):
            optimiser.zero_grad()
            sum((w**4).sum() for w in weights).backward()
            nn.utils.clip_grad_norm_(weights, 1.0, foreach=foreach)
            optimiser.step()
        return weights

    with rt.reproducible():
        ours = train(True)
        assert rt.fingerprint(ours) == rt.fingerprint(train(False))
    torch.testing.assert_close(ours, train(True))


@pytest.mark.slow
def test_the_selftest_passes_covers_every_recipe_and_can_fail(capsys, monkeypatch):
    modes, original = [], rt.reproducible
    monkeypatch.setattr(rt, "reproducible", lambda: modes.append(original()) or modes[-1])
    assert _selftest.main() == 0
    assert "PASS" in capsys.readouterr().out
    met = {name[5:].removesuffix("_") for mode in modes for name in mode.report()["replaced"]}
    rules = table.REPLACED | table.COMPOSITES
    unmet = {
        name
        for name, rule in rules.items()
        if rule.kind is table.Kind.RECIPE and name.removesuffix("_") not in met
        if hasattr(torch.ops.aten, name)
    }
    # These are other names of rules that were met.
    assert unmet == {"_logcumsumexp", "_native_batch_norm_legit"}
    monkeypatch.setattr(recipes, "hashes", lambda device: {"exp": "0"})
    assert _selftest.main() == 1
    assert "these differ: exp\nFAIL" in capsys.readouterr().out


@pytest.mark.parametrize("name", [*recipes.VALUES, *recipes.WITH_GRADIENTS])
def test_the_emulated_gpu_gives_the_stored_hash(name):
    with emulated_gpu(seed=1) as gpu, gpu.tensors():
        assert recipes.hash_of(name, "cpu") == _selftest.stored_hashes()[name]
    assert gpu.launches


def test_fingerprint():
    odd_nan = torch.tensor([-1], dtype=torch.int32).view(torch.float32)
    given = {"a": torch.cat([odd_nan, -torch.zeros(1)]), "b": [torch.tensor(3, dtype=torch.int16)]}
    described = b"float32(2,)" + struct.pack("<2I", 0x7FC00000, 0x80000000) + b"int16()\3\0"
    assert rt.fingerprint(given) == hashlib.sha256(described).hexdigest()
    layer = nn.BatchNorm1d(2)
    assert (
        rt.fingerprint(layer)
        == rt.fingerprint(layer.state_dict())
        != rt.fingerprint(layer.parameters())
    )
    assert rt.fingerprint(torch.ones(0, 3)) != rt.fingerprint(torch.ones(3, 0))
    with pytest.raises(TypeError, match="holds a str"):
        rt.fingerprint("weights.pt")


def test_fingerprint_of_plain_values_an_optimiser_and_all_buffers():
    values = [1, 1.0, True, None, "1", "", -0.0, 0.0, 1j, b"1", 2**70, ["a", "b"], "ab", {"x", "y"}]
    assert len({rt.fingerprint([value]) for value in values}) == len(values)
    assert (
        rt.fingerprint([2.5, "é"])
        == hashlib.sha256("float[20]0x1.4000000000000p+1str[2]é".encode()).hexdigest()
    )
    layer = nn.Linear(2, 2)
    optimiser, hashes = torch.optim.AdamW(layer.parameters()), set()
    layer(torch.ones(2)).sum().backward()
    for change in list, optimiser.step, lambda: optimiser.param_groups[0].update(lr=0.5):
        change()
        hashes.add(rt.fingerprint(optimiser.state_dict()))
    assert len(hashes) == 3 and rt.fingerprint(optimiser) in hashes
    before = rt.fingerprint(layer)
    assert rt.fingerprint(layer, all_buffers=True) == before
    layer.register_buffer("table", torch.ones(1), persistent=False)
    assert rt.fingerprint(layer) == before != rt.fingerprint({"m": layer}, all_buffers=True)
    with pytest.raises(TypeError, match="holds a object"):
        rt.fingerprint([object()])


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.Adam, {"amsgrad": True, "maximize": True}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.Adagrad, {"lr_decay": 0.1}),
    ],
)
def test_fused_optimisers_give_the_plain_ones_bits(kind, options, scales):
    def train(fused):
        weights = [torch.linspace(-1, 2, n).requires_grad_() for n in (3, 500)]
        optimiser = kind(weights, lr=0.01, weight_decay=0.1, fused=fused, **options)
        scaler = torch.amp.GradScaler("cpu", 1000.0, growth_interval=2, enabled=scales)
        for step in range(6):
            optimiser.zero_grad()
            overflows = scales and step in (0, 3)
            scaler.scale(sum((w**4).sum() for w in weights) * (1e38 if overflows else 1)).backward()
            scaler.step(optimiser)
            scaler.update()
        return weights

    with rt.reproducible():
        ours = train(True)
        assert rt.fingerprint(ours) == rt.fingerprint(train(None))
    torch.testing.assert_close(ours, train(None))
