"""Records each op that computes or copies: from the mode if that is on, and else from a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch import compat, registry
from reprosum._libraries.torch.compat import Arguments, Op, Options
from reprosum._traces.expect import Expectation
from reprosum._traces.file import Writer, opening
from reprosum.torch._host.dispatch_keys import IMPLICIT, KEY_OF_TRACES, SpareKey, has_kernel
from reprosum.torch._mode import dispatch, hooks
from reprosum.torch._trace import hashes, places

# It lies beside the dispatch modes: above them in some releases of torch, and below in others.
# Unlike a mode, it does not make torch choose other formulas.
BELOW_AUTOGRAD = SpareKey(KEY_OF_TRACES)
# torch passes this slot on to autograd's threads.
_SLOT = "reprosum.trace"
# Collectives return before their tensors are ready.
_UNTRACED_NAMESPACES = "prim", "profiler", "c10d", "_c10d_functional", "c10d_functional"
# A DataLoader makes these calls in the order in which its workers finish.
_UNTRACED = "set_", "_pin_memory", "is_pinned", "record_stream", "_unsafe_view"
_ALLOCATIONS = (
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
)
# These read only the shape of their first argument, as do new_* and *_like.
_OVERWRITES = (
    "copy_",
    "fill_",
    "zero_",
    "normal_",
    "uniform_",
    "bernoulli_",
    "random_",
    "exponential_",
    "log_normal_",
    "cauchy_",
    "geometric_",
)
# Scratch that a forward op leaves partly unwritten: its number among the outputs, and its name
# among the backward op's arguments.
_SCRATCH_OUTPUTS = {
    "mkldnn_rnn_layer": (3,),
    "_cudnn_rnn": (3, 4),
    "cudnn_batch_norm": (3,),
    "_ctc_loss": (1,),
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "_scaled_dot_product_flash_attention": (6, 7, 8),
    "_scaled_dot_product_efficient_attention": (1, 2, 3),
    "_scaled_dot_product_cudnn_attention": (6, 7, 8),
}
_SCRATCH_INPUTS = (
    "workspace",
    "reserve",
    "reserveSpace",
    "weight_buf",
    "log_alpha",
    "offset2bag",
    "bag_size",
    "maximum_indices",
    "philox_seed",
    "philox_offset",
    "logsumexp",
)
_SETTINGS = bool, int, float, complex, str, torch.dtype


class Watcher:
    """The traces that a thread writes to, each with the thread's number in it."""

    def __init__(self) -> None:
        self.traces: dict[Writer | Expectation, int] = {}
        self.places = places.Places()


def watcher() -> Watcher | None:
    return (compat.has_slot(_SLOT) and compat.get_slot(_SLOT)) or None


def watch(writer: Writer | Expectation, thread: int) -> None:
    if (own := watcher()) is None:
        compat.set_slot(_SLOT, own := Watcher())
    own.traces[writer] = thread
    BELOW_AUTOGRAD.turn(True)
    hooks.observers.append(_observe)
    registry.watchers.append(_is_watching)


def unwatch(writer: Writer | Expectation) -> None:
    hooks.observers.pop()
    registry.watchers.pop()
    if (own := watcher()) is not None:
        own.traces.pop(writer, None)
        if not own.traces:
            BELOW_AUTOGRAD.turn(False)
            compat.clear_slot(_SLOT)


def _is_watching() -> bool:
    key = BELOW_AUTOGRAD.key
    return BELOW_AUTOGRAD.is_on() and not compat.is_excluded(key)


@functools.lru_cache(1 << 14)
def _tensor_opening(name: str, path: str | None, dtype: torch.dtype, shape: Sequence[int]) -> str:
    label = name if path is None else f"{name} = {path}"
    return opening(label, f"{str(dtype).removeprefix('torch.')}{tuple(shape)}")


_record_opening = functools.lru_cache(1 << 14)(opening)


def _describe(
    name: str, value: object, is_read: bool, tensors: list[str], settings: list[str]
) -> None:
    if isinstance(value, Tensor):
        shape = () if value.is_nested else value.shape
        start = _tensor_opening(name, places.name_of(value), value.dtype, shape)
        tensors.append(f'{start}"{hashes.of_tensor(value) if is_read else ""}"]')
    elif isinstance(value, _SETTINGS):
        settings.append(f"{name}={value}")
    elif isinstance(value, list | tuple):
        for number, each in enumerate(value):
            _describe(f"{name}[{number}]", each, is_read, tensors, settings)


