"""Where a replayed CUDA graph leaves word of a fault, for the next call to raise."""

import ctypes
import threading

Message = tuple[type[Exception], str]


class Mailbox:
    """Two words of host memory that kernels can write: a message's number, or 0, and a value."""

    BYTES = 16

    def __init__(self, host: int, on_device: int) -> None:
        self.words, self.address = (ctypes.c_int64 * 2).from_address(host), on_device
        self.words[0] = 0
        self._messages: list[Message] = []
        self._lock = threading.Lock()

    def number_of(self, message: Message) -> int:
        """Return the number that stands for a message. The text may have a field for the value."""
        with self._lock:
            if message not in self._messages:
                self._messages.append(message)
            return self._messages.index(message) + 1

    def take(self) -> Exception | None:
        """Empty the mailbox, and return its fault if it has one. No kernel may be running."""
        with self._lock:
            (number, value), self.words[0] = self.words, 0
        if not number:
            return None
        kind, text = self._messages[number - 1]
        return kind(f"in an earlier replay of a CUDA graph, {text.format(value)}")
