"""Runs an op on DTensors so that it gives the bits that it would on whole tensors.

No result is ever a Partial sum of rounded parts, which is what torch's own strategies return.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Arguments, Op, Options
from reprosum.torch._host.bookkeeping import tensors_in
from reprosum.torch._host.dtensors import local
from reprosum.torch._mode.hooks import RunOp
from reprosum.torch._ops import keys
from reprosum.torch._ops.safe import SAFE_GROUPS
from reprosum.torch._sharded import labels, layouts
from reprosum.torch._sharded.labels import Axes, Labels
from reprosum.torch._sharded.layouts import Placements
from reprosum.torch._sharded.sums import EXCHANGES

# These do no arithmetic, so torch's own strategies serve.
_LEFT_TO_TORCH = {*SAFE_GROUPS["Creation"], *SAFE_GROUPS["Copies"], "is_same_size", "is_pinned"}


def _mapped(function: Callable[[Tensor], Any], given: Any) -> Any:
    if isinstance(given, dict):
        return {key: _mapped(function, x) for key, x in given.items()}
    if isinstance(given, list | tuple):
        return (list if isinstance(given, list) else tuple)(_mapped(function, x) for x in given)
    return function(given) if isinstance(given, Tensor) else given


def _written(op: Op, arguments: Arguments, options: Options) -> list[Tensor]:
    named = dict(zip((x.name for x in op._schema.arguments), arguments, strict=False)) | options
    outs = [x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
    return tensors_in(*(named.get(name) for name in outs))


def _chosen(
    tensors: list[Tensor], axes: Axes, written: list[Tensor], mesh: DeviceMesh
) -> list[Hashable]:
    """Return the label that each dimension of the mesh shards: the one that spares the most."""
    chosen: list[Hashable] = []
    pairs = list(zip(tensors, axes.operands, strict=False))
    for at in range(mesh.ndim):
        spared: dict[Hashable, float] = {}
        for x, of_x in pairs:
            if isinstance(x, DTensor) and type(each := x.placements[at]) is Shard:
                is_target = any(x is y for y in written)
                label = of_x[each.dim]
                spared[label] = spared.get(label, 0) + (torch.inf if is_target else x.nbytes)
        is_contracted = None in spared and len(pairs) > 1 and not written
        spared = {x: size for x, size in spared.items() if x is not None and x not in chosen}
        if not spared and is_contracted and axes.result and axes.result[-1] not in chosen:
            spared = {axes.result[-1]: 0}  # the ranks can still share the work
        chosen.append(max(spared, key=spared.__getitem__, default=None))
    return chosen


def _placements(chosen: list[Hashable], of_x: Labels) -> Placements:
    return tuple(
        Shard(of_x.index(x)) if x is not None and x in of_x else Replicate() for x in chosen
    )


def _alike(op: Op, run: RunOp, tensors: list[Any], arguments: Arguments, options: Options) -> Any:
    """Run an elementwise op on the shards of tensors of one layout, whatever that layout is."""
    first = next(x for x in tensors if x.ndim)
    out = run(op, *_mapped(local, (arguments, options)))
    if op._schema.is_mutable:
        return None if out is None else _written(op, arguments, options)[0]
    return _mapped(lambda x: layouts.wrap(x, first.device_mesh, first.placements, first.shape), out)


def _are_alike(tensors: list[Any]) -> bool:
    """Say whether tensors have one layout. 0-d ones are alike on all ranks, so of any mesh."""
    shaped = [x for x in tensors if x.ndim]
    if not shaped or not all(isinstance(x, DTensor) for x in shaped):
        return False
    layout = shaped[0].shape, shaped[0].placements, shaped[0].device_mesh
    return all((x.shape, x.placements, x.device_mesh) == layout for x in shaped[1:])


def _common_mesh(op: Op, tensors: list[Any]) -> Any:
    """Return the mesh to work on. A tensor that is the same on every rank fits any."""
    given = [x for x in tensors if isinstance(x, DTensor)]
    sharded = [x for x in given if not all(each.is_replicate() for each in x.placements)]
    for x in sharded[1:]:
        if x.device_mesh != sharded[0].device_mesh:
            raise NotImplementedError(
                f"{op} has no reproducible form for {sharded[0].placements} on "
                f"{sharded[0].device_mesh} together with {x.placements} on {x.device_mesh}"
            )
    return max(sharded or given, key=lambda x: x.device_mesh.size()).device_mesh


def _by_labels(
    op: Op, run: RunOp, tensors: list[Any], arguments: Arguments, options: Options
) -> Any:
    mesh, written = _common_mesh(op, tensors), _written(op, arguments, options)
    axes = labels.axes_of(op, tensors, arguments, options)
    chosen, waiting = _chosen(tensors, axes, written, mesh), list(axes.operands)
    sizes: dict[Hashable, int] = {}
    copies: dict[int, tuple[Tensor, Placements]] = {}

    def shard(x: Any) -> Tensor:
        of_x = waiting.pop(0) if waiting else ()
        sizes.update(zip(of_x, x.shape, strict=False))
        placements = _placements(chosen, of_x)
        is_foreign = isinstance(x, DTensor) and x.device_mesh != mesh
        values = layouts.local_as(local(x) if is_foreign else x, mesh, placements)
        copies[id(x)] = values, placements
        return values

    given, placements = _mapped(shard, (arguments, options)), _placements(chosen, axes.result)
    ranges = layouts.ranges_of([sizes.get(x, 1) for x in axes.result], mesh, placements)
    with keys.window(ranges or ()):
        out = run(op, *given)

    def wrapped(x: Tensor) -> Any:
        pairs = enumerate(x.shape) if not ranges else zip(axes.result, x.shape, strict=True)
        shape = [sizes[at] if ranges and at is not None and at in chosen else n for at, n in pairs]
        return layouts.wrap(x, mesh, placements, shape)

    for target in written:
        values, used = copies[id(target)]
        own = getattr(target, "placements", layouts.replicated(mesh))
        if own != used and getattr(target, "device_mesh", mesh) == mesh:
            changed = layouts.local_as(layouts.wrap(values, mesh, used, target.shape), mesh, own)
            local(target).copy_(changed)
    targets = {id(copies[id(target)][0]): target for target in written}
    return _mapped(lambda x: targets[id(x)] if id(x) in targets else wrapped(x), out)


def _one_by_one(op: Op, run: RunOp, arguments: Arguments, options: Options) -> Any:
    """Take a _foreach op's tensors in turn."""
    if labels.name_of(op) == "norm":
        given = {"dtype": arguments[2]} if len(arguments) > 2 else options
        norm = torch.ops.aten.linalg_vector_norm.default
        return [follow(norm, run, (x, *arguments[1:2]), given) for x in arguments[0]]
    results: list[Any] = []
    for at in range(max(len(x) for x in arguments if isinstance(x, list))):
        own = [x[at : at + 1] if isinstance(x, list) else x for x in arguments]
        results += follow(op, run, own, options) or []
    return None if op._schema.is_mutable else results