class _Op:
    def __init__(self, op: Op) -> None:
        name, schema = op.overloadpacket.__name__, op._schema
        self.label, self.allocates = str(op.overloadpacket), name in _ALLOCATIONS
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.names = [argument.name for argument in schema.arguments]
        self.unread = {x.name for x in schema.arguments if x.is_out or x.name in _SCRATCH_INPUTS}
        if name in _OVERWRITES or name.startswith("new_") or name.endswith("_like"):
            self.unread.add("self")
        changed = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
        returned = {x for out in schema.returns if out.alias_info for x in out.alias_info.after_set}
        self.changed = [
            x.name
            for x in schema.arguments
            if x.name in changed and not returned & set(x.alias_info.after_set)
        ]
        self.scratch = _SCRATCH_OUTPUTS.get(name, ())

    def record(
        self, own: Watcher, run: Callable[..., Any], arguments: Arguments, options: Options
    ) -> Any:
        head = _record_opening(self.label, self.is_random, *own.places.now())
        named = dict(zip(self.names, arguments, strict=False), **options)
        inputs, outputs, settings = [], [], []  # type: list[str], list[str], list[str]
        for name, value in named.items():
            _describe(name, value, name not in self.unread, inputs, settings)
        digest = hashes.of_text(",".join(settings)) if settings else ""
        out = run(*arguments, **options)
        for number, value in enumerate(out if isinstance(out, tuple) else (out,)):
            _describe(str(number), value, number not in self.scratch, outputs, settings)
        for name in self.changed:
            _describe(name, named.get(name), True, outputs, settings)
        for writer, thread in list(own.traces.items()):
            writer.add(thread, head, digest, ",".join(inputs), ",".join(outputs))
        return out


def _cleared(out: Tensor) -> Tensor:
    """Zero new memory, whose old contents would be hashed once the tensor is partly filled."""
    if type(out) is Tensor and out.layout is torch.strided and not out.is_meta:
        with compat.without_python_dispatch():
            out.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return out


def _is_traced(op: Op) -> bool:
    """Say whether an op belongs in a trace.

    A view computes nothing. lift_fresh is one in name, but is where Python's data comes in.
    """
    if not isinstance(op, compat.OpOverload) or op.namespace in _UNTRACED_NAMESPACES:
        return False
    name = op.overloadpacket.__name__
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return name == "lift_fresh" or not (is_view or name in _UNTRACED)


# By id, since an op hashes in Python. torch keeps each alive.
_ops: dict[int, _Op | None] = {}


def _observe(op: Op, run: Callable[..., Any], arguments: Arguments, options: Options) -> Any:
    if id(op) not in _ops:
        _ops[id(op)] = _Op(op) if _is_traced(op) else None
    own, known = watcher(), _ops[id(op)]
    with BELOW_AUTOGRAD.skipped(), compat.without_torch_function():
        # Fake tensors, as in torch.compile, run as meta ones.
        if own is None or known is None or compat.is_running_as_meta():
            return run(*arguments, **options)
        if known.allocates:
            return _cleared(run(*arguments, **options))
        return known.record(own, run, arguments, options)


def _kernel(op: Op, keys: Any, /, *arguments: Any, **options: Any) -> Any:
    if compat.count_modes() and dispatch.current():
        with BELOW_AUTOGRAD.skipped():
            return op(*arguments, **options)
    return _observe(op, op._op, arguments, options)


compat.never_compile(_kernel)
_caught: set[str] = set()


def catch_all_ops() -> None:
    """Give each op that is traced a kernel, once.

    Of a composite, or an op that is defined later, the kernels see the ops that it calls.
    """
    for name in set(compat.op_names()) - _caught:
        _caught.add(name)
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        op = getattr(
            getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None
        )
        if _is_traced(op) and (has_kernel(op, "CPU") or not has_kernel(op, IMPLICIT)):
            BELOW_AUTOGRAD.catch(op, functools.partial(_kernel, op))
