"""Catches each op that has a weight among its arguments, and follows it or records its use."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Arguments, Op, Options
from reprosum.torch._batch import batch_norm, origins
from reprosum.torch._batch.origins import Origin
from reprosum.torch._batch.state import State, open_state
from reprosum.torch._batch.terms import RULES
from reprosum.torch._batch.uses import AsSample, Call, GradientReader, WeightUse
from reprosum.torch._exact import cells
from reprosum.torch._host.bookkeeping import (
    AUTOCASTS,
    BATCH_KEY,
    bookkeeping,
    bookkeeping_on,
    tensors_in,
)
from reprosum.torch._host.dispatch_keys import IMPLICIT, has_kernel, is_tagged_pointwise, overloads
from reprosum.torch._host.dtensors import is_sharded
from reprosum.torch._host.interrupts import mended
from reprosum.torch._mode.dispatch import current

Weights = dict[Tensor, Origin]

# Like the ops that torch tags as pointwise, these broadcast their tensors against each other.
_BROADCASTING = {
    *("where", "masked_fill", "copy", "rsub", "lerp", "complex", "polar", "native_dropout"),
    *("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
}
_INDEXED_WRITES = {
    *("index_put", "_index_put_impl", "index_add", "index_copy", "index_fill"),
    *("scatter", "scatter_add", "scatter_reduce", "masked_scatter"),
}
# In these an element's gradient is no sum over samples.
_ONE_TO_ONE = {
    *("cat", "stack", *_INDEXED_WRITES),
    *("slice_scatter", "select_scatter", "nll_loss_forward", "nll_loss2d_forward"),
}
# Their second float tensor is 0-d, or is a table of class weights.
_FIRST_ONLY = {"masked_fill", "index_fill", "nll_loss_forward", "nll_loss2d_forward"}
_RECURRENT = {
    f"aten.{name}{suffix}"
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for suffix in ("", "_cell")
}


def _name(op: Op) -> str:
    name: str = op.overloadpacket.__name__
    return name.removesuffix("_")


def _broadcasts(op: Op) -> bool:
    return _name(op) in _BROADCASTING or is_tagged_pointwise(_name(op))


def _is_first(samples: list[Tensor]) -> bool:
    """Say whether no weight lies behind any of these samples."""
    return all(x.grad_fn is None for x in samples)


def _repeat_nothing(origin: Origin, shape: Sequence[int]) -> bool:
    with bookkeeping():
        return all(cells.is_distinct(where.expand(shape)) for _, where in origin)


def entered(
    state: State,
    x: Tensor,
    origin: Origin,
    op: str,
    shape: Sequence[int] | None = None,
    is_first: bool = False,
) -> Tensor:
    """Return a copy of a weight, expanded to this shape, as a sample's tensor."""
    with bookkeeping_on(x):
        values = x.clone() if shape is None else x.clone().expand(shape)
    is_write = op.partition(".")[2].removesuffix("_") in _INDEXED_WRITES
    keeps_shape = is_first and (is_write if shape is None else _repeat_nothing(origin, shape))
    use = WeightUse(state, op, {0: origin}, is_first, keeps_shape)
    with BATCH_KEY.skipped():
        out: Tensor = AsSample.apply(state.anchor, values, use)
    return out


def _enter_in_place(state: State, x: Tensor, op: str, is_first: bool) -> None:
    base = x if x._base is None else x._base
    if base.grad_fn is not None and (origin := state.origin_of(base)) is not None:
        copy = entered(state, base, origin, op, base.shape, is_first)
        base.detach_().copy_(copy)


def _enter_all(state: State, op: Op, arguments: Arguments, weights: Weights, is_first: bool) -> Any:
    """Return the arguments, with each weight expanded as far as the op would."""
    name, label, given = _name(op), str(op.overloadpacket), tensors_in(*arguments)
    broadcasts = _broadcasts(op)
    shape = torch.broadcast_shapes(*(x.shape for x in given)) if broadcasts else None
    if name in ("index_put", "_index_put_impl") and arguments[2] in weights:
        with bookkeeping():
            stand_in = arguments[0].new_zeros((), dtype=torch.bool).expand(arguments[0].shape)
            shape = torch.ops.aten.index(stand_in, arguments[1]).shape

    def replaced(x: Any, at: int) -> Any:
        if isinstance(x, list | tuple):
            return [replaced(each, at) for each in x]
        if not isinstance(x, Tensor) or x not in weights or (at and name in _FIRST_ONLY):
            return x
        if at == 0 and op._schema.is_mutable:
            _enter_in_place(state, x, label, is_first)
            return x
        origin, wanted = weights[x], shape if broadcasts or at == 2 else None
        if x.ndim == 0 and wanted:  # a 0-d tensor yields its dtype and device to the others
            floats = [y.dtype for y in given if y.ndim and y.is_floating_point()] or [x.dtype]
            with bookkeeping_on(x):
                device = next(y.device for y in given if y.ndim)
                x = x.to(device, functools.reduce(torch.promote_types, floats))
        while wanted is not None and x.ndim > len(wanted):  # index_put drops leading ones
            wanted = 1, *wanted
        return entered(state, x, origin, label, wanted, is_first)

    return [replaced(x, at) for at, x in enumerate(arguments)]


