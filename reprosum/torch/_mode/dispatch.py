"""The dispatch mode, which sees each op below autograd."""

import collections
import dataclasses
import functools
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reprosum._libraries.torch import compat, late_faults, registry
from reprosum._libraries.torch.compat import Arguments, Op, Options
from reprosum._libraries.torch.tensors import SCALAR_TYPES
from reprosum.torch._host import interrupts, patches
from reprosum.torch._host.dispatch_keys import ABOVE_AUTOGRAD, IMPLICIT
from reprosum.torch._host.dtensors import is_sharded_type
from reprosum.torch._host.scopes import Scopes
from reprosum.torch._mode import hooks, subnormals
from reprosum.torch._mode.advice import advised
from reprosum.torch._mode.hooks import OpenBatch, ShardFollower, observers
from reprosum.torch._mode.routes import BUILT_FROM_OPS, Route, Way, route_of
from reprosum.torch._ops import keys
from reprosum.torch._ops.captures import is_captured
from reprosum.torch._ops.elementwise import integers
from reprosum.torch._ops.elementwise.arithmetic import are_safe
from reprosum.torch._ops.nn import vision
from reprosum.torch._ops.sparse.duplicates import with_duplicates_added
from reprosum.torch._ops.table import FOREIGN, Unsupported, has_floats

# By id, since an op hashes in Python. route_of() keeps each alive.
_routes: dict[int, Route] = {}
_ARITHMETIC = {f"aten.{name}{suffix}" for name in ("add", "sub", "mul") for suffix in ("", "_")}
_SAFE, _REPLACED = Way.SAFE, Way.REPLACED  # members are slow to look up
_ARGUMENT_ERRORS = ValueError, TypeError, IndexError, RuntimeError, ZeroDivisionError


class Policy(NamedTuple):
    """What to do with an unsupported op."""

    unsupported: str
    allowed: frozenset[str]
    warned: set[str]


@dataclasses.dataclass(eq=False)
class Block:
    policy: Policy
    had_grad: bool = True
    batch: OpenBatch | None = None  # the global_batch() that was open already


def _has_own_dispatch(kind: type[Tensor]) -> bool:
    return (
        kind is not compat.FakeTensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


def _is_meta_or_fake(x: Tensor) -> bool:
    return x.is_meta or isinstance(x, compat.FakeTensor)


def _has_no_values(arguments: Arguments, options: Options) -> bool:
    """Say whether the op works on meta or fake tensors."""
    for x in arguments:
        x = x[0] if type(x) is list and x else x
        if type(x) is Tensor:
            if x.is_meta:
                return True
        elif type(x) not in SCALAR_TYPES and isinstance(x, Tensor) and _is_meta_or_fake(x):
            return True
    if options and getattr(options.get("device"), "type", None) == "meta":
        return True
    return bool(compat.count_modes()) and compat.infra_mode(compat.FAKE) is not None


def _raise_as_torch_would(op: Op, arguments: Arguments, options: Options) -> None:
    """Run torch's own op, so that any error is torch's.

    Copies on the CPU keep a target unchanged, and a GPU's context alive.
    """
    with (
        ABOVE_AUTOGRAD.skipped(),
        compat.without_modes(),
        torch.no_grad(),
        torch.random.fork_rng([]),
    ):
        given = compat.tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), (arguments, options))
        op(*given[0], **given[1])


def _warn_if_outside(mode: "Dispatcher", _: object) -> None:
    if current() is None and not mode.has_warned_of_backward:
        mode.has_warned_of_backward = True
        message = "backward() is running outside reproducible(), so its gradients are torch's own"
        warnings.warn(message, stacklevel=2)


