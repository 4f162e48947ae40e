"""Decides, once for each overload, what the mode does with it."""

import enum
import functools
from typing import NamedTuple

import torch

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Op
from reprosum.torch._host.dispatch_keys import IMPLICIT, has_kernel
from reprosum.torch._mode import collectives
from reprosum.torch._mode.spellings import spelled
from reprosum.torch._ops.elementwise.integers import KEEP_LEVELS
from reprosum.torch._ops.safe import SAFE
from reprosum.torch._ops.sparse.duplicates import KEEP_DUPLICATES, SELECTIONS
from reprosum.torch._ops.table import (
    COMPOSITES,
    FOREIGN,
    REPLACED,
    Kind,
    Rule,
    always,
    has_floats,
    refusal,
)

_SAFE_NAMESPACES = "reprosum", "profiler", "prim", "fsdp", "_dtensor", "device_mesh"
_COLLECTIVE_NAMESPACES = "c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd"


class Way(enum.Enum):
    SAFE = enum.auto()
    REPLACED = enum.auto()
    COMPOSITE = enum.auto()  # we build it from other ops
    DECOMPOSED = enum.auto()  # torch does
    UNKNOWN = enum.auto()


BUILT_FROM_OPS = Way.COMPOSITE, Way.DECOMPOSED


class Route(NamedTuple):
    name: str
    way: Way
    rule: Rule
    adds_duplicates: bool = False  # whether torch may coalesce a sparse argument, in its own order
    requantises: bool = False  # whether it computes in floats for a quantised argument


REFUSE = refusal()
_NO_RULE = Rule(REFUSE, Kind.RECIPE, has_floats)


@functools.cache
def route_of(op: Op) -> Route:
    if isinstance(op, compat.HigherOrderOp):
        return Route(f"higher_order.{op.name()}", Way.UNKNOWN, _NO_RULE)
    route = _route_of(op)
    if op.namespace != "aten" or route.way in BUILT_FROM_OPS:
        return route
    name = op.overloadpacket.__name__.removesuffix("_")
    computes = route.way is not Way.SAFE or has_kernel(op, "QuantizedCPU") or name == "stack"
    if computes and not (op.is_view or name in KEEP_LEVELS or torch.Tag.inplace_view in op.tags):
        route = route._replace(requantises=True)
    if route.way is Way.UNKNOWN:
        return route
    may_add = has_kernel(op, "SparseCPU") and not (op.is_view or name in KEEP_DUPLICATES)
    return route._replace(adds_duplicates=may_add or name in SELECTIONS)


def _route_of(op: Op) -> Route:
    name, route = op.overloadpacket.__name__, functools.partial(Route, str(op.overloadpacket))
    if op.name() in FOREIGN:
        return route(Way.COMPOSITE, FOREIGN[op.name()])
    if str(op.overloadpacket) in collectives.RULES:
        return route(Way.REPLACED, collectives.RULES[str(op.overloadpacket)])
    if op.namespace in _COLLECTIVE_NAMESPACES and "reduce" in name:
        return route(Way.DECOMPOSED if has_kernel(op, IMPLICIT) else Way.UNKNOWN, _NO_RULE)
    if op.namespace in (*_SAFE_NAMESPACES, *_COLLECTIVE_NAMESPACES):
        return route(Way.SAFE, _NO_RULE)
    if op.namespace == "aten" and (rule := spelled(op, name, COMPOSITES)) is not None:
        return route(Way.COMPOSITE, rule)
    if has_kernel(op, IMPLICIT) and not has_kernel(op, "CPU"):
        return route(Way.DECOMPOSED, _NO_RULE)
    if op.namespace != "aten":
        return route(Way.UNKNOWN, _NO_RULE)
    if (rule := spelled(op, name, REPLACED)) is not None:
        return route(Way.REPLACED, rule)
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or torch.Tag.view_copy in op.tags
    if is_view or name.removesuffix("_") in SAFE:
        return route(Way.SAFE, _NO_RULE)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return (
        route(Way.REPLACED, _NO_RULE._replace(when=always))
        if is_random
        else route(Way.UNKNOWN, _NO_RULE)
    )
