"""Loader and backward_jointly."""

# ruff: noqa: NPY002
import functools
import random
import tempfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset

import reprosum.torch as rt
from reprosum._traces import diff
from tests import runs
from tests.launcher import launch
from tests.runs import MODELS, Contrastive, Experts, Noisy


def read(steps=(0, 7), **options):
    loader = rt.Loader(Noisy(), 5, **options)
    return [[row.tolist() for part in step for row in part] for step in loader.steps(*steps)]


@pytest.mark.parametrize("options", [{"part_size": 1}, {"part_size": 2, "num_workers": 2}])
def test_the_samples_and_their_noise_follow_the_step_alone(options):
    wanted = read()
    random.random(), np.random.random(), torch.rand(1)
    assert read(**options) == wanted
    assert read((4, 7), **options) == wanted[4:]
    assert read(seed=1) != wanted


def test_torchs_own_loader_follows_its_workers():
    def by_torch(workers):
        torch.manual_seed(0)
        return torch.cat(list(DataLoader(Noisy(), 5, num_workers=workers)))

    assert not torch.equal(by_torch(1), by_torch(2))


def test_each_epoch_has_each_sample_once_with_new_noise():
    steps = read((0, 6))
    first, second = ([row for step in x for row in step] for x in (steps[:3], steps[3:]))
    assert [len(step) for step in steps] == [5, 5, 3] * 2
    assert [x[0] for x in sorted(first)] == [x[0] for x in sorted(second)] == list(range(13))
    assert [x[0] for x in first] != [x[0] for x in second]
    assert len({x for row in first + second for x in row[1:]}) == 26 * 3


def test_the_order_is_a_fixed_recipe():
    assert [step.ids for step in rt.Loader(range(9), 9, seed=3).steps(0, 2)] == [
        [3, 7, 5, 1, 6, 8, 4, 0, 2],
        [3, 2, 5, 6, 1, 0, 7, 4, 8],
    ]


def test_iterating_gives_one_epoch_after_another():
    loader = rt.Loader(range(7), 3, drop_last=True, shuffle=False)
    seen = [(step.number, step.epoch, step.ids) for _ in "ab" for step in loader]
    assert len(loader) == 2
    assert seen == [(0, 0, [0, 1, 2]), (1, 0, [3, 4, 5]), (2, 1, [0, 1, 2]), (3, 1, [3, 4, 5])]


def test_resuming_reads_nothing_that_it_skips():
    (step,) = rt.Loader(data := Noisy(1000), 4).steps(10**9 + 7, 10**9 + 8)
    assert data.read == step.ids


@pytest.mark.parametrize("workers", [0, 1])
def test_the_callers_generators_are_left_as_they_were(workers):
    def draws(work):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        work()
        return random.random(), np.random.random(), torch.rand(()).item()

    assert draws(lambda: read(num_workers=workers)) == draws(lambda: None)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize(
    ("dataset", "size", "options", "error", "text"),
    [
        (Stream(), 2, {}, TypeError, "must have len"),
        (range(3), 0, {}, ValueError, "batch_size is 0"),
        (range(3), 2.0, {}, TypeError, "batch_size"),
        (range(3), 2, {"part_size": -1}, ValueError, "part_size is -1"),
        (range(3), 4, {"drop_last": True}, ValueError, "3 samples, which make no batch of 4"),
        ([], 4, {}, ValueError, "0 samples"),
        (range(3), 2, {"sampler": [0]}, TypeError, "takes no sampler"),
        (range(3), 2, {"workers": 1}, TypeError, "workers"),
    ],
)
def test_bad_arguments(dataset, size, options, error, text):
    with pytest.raises(error, match=text):
        rt.Loader(dataset, size, **options)


def test_a_dataset_with_a_generator_of_its_own_is_refused():
    class Own(Noisy):
        generator = np.random.default_rng(0)

        def __getitem__(self, at):
            return self.generator.random()

    with pytest.raises(RuntimeError, match="generator"):
        next(iter(rt.Loader(Own(), 2)))


@functools.cache
def on_one_process(kind):
    return runs.trained(kind)


@pytest.mark.parametrize("kind", MODELS)
def test_any_part_size_trains_to_one_hash(kind):
    assert runs.trained(kind, part_size=1) == on_one_process(kind)
    model = runs.built(kind)
    optimiser = torch.optim.AdamW(model.parameters(), 0.01)
    runs.train(model, optimiser, (0, 1), part_size=4)
    assert runs.train(model, optimiser, (1, 3), part_size=5) == on_one_process(kind)


