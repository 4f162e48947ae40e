"""Where a kernel leaves word of a fault, when the host does not wait for it."""

import ctypes
import threading
from typing import NamedTuple

Message = tuple[type[Exception], str]


class Post(NamedTuple):
    mailbox: int  # its address
    message: int


class Mailbox:
    """Host memory that kernels can write: a message's number, or 0, then a value and its limit."""

    BYTES = 24

    def __init__(self, host: int, on_device: int) -> None:
        self.words, self.address = (ctypes.c_int64 * 3).from_address(host), on_device
        self.words[0] = 0
        self._messages: list[Message] = []
        self._lock = threading.Lock()

    def number_of(self, message: Message) -> int:
        """Return the number that stands for a message. Its text may have a field for each value."""
        with self._lock:
            if message not in self._messages:
                self._messages.append(message)
            return self._messages.index(message) + 1

    def take(self) -> Exception | None:
        """Empty the mailbox, and return its fault if it has one. No kernel may be running."""
        with self._lock:
            (number, *values), self.words[0] = self.words, 0
        if not number:
            return None
        kind, text = self._messages[number - 1]
        return kind(f"in an earlier op on the GPU or replay of a graph, {text.format(*values)}")
