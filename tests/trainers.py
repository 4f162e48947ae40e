"""Other projects' trainers and models, unmodified and on their defaults. Each returns weights."""

import contextlib
import io
import json
import logging
import tempfile
import warnings
from unittest import mock

import lightning
import peft
import torch
import transformers
from torch import nn
from torch.nn import functional

import reprosum.torch as rt
from tests import models

with warnings.catch_warnings(action="ignore"):
    from torch_geometric.nn.models import dimenet


def tiny_gpt():
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": 200}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, eos_token_id=0, bos_token_id=0)
    )


def _by_trainer(model):
    texts = [
        {"input_ids": x, "labels": x} for x in torch.randint(model.config.vocab_size, (16, 12))
    ]
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(folder), train_dataset=texts
        )
        trainer.train()
    assert trainer.optimizer.defaults["fused"]
    return model


def lora_and_an_added_token():
    model = tiny_gpt()
    model.resize_token_embeddings(201)
    return _by_trainer(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")))


class _Policy(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(20, 40), nn.Tanh(), nn.Dropout(), nn.Linear(40, 3))
        nn.init.orthogonal_(self.layers[0].weight)

    def training_step(self, batch):
        (x, y), share = batch, torch.distributions.Beta(0.4, 0.4).sample()
        loss = functional.mse_loss(self.layers(x.lerp(x.flip(0), share)), y.lerp(y.flip(0), share))
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def by_lightning():
    model, data = _Policy(), torch.utils.data.TensorDataset(torch.randn(24, 20), torch.randn(24, 3))
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(max_epochs=2, default_root_dir=folder)
        trainer.fit(model, torch.utils.data.DataLoader(data, 8, shuffle=True))
    return model


def _stepped(model, loss):
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        models.step(model, loss, optimiser)
    return model


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(d_model=16, **sizes)
    )
    sound, labels = torch.randn(16_000).numpy(), torch.randint(100, (1, 5))
    features = transformers.WhisperFeatureExtractor()(
        sound, sampling_rate=16_000, return_tensors="pt"
    )
    return features["input_features"], _stepped(
        model, lambda: model(**features, labels=labels).loss
    )


def _radius_graph(positions, r, **_):
    return (torch.cdist(positions, positions) < r).fill_diagonal_(False).nonzero().T


def _triplets(edges, num_nodes):
    j, i = edges
    later, earlier = ((j[:, None] == i) & (i[:, None] != j)).nonzero().T
    return i, j, i[later], j[later], j[earlier], earlier, later


def dimenet_plus_plus():
    """Its two searches for neighbours are compiled extensions, so plain ones stand in."""
    model = dimenet.DimeNetPlusPlus(16, 1, 1, 8, 4, 16, num_spherical=3, num_radial=4)
    atoms, positions = torch.randint(9, (7,)), torch.randn(7, 3)
    with mock.patch.multiple(dimenet, radius_graph=_radius_graph, triplets=_triplets):
        return _stepped(model, lambda: (model(atoms, positions) - 1).square().sum())


def graph_unet():
    model, x = models.graph_models.GraphUNet(8, 16, 3, depth=2), torch.randn(40, 8)
    edges, labels = torch.randint(40, (2, 200)), torch.randint(3, (40,))
    return _stepped(model, lambda: functional.cross_entropy(model(x, edges), labels))


RUNS = {
    "Trainer": lambda: _by_trainer(tiny_gpt()),
    "Trainer with LoRA": lora_and_an_added_token,
    "Lightning": by_lightning,
    "Whisper": whisper,
    "DimeNet++": dimenet_plus_plus,
    "GraphUNet": graph_unet,
}


def print_hashes():
    logging.disable()
    found = {name: [] for name in RUNS}
    for name, run in RUNS.items():
        for block in rt.reproducible, contextlib.nullcontext:
            with block(), contextlib.redirect_stdout(io.StringIO()):
                torch.manual_seed(0)
                found[name].append(rt.fingerprint(run()))
    print(json.dumps(found))
