"""Shares a kernel's tasks among threads: OpenMP's, without Python, or else those of our pool.

A job's tasks have their first words in common, and take the rest from a row of a table.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from reprosum._core.machine import portable
from reprosum._jobs.dtypes import Array
from reprosum.cpu.runtime import entry, pool
from reprosum.cpu.runtime.jit import Compiled, find, kernel
from reprosum.cpu.runtime.pool import PARALLEL, THREADS, has_native_threads
from reprosum.cpu.runtime.primitives import (
    IEEE_MODE,
    Words,
    fetch_add,
    skip,
    stack_words,
    swap_float_mode,
    words_at,
)
from reprosum.cpu.runtime.room import ASK
from reprosum.cpu.runtime.shared import Setting, callback
from reprosum.cpu.runtime.words import (
    FAILED,
    MAX_WORDS,
    Following,
    attempt,
    fail,
    invoke,
    invoke_on_threads,
    pack,
)

# Less work than this, in terms, is not worth waking a thread of our pool for.
MIN_TASK = Setting("least task", 1 << 16)
# OpenMP's threads start without Python, so they repay this many times less work.
NATIVE_SPEEDUP = 8
# From this much work, Python hands out the tasks, so that a Ctrl-C is heard between them. Several
# tasks a thread then even out the load when one thread is held up.
_LONG_WORK, TASKS_A_THREAD = 1 << 25, 4

# Who may work on a job. After OWN_POOL no thread is left spinning.
ALONE, ANYONE, OWN_POOL = range(3)

# A job's words. With no table, the tasks' last two words cut the range from 0 to _WIDTH evenly.
_ADDRESS, _COMMON, _COUNT, _TABLE, _WIDTH, _TASKS = range(6)
_NEXT, _RUNNING, _TOTAL, _FAULT, _HAS_FAILED, _ERROR, _JOB_WORDS = range(6, 13)


@portable
def count_tasks(work: int) -> int:
    """Return how many tasks this much work, in terms, repays."""
    threads, least = THREADS.value, MIN_TASK.value
    if threads == 1 or work * NATIVE_SPEEDUP < 2 * least:
        return 1
    if work < _LONG_WORK and has_native_threads():
        return min(work * NATIVE_SPEEDUP // least, threads)
    return max(min(work // least, threads * TASKS_A_THREAD), 1)


@portable
def part_of(start: int, stop: int, number: int, parts: int) -> tuple[int, int]:
    if parts == 1:
        return start, stop
    return start + (stop - start) * number // parts, start + (stop - start) * (number + 1) // parts


@kernel()
def _work(job: Words, most: int) -> int:
    """Take up to that many tasks. Once _close has run, it touches nothing but the job's words."""
    words, mode = stack_words(MAX_WORDS), swap_float_mode(IEEE_MODE)
    fetch_add(skip(job, _RUNNING), 1)
    for _ in range(most):
        number, count, width = fetch_add(skip(job, _NEXT), 1), job[_COUNT], job[_WIDTH]
        if number >= job[_TASKS]:
            break
        for i in range(count):
            words[i] = words_at(job[_COMMON])[i]
        if job[_TABLE]:
            for i in range(width):
                words[count + i] = words_at(job[_TABLE])[number * width + i]
        else:
            pack(skip(words, count), part_of(0, width, number, job[_TASKS]))
        result = attempt(job[_ADDRESS], words, skip(job, _ERROR))
        if result < 0:
            job[_HAS_FAILED if result == FAILED else _FAULT] = result
            fetch_add(skip(job, _NEXT), job[_TASKS])
        fetch_add(skip(job, _TOTAL), max(result, 0))
    fetch_add(skip(job, _RUNNING), -1)
    swap_float_mode(mode)
    return 0


@kernel()
def _close(job: Words) -> int:
    """Start no more tasks, and wait for those that run: they use their caller's stack."""
    fetch_add(skip(job, _NEXT), job[_TASKS])
    while fetch_add(skip(job, _RUNNING), 0):
        pass
    return 0


@callback
def _run_in_our_pool(address: int, team: int) -> int:
    """Run a job on our pool. It is copied, since after an interrupt a worker may still read it."""
    words = np.ctypeslib.as_array((ctypes.c_int64 * _JOB_WORDS).from_address(address))
    job, work, close = words.copy(), _work[()].run, _close[()].run
    try:
        pool.run_all(work, [(job, 1)] * int(job[_TASKS]), team == ANYONE)
    finally:
        close((job,))
    words[:] = job
    return 0


