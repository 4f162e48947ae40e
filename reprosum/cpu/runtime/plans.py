"""Repeats a recorded call on new operands, in one kernel and on threads that need no GIL.

Each word of each launch's arguments is stored as an offset and the number of a base: an operand's
address, a result's, the scratch memory's, or a number that the caller gives.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from numba import types

from reprosum._core.machine import float_bits, portable
from reprosum._jobs.dtypes import Array, Constant
from reprosum.cpu.runtime import pool, recording, words
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Words, skip, stack_words
from reprosum.cpu.runtime.recording import CACHE_LINE, Launch, Recording

MAX_ARRAYS, MAX_NUMBERS = 13, 6
MAX_SCRATCH = 16 << 20
# Numbers stand in a recording as these, which no layout can produce.
PLACEHOLDERS = tuple(1 + (2 * number + 1) * 2.0**-47 for number in range(MAX_NUMBERS))

_NO_BASE, _SCRATCH, _ARRAYS, _NUMBERS = 0, 1, 2, 2 + MAX_ARRAYS
_MAX_WORDS = 128

_Addresses = Annotated[Any, types.UniTuple(types.int64, 1 + MAX_ARRAYS)]  # the scratch's first
_Numbers = Annotated[Any, types.UniTuple(types.float64, MAX_NUMBERS)]


@portable
def _run_chain(chain: Words, bases: Words, arguments: Words) -> int:
    """A chain is its length, then for each launch (entry, tolerated, words) and those words."""
    call, is_needed = skip(chain, 1), True
    for _ in range(chain[0]):
        count = 0
        if is_needed:
            for at in range(call[2]):
                arguments[at] = call[3 + 2 * at] + bases[call[4 + 2 * at]]
            count = words.call_with_words(call[0], arguments)
            if not 0 <= count <= call[1]:
                return 1
        is_needed = count > 0 or call[1] == 0
        call = skip(call, 3 + 2 * call[2])
    return 0


@kernel()
def _work(program: Words, stage: Words, bases: Words, shared: Words) -> int:
    """A stage is its number of chains, and where each starts. shared is (next chain, failures)."""
    arguments = stack_words(_MAX_WORDS)
    number = words.fetch_add(shared, 1)
    while number < stage[0]:
        if _run_chain(skip(program, stage[1 + number]), bases, arguments):
            words.fetch_add(skip(shared, 1), 1)
        number = words.fetch_add(shared, 1)
    return 0


@kernel()
def _replay(program: Words, parallel: int, addresses: _Addresses, numbers: _Numbers) -> int:
    """A program is _work's entry, how many arrays and stages it has, and where each starts."""
    bases, frame, shared = stack_words(_NUMBERS + MAX_NUMBERS), stack_words(4), stack_words(2)
    bases[_NO_BASE] = 0
    for at, address in enumerate(addresses):
        bases[_SCRATCH + at] = address
        if address == 0 and at <= program[1]:  # a tensor that has no memory
            return 1
    for at, number in enumerate(numbers):
        bases[_NUMBERS + at] = float_bits(number)
    for at in range(program[2]):
        stage = skip(program, program[3 + at])
        for place, pointer in enumerate((program, stage, bases, shared)):
            frame[place] = words.address_of(pointer)
        shared[0] = shared[1] = 0
        if stage[0] > 1 and parallel:
            words.call_on_threads(parallel, program[0], frame)
        else:
            words.call_with_words(program[0], frame)
        if shared[1]:
            return 1
    return 0


class _Arena(threading.local):
    """A thread's scratch memory. Pages that no plan touches cost nothing."""

    def __init__(self) -> None:
        self.memory = np.empty(MAX_SCRATCH + CACHE_LINE, np.uint8)
        self.address = self.memory.ctypes.data + -self.memory.ctypes.data % CACHE_LINE


_arena = _Arena()


class _Unplaced(Exception):
    """A kernel was given memory that Python had filled, or that would not be there next time."""


