"""Looks for NaN among floats of any width."""

from typing import Annotated, Any

from reprosum.cpu.jit import kernel

Bits = Annotated[Any, "bits"]


@kernel("bits")
def has_nan(bits: Bits, count: int, magnitude: int, infinity: int) -> int:
    """bits are signed integers as wide as the floats. magnitude has every bit but the sign."""
    borrows = 0
    for at in range(count):
        borrows |= infinity - (bits[at] & magnitude)
    return int(borrows < 0)
