"""all_reduce, ddp_hook and GradAccumulator, in four real gloo processes and groups of them."""

import contextlib
import functools
import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import reprosum.torch as rt
from reprosum.torch import _gradients
from tests import models, oracle
from tests.helpers import array, assert_same_bits, hard, tensor
from tests.launcher import launch

pytestmark = pytest.mark.slow

RANKS, STEPS, MICRO_BATCHES = 4, 20, 12
REDUCED = [
    (dtype, kind, shape)
    for dtype in ("f4", oracle.BFLOAT16, "c16")
    for kind, shape in (
        ("cancelling", (5, 7)),
        ("specials", (2,)),
        ("ties", ()),
        ("normal", (0, 3)),
    )
]
ORDERS = [0, 1, 2, 3], [2, 0, 3, 1], [3, 2, 0, 1]


def terms(dtype, kind, shape):
    return hard(np.random.default_rng(0), kind, (RANKS, *shape), dtype)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))


def loss_of(model, step, number):
    batch = torch.randn(5, 8, generator=torch.Generator().manual_seed(100 * step + number))
    return nn.functional.mse_loss(model(batch[:, :6]), batch[:, 6:])


def weights(model):
    return b"".join(array(parameter).tobytes() for parameter in model.parameters())


def average_gradients(model, micro_batches, backward, group, is_exact):
    """Run backward() on this rank's share of the micro-batches, and average over them all."""
    grads = rt.GradAccumulator(model.parameters())
    model.zero_grad()
    for micro_batch in micro_batches[dist.get_rank(group) :: dist.get_world_size(group)]:
        backward(micro_batch)
        if is_exact:
            grads.add()
    if is_exact:
        grads.all_reduce(group)
        grads.finish(divide_by=len(micro_batches))
    for parameter in () if is_exact else model.parameters():
        dist.all_reduce(parameter.grad, group=group)
        parameter.grad /= len(micro_batches)


def train(group, steps, is_exact, checkpoint=None):
    """Return the weights, and a checkpoint."""
    model = network()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    if checkpoint:
        for holder, state in zip(
            (model, optimiser), torch.load(io.BytesIO(checkpoint)), strict=True
        ):
            holder.load_state_dict(state)
    for step in steps:
        losses = [functools.partial(loss_of, model, step, n) for n in range(MICRO_BATCHES)]
        average_gradients(model, losses, lambda loss: loss().backward(), group, is_exact)
        optimiser.step()
    saved = io.BytesIO()
    torch.save([model.state_dict(), optimiser.state_dict()], saved)
    return weights(model), saved.getvalue()


def train_with_ddp(order, is_exact):
    model = nn.parallel.DistributedDataParallel(network())
    if is_exact:
        model.register_comm_hook(None, rt.ddp_hook)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(5):
        optimiser.zero_grad()
        loss_of(model, step, order[dist.get_rank()]).backward()
        optimiser.step()
    return weights(model)


def train_bert(group, is_exact):
    """torch is seeded for each micro-batch, so its dropout does not depend on the rank either."""

    def backward(step, ids):
        if not is_exact:
            torch.manual_seed(8 * step + int(ids[0]))
        with rt.samples(ids, step=step) if is_exact else contextlib.nullcontext():
            model(**{key: x[ids] for key, x in data.items()}).loss.backward()

    with rt.reproducible() if is_exact else contextlib.nullcontext():
        torch.manual_seed(0)
        model, data = models.bert_model(layers=1), models.bert_batch(8, 6)
        optimiser, ids = torch.optim.AdamW(model.parameters()), torch.arange(8).view(4, 2)
        for step in range(2):
            average_gradients(model, ids, functools.partial(backward, step), group, is_exact)
            optimiser.step()
    return rt.fingerprint(model)


def collectives_in_the_mode(rank):
    with rt.reproducible():
        dist.all_reduce(largest := torch.tensor(float(rank)), dist.ReduceOp.MAX)
        return largest.item(), train_with_ddp(ORDERS[0], True) == train_with_ddp(ORDERS[1], True)


def uneven_terms():
    """For each parameter: its gradients, and the ranks that have one. Rank 3 has none."""
    return [
        (terms("f8", "whole range", (9,)), [0, 1, 2]),
        (terms("c8", "specials", (2,)), [0, 2]),
        (np.array([[np.inf, np.inf, 1], [-np.inf, np.inf, 2]], "f4"), [0, 1]),
        (np.zeros((RANKS, 30), "f2"), [1]),
        (terms("f4", "normal", (3,)), []),
    ]


