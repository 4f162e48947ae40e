"""Registers ops under torch.ops.reprosum, and takes each call by the quickest safe route."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reprosum._libraries import hooks
from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Context
from reprosum._libraries.torch.memory import PLAIN_TYPES

Op = Callable[..., Tensor]

_library = torch.library.Library("reprosum", "DEF")

# By an op's name, what gives a result its node: apply(*tensors, (compute, rest, is_plain)).
EAGER: dict[str, Op] = {}
# Each says whether the dispatcher has someone watching this thread, whom a call must not go round.
watchers: list[Callable[[], bool]] = []


class ExactMode:
    """Marks the dispatch mode that would run our own ops unchanged."""


class Derivatives(NamedTuple):
    """An op's rules. Its tensors come first among its arguments, and the rest are in ctx.rest."""

    save: Callable[..., tuple[Tensor | None, ...]]  # (ctx, *tensors) -> the tensors to keep
    backward: Callable[..., tuple[Tensor | None, ...]]  # (ctx, grad) -> a gradient a tensor
    tangent: Op  # (ctx, *tangents) -> the result's tangent


def _is_transformed() -> bool:
    """Say whether torch.func or forward-mode autograd is at work above the caller."""
    if not (compat.has_transforms() or compat.has_tangents()):
        return False
    return not compat.is_excluded(compat.SNAPSHOT)  # as it is inside a dispatch mode


def is_unwatched() -> bool:
    """Say whether nothing but backward() could be watching, given that nothing is compiling."""
    if compat.count_modes() and not compat.is_excluded(compat.PYTHON):
        return False
    if compat.has_function_mode() or compat.is_tracing():
        return False
    if (compat.has_transforms() or compat.has_tangents()) and _is_transformed():
        return False
    return not (watchers and any(is_watching() for is_watching in watchers))


def is_eager(*tensors: Tensor | None) -> bool:
    """Say whether these are ordinary tensors, and nothing but backward() could be watching."""
    if torch.compiler.is_compiling() or not is_unwatched():
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES or tensor.is_meta or compat.is_batched(tensor)
        ):
            return False
    return True


def is_only_our_mode_on() -> bool:
    """Say whether our dispatch mode is the only watcher.

    Our own ops are exact as they stand, so then they need not pass through it.
    """
    if compat.count_modes() != 1 or watchers or compat.missing or compat.has_transforms():
        return False
    return not compat.has_tangents() and isinstance(compat.mode_at(0), ExactMode)


def _is_plain(x: Tensor | None) -> bool:
    """Say whether x is None or an ordinary real tensor.

    The mode has recipes of its own for torch's complex arithmetic.
    """
    return x is None or (type(x) in PLAIN_TYPES and not (x.is_complex() or compat.is_batched(x)))


def needs_grad(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


class _Rest:
    """The arguments that are not tensors, as one object that torch.func does not look into."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values


def _attach(name: str, op: Op, count: int, rules: Derivatives) -> tuple[Op, Op]:
    """Register the gradient, and return the routes for eager autograd and for transforms."""

    def save(
        ctx: Context, tensors: Sequence[Tensor | None], rest: tuple[Any, ...]
    ) -> tuple[Tensor | None, ...]:
        ctx.is_plain = all(map(_is_plain, tensors))
        ctx.rest = rest
        kept = rules.save(ctx, *tensors)
        ctx.save_for_backward(*kept)
        return kept

    torch.library.register_autograd(
        f"reprosum::{name}",
        lambda ctx, grad: (*rules.backward(ctx, grad), *[None] * len(ctx.rest)),
        setup_context=lambda ctx, inputs, output: save(ctx, inputs[:count], inputs[count:]),
        lib=_library,
    )

    def forward(ctx: Context, *arguments: Any) -> Tensor:
        tensors, (compute, ctx.rest, ctx.is_plain) = arguments[:-1], arguments[-1]
        ctx.save_for_backward(*rules.save(ctx, *tensors))
        out: Tensor = compute(*tensors, *ctx.rest)
        return out

    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not (is_only_our_mode_on() and ctx.is_plain and _is_plain(grad)):
            return *rules.backward(ctx, grad), None
        with compat.without_python_dispatch():
            return *rules.backward(ctx, grad), None

    def function(**methods: Any) -> Any:
        methods["backward"] = backward
        members = {key: staticmethod(method) for key, method in methods.items()}
        return type(f"Reprosum{name.title()}", (torch.autograd.Function,), members)

    # A registered gradient costs several times as much a call, and ignores tangents.
    transformed = function(
        forward=lambda *arguments: op(*arguments[:-1], *arguments[-1].values),
        setup_context=lambda ctx, inputs, _: ctx.save_for_forward(
            *save(ctx, inputs[:-1], inputs[-1].values)
        ),
        jvp=lambda ctx, *tangents: rules.tangent(ctx, *tangents[:-1]),
    )
    transformed.generate_vmap_rule = True
    # Function.apply itself only looks out for torch.func, which takes longer than a small sum.
    return super(torch.autograd.Function, function(forward=forward)).apply, transformed.apply


def register(
    schema: str, compute: Op, fake: Op, rules: Derivatives | None = None, may_wait: bool = False
) -> Op:
    """Define an op whose result is new and contiguous, and return the function that calls it.

    may_wait says that its result's size can depend on values, so that a GPU must be asked.
    """
    count = schema.partition("->")[0].count("Tensor")
    tags = [torch.Tag.pt2_compliant_tag] + [torch.Tag.cudagraph_unsafe] * may_wait
    name = _library.define(schema, tags=tuple(tags))
    _library.impl(name, compute, "CPU")
    _library.impl(name, compute, "CUDA")
    torch.library.register_fake(f"reprosum::{name}", fake, lib=_library)
    op: Op = getattr(torch.ops.reprosum, name).default
    eager, transformed = _attach(name, op, count, rules) if rules else (op, op)
    EAGER[name] = eager

    def call(*arguments: Any) -> Tensor:
        tensors = arguments[:count]
        if is_eager(*tensors):
            if needs_grad(*tensors):
                return eager(*tensors, (compute, arguments[count:], all(map(_is_plain, tensors))))
            return compute(*arguments)
        if not torch.compiler.is_compiling() and any(hasattr(x, "device_mesh") for x in tensors):
            for hook in hooks.on_dtensor:
                hook()
        if rules and not torch.compiler.is_compiling() and _is_transformed():
            return transformed(*tensors, _Rest(arguments[count:]))
        return op(*arguments)

    return call