class Dispatcher(compat.DispatchMode, registry.ExactMode):
    """Our mode. One serves all the blocks that are open in a thread, and autograd's threads."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.calls: collections.Counter[tuple[str, str]] = collections.Counter()
        self.blocks = Scopes[Block]()
        self.has_warned_of_backward, self.batches = False, keys.batches.own
        self.batches.modes_entered += 1
        self.newest: weakref.ref[Tensor] | None = None
        self.batch: OpenBatch | None = None
        self.shards: ShardFollower | None = None  # until there are any
        # inference_mode turns them off for its own length, and may end before we do.
        self.had_autograd_threads = (
            torch.autograd.is_multithreading_enabled() or torch.is_inference_mode_enabled()
        )
        self.knows_torchs_threads = False  # whether they flush subnormals

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Decline torch's wrapper, since never_compile marks the method instead, below."""
        return False

    def watch_newest(self) -> None:
        """Watch the last replaced op's result, which gets its node only once the op returns."""
        out, self.newest = None if self.newest is None else self.newest(), None
        self.watch(out)

    def watch(self, out: Tensor | None) -> None:
        """Have a result's node warn if backward() runs it outside the mode."""
        # Asking a view for its grad_fn can rebuild that, which must not happen below autograd.
        if out is not None and not compat.is_view(out) and out.grad_fn is not None:
            out.grad_fn.register_prehook(functools.partial(_warn_if_outside, self))

    def __torch_dispatch__(
        self, op: Op, types: Any, args: Arguments = (), kwargs: Any = None
    ) -> Any:
        had_grad, modes = torch.is_grad_enabled(), compat.count_modes()
        try:
            if self.newest is not None:
                self.watch_newest()
            if types and any(map(_has_own_dispatch, types)):
                others = filter(_has_own_dispatch, types)
                if not (self.blocks.open and all(map(is_sharded_type, others))):
                    return NotImplemented  # a subclass first turns the op into plain tensors' ones
                out = self.run_sharded(op, args, kwargs)
            elif not self.blocks.open:  # the process was disabled from another thread
                return op(*args, **kwargs)
            elif self.shards is None:
                out = self.run(op, args, kwargs)
            else:
                out = self.shards.follow(op, lambda: self.run(op, args, kwargs), args)
            if self.batch is not None:
                self.batch.note(op, args, kwargs, out)
            return out
        except BaseException as error:
            interrupts.mend(error, had_grad, modes)
            raise

    def run(self, op: Op, args: Arguments, kwargs: Options) -> Any:
        route = _routes.get(id(op)) or _new_route(op)
        if subnormals.are_flushed_here():
            self.refuse(subnormals.SETTING, "while it is on")
        if observers and route.way not in BUILT_FROM_OPS:
            out = observers[0](op, lambda *a, **k: self.follow(op, route, a, k), args, kwargs)
        else:
            out = self.follow(op, route, args, kwargs)
        if late_faults.unsettled:
            late_faults.raise_any(waits=False)
        if not self.knows_torchs_threads and subnormals.may_take_threads(out, args):
            if subnormals.are_flushed_by_torchs_threads():
                self.refuse(subnormals.SETTING, "in threads that torch started while it was on")
            self.knows_torchs_threads = True
        return out

    def run_sharded(self, op: Op, args: Arguments, kwargs: Options) -> Any:
        hooks.dtensor_runner.prepare()
        if (route := route_of(op)).way in BUILT_FROM_OPS:
            return self.follow(op, route, args, kwargs)
        return hooks.dtensor_runner.follow(op, self.run, args, kwargs)

    def follow(self, op: Op, route: Route, args: Arguments, kwargs: Options) -> Any:
        if route.requantises and integers.is_quantised(*args):
            self.refuse(route.name, "for quantised tensors")
            return op(*args, **kwargs)
        if route.adds_duplicates and getattr(args[0], "is_sparse", False):
            args = with_duplicates_added(route.name, args, kwargs)
        if route.way is _SAFE or (route.name in _ARITHMETIC and not kwargs and are_safe(*args)):
            self.calls["safe", route.name] += 1
            return op._op(*args, **kwargs)
        if route.way is _REPLACED:
            return self.replace(op, route, args, kwargs)
        if route.way is Way.UNKNOWN:
            return self.run_unknown(op, route, args, kwargs)
        compat.push_mode(self)  # inference mode leaves composites whole
        try:
            return self.decompose(op, route, args, kwargs)
        finally:
            compat.pop_mode(None)

    def decompose(self, op: Op, route: Route, arguments: Arguments, options: Options) -> Any:
        if route.way is Way.COMPOSITE and route.rule.when(*arguments, **options):
            return self.compose(op, route, arguments, options)
        return op._op_dk(IMPLICIT, *arguments, **options)

    def replace(self, op: Op, route: Route, arguments: Arguments, options: Options) -> Any:
        try:
            is_needed = route.rule.when(*arguments, **options)
            if is_needed and not _has_no_values(arguments, options):
                return self.run_rule(route, arguments, options)
        except Unsupported as reason:
            self.refuse(route.name, str(reason))
            return op(*arguments, **options)
        except _ARGUMENT_ERRORS as error:
            if not _has_no_values(arguments, options):
                if any(isinstance(x, Tensor) and is_captured(x) for x in arguments):
                    error.add_note(f"reprosum's {route.name} was being captured in a CUDA graph")
                elif op.namespace == "aten" and not isinstance(error, torch.OutOfMemoryError):
                    _raise_as_torch_would(op, arguments, options)
                raise
            is_needed = False
        self.calls["replaced" if is_needed else "safe", route.name] += 1
        return op._op(*arguments, **options)

    def run_rule(self, route: Route, arguments: Arguments, options: Options) -> Any:
        keys.batches.in_force = self.batches
        had_grad, thread = torch.is_grad_enabled(), late_faults.thread
        try:
            compat.set_grad_enabled(False)
            thread.is_in_rule = True
            out = route.rule.compute(*arguments, **options)
        finally:
            thread.is_in_rule = False
            compat.set_grad_enabled(had_grad)
        self.calls["replaced", route.name] += 1
        first = out[0] if isinstance(out, tuple) else out
        if had_grad and isinstance(first, Tensor):
            self.newest = weakref.ref(first)
        return out

    def compose(self, op: Op, route: Route, arguments: Arguments, options: Options) -> Any:
        def run() -> Any:
            if self.batch is None:
                return route.rule.compute(*arguments, **options)
            return self.batch.compose(route.name, route.rule.compute, arguments, options)

        try:
            out = run() if self.shards is None else self.shards.follow(op, run, arguments)
        except (ValueError, TypeError, IndexError):
            if op.name() not in FOREIGN:
                _raise_as_torch_would(op, arguments, options)
            raise
        self.calls["replaced", route.name] += 1
        return out

    def run_unknown(self, op: Op, route: Route, arguments: Arguments, options: Options) -> Any:
        """Run an op of torch's own that has no rule. It is safe if no floats are involved."""
        takes_floats = (
            isinstance(op, compat.HigherOrderOp)
            or has_floats(*arguments, **options)
            or integers.may_hide_floats(op, arguments, options)
        )
        takes_floats = takes_floats and not _has_no_values(arguments, options)
        if takes_floats:
            self.refuse(route.name, "")
        out = op(*arguments, **options)
        if not takes_floats and has_floats(out) and not _has_no_values(compat.tree_leaves(out), {}):
            self.refuse(route.name, "")
        elif not takes_floats:
            self.calls["safe", route.name] += 1
        return out

    @property
    def policy(self) -> Policy:
        """The innermost block's. Autograd's threads and tasks with none get the thread's newest."""
        return (self.blocks.of_this_task() or self.blocks.open)[-1].policy

    def refuse(self, name: str, reason: str) -> None:
        """Count an unsupported op, and raise, warn or let it pass as the policy says."""
        self.calls["unsupported", name] += 1
        message, policy = f"{name} has no reproducible form {reason}".strip(), self.policy
        if name in policy.allowed or name in policy.warned:
            return
        if policy.unsupported == "raise":
            raise NotImplementedError(advised(message, name)) from None
        policy.warned.add(name)
        warnings.warn(f"{message}. Running torch's own, whose bits can differ.", stacklevel=2)