@kernel()
def _spread(
    address: int, common: int, count: int, table: int, width: int, tasks: int, team: int
) -> int:
    """Run a job's tasks on threads. Return the total of their results, or any fault (below 0)."""
    job = stack_words(_JOB_WORDS)
    pack(job, (address, common, count, table, width, tasks, 0, 0, 0, 0, 0, 0))
    if team == ANYONE and tasks < TASKS_A_THREAD * THREADS.value and has_native_threads():
        invoke_on_threads(PARALLEL.value, find(_work, 0, 0), (job, tasks))
    else:
        invoke(ASK.value, (_run_in_our_pool.value, 2, job, team))
    if job[_HAS_FAILED]:
        fail(job[_ERROR])
    return job[_FAULT] or job[_TOTAL]  # type: ignore[no-any-return]


@portable
def spread_rows(address: int, words: Words, count: int, table: Words, width: int, rows: int) -> int:
    """Run a kernel on `count` words followed by each row of a table."""
    return invoke(find(_spread, 0, 0), (address, words, count, table, width, rows, ANYONE))


@portable
def spread(address: int, words: Words, count: int, stop: int, tasks: int, team: int) -> int:
    """Run a kernel on `count` words and each part of range(stop). There is room for two more."""
    if min(tasks, stop) > 1 and team != ALONE:
        return invoke(find(_spread, 0, 0), (address, words, count, 0, stop, min(tasks, stop), team))
    words[count], words[count + 1] = 0, stop
    return invoke(address, words)


@kernel()
def _spread_table(address: int, width: int, tasks: int, table: Following) -> int:
    return spread_rows(address, table, 0, table, width, tasks)


@functools.cache
def _launcher(compiled: Compiled, tasks: int) -> Callable[[Any], int]:
    steps = [4, *entry.steps_of([int] * 3)[1:], tasks, *compiled.steps * tasks]
    return entry.entry_for(_spread_table[()].address, steps)


def launch(compiled: Compiled, tasks: Sequence[tuple[Any, ...]]) -> int:
    """Run a kernel on each tuple of arguments. Return their total, or any fault (below 0)."""
    if len(tasks) == 1:
        return compiled.run(tasks[0])
    if len(tasks) <= THREADS.value and len(tasks) * compiled.words < entry.MOST_WORDS // 2:
        arguments = compiled.address, compiled.words, len(tasks), tuple(tasks)
        return _launcher(compiled, len(tasks))(arguments)
    counts = pool.run_all(compiled.run, tasks)
    return least if (least := min(counts)) < 0 else sum(counts)


def task_ranges(count: int, work: int, most: int = 1 << 62) -> list[tuple[int, int]]:
    """Split range(count) into at most that many tasks for launch()."""
    tasks = max(min(count_tasks(work), count, most), 1)
    return [part_of(0, count, number, tasks) for number in range(tasks)]


def python_task_ranges(count: int, work: int) -> list[tuple[int, int]]:
    """Do as task_ranges for pool.run_all, whose threads are slower to start."""
    return task_ranges(count, work, work // MIN_TASK.value)


@kernel()
def _spread_range(address: int, count: int, stop: int, work: int, words: Following) -> int:
    return spread(address, words, count, stop, count_tasks(work), ANYONE)


@functools.cache
def _range_launcher(compiled: Compiled) -> Callable[[Any], int]:
    steps = [5, *entry.steps_of([int] * 4)[1:], compiled.steps[0] - 2, *compiled.steps[1:-2]]
    return entry.entry_for(_spread_range[()].address, steps)


def run_over(compiled: Compiled, arguments: tuple[Any, ...], count: int, work: int) -> int:
    """Run a kernel whose last two parameters are the start and stop of a part of range(count)."""
    return _range_launcher(compiled)((compiled.address, compiled.words - 2, count, work, arguments))


def row_shares(*arrays: Array) -> list[list[Array]]:
    """Cut contiguous arrays of one shape into rows, for each thread."""
    rows = [x.reshape(-1, x.shape[-1]) for x in arrays]
    return [
        [x[a:b] for x in rows] for a, b in task_ranges(len(rows[0]), rows[0].size, THREADS.value)
    ]
