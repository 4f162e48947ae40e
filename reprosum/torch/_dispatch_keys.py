"""Two dispatch keys that torch has no kernels on. Each is on only in threads that ask for it."""

from typing import Any, cast

import torch
from torch._ops import _HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS, _higher_order_ops

IMPLICIT = torch._C.DispatchKey.CompositeImplicitAutograd


class SpareKey:
    """An op passes through the key until it is given a kernel there.

    Kernels stay for good, since removing one could crash a thread that is dispatching.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.key = cast(Any, torch._C._parse_dispatch_key(name))
        self.as_set: Any = torch._C.DispatchKeySet(self.key)
        self._libraries = {"_": torch.library.Library("_", "IMPL")}
        self._libraries["_"].fallback(torch.library.fallthrough_kernel, name)
        # Higher-order ops are dispatched in Python, from tables of their own.
        _HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(self.key)
        for op in _higher_order_ops.values():
            op.fallthrough(self.key)

    def catch(self, op: Any, kernel: Any) -> None:
        """The kernel gets the key set, and then the op's arguments."""
        if op.namespace not in self._libraries:
            self._libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
        self._libraries[op.namespace].impl(op, kernel, self.name, with_keyset=True)

    def is_on(self) -> bool:
        return torch._C._dispatch_tls_is_dispatch_key_included(self.key)

    def turn(self, on: bool) -> None:
        torch._C._dispatch_tls_set_dispatch_key_included(self.key, on)

    def skipped(self) -> Any:
        return torch._C._ExcludeDispatchKeyGuard(self.as_set)


def has_kernel(op: Any, key: Any) -> bool:
    return bool(
        torch._C._dispatch_has_kernel(op.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    )


def overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name)
    return [getattr(packet, overload) for overload in packet.overloads()]


# It lies above autograd and autocast. torch reserves it for its own tests.
ABOVE_AUTOGRAD = SpareKey("TESTING_ONLY_GenericMode")
# It lies beside the dispatch modes: above them in some releases of torch, and below in others.
# Unlike a mode, it does not make torch choose other formulas.
BELOW_AUTOGRAD = SpareKey("Fake")
