"""Models that train on a batch of 12 in any split. Each builder returns (model, losses).

`losses(model, ids, step)` returns the unreduced losses of those samples, and their count or None.
"""

import functools
import warnings

import torch
from torch import nn
from torch.nn import functional

import reprosum.torch as rt

with warnings.catch_warnings(action="ignore"):
    import transformers
    from torch_geometric import data as graphs
    from torch_geometric import nn as graph_layers

IDS = list(range(12))
WHOLE = [IDS]
SPLITS = [
    [IDS[:5], IDS[5:]],
    [[each] for each in IDS],
    [[7, 2, 11], [0], [9, 4, 1, 10, 3, 8], [6, 5]],
]


def texts(vocabulary, longest=11):
    return [torch.randint(1, vocabulary, (int(n),)) for n in torch.randint(3, longest + 1, (12,))]


def next_token_losses(sequences, model, ids, step):
    tokens = nn.utils.rnn.pad_sequence([sequences[at] for at in ids], batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)[:, 1:]
    with rt.samples(ids, step=step, ragged=True):
        logits = model(tokens, attention_mask=(tokens != 0).long()).logits
    losses = functional.cross_entropy(logits[:, :-1].mT.float(), labels, reduction="none")
    return losses, (labels >= 0).sum()


def language_model():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "vocab_size": 60}
    config = transformers.GPT2Config(**sizes, eos_token_id=0, bos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    assert model.lm_head.weight is model.transformer.wte.weight
    return model, functools.partial(next_token_losses, texts(60))


def classifying(x, classes=5):
    labels = torch.randint(classes, (12,))

    def losses(model, ids, step):
        with rt.samples(ids, step=step):
            out = model(x[ids])
        logits = getattr(out, "logits", out)
        return functional.cross_entropy(logits, labels[ids], reduction="none"), None

    return losses


def vision_transformer():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    dropouts = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    config = transformers.ViTConfig(
        **sizes, **dropouts, intermediate_size=32, image_size=8, patch_size=4, num_labels=5
    )
    return transformers.ViTForImageClassification(config), classifying(torch.randn(12, 3, 8, 8))


def conv_net(norm=lambda channels: nn.GroupNorm(2, channels)):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), norm(8), nn.PReLU(8), nn.Dropout2d(0.2)),
        *(nn.Conv2d(8, 8, 3, stride=2, groups=2), nn.ReLU(inplace=True)),
        *(nn.ConvTranspose2d(8, 4, 2, stride=2), norm(4), nn.Flatten(), nn.Linear(144, 5)),
    )
    return model, classifying(torch.randn(12, 3, 8, 8))


def with_batch_norm():
    model, losses = conv_net(nn.BatchNorm2d)
    return model.append(nn.BatchNorm1d(5)), losses


class GraphClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = graph_layers.GATConv(6, 4, heads=2, dropout=0.3, add_self_loops=False)
        self.second, self.last = graph_layers.GCNConv(8, 8), nn.Linear(8, 3)

    def forward(self, batch):
        x = functional.dropout(self.first(batch.x, batch.edge_index).relu(), 0.3)
        x = self.second(x, batch.edge_index)
        return self.last(graph_layers.global_mean_pool(x, batch.batch))


def graph_classifier():
    every = [
        graphs.Data(torch.randn(n, 6), torch.randint(n, (2, 3 * n)), y=torch.randint(3, (1,)))
        for n in torch.randint(13, 20, (12,)).tolist()
    ]

    def losses(model, ids, step):
        batch = graphs.Batch.from_data_list([every[at] for at in ids])
        with rt.samples(ids, step=step, rows=[batch.batch, batch.batch[batch.edge_index[0]]]):
            return functional.cross_entropy(model(batch), batch.y, reduction="none"), None

    return GraphClassifier(), losses


MODELS = language_model, vision_transformer, conv_net, graph_classifier


def built(builder):
    with rt.reproducible():
        torch.manual_seed(0)
        return builder()


def train(model, losses, optimiser, parts, steps, group=None):
    """Return the hash of the weights, the buffers and the losses."""
    history = []
    with rt.reproducible():
        for step in steps:
            with rt.global_batch(model, group) as batch:
                for ids in parts:
                    batch.backward(*losses(model, ids, step))
            optimiser.step()
            history.append(batch.loss)
    return rt.fingerprint([getattr(model, "module", model), history[-1]])


def trained(builder, parts, wrap=lambda model: model, **options):
    model, losses = built(builder)
    optimiser = torch.optim.AdamW(model.parameters(), 0.01)
    return train(wrap(model), losses, optimiser, parts, range(2), **options)


def gradients(model, losses, parts):
    with rt.reproducible(), rt.global_batch(model) as batch:
        for ids in parts:
            batch.backward(*losses(model, ids, 0))
    return {"loss": batch.loss} | {name: x.grad for name, x in model.named_parameters()}


def accumulated(model, losses, parts):
    """The same by plain accumulation in the mode, where the ops' own gradients are used."""
    model.zero_grad()
    with rt.reproducible():
        found = [losses(model, ids, 0) for ids in parts]
        count = sum(x.numel() if n is None else int(n) for x, n in found)
        for x, _ in found:
            x.sum().backward()
    named = model.named_parameters()
    return {name: None if x.grad is None else x.grad / count for name, x in named}


def differing(a, b):
    return [name for name in b if rt.fingerprint(a[name]) != rt.fingerprint(b[name])]


def assert_any_split_agrees(model, losses, splits=SPLITS, tolerance=1e-4, control=SPLITS[1]):
    wanted = gradients(model, losses, WHOLE)
    for parts in splits:
        assert differing(gradients(model, losses, parts), wanted) == []
    usual = accumulated(model, losses, WHOLE)
    scale = max(float(x.to_dense().abs().max()) for x in usual.values() if x is not None)
    for name, grad in usual.items():
        assert (grad is None) == (wanted[name] is None), name
        if grad is not None:
            assert (grad.layout, grad.dtype) == (wanted[name].layout, wanted[name].dtype)
            error = (grad.to_dense() - wanted[name].to_dense()).abs().max()
            assert error <= tolerance * (grad.to_dense().abs().max() + scale / 100), name
    if not any(x is not None and x.is_sparse for x in usual.values()):  # those are only listed
        assert differing(accumulated(model, losses, control), usual)
