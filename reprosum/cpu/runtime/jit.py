"""Kernels. Each variant is compiled when Python, or another kernel, first asks for it."""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any, get_args, get_type_hints

from numba import types

from reprosum._core.encoding import Encoding
from reprosum._core.machine import portable
from reprosum._core.numba_internals import global_compiler_lock
from reprosum.cpu.runtime import compiling, entry
from reprosum.cpu.runtime.elements import NATIVE_FLOAT64, Encoded
from reprosum.cpu.runtime.primitives import Pointer, Words, words_at
from reprosum.cpu.runtime.room import ASK
from reprosum.cpu.runtime.shared import Shared, callback
from reprosum.cpu.runtime.views import CODE_BITS, decoded
from reprosum.cpu.runtime.words import MAX_WORDS, count_words, invoke

Key = Any  # picks a variant: the Encoding of a kernel's one slot, or else a tuple of them

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
# A kernel's shared words, and those of each link in its list of variants.
_NEWEST, _USES, OBJECT = range(3)
_OLDER, _KEY, _ADDRESS = range(3)


def _numba_type(annotation: Any, slots: dict[str, Encoding]) -> types.Type:
    """Translate a scalar, a NamedTuple, or an Annotated that holds a type or a slot's name."""
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if inspect.isclass(annotation) and issubclass(annotation, tuple):
        hints = get_type_hints(annotation, include_extras=True).values()
        return types.BaseTuple.from_types([_numba_type(h, slots) for h in hints], annotation)
    declared = get_args(annotation)[1]
    if not isinstance(declared, str):
        return declared
    if declared == "position" and declared in slots:  # these are ours, so they are aligned
        return Pointer(types.uint32 if slots[declared].bits == 32 else types.int64)
    # A kernel only passes on the pointers whose slots it does not name, so any type will do.
    return Encoded(slots.get(declared, NATIVE_FLOAT64))


class Compiled:
    """One variant of a kernel. `run` takes a tuple of arguments."""

    def __init__(self, function: Callable[..., int], slots: dict[str, Encoding]) -> None:
        hints = get_type_hints(function, include_extras=True)
        annotations = [hints[name] for name in inspect.signature(function).parameters]
        parameters = [_numba_type(each, slots) for each in annotations]
        self.words, self.steps = sum(map(count_words, parameters)), entry.steps_of(annotations)
        assert self.words <= MAX_WORDS
        name = compiling.file_name(function, slots)
        self.dispatcher = compiling.built_on_words(function, name, parameters)
        self.address = compiling.address_in(self.dispatcher)
        self.run: Callable[[tuple[Any, ...]], int] = entry.entry_for(self.address, self.steps)
        self.link = (ctypes.c_int64 * 3)()


class Kernel(dict[Key, Compiled], Shared):
    """A kernel's variants, indexed by the encodings of its slots."""

    def __init__(self, function: Callable[..., int], slots: tuple[str, ...]) -> None:
        self.function, self.slots = function, slots
        self._words = (ctypes.c_int64 * 3)(0, 0, id(self))
        self.share(f"{function.__module__}.{function.__name__}", self._words)

    def _encodings(self, key: Key) -> dict[str, Any]:
        return dict(zip(self.slots, key if len(self.slots) != 1 else (key,), strict=True))

    def __missing__(self, key: Key) -> Compiled:
        with compiling.compiler_held():
            if key not in self:
                self[key] = Compiled(self.function, self._encodings(key))
            return self[key]

    def is_on_disk(self, key: Key) -> bool:
        with compiling.compiler_held():
            name = compiling.file_name(self.function, self._encodings(key))
        return bool(compiling.cached_files(name))

    @property
    def uses(self) -> int:
        """How often a strategy has picked it, which tells tests the route that a call took."""
        return int(self._words[_USES])

    def key_of(self, first: int, second: int) -> Key:
        key = tuple(map(decoded, (first, second)[: len(self.slots)]))
        return key[0] if len(key) == 1 else key

    def publish(self, first: int, second: int) -> int:
        """Let known() find a variant. It may be reading the list at this moment."""
        found = self[self.key_of(first, second)]
        with global_compiler_lock:
            if not found.link[_ADDRESS]:
                found.link[:] = [self._words[_NEWEST], first | second << CODE_BITS, found.address]
                self._words[_NEWEST] = ctypes.addressof(found.link)
        return found.address


def kernel(*slots: str) -> Callable[[Callable[..., int]], Kernel]:
    """Declare a kernel, with at most two slots.

    Its parameters' annotations give its signature. A pointer annotated with a slot's name gets its
    encoding from the key: `kernel[key].run(arguments)` in Python, `find` and `invoke` in a kernel.
    """
    return lambda function: Kernel(function, slots)


def kernel_at(address: int) -> Kernel:
    found: Kernel = ctypes.cast(address, ctypes.py_object).value
    return found


@callback
def _publish(address: int, first: int, second: int) -> int:
    return kernel_at(address).publish(first, second)


@portable
def known(which: Words, first: int, second: int) -> int:
    """Return the address of the variant for these codes if it is published, or else 0."""
    link = which[_NEWEST]
    while link and words_at(link)[_KEY] != first | second << CODE_BITS:
        link = words_at(link)[_OLDER]
    return words_at(link)[_ADDRESS] if link else 0


@portable
def find(which: Words, first: int, second: int) -> int:
    """Return the address of a kernel's variant. The code of a slot that it lacks is 0."""
    which[_USES] += 1
    address = known(which, first, second)
    return address or invoke(ASK.value, (_publish.value, 3, which[OBJECT], first, second))
