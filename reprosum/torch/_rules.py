"""rule."""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import torch

from reprosum._libraries.torch import compat
from reprosum.torch._mode import above_autograd, dispatch, routes
from reprosum.torch._ops.table import FOREIGN, Function, Kind, Rule, always

_OURS = frozenset(FOREIGN)


class _Running(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = []


_running = _Running()


def _overloads(op: Any) -> list[compat.Op]:
    if isinstance(op, str):
        if not (found := re.fullmatch(r"(\w+)::(\w+)(?:\.(\w+))?", op)):
            raise ValueError(f'op is {op!r}, but an op\'s name is as in "mylib::smooth"')
        packet = getattr(getattr(torch.ops, found[1]), found[2], None)
        if packet is None or (found[3] and found[3] not in packet.overloads()):
            raise ValueError(f"there is no op {op}; import the package that defines it first")
        op = getattr(packet, found[3]) if found[3] else packet
    op = getattr(op, "_opoverload", op)  # what torch.library.custom_op returns
    if isinstance(op, compat.OpOverload):
        return [op]
    if not isinstance(op, compat.OpPacket):
        raise TypeError(f"op has type {type(op).__name__}, but must be an op or its name")
    every = [getattr(op, name) for name in op.overloads()]
    has_out = [any(x.is_out for x in each._schema.arguments) for each in every]
    usual = [x for x, is_out in zip(every, has_out, strict=True) if all(has_out) or not is_out]
    return [x for x in usual if compat.is_dispatched(x.name())]


def _is_covered(op: compat.Op) -> bool:
    """Another library's op that is made of torch's own may still be given a rule."""
    if op.name() in FOREIGN:
        return op.name() in _OURS
    route = routes.route_of(op)
    if route.way is routes.Way.DECOMPOSED:
        return bool(op.namespace == "aten")
    return route.way is routes.Way.SAFE or route.rule.compute is not routes.REFUSE


def _with_defaults(op: compat.Op, function: Callable[..., Any]) -> Callable[..., Any]:
    """The dispatcher leaves out the arguments that have their default values."""
    declared, name = op._schema.arguments, op.name()

    @functools.wraps(function)
    def compute(*given: Any, **options: Any) -> Any:
        if name in _running.names:
            raise RuntimeError(f"the rule for {name} calls that op, but must stand in for it")
        rest = [x.default_value for x in declared[len(given) :] if not x.kwarg_only]
        named = {x.name: x.default_value for x in declared if x.kwarg_only}
        try:
            _running.names.append(name)
            return function(*given, *rest, **named | options)
        finally:
            _running.names[:] = [x for x in _running.names if x != name]

    return compute


def rule(op: Any) -> Callable[[Function], Function]:
    """Give the mode a function to run in place of an op that it does not cover.

    The function takes the op's arguments and is written with torch's ops. Those run in the mode,
    and the gradient is theirs. Outside the mode nothing changes. A second rule replaces the first.

    Args:
        op: The op, or its qualified name. One that we cover already raises ValueError.

    >>> torch.library.define("doc::halve", "(Tensor x) -> Tensor")
    >>> @rt.rule("doc::halve")
    ... def halve(x):
    ...     return x / 2
    >>> with rt.reproducible():
    ...     torch.ops.doc.halve(torch.ones(1))
    tensor([0.5000])
    """
    overloads = _overloads(op)
    if not overloads or any(map(_is_covered, overloads)):
        raise ValueError(f"the mode covers {op} already, so it cannot be given a rule")

    def enter(function: Function) -> Function:
        if not callable(function):
            raise TypeError(f"a rule must be a function, but is a {type(function).__name__}")
        for each in overloads:
            if each.name() not in FOREIGN:
                above_autograd.catch_foreign(each.name())
            FOREIGN[each.name()] = Rule(_with_defaults(each, function), Kind.RECIPE, always)
        dispatch.forget_routes()
        return function

    return enter
