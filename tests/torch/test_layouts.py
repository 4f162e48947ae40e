"""A small Llama under DDP, FSDP2 and tensor parallelism, in real processes."""

import contextlib
import datetime
import functools
import itertools
import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import reprosum.torch as rt
from examples import layouts
from reprosum.torch._exact.pending import Budget
from tests import batches
from tests.helpers import ROOT, run_script
from tests.launcher import launch, torchrun
from tests.torch.test_batch_uses import GROUPED, USES

pytestmark = pytest.mark.slow

LAYOUTS = {2: ["ddp", "fsdp", "tp", "sp"], 3: ["ddp", "fsdp"], 4: ["tp", "sp", "fsdp+tp"]}
SHARDED_USES = "weight norm", "transformed and ragged", "LSTM", "checkpoint, reentrant=False"


def started(layout):
    torch.manual_seed(0)
    texts = torch.randint(layouts.VOCABULARY, (3 * layouts.BATCH, layouts.LENGTH + 1))
    model, *place = layouts.laid_out(layouts.llama(), layout)
    return model, torch.optim.AdamW(model.parameters(), 0.01), texts, place


@rt.reproducible()
def trained(layout, part_size=layouts.BATCH, saves=False, resumes=False):
    model, optimiser, texts, place = started(layout)
    if resumes:
        state = dict(zip(("model", "optimiser"), get_state_dict(model, optimiser), strict=True))
        checkpoint.load(state, checkpoint_id=os.environ["CHECKPOINT"])
        states = {"model_state_dict": state["model"], "optim_state_dict": state["optimiser"]}
        set_state_dict(model, optimiser, **states)
    layouts.train(model, optimiser, texts, range(resumes, 1 if saves else 3), *place, part_size)
    if saves:
        state = dict(zip(("model", "optimiser"), get_state_dict(model, optimiser), strict=True))
        checkpoint.save(state, checkpoint_id=os.environ["CHECKPOINT"])
    return rt.fingerprint(model)


def without_a_batch(layout, block=rt.reproducible):
    """Use loss.backward(). Ranks that share out the samples then round their own gradients."""
    with rt.reproducible():
        model, optimiser, texts, (rank, ranks) = started(layout)
    with block():
        for step in range(2):
            torch.manual_seed(step)
            layouts.losses(model, texts[:6][rank::ranks]).mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimiser.step()
            optimiser.zero_grad()
    return rt.fingerprint(model)


def gemma():
    config = batches.transformers.AutoConfig.for_model("gemma", **GROUPED)
    model, texts = batches.transformers.AutoModelForCausalLM.from_config(config), batches.texts(60)
    return model, lambda *given: batches.next_token_losses(texts, *given)


def use(name):
    model, x = USES[name](), torch.randn(12, 4, 6)

    def losses(model, ids, step):
        with rt.samples(ids, step=step):
            return model(x[ids]).sin(), None

    return nn.Sequential(model), losses


def by_fsdp(builder, parts, mesh=None, **options):
    def wrap(model):
        for module in *getattr(getattr(model, "model", None), "layers", ()), model:
            fully_shard(module, mesh=mesh, reshard_after_forward=True, **options)
        return model

    model, losses = batches.built(builder)
    model = model if mesh is None else wrap(model)
    return batches.train(
        model, losses, torch.optim.AdamW(model.parameters(), 0.01), parts, range(2)
    )


def uneven_mlp():
    layers = nn.Linear(5, 13), nn.GELU(), nn.Dropout(), nn.Linear(13, 5)
    return nn.Sequential(nn.Embedding(7, 5), *layers), batches.classifying(torch.arange(12) % 7)


