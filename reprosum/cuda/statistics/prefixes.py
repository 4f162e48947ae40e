"""Running sums. Each line is split into pieces: one pass totals them, and another walks them."""

from typing import NamedTuple

from numba import cuda, types

from reprosum._core.machine import portable
from reprosum._core.summation import estimate, wide
from reprosum._core.summation.estimate import Estimate
from reprosum._core.summation.wide import WORDS
from reprosum.cuda.common import finish
from reprosum.cuda.common.layout import Shape, View, at, locate
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.elements import ESTIMATE, read_as
from reprosum.cuda.runtime.jit import Address, Kernel
from reprosum.cuda.runtime.primitives import (
    divide,
    load,
    opaque,
    quotient,
    store,
    thread_number,
    words_at,
)
from reprosum.cuda.runtime.teams import member_of, team_scan, team_scan_estimates
from reprosum.cuda.sums import exact


class Scan(NamedTuple):
    shape: Shape  # (column, piece, outer, row), with rows left out of its size
    source: View  # the stride of a piece is 0 in these two
    out: View  # none for the pass that totals
    totals: View  # of each piece, and for the pass that walks, of those before it as well
    rows: int
    team: int  # to a piece
    run: int  # rows to a thread


class Run(NamedTuple):
    source: int
    out: int
    total: int
    rows: int  # -1 for the threads that only fill the last block
    has_earlier: bool


@portable
def _run_of(scan: Scan, task: int) -> Run:
    column, piece, outer, _ = locate(scan.shape, task)
    row = (piece * scan.team + member_of(scan.team)) * scan.run
    rows = max(min(scan.run, scan.rows - row), 0) if task < scan.shape.size else -1
    where = column, piece, outer, row
    total = at(scan.totals, where)
    return Run(at(scan.source, where), at(scan.out, where), total, rows, piece > 0 and rows > 0)


@portable
def _own_run(scan: Scan) -> Run:
    return _run_of(scan, quotient(thread_number(), scan.team))


@portable
def _step(value: Estimate, address: int, code: int) -> Estimate:
    if code == ESTIMATE:
        return estimate.merge(*value, elements.read_estimate(address))
    return estimate.absorb(*value, elements.read(address, code))


@Kernel
def scan_estimates(scan: Scan, overflow_free: bool, any_open: Address) -> None:
    """Total or walk each piece on rungs 1 and 2.

    Sets the word at any_open if it leaves a prefix open.
    """
    run, total, before = _own_run(scan), (0.0, 0.0, 0.0), (0.0, 0.0, 0.0)
    for row in range(run.rows if scan.team > 1 or not scan.out.address else 0):
        total = _step(total, run.source + row * scan.source.fourth, scan.source.code)
    before, total = team_scan_estimates((before, total), scan.team)
    if not scan.out.address:
        if run.rows >= 0 and member_of(scan.team) == 0:
            elements.write_estimate(run.total, total)
        return
    if run.has_earlier:
        before = _step(before, run.total - scan.totals.second, ESTIMATE)
    for row in range(run.rows):
        before = _step(before, run.source + row * scan.source.fourth, scan.source.code)
        output = finish.Output(run.out + row * scan.out.fourth, scan.out.code, 0, 1, 1.0)
        if finish.write_estimated(output, before, overflow_free) and not load(any_open):
            store(any_open, 1)


@Kernel
def scan_integers(scan: Scan, result: int) -> None:
    """Do as scan_estimates for sums that wrap, to the code of result in the end."""
    run, total, before = _own_run(scan), 0, 0
    for row in range(run.rows if scan.team > 1 or not scan.out.address else 0):
        total += read_as(run.source + row * scan.source.fourth, scan.source.code, result)
    before, total = team_scan((before, total), scan.team)
    if not scan.out.address:
        if run.rows >= 0 and member_of(scan.team) == 0:
            store(run.total, total)
        return
    if run.has_earlier:
        before += load(run.total - scan.totals.second)
    for row in range(run.rows):
        before += read_as(run.source + row * scan.source.fourth, scan.source.code, result)
        elements.write_integer(run.out + row * scan.out.fourth, scan.out.code, before)


@portable
def _scan_run(scan: Scan, run: Run, state: wide.State, spent: wide.State) -> None:
    code = scan.source.code
    rows, stride = run.rows, scan.out.fourth
    if scan.out.address:
        while rows > 0 and not elements.is_open(run.out + (rows - 1) * stride, scan.out.code):
            rows -= 1
    for row in range(rows):
        for part in range(elements.count_parts(code)):
            wide.add(state, elements.read_part(run.source + row * scan.source.fourth, code, part))
        exact.carry_if_due(state, row + 1)
        if scan.out.address and elements.is_open(run.out + row * stride, scan.out.code):
            for word in range(opaque(WORDS)):
                spent[word] = state[word]
            output = finish.Output(run.out + row * stride, scan.out.code, 0, 1, 1.0)
            finish.write_exact(output, spent)
    if rows > 0:
        exact.carry(state)


@Kernel
def scan_exactly(scan: Scan, states: Address, threads: int, any_open: Address) -> None:
    """Total or walk each piece on rung 3, in teams of one.

    The totals are wide states; without them, a thread has its own. For the pass that walks, each
    total is that of the pieces before it alone.
    """
    spent, is_needed = cuda.local.array(WORDS, types.int64), load(any_open) != 0
    tasks = scan.shape.size if is_needed and thread_number() < threads else 0
    for task in range(thread_number(), tasks, threads):
        run, has_totals = _run_of(scan, task), scan.totals.address != 0
        state = words_at(run.total if has_totals else states + thread_number() * exact.STATE_BYTES)
        if not (has_totals and scan.out.address):
            exact.clear(state)
        _scan_run(scan, run, state, spent)


@Kernel
def scan_states(states: Address, lines: int, pieces: int, any_open: Address) -> None:
    """Replace each of the wide states (piece, line) by those before it. A thread takes a word."""
    line, word = divide(thread_number(), WORDS)
    address, total = states + 8 * thread_number(), 0
    for _ in range(pieces if line < lines and load(any_open) else 0):
        own = load(address)
        store(address, total)
        total = total | own if word == wide.FLAGS else total + own
        address += lines * exact.STATE_BYTES
