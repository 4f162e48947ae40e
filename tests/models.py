"""Unmodified models with random weights, and their data. Each builder returns (model, loss)."""

import contextlib
import json
import warnings

import torch
from torch import nn
from torch.nn import functional

import reprosum.torch as rt

with warnings.catch_warnings(action="ignore"):
    from torch_geometric.nn import models as graph_models
    from transformers import BertConfig, BertForSequenceClassification


def graph(kind="GCN", nodes=60, edges=500, features=12, **options):
    model = getattr(graph_models, kind)(
        features, features, 2, dropout=options.pop("dropout", 0.2), **options
    )
    x, labels = torch.randn(nodes, features), torch.randint(features, (nodes,))
    given = torch.randint(nodes, (2, edges))
    return model, lambda order=slice(None): functional.cross_entropy(
        model(x, given[:, order]), labels
    )


def bert_model(width=32, layers=2, vocabulary=100):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
    return BertForSequenceClassification(
        BertConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes)
    )


def bert_batch(size, length, vocabulary=100):
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (size, 1))
    tokens = torch.randint(vocabulary, (size, length))
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": torch.randint(2, (size,))}


def bert(size=4, length=12, **options):
    model, batch = bert_model(**options), bert_batch(size, length)
    return model, lambda: model(**batch).loss


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(8),
        nn.SiLU(),
        nn.MaxPool2d(2),
        nn.Dropout2d(0.2),
        nn.Conv2d(8, 8, 3, stride=2, groups=2),
        nn.Upsample(size=12, mode="bilinear"),
        nn.Conv2d(8, 5, 1),
    )
    x, labels = torch.randn(4, 3, 12, 12), torch.randint(5, (4, 12, 12))
    return model, lambda: functional.cross_entropy(model(x), labels)


MODELS = {
    "GCN": graph,
    "GAT": lambda: graph("GAT", heads=2),
    "BERT": bert,
    "conv net": convolutional,
}
OPTIMISERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.05, 0.9, weight_decay=0.01),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.01),
}


def step(model, loss, optimiser):
    optimiser.zero_grad()
    loss().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()


def trained_hashes(is_reproducible):
    found = {}
    for name, build in MODELS.items():
        for method, make_optimiser in OPTIMISERS.items():
            with rt.reproducible() if is_reproducible else contextlib.nullcontext():
                torch.manual_seed(0)
                model, loss = build()
                optimiser = make_optimiser(model.parameters())
                for _ in range(5):
                    step(model, loss, optimiser)
            found[f"{name}, {method}"] = rt.fingerprint(model)[:16]
    return found


def print_hashes():
    print(json.dumps([trained_hashes(True), trained_hashes(False)]))