def _run_detached(
    state: State, op: Any, run: Callable[..., Any], arguments: Any, options: Any, weights: Weights
) -> Any:
    """Run an op on detached weights, and attach a node that will collect their terms."""
    label, positions = str(op.overloadpacket), RULES[_name(op)].positions
    tensors = {at: x for at, x in enumerate(arguments) if isinstance(x, Tensor)}
    is_first = _is_first([x for x in tensors.values() if x not in weights])
    arguments, detached_weights = list(arguments), {}
    for at, x in tensors.items():
        if x in weights and at in positions:
            detached_weights[at] = weights[x]
        elif x in weights:
            arguments[at] = entered(state, x, weights[x], label, None, is_first)
    with bookkeeping_on(*arguments):
        detached = [x.detach() if at in detached_weights else x for at, x in enumerate(arguments)]
    out = run(*detached, **options)
    first, *others = tensors_in(out)
    state.provenance.unshare(first)
    if not detached_weights:
        return out
    saved = [
        at
        for at in tensors
        if at not in detached_weights and not state.provenance.is_shared(arguments[at])
    ]
    rest = [None if at in saved else x for at, x in enumerate(arguments)]
    is_masked = _name(op) == "mul" and is_first
    keeps_shape = is_masked and all(
        _repeat_nothing(x, first.shape) for x in detached_weights.values()
    )
    use = WeightUse(state, label, detached_weights, is_first, keeps_shape)
    is_instance_norm = state.is_in_instance_norm and label.endswith("batch_norm") and arguments[5]
    call = Call(run, rest, options, saved, others, is_instance_norm)
    with compat.without_modes() if is_sharded(first) else compat.without_python_dispatch():
        samples = [arguments[at] for at in saved]
        first = GradientReader.apply(first, state.anchor, use, call, *samples)
    return (first, *others) if others else first


def _selected(
    state: State, op: Op, arguments: Arguments, options: Options, weights: Weights
) -> Any:
    """Run an op that picks a weight's elements by samples' indices, and record that use."""
    with bookkeeping_on(arguments[0]):
        table = arguments[0].detach()
    out = op(table, *arguments[1:], **options)
    (origin,) = origins.moved(op, arguments, options, weights, [out])
    # A Python list that indexes a weight is more often a constant than a part's data.
    is_listed = any(map(state.provenance.is_literal, tensors_in(*arguments[1:])))
    is_listed &= _name(op) != "embedding"
    use = WeightUse(state, str(op.overloadpacket), {0: origin}, True, is_listed)
    return AsSample.apply(state.anchor, out, use)


def _note_sparse(state: State, name: str, arguments: Arguments, weights: Weights) -> None:
    at = {"embedding": 4, "_embedding_bag": 5}.get(name, len(arguments))
    if at < len(arguments) and arguments[at]:
        state.gradients.sparse |= {
            x for x, _ in weights.get(arguments[0], ()) if isinstance(x, int)
        }


def _require_whole_samples(state: State, op: Op, given: list[Tensor], weights: Weights) -> None:
    shards: Any = getattr(current(), "shards", None)
    if shards and state.sharding.peers.size > 1 and any(x in shards.ranges for x in given):
        why = (
            "whose other operand is the local part of a DTensor with the placement Shard, so each "
            "rank has only some of the terms. Distribute that layer too, as SequenceParallel does"
        )
        names = state.gradients.names_in(sum(weights.values(), ()))
        raise state.refusal(names, str(op.overloadpacket), why)


def _share_literal_indices(state: State, given: list[Tensor]) -> None:
    """Share indices from Python lists, so that weights written into each other stay a weight."""
    others = [x for x in given if not state.provenance.is_shared(x)]
    if all(state.provenance.is_literal(x) and not x.is_floating_point() for x in others):
        for x in others:
            state.provenance.share(x)


