"""Unmodified models: any order of edges, any number of threads, any CPU."""

import contextlib
import json

import pytest
import torch
from torch import nn

import reprosum as rs
import reprosum.torch as rt
from tests import models
from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.slow

# They hold for the versions of torch, PyG and transformers in requirements-dev.txt.
STORED = json.loads((ROOT / "tests" / "stored" / "training.json").read_text())
OTHER_CPUS = [
    {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "OMP_NUM_THREADS": "1"},
    {
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_CBWR": "COMPATIBLE",
        "OPENBLAS_CORETYPE": "Nehalem",
        "NUMBA_CPU_NAME": "generic",
    },
]


@pytest.fixture
def set_threads(eager_threads):
    before = torch.get_num_threads()
    yield lambda count: (torch.set_num_threads(count), rs.set_num_threads(count))
    torch.set_num_threads(before)


def gradients(model, loss):
    value = loss()
    return rt.fingerprint([value, torch.autograd.grad(value, list(model.parameters()))])


@pytest.mark.parametrize("kind", ["GCN", "GraphSAGE", "GIN"])
def test_any_order_of_edges_and_any_thread_count(kind, set_threads):
    torch.manual_seed(0)
    (model, loss), distinct = models.graph(kind, dropout=0.0), []
    for block in rt.reproducible, contextlib.nullcontext:
        found = set()
        for threads in 1, 2, 3:
            set_threads(threads)
            order = torch.randperm(500)
            with block():
                found.add(gradients(model, lambda order=order: loss(order)))
        distinct.append(len(found))
    assert distinct == [1, 3]


def test_resampling_padding_pooling_and_bags_at_any_thread_count(set_threads):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.EmbeddingBag(50, 3 * 8 * 8),
        nn.Unflatten(1, (3, 8, 8)),
        nn.Upsample(scale_factor=2.5, mode="bilinear"),
        nn.ReflectionPad2d(2),
        nn.Conv2d(3, 16, 3),
        nn.MaxPool2d(3, 2),
        nn.AdaptiveAvgPool2d(7),
        nn.Flatten(),
        nn.Linear(16 * 49, 9),
    )
    x, distinct = torch.randint(50, (200, 9)), []
    for block in rt.reproducible, contextlib.nullcontext:
        found = set()
        for threads in 1, 2, 3:
            set_threads(threads)
            with block():
                found.add(gradients(model, lambda: model(x).square().mean()))
        distinct.append(len(found))
    assert distinct[0] == 1 < distinct[1]


def test_training_gives_the_stored_hashes():
    assert models.trained_hashes(True) == STORED


@pytest.mark.parametrize("settings", OTHER_CPUS, ids=lambda each: each["ATEN_CPU_CAPABILITY"])
def test_training_on_an_imitation_of_another_cpu(settings):
    output = run_python("from tests import models; models.print_hashes()", **settings)
    ours, theirs = json.loads(output)
    assert ours == STORED
    if settings["ATEN_CPU_CAPABILITY"] == "default":
        assert not set(theirs.values()) & set(models.trained_hashes(False).values())


def test_a_samples_logits_are_the_same_in_any_batch():
    torch.manual_seed(0)
    model, batch = models.bert_model().eval(), models.bert_batch(6, 12)

    def agree():
        alone = [model(**{key: x[i, None] for key, x in batch.items()}).logits for i in range(6)]
        return torch.equal(torch.cat(alone), model(**batch).logits)

    with torch.inference_mode():
        assert not agree()
        with rt.reproducible():
            assert agree()
