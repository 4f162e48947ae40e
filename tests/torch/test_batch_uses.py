"""Each way in which a parameter can meet a batch."""

import functools

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

import reprosum as rs
import reprosum.torch as rt
from tests import batches
from tests.batches import transformers

pytestmark = pytest.mark.slow


class Formula(nn.Module):
    def __init__(self, formula, *shapes):
        super().__init__()
        self.formula = formula
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return self.formula(x, *self.weights)


class Around(nn.Module):
    def __init__(self, formula, *layers):
        super().__init__()
        self.formula, self.layers = formula, nn.ModuleList(layers)

    def forward(self, x):
        return self.formula(x, *self.layers)


def tokens(x):
    return (x[..., 0] * 3).long() % 7


def longest(x):
    """Cut a part to its own longest sample, and mask the others."""
    lengths = tokens(x)[:, 0] % 4 + 1
    size = int(lengths.max())
    return x[:, :size], (torch.arange(size) < lengths[:, None])[..., None]


def ragged_table(x, table):
    x, mask = longest(x)
    return ((x * table[: x.shape[1]].exp()).tanh() * mask).sum(1)


def written_in(x, token):
    out = x.new_zeros(len(x), 5, 6)
    out[:, 0] = token
    out[:, 1:] = x
    return out.cumsum(1)


def masked_token(x, token):
    x = x.clone()
    x[x[..., 0] > 0] = token
    return x


def own_recurrence(x, first, weight):
    state = first.expand(len(x), -1)
    for step in x.unbind(1):
        state = (state @ weight + step).tanh()
    return state


def penalised(x, layer, last):
    x = x.clone().requires_grad_()
    out = last(layer(x).tanh())
    return out + torch.autograd.grad(out.sum(), x, create_graph=True)[0].square()


def packed(x, layer):
    given = rnn.pack_padded_sequence(x, tokens(x)[:, 0] % 4 + 1, True, enforce_sorted=False)
    return layer(given)[1].transpose(0, 1)


def with_autocast(x, *layers):
    with torch.autocast("cpu"):
        return layers[0](layers[2](layers[1](layers[0](x)))).float()


def checkpointed(is_reentrant, x, first, *rest):
    inner = nn.Sequential(*rest)
    return checkpoint(inner, first(x), use_reentrant=is_reentrant)


def frozen(layer):
    return layer.requires_grad_(False)


def linear():
    return nn.Linear(6, 6)


def sparse_product(x, w):
    return torch.sparse.mm(x.flatten(0, 1).relu().to_sparse(), w).view(x.shape)


