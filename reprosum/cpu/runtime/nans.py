"""Looks for NaN among little-endian floats of any width, a word at a time."""

from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Flags, Words


@kernel()
def has_nan(words: Words, memory: Flags, size: int, signs: int, headroom: int) -> int:
    """Return 1 if any float is NaN. Both pointers are to the same size bytes.

    signs has each float's sign bit, and headroom what takes its infinity to just below that bit.
    Only a NaN's magnitude then carries into its sign's place, and none into the next float.
    """
    last = 0
    for at in range(size & -8, size):
        last |= int(memory[at]) << 8 * (at & 7)
    carries = (last & ~signs) + headroom
    for at in range(size >> 3):
        carries |= (words[at] & ~signs) + headroom
    return int(carries & signs != 0)
