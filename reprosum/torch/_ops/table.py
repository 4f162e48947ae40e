"""The table of replaced ops. Each is named as in aten, for all its overloads and spellings."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from reprosum.torch._ops import captures
from reprosum.torch._ops.safe import SAFE

Function = TypeVar("Function", bound=Callable[..., Any])
Test = Callable[..., bool]


class Unsupported(Exception):
    """A rule has no recipe for these arguments. Its message says which."""


class Kind(enum.Enum):
    EXACT = enum.auto()
    RECIPE = enum.auto()
    ORDERED = enum.auto()  # it only settles ties


class Rule(NamedTuple):
    """What the mode runs in place of an op, and when."""

    compute: Callable[..., Any]
    kind: Kind
    when: Test  # if this is false of the arguments, torch's own result is uniquely defined


REPLACED: dict[str, Rule] = {}
# Caught above autograd, since torch would pick their route by layout, batch size or device.
COMPOSITES: dict[str, Rule] = {}
# Caught there too, since torch's derivative would follow the order of the terms.
DERIVATIVES: dict[str, Rule] = {}
# Other libraries' ops, by their qualified names. These too are caught above autograd.
FOREIGN: dict[str, Rule] = {}
# Ways to spare an in-place op the whole of its target. Each says whether it has done the op.
UPDATES: dict[str, Test] = {}


def is_inexact(dtype: torch.dtype | None) -> bool:
    return dtype is not None and (dtype.is_floating_point or dtype.is_complex)


def has_floats(*arguments: object, **options: object) -> bool:
    for x in (*arguments, *options.values()) if options else arguments:
        if isinstance(x, Tensor):
            if x.dtype.is_floating_point or x.dtype.is_complex:
                return True
        elif isinstance(x, list | tuple) and has_floats(*x):
            return True
    return False


def always(*_: object, **__: object) -> bool:
    return True


def _declarer(table: dict[str, Rule], kind: Kind) -> Callable[..., Callable[[Function], Function]]:
    """Return a decorator that enters a function in this table, under each of the ops' names."""

    def declare(*names: str, when: Test = has_floats) -> Callable[[Function], Function]:
        def enter(function: Function) -> Function:
            table.update(dict.fromkeys(names, Rule(function, kind, when)))
            return function

        return enter

    return declare


exact, recipe, ordered = (_declarer(REPLACED, kind) for kind in Kind)
exact_composite, composite = _declarer(COMPOSITES, Kind.EXACT), _declarer(COMPOSITES, Kind.RECIPE)
derivative = _declarer(DERIVATIVES, Kind.RECIPE)
foreign = functools.partial(_declarer(FOREIGN, Kind.RECIPE), when=always)


def extend(*names: str, when: Test) -> Callable[[Function], Function]:
    """Give some arguments of ops that already have a rule to another function."""

    def either(special: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(usual)
        def compute(*arguments: Any, **options: Any) -> Any:
            return (special if when(*arguments, **options) else usual)(*arguments, **options)

        return compute

    def enter(function: Function) -> Function:
        for name in names:
            rule = REPLACED[name]
            REPLACED[name] = rule._replace(compute=either(function, rule.compute))
        return function

    return enter


def update(*names: str) -> Callable[[Function], Function]:
    """Enter a shortcut for these in-place ops in UPDATES."""

    def enter(function: Function) -> Function:
        UPDATES.update(dict.fromkeys(names, function))
        return function

    return enter


def require(condition: object) -> None:
    """Refuse what torch refuses. The mode then has torch raise its own error."""
    if condition is True:
        return
    if isinstance(condition, Tensor) and captures.is_captured(condition):
        require_later(condition)
    elif not condition:
        raise ValueError("the arguments' dtypes, shapes or values do not suit this op")


def require_later(condition: Tensor) -> None:
    """Do as require() without waiting for a GPU. The caller must be safe if it is false."""
    if condition.is_cuda:
        captures.defer_unless(condition, ValueError, "an op was given values that it refuses")
    else:
        require(condition)


def open_capture(need: str) -> captures.Capture:
    """Return the capture in progress, or refuse the op, saying what it needs one for."""
    capture = captures.current()
    if capture is None:
        raise Unsupported(
            f"in this CUDA graph, since it {need}: enter the mode before the capture begins, and "
            "capture one torch.cuda.CUDAGraph at a time"
        )
    return capture


def refusal(reason: str = "") -> Callable[..., NoReturn]:
    """Return a rule's function for arguments that have no recipe."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise Unsupported(reason)

    return refuse


def call(name: str, *arguments: Any, **options: Any) -> Any:
    """Run an op by its name, as the mode would."""
    rule = REPLACED.get(name)
    if rule is not None and rule.when(*arguments, **options):
        return rule.compute(*arguments, **options)
    if rule is None and name not in SAFE:
        raise Unsupported
    return getattr(torch.ops.aten, name)(*arguments, **options)
