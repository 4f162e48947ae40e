"""The blocks that are open in a thread, whose asyncio tasks may leave them in any order."""

import contextvars
from typing import Any, Generic, TypeVar

Scope = TypeVar("Scope")

# What the running task has entered or inherited, outermost first. Some may have closed since.
_entered: contextvars.ContextVar[tuple[tuple["Scopes[Any]", Any], ...]]
_entered = contextvars.ContextVar("reprosum.scopes", default=())


class Scopes(Generic[Scope]):
    """The open scopes of one kind, which compare by identity."""

    def __init__(self) -> None:
        self.open: list[Scope] = []

    def enter(self, scope: Scope) -> None:
        still_open = [(scopes, each) for scopes, each in _entered.get() if each in scopes.open]
        _entered.set((*still_open, (self, scope)))
        self.open.append(scope)

    def leave(self, scope: Scope) -> None:
        if scope in self.open:
            self.open.remove(scope)

    def of_this_task(self) -> list[Scope]:
        return [each for scopes, each in _entered.get() if scopes is self and each in self.open]