def _intercept(state: State, op: Op, arguments: Arguments, options: Options) -> Any:
    """Run an op. If it moves weights, keep their origins; if they meet samples, record the use."""
    name, given = _name(op), tensors_in(*arguments, *options.values())
    run = batch_norm.runner(state, op, arguments) if name == "native_batch_norm" else op
    needy = [x for x in given if x.requires_grad] if torch.is_grad_enabled() else []
    shared = [x for x in needy if state.provenance.is_shared(x)]
    if not shared:
        return run(*arguments, **options)
    if name in _INDEXED_WRITES:
        _share_literal_indices(state, given)
    is_mixed = name == "native_dropout" or not all(map(state.provenance.is_shared, given))
    if not is_mixed and (name not in origins.MOVES or op._schema.is_mutable):
        return run(*arguments, **options)
    weights = {x: origin for x in shared if (origin := state.origins.of(x)) is not None}
    counts_uses = name == "embedding" and len(arguments) > 3 and arguments[3]
    if not weights or counts_uses:
        return run(*arguments, **options)
    _note_sparse(state, name, arguments, weights)
    if not is_mixed:
        outs = tensors_in(out := op(*arguments, **options))
        if outs and outs[0].requires_grad and all(x in weights for x in needy):
            state.origins.keep(outs, origins.moved(op, arguments, options, weights, outs))
        return out
    _require_whole_samples(state, op, given, weights)
    if name in origins.SELECTIONS:
        return _selected(state, op, arguments, options, weights)
    if name in RULES and not any(x.is_complex() for x in given):
        if not op._schema.is_mutable:
            return _run_detached(state, op, run, arguments, options, weights)
        # The product saves its factors, so it gets a copy of the one that is overwritten.
        target, out_of_place = (
            arguments[0],
            getattr(getattr(torch.ops.aten, name), op._overloadname),
        )
        copy = _intercept(state, torch.ops.aten.clone.default, (target,), {})
        result = _intercept(state, out_of_place, (copy, *arguments[1:]), options)
        return _intercept(state, torch.ops.aten.copy_.default, (target, result), {})
    if name in _ONE_TO_ONE or _broadcasts(op):
        is_first = _is_first([x for x in given if x not in weights])
        arguments = _enter_all(state, op, arguments, weights, is_first)
    return run(*arguments, **options)


def _open_state() -> State | None:
    state = None if compat.has_transforms() else open_state()
    return state if state is not None and state.is_watching else None


@mended
def _catch(op: Op, casts: list[Any], keys: Any, *arguments: Any, **options: Any) -> Any:
    if any(map(keys.has, casts)):  # autocast calls the op afresh, so we shall see it again
        return op.redispatch(keys.remove(BATCH_KEY.key), *arguments, **options)
    state = _open_state()
    with BATCH_KEY.skipped():
        return (
            op(*arguments, **options)
            if state is None
            else _intercept(state, op, arguments, options)
        )


def _catch_instance_norm(op: Op, keys: Any, *arguments: Any) -> Any:
    """Flag an instance norm, which torch builds from a batch norm with a channel a sample."""
    state = _open_state()
    if state is None:
        return op.redispatch(keys.remove(BATCH_KEY.key), *arguments)
    state.is_in_instance_norm = True
    try:
        return op.redispatch(keys.remove(BATCH_KEY.key), *arguments)
    finally:
        state.is_in_instance_norm = False
        for running in tensors_in(arguments[3:5]) if arguments[5] else ():
            state.provenance.unshare(running)


def compose(
    state: State, name: str, compute: Callable[..., Any], arguments: Arguments, options: Options
) -> Any:
    """Run one of the mode's composites, so that the ops on its weights are seen."""
    if compat.has_transforms():  # a weight that is used here will be refused
        return compute(*arguments, **options)
    if name in _RECURRENT:  # a first state is each sample's own, though it be zeros or a weight

        def own(x: Tensor) -> Tensor:
            if (origin := state.origin_of(x)) is not None and torch.is_grad_enabled():
                return entered(state, x, origin, name)
            if state.provenance.is_shared(x):
                state.provenance.unshare(x := x.clone())
            return x

        at = 2 if name == name.removesuffix("_cell") and not isinstance(arguments[3], bool) else 1
        hidden = compat.tree_map_only(Tensor, own, arguments[at])
        return compute(*arguments[:at], hidden, *arguments[at + 1 :], **options)
    given = tensors_in(*arguments, *options.values())
    shared = [x for x in given if state.provenance.is_shared(x)]
    if len(shared) < len(given) and not any(x.requires_grad for x in shared):
        return compute(*arguments, **options)
    with state.watched():
        return compute(*arguments, **options)


@functools.cache
def register() -> None:
    listed = {*origins.MOVES, *_BROADCASTING, *_ONE_TO_ONE, *RULES} - {"matmul"}
    names = {x[6:].partition(".")[0] for x in compat.op_names() if x.startswith("aten::")}
    every = [op for name in names if not name.endswith("__") for op in overloads(name)]
    listed |= {_name(op) for op in every if torch.Tag.pointwise in op.tags}
    for op in torch.ops.reprosum.matmul.default, *(x for x in every if _name(x) in listed):
        has_out = any(argument.is_out for argument in op._schema.arguments)
        is_leaf = compat.is_dispatched(op.name()) and not has_kernel(op, IMPLICIT)
        if is_leaf and not has_out and torch.Tag.inplace_view not in op.tags:
            casts = [key for key in AUTOCASTS if has_kernel(op, key)]
            BATCH_KEY.catch(op, functools.partial(_catch, op, casts))
    instance_norm = torch.ops.aten.instance_norm.default
    BATCH_KEY.catch(instance_norm, functools.partial(_catch_instance_norm, instance_norm))
