"""Where a higher layer asks to be called, since the adapters cannot import it."""

from collections.abc import Callable

# These run before one of our ops is called on a DTensor.
on_dtensor: list[Callable[[], None]] = []