def _word(kind: Any, value: Any, memory: list[tuple[range, int, int]]) -> tuple[int, int]:
    """memory lists (addresses, base, the base's address during the recording)."""
    if kind == types.float64:
        if value in PLACEHOLDERS:
            return 0, _NUMBERS + PLACEHOLDERS.index(value)
        return float_bits(value), _NO_BASE
    if value is None or isinstance(kind, types.Integer | types.Boolean):
        return int(value or 0), _NO_BASE
    address = value if isinstance(value, int) else value.ctypes.data
    if isinstance(value, Constant) or getattr(value, "size", 1) == 0:
        return address, _NO_BASE
    for addresses, base, start in memory:
        if address in addresses:
            return address - start, base
    raise _Unplaced


def _encode(chain: list[Launch], memory: list[tuple[range, int, int]]) -> list[int]:
    encoded = [len(chain)]
    for launched, arguments, tolerated in chain:
        pairs = [_word(*leaf, memory) for leaf in words.leaves(launched.parameters, arguments)]
        assert len(pairs) <= _MAX_WORDS
        encoded += [launched.second_entry, tolerated, len(pairs), *np.ravel(pairs).tolist()]
    return encoded


class Plan:
    """Raises _Unplaced. The ranges are the addresses of the results and the operands."""

    def __init__(self, recorded: Recording, places: Sequence[range]) -> None:
        memory, used = [(at, _ARRAYS + n, at.start) for n, at in enumerate(places)], 0
        for array in recorded.scratch:
            start = array.ctypes.data
            if any(start in addresses for addresses, _, _ in memory):
                continue
            memory.append((range(start, start + array.nbytes), _SCRATCH, start - used))
            used += array.nbytes + -array.nbytes % CACHE_LINE
        if used > MAX_SCRATCH:
            raise _Unplaced
        stages = recorded.stages
        program = [_work[()].second_entry, len(places), len(stages), *[0] * len(stages)]
        for number, stage in enumerate(stages):
            program[3 + number] = start = len(program)
            program += [len(stage), *[0] * len(stage)]
            for at, chain in enumerate(stage, start + 1):
                program[at] = len(program)
                program += _encode(chain, memory)
        launches = [each for stage in stages for chain in stage for each in chain]
        given = [x for each in launches for _, x in words.leaves(each.kernel.parameters, each[1])]
        self.constants = [x for x in given if isinstance(x, Constant)]
        self.program, self.scratch_bytes = np.array(program), used
        self.is_threaded = any(len(stage) > 1 for stage in stages)
        self.padding, self._replay = (0,) * (MAX_ARRAYS - len(places)), _replay[()].run

    def run(self, arrays: Sequence[int], numbers: Any = PLACEHOLDERS) -> bool | None:
        """Say whether every output was proved, or None if our own threads must do the work."""
        parallel = pool.native_threads() if self.is_threaded else 0
        if parallel is None:
            return None
        addresses = _arena.address, *arrays, *self.padding
        return not self._replay((self.program, parallel, addresses, numbers))


def record(call: Callable[[], list[Array]], operands: Sequence[range]) -> Plan | None:
    """Return the plan of a call, if it has one. The call returns the bytes of each result.

    The operands, given by their addresses, lie apart from each other.
    """
    recording.under_way[threading.get_ident()] = recorded = Recording()
    try:
        wanted = call()
    finally:
        del recording.under_way[threading.get_ident()]
    places = [*operands, *(range(x.ctypes.data, x.ctypes.data + x.size) for x in wanted)]
    if not (recorded.is_sound and recorded.stages and wanted) or len(places) > MAX_ARRAYS:
        return None
    try:
        plan = Plan(recorded, places)
    except _Unplaced:
        return None
    # On rubbish, anything that Python wrote beside the kernels would be missing.
    again = [np.full_like(x, 0xA5) for x in wanted]
    _arena.memory[: plan.scratch_bytes + CACHE_LINE] = 0xA5
    is_done = plan.run([*(each.start for each in operands), *(x.ctypes.data for x in again)])
    return plan if is_done and all(map(np.array_equal, again, wanted)) else None
