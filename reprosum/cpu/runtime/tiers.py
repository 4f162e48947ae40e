"""Puts off compiling a special kernel while a general one, with the same bits, is quick enough."""

import collections

from reprosum._core.machine import portable
from reprosum.cpu.runtime.jit import OBJECT, kernel_at, known
from reprosum.cpu.runtime.primitives import Words
from reprosum.cpu.runtime.room import ASK
from reprosum.cpu.runtime.shared import Setting, callback
from reprosum.cpu.runtime.words import invoke

# A general kernel serves this many calls, or this many terms, which take it about half a second.
CALLS, TERMS = 32, 1 << 28
ARE_ALLOWED = Setting("special kernels", 1)

_served: collections.Counter[tuple[int, int, int]] = collections.Counter()


@callback
def _falls_due(address: int, first: int, second: int, terms: int) -> int:
    special, which = kernel_at(address), (address, first, second)
    _served[which] += max(terms, TERMS // CALLS, 1)
    return _served[which] > TERMS or special.is_on_disk(special.key_of(first, second))


@portable
def is_due(special: Words, first: int, second: int, terms: int) -> bool:
    """Say whether a call of this size should use the variant for these codes."""
    if not ARE_ALLOWED.value or known(special, first, second):
        return bool(ARE_ALLOWED.value)
    return bool(invoke(ASK.value, (_falls_due.value, 4, special[OBJECT], first, second, terms)))