compat.never_compile(Dispatcher.__torch_dispatch__)


def forget_routes() -> None:
    route_of.cache_clear()
    _routes.clear()


def _new_route(op: Op) -> Route:
    adapt_torchvision()  # it may have been imported since the mode began
    return _routes.setdefault(id(op), route_of(op))


def adapt_torchvision() -> None:
    """Take away the choices that torchvision makes by device, in Python."""
    if hasattr(sys.modules.get("torchvision"), "get_image_backend"):  # its last definitions
        wrap_for_good(patches.Patch.BATCHED_NMS, vision.nms_as_on_the_cpu)
        wrap_for_good(patches.Patch.COMPILED_ROI_ALIGN, lambda *_: False)


def on_this_thread() -> Dispatcher | None:
    for at in range(compat.count_modes()):
        if isinstance(mode := compat.mode_at(at), Dispatcher):
            return mode
    return None


def current() -> Dispatcher | None:
    """Return the dispatcher if the caller is in the mode."""
    mode = on_this_thread()
    return mode if mode is not None and mode.blocks.open else None


def open_batch() -> OpenBatch | None:
    mode = current()
    return None if mode is None else mode.batch


def wrap_for_good(patch: patches.Patch, replacement: Callable[..., Any]) -> patches.Function:
    """Apply in_the_mode to one of the listed functions, once. Return the original."""
    return patches.wrap(patch, lambda original: in_the_mode(original, replacement))


def in_the_mode(original: patches.Function, replacement: Callable[..., Any]) -> patches.Function:
    """Wrap a function of torch's. The replacement gets the original, and then its arguments."""
    replacement = interrupts.mended(replacement)

    @functools.wraps(original)
    def either(*arguments: Any, **options: Any) -> Any:
        if current() is None:
            return original(*arguments, **options)
        return replacement(original, *arguments, **options)

    return either
