"""torch's collectives, DTensor's ops and SyncBatchNorm in the mode, on three ranks."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional_collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import functional

import reprosum as rs
import reprosum.torch as rt
from reprosum.torch._sharded import sums
from tests import oracle
from tests.helpers import assert_same_bits, hard, tensor
from tests.launcher import launch

pytestmark = pytest.mark.slow

RANKS, AVG = 3, dist.ReduceOp.AVG
TERMS = hard(np.random.default_rng(0), "cancelling", (60, RANKS), np.float32).T.copy()
TERMS[:, 0] = 1e8, 1, -1e8


def collectives(rank):
    """Return each result, with the positions that it is of and whether it is a mean."""
    world, own, every = dist.group.WORLD, slice(20 * rank, 20 * rank + 20), slice(None)

    def mine():
        return tensor(TERMS[rank])

    found = {}
    dist.all_reduce(x := mine().view(6, 10).T)
    found["all_reduce"] = x.T.flatten(), every, False
    work = dist.all_reduce(mine(), AVG, async_op=True)
    found["asynchronous"] = work.wait() and work.get_future().wait()[0], every, True
    dist.reduce(x := mine(), 1)
    found["reduce"] = (x, every, False) if rank == 1 else found["all_reduce"]
    dist.reduce_scatter(x := torch.empty(20), list(mine().chunk(3)))
    found["reduce_scatter"] = x, own, False
    dist.reduce_scatter_tensor(x := torch.empty(20), mine(), AVG, async_op=True).wait()
    found["reduce_scatter_tensor"] = x, own, True
    dist.all_reduce_coalesced(parts := list(mine().split([7, 53])))
    found["coalesced"] = torch.cat(parts), every, False
    found["functional"] = functional_collectives.all_reduce(mine(), "avg", world), every, True
    x = functional_collectives.reduce_scatter_tensor(mine(), "sum", 0, world)
    found["functional reduce_scatter"] = x, own, False
    parts = functional_collectives.all_reduce_coalesced([*mine().split([7, 53])], "sum", world)
    found["functional coalesced"] = torch.cat(parts), every, False
    return {name: (x * 1, *rest) for name, (x, *rest) in found.items()}


def in_place(x, y):
    z = x * 1
    z.mul_(y[0]).addcmul_(x, y)
    return z


# Each has its function and its operands' shapes.
OPS = {
    "matmul": (torch.matmul, (7, 5), (5, 8)),
    "a long matmul": (lambda x, w, b: functional.linear(x, w, b), (2, 200), (4, 200), (4,)),
    "bmm": (torch.bmm, (4, 2, 5), (4, 5, 7)),
    "addmm": (lambda b, x, y: torch.addmm(b, x, y, beta=0.3), (8,), (7, 5), (5, 8)),
    "sums": (
        lambda x: x.sum(0).sum() + x.mean(1, keepdim=True) + x.mean() + rs.sum(x, 1)[0],
        (40, 23),
    ),
    "statistics": (lambda x: x.var(0) + x.norm() + x.amax(0) + x.cumsum(0)[-1], (7, 5)),
    "softmax": (lambda x: x.softmax(0) * x.log_softmax(1), (7, 5)),
    "norms": (
        lambda x, w: functional.layer_norm(x, [5], w) + functional.rms_norm(x, [5], w),
        (7, 5),
        (5,),
    ),
    "broadcast": (lambda x, y: (x * y).tanh() + y, (7, 5), (1, 5)),
    "in place": (in_place, (7, 5), (7, 5)),
    "views": (lambda x: torch.cat([x.flatten()[3:], x.T.reshape(-1)]).exp(), (7, 5)),
    "embedding": (lambda w: functional.embedding(torch.tensor([[0, 19], [7, 7]]), w), (20, 5)),
    "cross entropy": (lambda x: functional.cross_entropy(x, torch.arange(7) % 5), (7, 5)),
    "convolution": (lambda x, w: functional.conv1d(x, w), (2, 4, 7), (5, 4, 3)),
    "draws": (
        lambda x: functional.dropout(x) + torch.randn_like(x) * x.detach().clone().uniform_(),
        (7, 2),
    ),
    "attention": (
        lambda x: functional.scaled_dot_product_attention(x, x, x, None, 0.3, True),
        (2, 4, 5, 3),
    ),
}


def with_gradients(function, operands):
    torch.manual_seed(1)
    leaves = [x.detach().requires_grad_() for x in operands]
    out = function(*leaves)
    return rt.fingerprint([out, torch.autograd.grad(out, leaves, out.detach().cos())])


def differing_ops(mesh):
    found, count = [], 0
    for name, (function, *shapes) in OPS.items():
        dtypes = (
            torch.float32,
            *([torch.bfloat16, torch.float64] if name in ("sums", "a long matmul") else []),
        )
        choices = [[Replicate(), *map(Shard, range(len(shape)))] for shape in shapes]
        for dtype, placements in itertools.product(dtypes, itertools.product(*choices)):
            torch.manual_seed(0)
            operands = [torch.randn(shape, dtype=dtype) for shape in shapes]
            pairs = zip(operands, placements, strict=True)
            sharded = [distribute_tensor(x, mesh, [each], src_data_rank=None) for x, each in pairs]
            count += 1
            if with_gradients(function, sharded) != with_gradients(function, operands):
                found.append((name, dtype, placements))
    return found, count


def hard_exchanges(mesh):
    """Return how many exchanges ran, and the kinds of data on which one was wrong."""
    rng, wrong, ran = np.random.default_rng(1), [], 0
    for kind in "cancelling", "ties", "whole range", "specials", "zeros", "subnormal":
        a, b = (tensor(hard(rng, kind, shape, np.float32)) for shape in ((2, 100), (100, 3)))
        x, y = (
            distribute_tensor(*given, src_data_rank=None)
            for given in ((a, mesh, [Shard(1)]), (b, mesh, [Shard(0)]))
        )
        ours = [
            sums.EXCHANGES["mm"](x, y),
            sums.EXCHANGES["mean"](x, 1),
            sums.EXCHANGES["linalg_vector_norm"](x),
        ]
        ran += sum(each is not None for each in ours)
        if rt.fingerprint(ours) != rt.fingerprint([rs.matmul(a, b), rs.mean(a, 1), rs.norm(a)]):
            wrong.append(kind)
    return ran, wrong


def refusals(mesh):
    local = distribute_tensor(torch.ones(4, 6), mesh, [Shard(1)]).to_local()
    calls = [
        lambda: dist.all_reduce(torch.ones(2), dist.ReduceOp.PRODUCT),
        lambda: DTensor.from_local(torch.ones(2), mesh, [Partial("product")]).exp(),
        lambda: DTensor.from_local(torch.ones(2), mesh, [Partial()]).mul_(3),
        lambda: functional.dropout(local.flatten()),
    ]
    found = []
    for call in calls:
        with pytest.raises(NotImplementedError) as caught:
            call()
        found.append(str(caught.value))
    return found


def normalised(rows, convert=lambda layer: layer):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 9, 4, 5) * 10 + 3
    layer, x = convert(nn.BatchNorm1d(4, momentum=None)), x[rows].requires_grad_()
    out = layer(x)
    out.backward(grad[rows])
    return out.detach(), x.grad, rt.fingerprint(list(layer.buffers()))


def by_ddp(rank, hook):
    torch.manual_seed(0)
    layer = nn.Sequential(nn.Linear(40, 30), nn.SyncBatchNorm(30))
    model = nn.parallel.DistributedDataParallel(layer)
    if hook == "ours":
        model.register_comm_hook(None, rt.ddp_hook)
    model(torch.randn(RANKS, 5, 40)[rank]).sin().sum().backward()
    return rt.fingerprint([x.grad for x in model.parameters()])


ROWS = slice(0, 1), slice(1, 1), slice(1, 9)


def on_each_rank():
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (RANKS,))
    pending = DTensor.from_local(tensor(TERMS[rank]), mesh, [Partial()])
    columns = distribute_tensor(tensor(TERMS), mesh, [Shard(0)])
    found = {"outside": rs.sum(columns, 0).full_tensor(), "exchanges": hard_exchanges(mesh)}
    dist.all_reduce(theirs := tensor(TERMS[rank]))
    with rt.reproducible():
        found |= {
            "torch": theirs,
            "pending": (pending * 1).full_tensor(),
            "ops": differing_ops(mesh),
        }
        found |= {"collectives": collectives(rank), "refusals": refusals(mesh)}
        found["norm"] = normalised(ROWS[rank], nn.SyncBatchNorm.convert_sync_batchnorm)
        found["ddp"] = by_ddp(rank, None), by_ddp(rank, "ours"), by_ddp((rank + 1) % RANKS, None)
    return found


@pytest.fixture(scope="module")
def ranks():
    return launch("tests.torch.test_sharded_ops:on_each_rank", RANKS)


def test_collectives_give_the_oracles_sums_where_torchs_do_not(ranks):
    for found in ranks:
        for got, part, is_mean in found["collectives"].values():
            assert_same_bits(got, oracle.reduce(TERMS, (0,), mean=is_mean)[part])
        for name in "outside", "pending":
            assert_same_bits(found[name], oracle.reduce(TERMS, (0,)))
        assert not torch.equal(found["torch"], found["pending"])


def test_ops_on_any_placements_give_the_whole_tensors_bits(ranks):
    for found in ranks:
        assert found["ops"][0] == [] and found["ops"][1] > 150
        assert found["exchanges"] == (18, [])


def test_a_refusal_names_the_op_and_the_placement(ranks):
    wanted = [
        ("allreduce", "PRODUCT"),
        ("aten.exp", "Partial(product)"),
        ("aten.mul_", "Partial(sum)"),
        ("dropout", "Shard"),
    ]
    for message, words in zip(ranks[0]["refusals"], wanted, strict=True):
        assert all(word in message for word in words)


def test_sync_batch_norm_is_batch_norm_on_the_whole_batch(ranks):
    with rt.reproducible():
        out, grad, buffers = normalised(slice(None))
    for rows, found in zip(ROWS, ranks, strict=True):
        assert_same_bits(found["norm"][0], out[rows])
        assert_same_bits(found["norm"][1], grad[rows])
        assert found["norm"][2] == buffers


def test_unmodified_ddp_gives_the_hooks_bits_for_any_order_of_ranks(ranks):
    assert len({each for found in ranks for each in found["ddp"]}) == 1
