"""The dispatch mode that sees ops below autograd, and the key that catches composites above it."""

import collections
import functools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._functorch.autograd_function import custom_function_call
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from reprosum.torch._mode.routes import IMPLICIT, Route, has_kernel, route_of
from reprosum.torch._ops import keys
from reprosum.torch._ops.arithmetic import are_plain
from reprosum.torch._ops.table import COMPOSITES, Unsupported, has_floats

# torch leaves this key free. It lies above autograd, and is on only in the threads that ask for it.
_KEY_NAME = "TESTING_ONLY_GenericMode"
KEY: Any = torch._C._parse_dispatch_key(_KEY_NAME)

# By id, since an op hashes in Python. route_of() keeps each alive.
_routes: dict[int, Route] = {}
_ARITHMETIC = {f"aten.{name}{suffix}" for name in ("add", "sub", "mul") for suffix in ("", "_")}
_ARGUMENT_ERRORS = ValueError, TypeError, IndexError, RuntimeError, ZeroDivisionError
_ADVICE = (
    "Compute it outside the block, or write it with other ops. "
    'reproducible(unsupported="warn") would run torch\'s own, whose bits can differ.'
)


def _has_own_dispatch(kind: Any) -> bool:
    return kind is not FakeTensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _has_no_values(arguments: Any, options: Any) -> bool:
    """Say whether the op works on meta or fake tensors."""
    for x in arguments:
        x = x[0] if isinstance(x, list) and x else x
        if isinstance(x, Tensor) and (x.is_meta or isinstance(x, FakeTensor)):
            return True
    is_faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return is_faking or getattr(options.get("device"), "type", None) == "meta"


def _raise_as_torch_would(op: Any, arguments: Any, options: Any) -> None:
    """Copies on the CPU keep a target unchanged, and a GPU's context alive."""
    without_key = torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(KEY))
    with without_key, _disable_current_modes(), torch.no_grad(), torch.random.fork_rng([]):
        given = tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), (arguments, options))
        op(*given[0], **given[1])


def _warn_if_outside(mode: "Dispatcher", _: Any) -> None:
    if current() is None and not mode.has_warned_of_backward:
        mode.has_warned_of_backward = True
        message = "backward() is running outside reproducible(), so its gradients are torch's own"
        warnings.warn(message, stacklevel=2)