def _by_torch(op: Op, arguments: Arguments, options: Options) -> Any:
    with contextlib.suppress(RuntimeError):  # it has no strategy, or none for these shards
        out = op(*arguments, **options)
        found = [x for x in tensors_in(out) if isinstance(x, DTensor)]
        if not any(each.is_partial() for x in found for each in x.placements):
            return out
    return None


def follow(op: Op, run: RunOp, arguments: Arguments, options: Options) -> Any:
    name, tensors = labels.name_of(op), tensors_in(*arguments, *options.values())
    sharded: list[Any] = [x for x in tensors if isinstance(x, DTensor)]
    if not sharded:
        return run(op, arguments, options)
    is_outside = sharded[0].device_mesh.get_coordinate() is None or sharded[0].is_meta
    if is_outside or name in ("detach", "alias") or torch.Tag.inplace_view in op.tags:
        return op(*arguments, **options)
    with torch.no_grad():
        if partial := [x for x in sharded if any(each.is_partial() for each in x.placements)]:
            if any(x is y for x in partial for y in _written(op, arguments, options)):
                raise NotImplementedError(
                    f"{op} has no reproducible form in place on {partial[0].placements}; "
                    "redistribute the tensor first"
                )
            sums = {id(x): layouts.summed(x, op) for x in partial}
            return follow(op, run, *_mapped(lambda x: sums.get(id(x), x), (arguments, options)))
        if "_foreach_" in op.name() and (name == "norm" or len(tensors_in(arguments[0])) > 1):
            return _one_by_one(op, run, arguments, options)
        if labels.is_elementwise(name):
            if name not in labels.ELEMENTWISE_DRAWS and _are_alike(tensors):
                return _alike(op, run, tensors, arguments, options)
        elif not op._schema.is_mutable:
            if op.is_view or name in _LEFT_TO_TORCH:
                out = _by_torch(op, arguments, options)
            else:
                out = EXCHANGES[name](*arguments, **options) if name in EXCHANGES else None
            if out is not None:
                return out
        return _by_labels(op, run, tensors, arguments, options)


def _unwatched(op: Op, arguments: Arguments, options: Options) -> Any:
    return op(*arguments, **options)


@functools.cache
def register_our_ops() -> None:
    """Outside the mode, DTensor asks this table before it looks for a strategy."""
    dispatcher: Any = DTensor._op_dispatcher
    for name in compat.op_names():
        if name.startswith("reprosum::"):
            op = getattr(torch.ops.reprosum, name.partition("::")[2]).default
            dispatcher._custom_op_handlers[op] = lambda op, *given: follow(op, _unwatched, *given)
