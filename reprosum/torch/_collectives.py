"""Exact sums across ranks, from collectives that both gloo and NCCL have."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]

from reprosum._api import functions as rs
from reprosum._engine.backends import backend_of
from reprosum._libraries.torch import tensors
from reprosum._libraries.torch.adapter import LIBRARY

Message = TypeVar("Message")
Group = dist.ProcessGroup | None  # None for the default one


def carrier(group: Group, device: torch.device | None) -> torch.device:
    """Return the device by which data that is on this one, or on the host, must travel."""
    if device is not None and device.type != "cpu":
        return device
    if "cpu:" in dist.get_backend_config(group):
        return torch.device("cpu")
    bound = (group or dist.group.WORLD).bound_device_id  # type: ignore[union-attr]
    return bound or torch.device("cuda", torch.cuda.current_device())


def gather(message: Message, group: Group, device: torch.device | None = None) -> list[Message]:
    """Return every rank's message. A group that carries no CPU tensors sends them by this GPU."""
    said: list[Any] = [None] * dist.get_world_size(group)
    device = carrier(group, device)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        dist.all_gather_object(said, message, group)
    return said


def disagreement(statements: Sequence[str]) -> str | None:
    """Describe the first rank whose statement is not rank 0's."""
    for rank, other in enumerate(statements):
        if other != statements[0]:
            return f"rank 0 has {statements[0]}, but rank {rank} has {other}"
    return None


def _bytes(flat: Tensor) -> Tensor:
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a short vector has any stride


def reduce_shards(flat: Tensor, sizes: list[int], mean: bool, group: Group) -> Tensor:
    """Return the sum over ranks of this rank's shard. The shards have these sizes.

    Each rank receives everyone's terms for its own. They travel as bytes, which any backend takes.
    """
    ranks, own = len(sizes), sizes[dist.get_rank(group)]
    if flat.numel() == 0:
        return flat
    like = LIBRARY.view_of(flat, "tensor")  # on the CPU, NumPy's memory is the quicker to fill
    received = tensors.from_view(backend_of(like).empty(like, (ranks * own,), like.dtype))
    coming, going = [own * flat.itemsize] * ranks, [size * flat.itemsize for size in sizes]
    dist.all_to_all_single(_bytes(received), _bytes(flat), coming, going, group)
    function = rs.mean if mean else rs.sum
    total: Tensor = function(received.view(ranks, own), 0, dtype=flat.dtype)
    return total


def reduce_flat(flat: Tensor, mean: bool, group: Group) -> None:
    """Replace a vector by its exact sum or mean over the ranks.

    Each rank sums one shard and sends it to the others: the traffic of a ring all-reduce.
    """
    shards = flat.tensor_split(dist.get_world_size(group))
    shards[dist.get_rank(group)].copy_(reduce_shards(flat, [*map(len, shards)], mean, group))
    sent: list[Any] = [
        dist.broadcast(_bytes(shard), group=group, group_src=source, async_op=True)
        for source, shard in enumerate(shards)
        if len(shard)
    ]
    for work in sent:
        work.wait()


def _check(tensor: object, op: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor has type {type(tensor).__name__}, but must be a tensor")
    kind = tensors.kind_of(tensors.operand(tensor, "tensor").dtype)
    if not isinstance(op, str) or op not in ("sum", "mean"):
        raise ValueError(f'op must be "sum" or "mean", but is {op!r}')
    if op == "mean" and kind not in ("f", "c"):
        raise TypeError(f"tensor has dtype {tensor.dtype}, which cannot hold a mean")
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(size > 1 and not stride for size, stride in steps):
        raise ValueError(f"tensor overlaps itself (strides {tensor.stride()}); pass a copy")


def all_reduce(tensor: Tensor, op: str = "sum", group: Group = None) -> Tensor:
    """Replace a tensor, on every rank, by the ranks' exact sum or mean, rounded once. Return it.

    Args:
        tensor: Of the same shape and dtype on every rank; if not, every rank raises.
        op: "sum" or "mean".
        group: A process group, by default the whole world.

    Like `torch.distributed.all_reduce`, it records no gradient.
    """
    if dist.get_rank(group) < 0:
        return tensor
    statement, error = "", None
    try:
        _check(tensor, op)
        statement = f"a {op} of dtype {tensor.dtype} and shape {tuple(tensor.shape)}"
    except (TypeError, ValueError) as found:
        statement, error = f"an error: {found}", found
    differs = disagreement(
        gather(statement, group, tensor.device if isinstance(tensor, Tensor) else None)
    )
    if error or differs:
        raise error or ValueError(differs)
    with torch.no_grad(), torch.inference_mode(tensor.is_inference()):
        values = tensor.detach()
        flat = values.resolve_conj().resolve_neg().contiguous().view(-1)
        reduce_flat(flat, op == "mean", group)
        if flat.data_ptr() != values.data_ptr():
            values.copy_(flat.view(values.shape))
    return tensor


def ddp_hook(state: Group, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average DistributedDataParallel's gradients exactly, so that no rank's place matters.

    Register it by `ddp.register_comm_hook(state, ddp_hook)`, where the state is a process group or
    None. It finishes each bucket before the backward pass goes on.
    """
    gradients = tensors.operand(bucket.buffer(), "a gradient")
    with torch.no_grad():
        reduce_flat(gradients, True, state)
    done: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=[gradients.device] if gradients.device.type == "cuda" else None
    )
    done.set_result(gradients)
    return done
