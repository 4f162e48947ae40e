"""Where the mode lets its users in. It imports none of them."""

from collections.abc import Callable
from typing import Any, Protocol

from reprosum._libraries.torch.compat import Arguments, Op, Options

RunOp = Callable[[Op, Arguments, Options], Any]


class OpenBatch(Protocol):
    """A global_batch() block, while it is open."""

    @property
    def spans_ranks(self) -> bool: ...
    def note(self, op: Op, arguments: Arguments, options: Options, out: Any, /) -> None:
        """See an op that has just run below autograd."""

    def compose(
        self, name: str, compute: Callable[..., Any], arguments: Arguments, options: Options, /
    ) -> Any:
        """Run one of the mode's composites."""

    def run_backward(self, engine: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Stand in for autograd's engine."""

    def close(self) -> None: ...


class ShardFollower(Protocol):
    """Knows which part of a DTensor each plain tensor is."""

    def follow(self, op: Op, run: Callable[[], Any], arguments: Arguments, /) -> Any: ...


class DTensorRunner(Protocol):
    def prepare(self) -> None:
        """Get ready for an op on DTensors, also one that is built from others."""

    def follow(self, op: Op, run: RunOp, arguments: Arguments, options: Options, /) -> Any:
        """Run an op on DTensors, by running ops on their shards."""


dtensor_runner: DTensorRunner
# While a trace is open, this holds what runs each op for it: (op, run, arguments, options).
observers: list[Callable[[Op, Callable[..., Any], Arguments, Options], Any]] = []
