"""Tells shared tensors, which hold no sample's data, from the rest.

The unit is the storage, so a view is whatever its base is. In doubt a tensor counts as a sample's.
"""

import enum
import functools
import sys
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch import UntypedStorage as Storage

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Arguments, Op, Options
from reprosum.torch._host.bookkeeping import bookkeeping, tensors_in
from reprosum.torch._host.dtensors import local
from reprosum.torch._ops.keys import batches


class _Kind(enum.Enum):
    VIEW = enum.auto()
    FACTORY = enum.auto()  # it reads no tensor's values
    LITERAL = enum.auto()
    RANDOM = enum.auto()
    OTHER = enum.auto()


@functools.cache
def _facts(op: Op) -> tuple[_Kind, bool]:
    """Return an op's kind, and whether it writes to an argument."""
    if not isinstance(op, compat.OpOverload):
        return _Kind.RANDOM, False
    name, kind = op.overloadpacket.__name__, _Kind.OTHER
    takes_tensors = any("Tensor" in str(x.type) and not x.is_out for x in op._schema.arguments)
    if name.startswith("lift_fresh"):
        kind = _Kind.LITERAL
    elif op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view":
        kind = _Kind.VIEW
    elif torch.Tag.nondeterministic_seeded in op.tags or "empty" in name:
        kind = _Kind.RANDOM
    elif name.startswith("new_") or not takes_tensors:
        kind = _Kind.FACTORY
    return kind, op._schema.is_mutable


def _storage(x: Tensor) -> Any:
    x = local(x)
    if x.layout is torch.strided:
        return x.untyped_storage()
    with bookkeeping():
        return (x._values() if x.is_sparse else x.values()).untyped_storage()


def _is_in_a_module() -> bool:
    """Say whether a module is running. A checkpoint runs part of one again during backward()."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not compat.call_of_a_module.__code__:
        frame = frame.f_back
    return frame is not None or compat.running_node() is not None


# Tables of indices outlive the batch that made them, since models keep them in caches of their own.
_shared_indices: weakref.WeakSet[Storage] = weakref.WeakSet()


class Provenance:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._shared = _shared_indices | map(_storage, parameters)
        self._literals: weakref.WeakSet[Storage] = weakref.WeakSet()  # data, or constants
        self._writers: weakref.WeakKeyDictionary[Storage, str] = weakref.WeakKeyDictionary()
        self._modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self.buffers: list[tuple[str, Tensor]] = []
        self.mixing_ops: dict[int, str] = {}  # by its node's number, each op that kept its weights
        self.draw_by_position: str | None = None  # an op of the model's that ran outside samples()
        self._draws_seen = batches.own.draws_outside

    def is_shared(self, x: Tensor) -> bool:
        return _storage(x) in self._shared

    def share(self, x: Tensor) -> None:
        self._shared.add(_storage(x))

    def unshare(self, x: Tensor) -> None:
        self._shared.discard(_storage(x))
        _shared_indices.discard(_storage(x))

    def is_literal(self, x: Tensor) -> bool:
        """Say whether it came from a Python list."""
        return _storage(x) in self._literals

    def writer_of(self, x: Tensor) -> str | None:
        """Name the op that wrote samples' data to a tensor that was shared."""
        return self._writers.get(_storage(x))

    def adopt(self, module: torch.nn.Module) -> None:
        """Share what a module and its children hold, before they can have seen this batch."""
        if module in self._modules:
            return
        for prefix, each in module.named_modules(prefix=type(module).__name__):
            if each in self._modules:
                continue
            self._modules.add(each)
            buffers = dict(each.named_buffers(prefix, recurse=False))
            frozen = [x for x in each.named_parameters(prefix, False) if not x[1].requires_grad]
            state = *buffers.items(), *frozen
            self.buffers += [x for x in state if not torch.nn.parameter.is_lazy(x[1])]
            # An attribute that is a slice could be one of the data set.
            held = [[*x.values()] if type(x) is dict else x for x in vars(each).values()]
            owned = [x for x in tensors_in(*held) if _is_whole(x)]
            for x in *each.parameters(recurse=False), *buffers.values(), *owned:
                if not (x.requires_grad or torch.nn.parameter.is_lazy(x)):
                    self._shared.add(_storage(x))

    def _note_draw(self, op: Op, results: list[Tensor]) -> None:
        """Note a model's draw by position. A loader may draw too, and a lazy module."""
        seen, self._draws_seen = self._draws_seen, batches.own.draws_outside
        if seen == self._draws_seen or any(isinstance(x, torch.nn.Parameter) for x in results):
            return
        if "dropout" in op.name() or _is_in_a_module():
            self.draw_by_position = str(op.overloadpacket)

    def note(self, op: Op, arguments: Arguments, options: Options, out: Any) -> None:
        """Follow an op that has just run below autograd."""
        kind, writes = _facts(op)
        if kind is _Kind.VIEW:
            return
        results = tensors_in(out, arguments[:1] if writes else None)
        if kind is _Kind.OTHER:
            given = tensors_in(*arguments, *options.values())
            shared = [x for x in given if self.is_shared(x)]
            is_shared = len(shared) == len(given)
            if not is_shared and any(x.requires_grad for x in shared):
                self.mixing_ops[compat.next_node_number() - 1] = str(op.overloadpacket)
            elif not is_shared and len(given) == 1 and self.is_literal(given[0]):
                self._literals.update(map(_storage, results))
        elif kind is _Kind.RANDOM or not results:
            is_shared = False
            self._note_draw(op, results)
        elif kind is _Kind.LITERAL:
            is_shared = results[0].ndim == 0 and _is_in_a_module()
            self._literals.add(_storage(results[0]))
        else:
            are_positions = "arange" in op.name() and not results[0].is_floating_point()
            is_shared = results[0].ndim == 0 or are_positions or _is_in_a_module()
        if is_shared:
            self._shared.update(map(_storage, results))
            _shared_indices.update(_storage(x) for x in results if not x.is_floating_point())
        elif writes:
            for x in results:
                if self.is_shared(x):
                    self._writers[_storage(x)] = str(op)
                self.unshare(x)


def _is_whole(x: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(x):
        return False
    return x.layout is not torch.strided or local(x).nbytes >= _storage(x).nbytes()
