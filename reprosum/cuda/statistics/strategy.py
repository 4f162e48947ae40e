"""Running sums of real arrays, and moments."""

import numpy as np

from reprosum._core.summation import wide
from reprosum._core.summation.moments import Moment
from reprosum._jobs.dtypes import DType, as_3d, as_pairs
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty, zeros
from reprosum.cuda.common.layout import NOTHING, Shape, Target
from reprosum.cuda.common.repeats import planned
from reprosum.cuda.runtime.jit import Kernel
from reprosum.cuda.runtime.teams import WARP
from reprosum.cuda.statistics import moments, prefixes
from reprosum.cuda.statistics.prefixes import Scan
from reprosum.cuda.sums import exact, ladder
from reprosum.cuda.sums.ladder import Work
from reprosum.cuda.sums.strategy import sum_over

# Rung 3 holds the wide states of this many outputs, or pieces of lines, at a time.
MAX_STATES = 1 << 13
# Estimates are held for this many outputs at a time.
MAX_OUTPUTS = 1 << 22
# With fewer columns than this, neighbouring threads take neighbouring runs of one line.
_FEW_COLUMNS = 8


def _describe(
    x: DeviceArray, out: DeviceArray | None, totals: DeviceArray | None, team: int, run: int
) -> Scan:
    """Describe a scan to a kernel.

    x and out are (outer, row, column), and the totals (outer, piece, column).
    """
    (outers, rows, columns), pieces = x.shape, -(-x.shape[1] // (team * run))
    source, result = (
        walks.unjoined(None if y is None else y[None].transpose([3, 0, 1, 2])) for y in (x, out)
    )
    earlier = walks.unjoined(None if totals is None else totals[None].transpose([3, 2, 1, 0]))
    shape = Shape(columns * pieces * outers, columns, pieces, outers)
    return Scan(shape, source, result, earlier, rows, team, run)


def _scan(
    x: DeviceArray, out: DeviceArray, kernel: Kernel, total: DType | type, *arguments: int
) -> None:
    """Total the pieces in that dtype, scan the totals in the same way, and walk the pieces."""
    (outers, rows, columns), totals = x.shape, None
    team, run = 1, max(ladder.MIN_RUN, x.size // x.gpu.capacity)
    if columns < _FEW_COLUMNS and rows >= WARP * 2:
        team, run = WARP, min(ladder.MIN_RUN, -(-rows // WARP))
    if team * run < rows:
        totals = empty(x, (outers, -(-rows // (team * run)), columns), total)
        x.gpu.launch(kernel, totals.size * team, _describe(x, None, totals, team, run), *arguments)
        _scan(totals, totals, kernel, total, *arguments)
    described = _describe(x, out, totals, team, run)
    x.gpu.launch(kernel, described.shape.size * team, described, *arguments)


def _resolve_prefixes(x: DeviceArray, out: DeviceArray, any_open: int) -> None:
    """Queue rung 3, whose threads leave at once unless the word at any_open is set."""
    (outers, rows, columns), gpu = x.shape, x.gpu
    run = max(ladder.MIN_RUN, -(-rows // max(MAX_STATES // (outers * columns), 1)))
    pieces = -(-rows // run)
    threads = min(pieces * outers * columns, MAX_STATES)
    states, totals = empty(x, (threads, wide.WORDS), np.int64), None
    if pieces > 1:  # then each piece has a thread, and a state, to itself
        totals = states[:, 0].reshape(pieces, outers, columns).transpose([1, 0, 2])
        gpu.launch(
            prefixes.scan_exactly, threads, _describe(x, None, totals, 1, run), 0, threads, any_open
        )
        lines = outers * columns
        gpu.launch(
            prefixes.scan_states, lines * wide.WORDS, states.address, lines, pieces, any_open
        )
    described = _describe(x, out, totals, 1, run)
    gpu.launch(prefixes.scan_exactly, threads, described, states.address, threads, any_open)


@planned
def scan(x: DeviceArray, out: DeviceArray) -> None:
    """Fill out with the running sums along the rows of real (outer, row, column)."""
    any_open = zeros(x, (), np.int64)
    _scan(x, out, prefixes.scan_estimates, walks.ESTIMATE, x.itemsize < 8, any_open.address)
    _resolve_prefixes(x, out, any_open.address)


@planned
def scan_integers(x: DeviceArray, axis: int, dtype: DType) -> DeviceArray:
    out = empty(x, x.shape, dtype)
    if out.size:
        _scan(
            as_3d(x, axis), as_3d(out, axis), prefixes.scan_integers, np.int64, walks.code_of(dtype)
        )
    return out


def _resolve_moments(squares: Work, sums: list[Work], moment: Moment, any_open: int) -> None:
    """Queue rung 3, whose threads leave at once if nothing is open."""
    gpu, (terms, target) = squares.out.gpu, squares.describe()
    share = ladder.share_open(gpu, min(squares.out.size, MAX_STATES), terms.positions.size)
    described = [terms, *(work.describe()[0] for work in sums)]
    if share.pieces > 1 and share.outputs == squares.out.size:
        states = zeros(squares.out, (2 + len(sums), share.outputs, wide.WORDS), np.int64)
        for terms, number in zip(described, (0, 2, 3), strict=False):
            share = share._replace(states=states[number].address)
            gpu.launch(exact.sum_exactly, ladder.threads_of(share), terms, target, share)
        share = share._replace(states=states.address)
        gpu.launch(exact.finish_exactly, share.outputs, target, share, moment)
        return
    teams = -(-share.outputs // share.group)
    states = empty(squares.out, (teams, moments.STATES, wide.WORDS), np.int64)
    share, parts = share._replace(pieces=1, states=states.address), (described * 3)[:3]
    arguments = *parts, target, share, moment, any_open
    gpu.launch(moments.resolve_moments, ladder.threads_of(share), *arguments)


def _moment(work: Work, moment: Moment) -> None:
    x, out, any_open = work.source, work.out, zeros(work.out, (), np.int64)
    squares = work._replace(factor=x)
    sums = [
        work._replace(source=x[..., part]) for part in range(moment.parts if moment.terms else 0)
    ]
    estimates = empty(out, (1 + len(sums), *out.shape), walks.ESTIMATE)
    for number, each in enumerate([squares, *sums]):
        for part in each._replace(out=estimates[number]).parts():
            ladder.estimate(part, False)
    shape, result, *views = walks.walk(
        out, estimates[0], estimates[min(1, len(sums))], estimates[-1]
    )
    target = Target(shape, result, NOTHING, NOTHING, 1, 1, 0, False)
    out.gpu.launch(moments.finish_moments, out.size, target, moment, *views, any_open.address)
    _resolve_moments(squares, sums, moment, any_open.address)


@planned
def reduce_moment(
    x: DeviceArray, axes: tuple[int, ...], dtype: DType, moment: Moment
) -> DeviceArray:
    x = as_pairs(x) if moment.parts == 2 else x[..., None]
    work = sum_over(x, (*axes, x.ndim - 1), dtype)
    for tile in work.tiles(MAX_OUTPUTS) if work.out.size else ():
        for part in tile.parts():
            _moment(part, moment)
    return work.out