def uneven_gradients(rank):
    _gradients.BUCKET_WORDS = 20
    parameters = [torch.zeros_like(tensor(x[0])).requires_grad_() for x, _ in uneven_terms()]
    grads = rt.GradAccumulator(parameters)
    for parameter, (x, ranks) in zip(parameters, uneven_terms(), strict=True):
        parameter.grad = tensor(x[rank]) if rank in ranks else None
    if rank != 3:
        grads.add()
    grads.all_reduce()
    grads.finish()
    return [parameter.grad for parameter in parameters]


def errors(rank):
    messages, odd = [], rank == 2
    for call in (
        lambda: rt.all_reduce(torch.ones((3, 2) if odd else (2, 3))),
        lambda: rt.all_reduce(torch.ones(2, dtype=torch.int32 if odd else torch.float32)),
        lambda: rt.all_reduce(torch.ones(2), "max" if odd else "sum"),
        lambda: rt.GradAccumulator([torch.ones(2 + odd)]).all_reduce(),
    ):
        with pytest.raises(ValueError) as caught:
            call()
        messages.append(str(caught.value))
    return messages


def on_each_rank():
    rank, found = dist.get_rank(), {}
    groups = {ranks: dist.new_group(list(range(ranks))) for ranks in range(1, RANKS + 1)}
    found["errors"], found["uneven"] = errors(rank), uneven_gradients(rank)
    for number, case in enumerate(REDUCED):
        own = tensor(terms(*case)[rank, ...])
        transposed = own.t().clone(memory_format=torch.contiguous_format).t()
        found[number] = rt.all_reduce(own, "mean"), rt.all_reduce(transposed, group=groups[3])
    found["integers"] = rt.all_reduce(torch.tensor([100, rank], dtype=torch.int8))
    for is_exact in True, False:
        found["ddp", is_exact] = {train_with_ddp(order, is_exact) for order in ORDERS}
        found["BERT", is_exact] = {train_bert(groups[n], is_exact) for n in (1, 2, 4) if rank < n}
        for ranks in range(rank + 1, RANKS + 1):
            found[is_exact, ranks] = train(groups[ranks], range(STEPS), is_exact)[0]
    found["in the mode"] = collectives_in_the_mode(rank)
    if rank < 3:
        checkpoint = train(groups[3], range(STEPS // 2), True)[1]
        if rank < 2:
            found["resumed"] = train(groups[2], range(STEPS // 2, STEPS), True, checkpoint)[0]
    return found


@pytest.fixture(scope="module")
def found():
    return launch("tests.torch.test_distributed:on_each_rank", RANKS)


def test_any_number_of_ranks_trains_to_the_same_weights(found):
    ours = {found[rank][True, ranks] for ranks in range(1, RANKS + 1) for rank in range(ranks)}
    assert ours == {found[0]["resumed"]} != {weights(network())}
    theirs = [found[0][False, ranks] for ranks in range(1, RANKS + 1)]
    assert len(set(theirs)) == RANKS
    np.testing.assert_allclose(*(np.frombuffer(x, "f4") for x in (*ours, theirs[0])), atol=1e-4)


def test_ddp_does_not_mind_which_rank_has_which_shard(found):
    (ours,) = set.union(*(each["ddp", True] for each in found))
    assert len(found[0]["ddp", False]) > 1
    theirs = next(iter(found[0]["ddp", False]))
    np.testing.assert_allclose(np.frombuffer(ours, "f4"), np.frombuffer(theirs, "f4"), atol=1e-5)


def test_all_reduce(found):
    for rank, each in enumerate(found):
        for number, case in enumerate(REDUCED):
            x, (mean, of_three) = terms(*case), each[number]
            assert_same_bits(mean, oracle.reduce(x, 0, mean=True))
            assert_same_bits(of_three, oracle.reduce(x[:3], 0) if rank < 3 else x[3])
        assert each["integers"].tolist() == [-112, 6]


def test_gradients_that_some_or_all_ranks_lack(found):
    for each in found:
        for grad, (x, ranks) in zip(each["uneven"][:-1], uneven_terms()[:-1], strict=True):
            assert_same_bits(grad, oracle.reduce(x[ranks], 0))
        assert each["uneven"][-1] is None


def test_a_mismatch_raises_on_every_rank(found):
    for each in found:
        shape, dtype, op, parameters = each["errors"]
        assert "(2, 3), but rank 2" in shape and "torch.int32" in dtype and "'max'" in op
        assert "but rank 2 has 1 parameters" in parameters


def test_collectives_in_the_mode(found):
    assert {each["in the mode"] for each in found} == {(3, True)}


def test_bert_with_dropout_trains_to_one_hash_on_1_2_and_4_ranks(found):
    assert len(set.union(*(each["BERT", True] for each in found))) == 1
    assert len(found[0]["BERT", False]) == 3
