"""Running sums of real arrays, and moments."""

from typing import Any

import numpy as np

from reprosum._core.summation import wide
from reprosum._core.summation.moments import Moment
from reprosum._jobs.dtypes import DType, as_3d, as_pairs
from reprosum._jobs.tiling import tiles
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty, zeros
from reprosum.cuda.common.layout import NOTHING, Shape, Target
from reprosum.cuda.runtime.jit import Kernel
from reprosum.cuda.runtime.teams import WARP
from reprosum.cuda.statistics import moments, prefixes
from reprosum.cuda.statistics.prefixes import Scan
from reprosum.cuda.sums import exact, ladder
from reprosum.cuda.sums.ladder import Work
from reprosum.cuda.sums.strategy import plain_sum

# Rung 3 holds the wide states of this many outputs, or pieces of lines, at a time.
MAX_STATES = 1 << 14
# Estimates are held for this many outputs at a time.
MAX_OUTPUTS = 1 << 22
# With fewer columns than this, neighbouring threads take neighbouring runs of one line.
_FEW_COLUMNS = 8


def _describe(
    x: DeviceArray, out: DeviceArray | None, totals: DeviceArray | None, team: int, run: int
) -> Scan:
    """x and out are (outer, row, column), and the totals (outer, piece, column)."""
    (outers, rows, columns), pieces = x.shape, -(-x.shape[1] // (team * run))
    source, result = (
        walks.unjoined(None if y is None else y[None].transpose([3, 0, 1, 2])) for y in (x, out)
    )
    earlier = walks.unjoined(None if totals is None else totals[None].transpose([3, 2, 1, 0]))
    shape = Shape(columns * pieces * outers, columns, pieces, outers)
    return Scan(shape, source, result, earlier, rows, team, run)


def _scan(x: DeviceArray, out: DeviceArray, kernel: Kernel, total: Any, *arguments: int) -> None:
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


def _resolve_prefixes(x: DeviceArray, out: DeviceArray) -> None:
    (outers, rows, columns), gpu = x.shape, x.gpu
    run = max(ladder.MIN_RUN, -(-rows // (MAX_STATES // (outers * columns))))
    pieces = -(-rows // run)
    states = zeros(x, (pieces, outers, columns, wide.WORDS), np.int64)
    totals = states[..., 0].transpose([1, 0, 2])
    if pieces > 1:
        gpu.launch(prefixes.scan_exactly, totals.size, _describe(x, None, totals, 1, run))
        gpu.launch(prefixes.scan_states, states[0].size, states.address, outers * columns, pieces)
    gpu.launch(prefixes.scan_exactly, totals.size, _describe(x, out, totals, 1, run))


def scan(x: DeviceArray, out: DeviceArray) -> None:
    """Fill out with the running sums along the rows of real (outer, row, column)."""
    any_open, columns = zeros(x, (), np.int64), min(x.shape[2], MAX_STATES)
    _scan(x, out, prefixes.scan_estimates, walks.ESTIMATE, x.itemsize < 8, any_open.address)
    if any_open.to_host():
        for tile in tiles(x.shape, (MAX_STATES // columns, x.shape[1], columns)):
            _resolve_prefixes(x[tile], out[tile])


def scan_integers(x: DeviceArray, axis: int, dtype: DType) -> DeviceArray:
    out = empty(x, x.shape, dtype)
    if out.size:
        _scan(
            as_3d(x, axis), as_3d(out, axis), prefixes.scan_integers, np.int64, walks.code_of(dtype)
        )
    return out


def _resolve_moments(squares: Work, sums: list[Work], moment: Moment) -> None:
    gpu, outputs = squares.out.gpu, squares.out.size
    for first in range(0, outputs, MAX_STATES):
        count = min(MAX_STATES, outputs - first)
        states = zeros(squares.out, (2 + len(sums), count, wide.WORDS), np.int64)
        for work, number in zip([squares, *sums], (0, 2, 3), strict=False):
            terms, target = work.describe()
            share = ladder.share_open(gpu, count, terms.positions.size, 1)
            share = share._replace(first=first, states=states[number].address)
            gpu.launch(exact.sum_exactly, ladder.threads_of(share), terms, target, share)
        gpu.launch(
            exact.finish_exactly, count, target, share._replace(states=states.address), moment
        )


def _moment(work: Work, moment: Moment, any_open: DeviceArray) -> tuple[Work, list[Work]]:
    """Write each output or mark it open. Return the sum of squares and the sums that it takes."""
    x, out = work.source, work.out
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
    return squares, sums


def reduce_moment(
    x: DeviceArray, axes: tuple[int, ...], dtype: DType, moment: Moment
) -> DeviceArray:
    x = as_pairs(x) if moment.parts == 2 else x[..., None]
    work, any_open = plain_sum(x, (*axes, x.ndim - 1), dtype), zeros(x, (), np.int64)
    parts = [part for piece in work.cut_to(MAX_OUTPUTS) for part in piece.parts()]
    pending = [_moment(part, moment, any_open) for part in parts]
    if any_open.to_host():
        for squares, sums in pending:
            _resolve_moments(squares, sums, moment)
    return work.out