class Dispatcher(TorchDispatchMode):
    """One serves all the blocks that are nested in a thread, and autograd's threads with it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: collections.Counter[tuple[str, str]] = collections.Counter()
        self.warns, self.warned = False, set[str]()
        self.has_warned_of_backward, self.batches = False, keys.batches.own
        self.batches.modes_entered += 1
        self.newest: weakref.ref[Tensor] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch's wrapper for that costs microseconds an op. The code is marked instead, below."""
        return False

    def watch_newest(self) -> None:
        """A replaced op's result has its place in the graph only once the op has returned."""
        out, self.newest = None if self.newest is None else self.newest(), None
        # Asking a view for its grad_fn can rebuild that, which must not happen below autograd.
        if out is not None and not out._is_view() and out.grad_fn is not None:
            out.grad_fn.register_prehook(functools.partial(_warn_if_outside, self))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.newest is not None:
            self.watch_newest()
        if types and any(map(_has_own_dispatch, types)):
            return NotImplemented  # a subclass first turns the op into ones on plain tensors
        route = _routes.get(id(op)) or _routes.setdefault(id(op), route_of(op))
        if route.kind == "safe" or (route.name in _ARITHMETIC and not kwargs and are_plain(*args)):
            self.calls["safe", route.name] += 1
            return op._op(*args, **kwargs)
        if route.kind == "replaced":
            return self.replace(op, route, args, kwargs)
        if route.kind == "unknown":
            return self.run_unknown(op, route, args, kwargs)
        with self:  # inference mode leaves these whole
            if route.kind == "composite" and route.rule.when(*args, **kwargs):
                return self.compose(op, route, args, kwargs)
            return op._op_dk(IMPLICIT, *args, **kwargs)

    def replace(self, op: Any, route: Route, arguments: Any, options: Any) -> Any:
        try:
            is_needed = route.rule.when(*arguments, **options)
            if is_needed and not _has_no_values(arguments, options):
                return self.run_rule(route, arguments, options)
        except Unsupported as reason:
            self.refuse(route, str(reason))
            return op(*arguments, **options)
        except _ARGUMENT_ERRORS as error:
            if not _has_no_values(arguments, options):
                if not isinstance(error, torch.OutOfMemoryError):
                    _raise_as_torch_would(op, arguments, options)
                raise
            is_needed = False
        self.calls["replaced" if is_needed else "safe", route.name] += 1
        return op._op(*arguments, **options)

    def run_rule(self, route: Route, arguments: Any, options: Any) -> Any:
        keys.batches.in_force = self.batches
        with torch.set_grad_enabled(False):
            out = route.rule.compute(*arguments, **options)
        self.calls["replaced", route.name] += 1
        first = out[0] if isinstance(out, tuple) else out
        if torch.is_grad_enabled() and isinstance(first, Tensor):
            self.newest = weakref.ref(first)
        return out

    def compose(self, op: Any, route: Route, arguments: Any, options: Any) -> Any:
        try:
            out = route.rule.compute(*arguments, **options)
        except (ValueError, TypeError, IndexError):
            _raise_as_torch_would(op, arguments, options)
            raise
        self.calls["replaced", route.name] += 1
        return out

    def run_unknown(self, op: Any, route: Route, arguments: Any, options: Any) -> Any:
        """An op that has no rule is safe if it neither takes nor gives floats."""
        takes_floats = has_floats(*arguments, **options) and not _has_no_values(arguments, options)
        if takes_floats:
            self.refuse(route, "")
        out = op(*arguments, **options)
        if not takes_floats and has_floats(out) and not _has_no_values(tree_leaves(out), {}):
            self.refuse(route, "")
        elif not takes_floats:
            self.calls["safe", route.name] += 1
        return out

    def refuse(self, route: Route, reason: str) -> None:
        self.calls["unsupported", route.name] += 1
        message = f"{route.name} has no reproducible form {reason}".strip()
        if not self.warns:
            raise NotImplementedError(f"{message}. {_ADVICE}") from None
        if route.name not in self.warned:
            self.warned.add(route.name)
            warnings.warn(f"{message}. Running torch's own, whose bits can differ.", stacklevel=2)


set_code_exec_strategy(
    Dispatcher.__torch_dispatch__.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
)


def current() -> Dispatcher | None:
    return next((x for x in _get_current_dispatch_mode_stack() if isinstance(x, Dispatcher)), None)


def _is_autocast_next(op: Any, key_set: Any) -> bool:
    """Autocast converts the arguments and calls the op afresh, so we shall see it again."""
    for key in torch._C.DispatchKey.AutocastCPU, torch._C.DispatchKey.AutocastCUDA:
        if key_set.has(key) and has_kernel(op, key):
            return True
    return False


def _catch(op: Any, key_set: Any, *arguments: Any, **options: Any) -> Any:
    mode, route = current(), route_of(op)
    if mode is None or _is_autocast_next(op, key_set) or not route.rule.when(*arguments, **options):
        return op.redispatch(key_set.remove(KEY), *arguments, **options)
    return mode.compose(op, route, arguments, options)


def _register() -> list[Any]:
    """Do so once and for all: changing the dispatcher's tables could crash another thread."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    custom_function_call.fallthrough(KEY)  # torch.func dispatches autograd.Function in Python
    for name in COMPOSITES:
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if has_kernel(op, IMPLICIT):
                aten.impl(op, functools.partial(_catch, op), _KEY_NAME, with_keyset=True)
    return [others, aten]


_libraries = _register()
