"""Puts off compiling a special kernel while a general one, with the same bits, is quick enough."""

import collections
from typing import Any

from reprosum.cpu.runtime import recording
from reprosum.cpu.runtime.jit import Kernel

# A general kernel serves this many calls, or this many terms, which take it about half a second.
CALLS, TERMS = 32, 1 << 28

_served: collections.Counter[Any] = collections.Counter()


def is_due(special: Kernel, key: Any, terms: int) -> bool:
    """Say whether a call of this size should use that variant. A repeated call always does."""
    if key in special or recording.current():
        return True
    _served[special.function, key] += max(terms, TERMS // CALLS)
    return _served[special.function, key] > TERMS or special.is_on_disk(key)
