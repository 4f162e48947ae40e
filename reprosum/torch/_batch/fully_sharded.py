"""FSDP2 under global_batch. It gathers the weights as usual, and never sees a gradient."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from reprosum._libraries.torch import compat
from reprosum.torch._host.patches import Function, Patch
from reprosum.torch._mode import dispatch
from reprosum.torch._sharded import layouts


def _held(each: Any) -> Tensor:
    """Return what the module has in a parameter's place just now."""
    held: Tensor = getattr(each._module_info.module, each._module_info.param_name)
    return held


class FullySharded:
    def __init__(self, parameters: list[Tensor]) -> None:
        """Find FSDP's groups, and replace each parameter that is unsharded now by its shard."""
        numbers = {id(x): number for number, x in enumerate(parameters)}
        modules: list[Any] = [
            x for x in list(compat.lazily(compat.COMPOSED_MODULES)) if isinstance(x, FSDPModule)
        ]

        def number_of(each: Any) -> int | None:
            return numbers.get(id(_held(each)), numbers.get(id(each.sharded_param)))

        def is_ours(root: Any) -> bool:
            return any(number_of(each) is not None for x in _groups(root) for each in x.fsdp_params)

        inner = {id(x) for module in modules for x in module.modules() if x is not module}
        roots: list[Any] = [x for x in modules if id(x) not in inner and is_ours(x)]
        self.groups = [group for root in roots for group in _groups(root)]
        self.numbers = {each: number_of(each) for x in self.groups for each in x.fsdp_params}
        self._of_roots = [x for root in roots for x in root._get_fsdp_state()._fsdp_param_groups]
        for root in roots:
            root._get_fsdp_state()._lazy_init()  # a rank without a part never runs forward()
        for group in self.groups:
            if group._use_post_forward_mesh:
                raise NotImplementedError("global_batch() needs reshard_after_forward to be a bool")
            group.reshard()
        self.shards = {number: x for x, number in self.numbers.items() if number is not None}
        for number, each in self.shards.items():
            parameters[number] = each.sharded_param
        self._all_gather = dispatch.wrap_for_good(Patch.FSDP_ALL_GATHER, _all_gather)
        dispatch.wrap_for_good(Patch.FSDP_TO_UNSHARDED, _to_unsharded)

    def own_part(self, number: int, grad: Tensor) -> Tensor:
        each = self.shards[number]
        info, axis = each.mesh_info, each.fsdp_placement.dim
        own = layouts.chunk(grad.shape[axis], info.shard_mesh_rank, info.shard_mesh_size)
        return grad.narrow(axis, own.start, len(own)).clone()

    def number_of_group(self, shards: list[Any]) -> int | None:
        return next((at for at, x in enumerate(self.groups) if x.fsdp_params is shards), None)

    def serve(self, number: int) -> None:
        """Take part in gathering weights that only other ranks need."""
        group = self.groups[number]
        stream = group.device_handle.current_stream()
        given = group.fsdp_params, group._all_gather_process_group, False, stream, stream
        self._all_gather(*given, group.device, group._all_gather_comm)

    @contextlib.contextmanager
    def roots_gathered(self) -> Iterator[None]:
        for group in self.groups:  # so that all ranks gather the same
            group.reshard()
        numbers = [self.numbers[x] for group in self._of_roots for x in group.fsdp_params]
        with self.unsharded([number for number in numbers if number is not None]):
            yield
        for group in self.groups:
            group.reshard()

    @contextlib.contextmanager
    def unsharded(self, numbers: Iterable[int]) -> Iterator[None]:
        """Gather these parameters, since a transform's graph may have saved freed weights."""
        wanted = {self.shards[number] for number in numbers if number in self.shards}
        groups = [group for group in self.groups if wanted & set(group.fsdp_params)]
        for group in groups:
            group.unshard()
            group.wait_for_unshard()
        yield
        for group in groups:
            group.reshard()


def _groups(root: Any) -> list[Any]:
    states = [x._get_fsdp_state() for x in root.modules() if isinstance(x, FSDPModule)]
    if not all(hasattr(state, "_fsdp_param_groups") for state in states):
        raise RuntimeError(
            f"global_batch does not work with the FSDP2 of torch {torch.__version__}; "
            "install torch 2.13 or 2.14"
        )
    return [*dict.fromkeys(group for state in states for group in state._fsdp_param_groups)]


def _all_gather(original: Function, shards: list[Any], *rest: Any) -> Any:
    if batch := dispatch.open_batch():
        batch.state.before_all_gather(shards)  # type: ignore[attr-defined]
    return original(shards, *rest)


def _to_unsharded(original: Function, shard: Any) -> None:
    original(shard)
    if batch := dispatch.open_batch():
        batch.state.after_all_gather(shard, shard.unsharded_param)  # type: ignore[attr-defined]