def by_columns_and_rows(mesh=None):
    model, losses = batches.built(uneven_mlp)
    if mesh is not None:
        plan = {"0": ColwiseParallel(output_layouts=Replicate())}
        parallelize_module(model, mesh, plan | {"1": ColwiseParallel(), "4": RowwiseParallel()})
    optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    return batches.train(model, losses, optimiser, batches.SPLITS[0], range(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm, self.last = nn.Embedding(50, 6), nn.LayerNorm(6), nn.RMSNorm(6)
        self.up, self.down, self.head = nn.Linear(6, 11), nn.Linear(11, 6), nn.Linear(6, 5)

    def forward(self, tokens):
        x = self.words(tokens)
        x = x + nn.functional.dropout(self.down(self.up(self.norm(x)).relu()))
        return self.head(self.last(x)).mean(1)


OPTIMISERS = {
    "foreach": lambda x: torch.optim.AdamW(x, foreach=True, amsgrad=True),
    "fused": lambda x: torch.optim.Adam(x, fused=True),
    "RMSprop": lambda x: torch.optim.RMSprop(x, momentum=0.5),
    "Adafactor": torch.optim.Adafactor,
}


@rt.reproducible()
def by_sequences(optimiser, mesh=None):
    """The residual stream is cut by position, unevenly, and the weights are drawn once sharded."""
    model, losses = batches.built(
        lambda: (Block(), batches.classifying(torch.randint(50, (12, 7))))
    )
    parts = batches.WHOLE
    if mesh is not None:
        by_position = {"output_layouts": Shard(1)}
        plan = {
            "words": RowwiseParallel(input_layouts=Replicate(), **by_position),
            **{name: SequenceParallel() for name in ("norm", "last")},
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(**by_position),
            "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }
        parallelize_module(model, mesh["tensor"], plan)
        if mesh["data"].size() > 1:
            fully_shard(model, mesh=mesh["data"])
        parts = [batches.IDS[mesh.get_local_rank("data") :: mesh["data"].size()]]
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.trunc_normal_(parameter)
    return batches.train(model, losses, OPTIMISERS[optimiser](model.parameters()), parts, range(2))


def other_models(rank, mesh=None):
    parts = (
        [[], [batches.IDS[8:]], [[0], [3, 1, 2], batches.IDS[4:8]]][rank] if mesh else batches.WHOLE
    )
    builders = {name: lambda name=name: use(name) for name in SHARDED_USES} | {"gemma": gemma}
    found = {name: by_fsdp(builder, parts, mesh) for name, builder in builders.items()}
    return found | {"uneven": by_columns_and_rows(mesh)}


def on_each_rank():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ranks > 2:  # these models are too small to need sharing out between parts
        turns = itertools.cycle([True, False, True])
        Budget.is_exceeded = lambda _: next(turns)
    found = {layout: trained(layout) for layout in LAYOUTS[ranks]}
    found["in parts"] = trained(LAYOUTS[ranks][-1 if ranks > 2 else 1], 1)
    if ranks == 2:
        trained("fsdp", saves=True)
    else:
        found["resumed"] = trained(LAYOUTS[ranks][-1], resumes=True)
    results = {"llama": found}
    usual = [each for each in LAYOUTS[ranks] if each in ("ddp", "fsdp", "tp")]
    results["torch"] = [
        without_a_batch(each, contextlib.nullcontext) for each in usual if each != "tp"
    ]
    results["no batch"] = {each: without_a_batch(each) for each in usual}
    if ranks == 3:
        results["others"] = other_models(rank, init_device_mesh("cpu", (3,)))
    if ranks == 4:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
        results["hybrid"] = by_fsdp(gemma, [batches.IDS[rank::4]], mesh)
    if ranks > 2:
        shape = (1, 3) if ranks == 3 else (2, 2)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        results["sequences"] = {name: by_sequences(name, mesh) for name in OPTIMISERS}
    policy, mesh = MixedPrecisionPolicy(torch.bfloat16), init_device_mesh("cpu", (ranks,))
    results["bfloat16"] = by_fsdp(gemma, [batches.IDS[rank::ranks]], mesh, mp_policy=policy)
    return results


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """Give a function from the number of ranks to each one's results."""

    @functools.cache
    def on(ranks):
        if ranks > 2:
            on(2)  # which saves the checkpoint
        return launch("tests.torch.test_layouts:on_each_rank", ranks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHECKPOINT", str(tmp_path_factory.mktemp("checkpoint")))
        yield on


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_each_layout_and_each_resumed_run_ends_on_the_hash_of_one_process(found, ranks):
    wanted = trained("plain")
    for each in found(ranks):
        assert len(each["llama"]) > len(LAYOUTS[ranks])
        assert each["llama"] == dict.fromkeys(each["llama"], wanted)
        assert each["bfloat16"] == found(2)[0]["bfloat16"]


def test_plain_torch_gives_several_hashes(found):
    assert len({*found(2)[0]["torch"], without_a_batch("plain", contextlib.nullcontext)}) > 1


@pytest.mark.parametrize("ranks", [2, 4])
def test_tensor_parallelism_needs_no_global_batch(found, ranks):
    assert found(ranks)[0]["no batch"]["tp"] == without_a_batch("plain")


@pytest.mark.parametrize("ranks", [2, 3])
def test_without_a_global_batch_fsdp_takes_ddps_exact_mean(found, ranks):
    assert found(ranks)[0]["no batch"]["fsdp"] == found(ranks)[0]["no batch"]["ddp"]


def test_other_models_with_idle_ranks_and_uneven_shards(found):
    wanted = other_models(0)
    assert [each["others"] for each in found(3)] == [wanted] * 3
    assert {each["hybrid"] for each in found(4)} == {wanted["gemma"]}


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_sequence_parallelism_with_each_kind_of_optimiser(found, optimiser):
    hashes = {each["sequences"][optimiser] for ranks in (3, 4) for each in found(ranks)}
    assert hashes == {by_sequences(optimiser)}


def test_the_example_prints_one_hash():
    alone = run_script("examples/layouts.py", "plain", PYTHONPATH=str(ROOT))
    assert alone.startswith("weights")
    assert torchrun(2, "examples/layouts.py", "tp").splitlines()[-1] == alone


def _fails(layout, point):
    """Rank 1 raises before or after its part, or dies. Return the error, if no gradient was set."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=10))
    mesh, model = (
        DeviceMesh.from_group(group, "cpu"),
        nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)),
    )
    if layout == "tp":
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    else:
        fully_shard(model, mesh=mesh)
    try:
        with rt.reproducible(), rt.global_batch(model, group) as batch:
            if dist.get_rank() and point == "dies":
                os._exit(0)
            assert not (dist.get_rank() and point == "before"), "on purpose"
            batch.backward(model(torch.ones(3, 4)))
            assert not dist.get_rank(), "on purpose"
    except (AssertionError, RuntimeError) as error:
        return all(x.grad is None for x in model.parameters()) and str(error)
    return None


def failing():
    by_columns_and_rows(init_device_mesh("cpu", (2,)))  # so that no timeout waits for a compiler
    cases = [(layout, point) for point in ("after", "before") for layout in ("fsdp", "tp")]
    errors = [_fails(*case) for case in (*cases, ("fsdp", "dies"))]
    Path(os.environ["ERRORS"]).write_text(json.dumps(errors))
    os._exit(0)


def test_when_a_rank_raises_or_dies_the_other_raises_and_has_no_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("ERRORS", str(tmp_path / "errors"))
    with pytest.raises(FileNotFoundError):  # neither rank returns
        launch("tests.torch.test_layouts:failing", 2)
    *told, timed_out, orphaned = json.loads((tmp_path / "errors").read_text())
    assert all("rank 1 failed" in each and "on purpose" in each for each in told)
    assert "Timed out" in timed_out and orphaned
