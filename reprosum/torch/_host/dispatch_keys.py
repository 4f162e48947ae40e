"""Dispatch keys that torch has no kernels on. Each is on only in threads that ask for it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Op

IMPLICIT = compat.Key.CompositeImplicitAutograd


class SpareKey:
    """A dispatch key that an op passes through until it is given a kernel there.

    Kernels stay for good, since removing one could crash a thread that is dispatching.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.key = compat.key_named(name)
        self.as_set: Any = compat.KeySet(self.key)
        self._libraries = {"_": torch.library.Library("_", "IMPL")}
        self._libraries["_"].fallback(torch.library.fallthrough_kernel, name)
        # Higher-order ops are dispatched in Python, from tables of their own.
        compat.higher_order_fallthroughs.append(self.key)
        for op in compat.higher_order_ops.values():
            op.fallthrough(self.key)

    def catch(self, op: Op, kernel: Callable[..., Any]) -> None:
        """Give an op a kernel, which gets the key set and then the op's arguments."""
        namespace = op.partition("::")[0] if isinstance(op, str) else op.namespace
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        self._libraries[namespace].impl(op, kernel, self.name, with_keyset=True)

    def is_on(self) -> bool:
        return bool(compat.is_included(self.key))

    def turn(self, on: bool) -> None:
        compat.set_included(self.key, on)

    def skipped(self) -> Any:
        return compat.excluding(self.as_set)


def has_kernel(op: Op, key: Any) -> bool:
    return bool(compat.is_dispatched(op.name()) and compat.has_kernel_on_key(op.name(), key))


def overloads(name: str) -> list[Op]:
    packet = getattr(torch.ops.aten, name)
    return [getattr(packet, overload) for overload in packet.overloads()]


@functools.cache
def is_tagged_pointwise(name: str) -> bool:
    found = overloads(name) if hasattr(torch.ops.aten, name) else []
    return any(torch.Tag.pointwise in op.tags for op in found)


# It lies above autograd and autocast. torch reserves it for its own tests.
ABOVE_AUTOGRAD = SpareKey("TESTING_ONLY_GenericMode")
KEY_OF_TRACES = "Fake"


def untraced() -> Any:
    """Hide ops from traces. An occasional check would make the traces of equal runs differ."""
    return compat.excluding(compat.KeySet(compat.key_named(KEY_OF_TRACES)))