FORMULAS = {
    "matmul": (lambda x, w: x @ w, (6, 3)),
    "matmul from the left": (lambda x, w: w @ x, (3, 4)),
    "vectors": (lambda x, v, u: (x @ v) * (u @ x)[:, :4], (6,), (4,)),
    "a matrix a head": (lambda x, w: x.unflatten(2, (2, 3)).transpose(1, 2) @ w, (2, 3, 5)),
    "einsum": (lambda x, w: torch.einsum("btd,tde->be", x, w), (4, 6, 3)),
    "addmm": (lambda x, w, b: torch.addmm(b, x[:, 0], w, beta=0.3, alpha=1.7), (6, 3), (3,)),
    "addmv": (lambda x, v, b: torch.addmv(b, x[:, 0], v), (6,), ()),
    "outer": (lambda x, v, b: torch.addr(b, x[:, 0, 0], v), (6,), (6,)),
    "bmm": (lambda x, w: torch.bmm(x, w.expand(len(x), -1, -1)), (6, 3)),
    "bilinear": (lambda x, w: functional.bilinear(x, x.cos(), w), (3, 6, 6)),
    "our own linear": (lambda x, w, b: rs.linear(x, w, b), (3, 6), (3,)),
    "sparse features": (sparse_product, (6, 6)),
    "broadcasts": (lambda x, a, b, c: (x * a + b) / (c.exp() + x * x), (6,), (4, 1), ()),
    "scalars": (lambda x, a, b: torch.lerp(x + a, x.cos(), b), (), ()),
    "in place": (lambda x, a, b: x.clone().mul_(a).add_(b), (6,), (4, 6)),
    "power and clamp": (lambda x, p, c: x.abs().pow(p.abs()).clamp(max=c + 1), (), (6,)),
    "where": (lambda x, a, b: torch.where(x > 0, a, b) * x, (6,), (4, 1)),
    "position table": (lambda x, table: x + table[None, :4], (9, 6)),
    "class token": (lambda x, t: torch.cat([t.expand(len(x), -1, -1), x], 1).cumsum(1), (1, 1, 6)),
    "repeated token": (lambda x, t: torch.cat([t.repeat(len(x), 1, 1), x], 1).cumsum(1), (2, 6)),
    "written in": (written_in, (6,)),
    "masked token": (masked_token, (6,)),
    "concatenated": (lambda x, a, b: x @ torch.cat([a, b.flip(0), a], 1), (6, 2), (6, 3)),
    "padded": (lambda x, w: x @ functional.pad(w.tril(), (0, 1, 1, 0), value=2), (5, 5)),
    "chunks": (lambda x, w: x * w.chunk(3)[0] + w.chunk(3)[2], (18,)),
    "indexed": (lambda x, w: w[tokens(x)] * x, (7, 6)),
    "index_select": (lambda x, w: w.T.index_select(1, tokens(x)[:, 0]).T, (7, 6)),
    "gather": (lambda x, w: w.expand(len(x), -1).gather(1, tokens(x)), (7,)),
    "relative bias": (lambda x, w: x + w[torch.arange(4)[:, None] - torch.arange(6)], (9,)),
    "1 + w": (lambda x, w: x * (1 + w - w.detach()), (6,)),
    "-exp(w)": (lambda x, w: (x * -w.exp()).sin() + w, (4, 6)),
    "LoRA product": (lambda x, w, a, b: x @ (w + 0.5 * a @ b), (6, 6), (6, 2), (2, 6)),
    "transformed and ragged": (ragged_table, (4, 6)),
    "queries": (lambda x, q, w: (q.expand(len(x), -1, -1) @ w).tanh() @ x.mT, (2, 6), (6, 6)),
    "equal queries": (
        lambda x, q, w: ((q - q.detach()).repeat(len(x), 1) @ w).view(-1, 2, 6) @ x.mT,
        *((2, 6), (6, 6)),
    ),
    "equal rows, multiplied": (lambda x, a, w: x @ ((a - a.detach()) @ w).exp(), (6, 2), (2, 6)),
    "own recurrence": (own_recurrence, (6,), (6, 6)),
    "attention bias": (
        lambda x, b: functional.scaled_dot_product_attention(x, x, x, b.permute(2, 1, 0)),
        (4, 4, 1),
    ),
    "prototypes": (lambda x, w: torch.cdist(x, w) + torch.cdist(x, w, 1), (5, 6)),
    "regulariser": (lambda x, w: (x @ w).sum(1) + 0.01 * w.square().sum(), (6,)),
    "unused": (lambda x, w, _: x * w, (6,), (3,)),
}
LAYERS = {
    "Conv1d": lambda: nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2, padding_mode="circular"),
    "Conv3d": lambda: Around(lambda x, f: f(x.view(-1, 2, 2, 2, 3)), nn.Conv3d(2, 3, 2, padding=1)),
    "ConvTranspose1d": lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2),
    "LayerNorm": lambda: nn.LayerNorm([4, 6]),
    "RMSNorm": lambda: nn.RMSNorm(6),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
    "InstanceNorm": lambda: nn.InstanceNorm1d(4, affine=True),
    "BatchNorm in eval": lambda: nn.BatchNorm1d(4).eval(),
    "PReLU": lambda: nn.Sequential(nn.PReLU(4), nn.PReLU()),
    "Embedding": lambda: Around(lambda x, f: f(tokens(x)) * x, nn.Embedding(7, 6, padding_idx=2)),
    "sparse Embedding": lambda: Around(
        lambda x, f: f(tokens(x)) * x, nn.Embedding(70, 6, sparse=True)
    ),
    **{
        f"EmbeddingBag, {mode}": lambda mode=mode: Around(
            lambda x, f: f(tokens(x)) * x[:, 0], nn.EmbeddingBag(7, 6, mode=mode, padding_idx=1)
        )
        for mode in ("sum", "mean", "max")
    },
    **{
        kind.__name__: lambda kind=kind: Around(
            lambda x, f: f(x)[0], kind(6, 5, 2, batch_first=True, bidirectional=True, dropout=0.2)
        )
        for kind in (nn.LSTM, nn.GRU, nn.RNN)
    },
    "packed GRU": lambda: Around(packed, nn.GRU(6, 5)),
    "LSTMCell": lambda: Around(lambda x, f: f(x[:, 1], f(x[:, 0]))[0], nn.LSTMCell(6, 5)),
    "Transformer": lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    "weight norm": lambda: parametrizations.weight_norm(nn.Conv1d(4, 3, 2)),
    "frozen": lambda: nn.Sequential(linear(), frozen(linear()), frozen(nn.LayerNorm(6))),
    "used twice": lambda: Around(lambda x, f: f(f(x).relu_()), linear()),
    "autocast": lambda: Around(with_autocast, linear(), nn.LayerNorm(6), nn.Conv1d(4, 4, 1)),
    "bfloat16": lambda: Around(lambda x, f: f(x.bfloat16()).float(), linear().bfloat16()),
    "float64": lambda: Around(lambda x, f: f(x.double()), linear().double()),
    "gradient penalty": lambda: Around(penalised, linear(), linear()),
    **{
        f"checkpoint, reentrant={each}": lambda each=each: Around(
            functools.partial(checkpointed, each),
            *(linear(), parametrizations.weight_norm(linear()), nn.RMSNorm(6), nn.Tanh(), linear()),
        )
        for each in (False, True)
    },
}
USES = LAYERS | {name: functools.partial(Formula, *each) for name, each in FORMULAS.items()}