def joint_gradients(model, encode=None, losses=None, count=None, **options):
    (step,) = rt.Loader(model.data, 6, **options).steps(0, 1)
    with rt.reproducible(), rt.global_batch(model) as batch:
        batch.backward_jointly(step, encode or model, losses or model.losses, count)
    return [batch.loss, *(x.grad for x in model.parameters())]


@pytest.mark.parametrize("kind", [Contrastive, Experts])
def test_joint_gradients_are_torchs_on_the_whole_batch(kind):
    model = runs.built(kind).eval()
    got = joint_gradients(model, part_size=2)
    (step,) = rt.Loader(model.data, 6).steps(0, 1)
    (whole,) = step
    loss = model.losses(*model(whole)).mean()
    torch.testing.assert_close(got, [loss, *torch.autograd.grad(loss, list(model.parameters()))])
    doubled = joint_gradients(model, count=3, part_size=4)
    assert rt.fingerprint(doubled) == rt.fingerprint([2 * x for x in got])


def test_only_one_part_has_a_graph_at_a_time():
    model, held, peaks = runs.built(Contrastive), [0], []

    class Saved:
        def __init__(self, x):
            self.x, held[0] = x.detach(), held[0] + 1
            peaks.append(held[0])

        def __del__(self):
            held[0] -= 1

    def encode(part):
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.x):
            return model(part)

    joint_gradients(model, encode)
    for_one_part, peaks[:] = max(peaks), []
    joint_gradients(model, encode, part_size=1)
    assert max(peaks) <= for_one_part


def test_the_error_for_samples_that_meet_points_here():
    model = runs.built(Contrastive)
    with (
        pytest.raises(RuntimeError, match="backward_jointly"),
        rt.reproducible(),
        rt.global_batch(model) as batch,
    ):
        for part in next(iter(rt.Loader(model.data, 6))):
            batch.backward(model.losses(*model(part)))


def test_a_bad_encoder_is_named_and_leaves_the_gradients():
    model, calls = runs.built(Contrastive), iter(range(100))
    faults = {
        "one row for each": lambda part: model(part)[0].T,
        "must give dense tensors": lambda part: {"rows": model(part)},
        "pad to a fixed length": lambda part: [x[:, : len(x)] for x in model(part)],
        "other rows when it was run again": lambda part: [x + next(calls) for x in model(part)],
        "not its encode": lambda part: [(x := model(part))[0], x[1] - x[1].mean(0)],
    }
    for text, encode in faults.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=text):
            joint_gradients(model, encode, part_size=5 if "row " in text else 4)
        assert all(x.grad is None for x in model.parameters())
    with pytest.raises(RuntimeError, match="whole batch at once"):
        joint_gradients(runs.built(with_batch_norm), part_size=4)


def with_batch_norm():
    return Contrastive(nn.BatchNorm1d)


def shard(model):
    for each in model.images, model:
        fully_shard(each, ignored_params={model.log_scale})


def traced(path, kind, *prepare, **options):
    with rt.trace(path, every="step"):
        return runs.trained(kind, *prepare, **options)


def on_three_ranks():
    pair, rank = dist.new_group([0, 1]), dist.get_rank()
    found = [(x, runs.trained(x, part_size=1 + rank)) for x in MODELS]
    found += [(x, runs.trained(x, group=pair)) for x in (MODELS if rank < 2 else ())]
    found += [(with_batch_norm, runs.trained(with_batch_norm, steps=(0, 2)))]
    with tempfile.NamedTemporaryFile() as file:
        found += [(Contrastive, traced(file.name, Contrastive, shard, part_size=1))]
        return found, read(), file.read()


@pytest.mark.slow
def test_any_ranks_train_to_the_hash_and_the_trace_of_one_process(tmp_path):
    ranks = launch("tests.torch.test_loader:on_three_ranks", 3)
    wanted = {x: on_one_process(x) for x in MODELS}
    wanted[with_batch_norm] = runs.trained(with_batch_norm, steps=(0, 2))
    traced(tmp_path / "one", Contrastive)
    for found, _, trace in ranks:
        assert found == [(kind, wanted[kind]) for kind, _ in found]
        (tmp_path / "sharded").write_bytes(trace)
        assert diff.compare(str(tmp_path / "one"), str(tmp_path / "sharded"))[0] == diff.EQUAL
    shares = zip(*(each[1] for each in ranks), strict=True)
    assert [a + b + c for a, b, c in shares] == read()
