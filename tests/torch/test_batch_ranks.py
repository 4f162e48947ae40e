"""global_batch across processes."""

import contextlib
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import reprosum.torch as rt
from tests import batches
from tests.batches import IDS
from tests.launcher import launch
from tests.torch.test_batch_uses import USES

pytestmark = pytest.mark.slow

SEVERAL_PARTS = {
    "two ranks": [[IDS[:5]], [IDS[5:6], IDS[6:]]],
    "three ranks": [[[7, 2], [11]], [[9, 4, 1, 10, 3]], [[0], [8, 6, 5]]],
    "one idle": [[], [IDS[8:]], [IDS[:3], IDS[3:8]]],
}
ONE_PART = {
    "two ranks": [[IDS[:5]], [IDS[5:]]],
    "three ranks": [[IDS[:1]], [IDS[7:]], [IDS[1:7]]],
    "one idle": [[], [IDS[8:]], [IDS[:8]]],
}
TRANSFORMS = "transformed and ragged", "queries", "weight norm", "sparse Embedding", "float64"


def use_gradients(name, parts):
    torch.manual_seed(1)
    model, x = USES[name](), torch.randn(12, 4, 6)
    return rt.fingerprint(
        batches.gradients(model, lambda f, ids, _: (f(x[ids]).sin(), None), parts)
    )


def resumed(first, second, group=None):
    """Train two steps with the first parts, save, load, and train two with the second."""
    saved = io.BytesIO()
    model, losses = batches.built(batches.language_model)
    optimiser = torch.optim.AdamW(model.parameters(), 0.01)
    batches.train(model, losses, optimiser, first, range(2))
    if second is None:
        return None
    if group is not None:
        torch.save([model.state_dict(), optimiser.state_dict()], saved)
        model = batches.built(batches.language_model)[0]
        optimiser = torch.optim.AdamW(model.parameters(), 0.01)
        for each, state in zip(
            (model, optimiser), torch.load(io.BytesIO(saved.getvalue())), strict=True
        ):
            each.load_state_dict(state)
    return batches.train(model, losses, optimiser, second, range(2, 4), group)


def failures(rank):
    def outcome(body, model=None):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) if model is None else model
        model[0].weight.grad = before = torch.ones_like(model[0].weight)
        try:
            with rt.reproducible(), rt.global_batch(model) as batch:
                body(batch, model, torch.randn(3, 2))
        except Exception as error:
            return f"{type(error).__name__}: {error}", model[0].weight.grad is before
        return "", False

    def plain_on_one(batch, model, x):
        return batch.backward(model[0](x)) if rank else model[0](x).sum().backward()

    return {
        "ZeroDivisionError": outcome(lambda b, f, x: b.backward(f[0](x) * (1 / rank))),
        "division by zero": outcome(lambda b, f, x: b.backward(f(x * (1 / rank)))),
        "whole batch at once": outcome(
            lambda b, f, x: [b.backward(f(x)) for _ in range(1 + (rank == 1))]
        ),
        "is at": outcome(lambda b, f, x: b.backward(f(x) if rank else f[0](x))),
        "use only one": outcome(plain_on_one),
        "rank 0 has 2 parameters": outcome(lambda *_: None, nn.Sequential(nn.Linear(2, 2 + rank))),
    }


def on_three_ranks():
    rank, pair, found = dist.get_rank(), dist.new_group([0, 1]), {}
    for builder in *batches.MODELS, batches.with_batch_norm:
        layouts = ONE_PART if builder is batches.with_batch_norm else SEVERAL_PARTS
        for name, parts in layouts.items():
            group = pair if len(parts) == 2 else None
            if rank < len(parts):
                found[builder.__name__, name] = batches.trained(builder, parts[rank], group=group)
        parts = layouts["one idle"][rank]
        found[builder.__name__, "DDP"] = batches.trained(builder, parts, DistributedDataParallel)
    convert = nn.SyncBatchNorm.convert_sync_batchnorm
    found["with_batch_norm", "sync"] = batches.trained(batches.with_batch_norm, parts, convert)
    uses = {name: use_gradients(name, SEVERAL_PARTS["one idle"][rank]) for name in TRANSFORMS}
    later = [*SEVERAL_PARTS["two ranks"], None][rank]
    return found, uses, resumed(SEVERAL_PARTS["three ranks"][rank], later, pair), failures(rank)


@pytest.fixture(scope="module")
def ranks():
    return launch("tests.torch.test_batch_ranks:on_three_ranks", 3)


@pytest.mark.parametrize("builder", [*batches.MODELS, batches.with_batch_norm])
def test_any_ranks_train_to_the_hash_of_one_process(ranks, builder):
    hashes = [
        x for found, *_ in ranks for (name, _), x in found.items() if name == builder.__name__
    ]
    assert len(hashes) >= 11
    assert set(hashes) == {batches.trained(builder, batches.WHOLE)}


def test_batch_norm_agrees_with_the_ops_own_gradients_and_differs_part_by_part():
    model, losses = batches.built(batches.with_batch_norm)
    batches.assert_any_split_agrees(model, losses, splits=[], control=batches.SPLITS[0])


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformed_parameters_meet_across_ranks(ranks, name):
    assert {each[1][name] for each in ranks} == {use_gradients(name, batches.WHOLE)}


def test_a_run_stopped_on_three_ranks_resumes_on_two(ranks):
    assert [each[2] for each in ranks[:2]] == [resumed(batches.WHOLE, batches.WHOLE)] * 2


def test_a_failure_reaches_every_rank_and_leaves_the_gradients(ranks):
    for *_, found in ranks:
        for text, (message, is_untouched) in found.items():
            assert text in message and is_untouched


def test_the_block_needs_the_mode():
    with pytest.raises(RuntimeError, match="needs the mode"), contextlib.ExitStack() as stack:
        stack.enter_context(rt.global_batch(nn.Linear(2, 2)))
