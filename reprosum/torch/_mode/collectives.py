"""The mode's rules for torch's collectives that add floats. Each is done before it returns."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reprosum._libraries.torch import compat
from reprosum.torch._collectives import reduce_flat, reduce_shards
from reprosum.torch._ops.table import Kind, Rule, Unsupported, has_floats, require


def _operation(given: Any) -> str:
    return (
        given.lower()
        if isinstance(given, str)
        else dist.ReduceOp.RedOpType(given.op()).name.lower()
    )


def _adds_floats(*arguments: Any, **options: Any) -> bool:
    """Say whether a collective needs our rule. A maximum or a minimum depends on no order."""
    for x in arguments:
        is_boxed = isinstance(x, torch.ScriptObject) and "ReduceOp" in x._type().qualified_name()
        if (is_boxed or isinstance(x, str)) and _operation(x) in ("max", "min"):
            return False
    return has_floats(*arguments, **options)


def _is_mean(operation: Any) -> bool:
    if (name := _operation(operation)) not in ("sum", "avg"):
        raise Unsupported(f"for the operation {name.upper()} on floats")
    return name == "avg"


def _group(given: Any) -> Any:
    if isinstance(given, torch.ScriptObject):
        return dist.ProcessGroup.unbox(given)
    return compat.lazily(compat.GROUP_NAMED)(given) if isinstance(given, str) else given


def _flat(x: Tensor) -> Tensor:
    if x.layout is not torch.strided:
        raise Unsupported("for sparse tensors")
    return x.resolve_conj().resolve_neg().contiguous().view(-1)


def _done(tensors: list[Tensor]) -> Any:
    devices: list[Any] = list({x.device for x in tensors if x.is_cuda})
    future: Any = torch.futures.Future(devices=devices or None)
    future.set_result(tensors)
    return compat.lazily(compat.WORK_OF_A_FUTURE)(future).boxed()


def _all_reduce_(x: Tensor, operation: Any, group: Any) -> Tensor:
    reduce_flat(flat := _flat(x), _is_mean(operation), _group(group))
    return x if flat.data_ptr() == x.data_ptr() else x.copy_(flat.view(x.shape))


def _all_reduce(x: Tensor, operation: Any, group: Any) -> Tensor:
    return _all_reduce_(x.clone(memory_format=torch.contiguous_format), operation, group)


def _scatter_into(out: Tensor, x: Tensor, operation: Any, group: Any) -> Tensor:
    ranks = _group(group).size()
    require(x.numel() == ranks * out.numel())
    own = reduce_shards(_flat(x), [out.numel()] * ranks, _is_mean(operation), _group(group))
    return out.copy_(own.view(out.shape))


def _scatter(
    x: Tensor, operation: Any, ranks: int, group: Any, out: Tensor | None = None
) -> Tensor:
    out = x.new_empty(len(x) // ranks, *x.shape[1:]) if out is None else out
    return _scatter_into(out, x, operation, group)


def _each(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    return lambda tensors, *rest: [function(x, *rest) for x in tensors]


def _allreduce_coalesced(tensors: list[Tensor], group: Any, operation: Any, *_: Any) -> Any:
    return _done(_each(_all_reduce_)(tensors, operation, group))


def _allreduce(tensors: list[Tensor], *rest: Any) -> Any:
    if len(tensors) > 1:
        raise Unsupported("for several tensors on one rank")
    return tensors, _allreduce_coalesced(tensors, *rest)


def _reduce(tensors: list[Tensor], group: Any, operation: Any, root: int, *_: Any) -> Any:
    (x,), group = tensors, _group(group)
    sizes = [x.numel() * (rank == root) for rank in range(group.size())]
    total = reduce_shards(_flat(x), sizes, _is_mean(operation), group)
    return _done([x.copy_(total.view(x.shape)) if group.rank() == root else x])


def _scatter_lists(
    outs: list[Tensor], lists: list[list[Tensor]], group: Any, operation: Any, *_: Any
) -> Any:
    (out,), (parts,), group = outs, lists, _group(group)
    sizes = [x.numel() for x in parts]
    require(len(sizes) == group.size() and sizes[group.rank()] == out.numel())
    own = reduce_shards(torch.cat([*map(_flat, parts)]), sizes, _is_mean(operation), group)
    return outs, _done([out.copy_(own.view(out.shape))])


def _scatter_coalesced(
    outs: list[Tensor], tensors: list[Tensor], group: Any, operation: Any, *_: Any
) -> Any:
    pairs = zip(outs, tensors, strict=True)
    return _done([_scatter_into(out, x, operation, group) for out, x in pairs])


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "c10d.allreduce_": _allreduce,
    "c10d.allreduce_coalesced_": _allreduce_coalesced,
    "c10d.reduce_": _reduce,
    "c10d.reduce_scatter_": _scatter_lists,
    "c10d._reduce_scatter_base_": lambda out, x, *rest: (
        out,
        _scatter_coalesced([out], [x], *rest),
    ),
    "c10d.reduce_scatter_tensor_coalesced_": _scatter_coalesced,
    "_c10d_functional.all_reduce": _all_reduce,
    "_c10d_functional.all_reduce_": _all_reduce_,
    "_c10d_functional.all_reduce_coalesced": _each(_all_reduce),
    "_c10d_functional.all_reduce_coalesced_": _each(_all_reduce_),
    "_c10d_functional.reduce_scatter_tensor": _scatter,
    "_c10d_functional.reduce_scatter_tensor_out": _scatter,
    "_c10d_functional.reduce_scatter_tensor_coalesced": _each(_scatter),
}
RULES = {name: Rule(function, Kind.EXACT, _adds_floats) for name, function in _FUNCTIONS.items()}