@pytest.mark.parametrize("name", USES)
def test_a_use_gives_one_gradient_for_any_split(name):
    torch.manual_seed(1)
    model, x = USES[name](), torch.randn(12, 4, 6)

    def losses(model, ids, step):
        with rt.samples(ids, step=step):
            out = model(x[ids])
        return (out.reshape(len(ids), -1) + x[ids, 0, :1]).sin(), None

    is_narrow = name in ("autocast", "bfloat16")
    batches.assert_any_split_agrees(model, losses, tolerance=0.05 if is_narrow else 1e-4)


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 60}
HEADS = {**SMALL, "intermediate_size": 32, "num_attention_heads": 2}
GROUPED = {**HEADS, "num_key_value_heads": 1, "head_dim": 8}
TEXT_MODELS = {
    "llama": GROUPED,
    "gemma": GROUPED,
    "mixtral": {**GROUPED, "num_local_experts": 3},
    "mamba": {**SMALL, "state_size": 4},
    "bert": {**HEADS, "is_decoder": True},
}


@pytest.mark.parametrize("family", TEXT_MODELS)
def test_a_language_model_gives_one_gradient_for_any_split(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TEXT_MODELS[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    losses = functools.partial(batches.next_token_losses, batches.texts(60))
    batches.assert_any_split_agrees(model, losses)


def test_an_encoder_and_decoder_gives_one_gradient_for_any_split():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=60, **sizes))
    targets = torch.randint(60, (12, 5))
    sources = batches.texts(60)

    def losses(model, ids, step):
        given = rnn.pad_sequence([sources[at] for at in ids], batch_first=True)
        with rt.samples(ids, step=step, ragged=True):
            logits = model(given, (given != 0).long(), targets[ids, :-1]).logits
        return functional.cross_entropy(logits.mT, targets[ids, 1:], reduction="none"), None

    batches.assert_any_split_agrees(model, losses)


@pytest.mark.parametrize("family", ["convnext", "swin", "beit", "dinov2"])
def test_an_image_model_gives_one_gradient_for_any_split(family):
    torch.manual_seed(0)
    patches = {**HEADS, "patch_size": 4}
    sizes = {
        "beit": {**patches, "image_size": 16, "use_relative_position_bias": True},
        "dinov2": {**patches, "image_size": 8},  # its position table is resized
        "convnext": {"hidden_sizes": [4, 8], "num_stages": 2},
        "swin": {"embed_dim": 4, "num_heads": [1, 2], "window_size": 2, "image_size": 16},
    }
    config = transformers.AutoConfig.for_model(
        family, **sizes[family], depths=[2, 1], drop_path_rate=0.2, num_labels=5
    )
    model = transformers.AutoModelForImageClassification.from_config(config)
    batches.assert_any_split_agrees(model, batches.classifying(torch.randn(12, 3, 16, 16)))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("method", ["DoRA", "prompt tuning", "some tokens"])
def test_an_adapter_gives_one_gradient_for_any_split(method):
    configs = {
        "DoRA": peft.LoraConfig(r=2, init_lora_weights=False, lora_dropout=0.1, use_dora=True),
        "prompt tuning": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "some tokens": peft.LoraConfig(r=2, trainable_token_indices={"wte": [*range(0, 60, 3)]}),
    }
    model = peft.get_peft_model(batches.built(batches.language_model)[0], configs[method])
    texts = torch.randint(60, (12, 6))

    def losses(model, ids, step):
        with rt.samples(ids, step=step):
            return model(texts[ids]).logits.logsumexp(-1), None

    batches.assert_any_split_agrees(model, losses)
