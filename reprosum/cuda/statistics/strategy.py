"""Running sums of real arrays, and moments."""

import numpy as np

from reprosum._core.summation import wide
from reprosum._core.summation.moments import Moment
from reprosum._jobs.dtypes import DType, as_3d, as_pairs
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty, zeros
from reprosum.cuda.common.layout import NOTHING, Shape, Target, Terms
from reprosum.cuda.runtime.gpu import Gpu
from reprosum.cuda.runtime.jit import Kernel
from reprosum.cuda.runtime.teams import WARP
from reprosum.cuda.statistics import moments, prefixes
from reprosum.cuda.statistics.prefixes import Scan
from reprosum.cuda.sums import exact, ladder
from reprosum.cuda.sums.ladder import Work
from reprosum.cuda.sums.strategy import result_and_terms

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


def scan(x: DeviceArray, out: DeviceArray) -> None:
    """Fill out with the running sums along the rows of real (outer, row, column)."""
    any_open = zeros(x, (), np.int64)
    _scan(x, out, prefixes.scan_estimates, walks.ESTIMATE, x.itemsize < 8, any_open.address)
    _resolve_prefixes(x, out, any_open.address)


def scan_integers(x: DeviceArray, axis: int, dtype: DType) -> DeviceArray:
    out = empty(x, x.shape, dtype)
    if out.size:
        _scan(
            as_3d(x, axis), as_3d(out, axis), prefixes.scan_integers, np.int64, walks.code_of(dtype)
        )
    return out


def _resolve_moments(
    gpu: Gpu, described: list[Terms], target: Target, moment: Moment, any_open: int
) -> None:
    """Queue rung 3, whose threads leave at once if nothing is open.

    The terms are those of the squares, and then those of each part's sum.
    """
    outputs = target.shape.size
    share = ladder.share_open(gpu, min(outputs, MAX_STATES), described[0].positions.size)
    if share.pieces > 1 and share.outputs == outputs:
        size = outputs * exact.STATE_BYTES
        _owner, states = gpu.scratch((1 + len(described)) * size, is_cleared=True)
        for terms, number in zip(described, (0, 2, 3), strict=False):
            own = share._replace(states=states + number * size)
            gpu.launch(exact.sum_exactly, ladder.threads_of(share), terms, target, own)
        gpu.launch(exact.finish_exactly, outputs, target, share._replace(states=states), moment)
        return
    teams = -(-share.outputs // share.group)
    _owner, states = gpu.scratch(teams * moments.STATES * exact.STATE_BYTES)
    share = share._replace(pieces=1, states=states)
    arguments = *(described * 3)[:3], target, share, moment, any_open
    gpu.launch(moments.resolve_moments, ladder.threads_of(share), *arguments)


def _moment(out: DeviceArray, x: DeviceArray, moment: Moment) -> None:
    """For complex numbers the last axis of x is that of the parts."""
    gpu, parts = out.gpu, [x] if moment.parts == 1 else [x[..., 0], x[..., 1]]
    pairs: list[tuple[DeviceArray, DeviceArray | None]] = [(x, x)]
    pairs += [(part, None) for part in parts if moment.terms]
    estimates, described = [empty(out, out.shape, walks.ESTIMATE) for _ in pairs], []
    for result, (source, factor) in zip(estimates, pairs, strict=True):
        work = Work(result, source, factor)
        for part in work.parts():
            ladder.estimate(part, *part.describe(), False)
        described.append(Work(out, source, factor).describe())
    sums = estimates[min(1, len(pairs) - 1)], estimates[-1]
    shape, result, *views = walks.walk(out, estimates[0], *sums)
    _owner, any_open = gpu.scratch(8, is_cleared=True)
    target = Target(shape, result, NOTHING, NOTHING, 1, 1, 0, False)
    gpu.launch(moments.finish_moments, out.size, target, moment, *views, any_open)
    _resolve_moments(gpu, [terms for terms, _ in described], described[0][1], moment, any_open)


def reduce_moment(
    x: DeviceArray, axes: tuple[int, ...], dtype: DType, moment: Moment
) -> DeviceArray:
    if moment.parts == 2:
        x, axes = as_pairs(x), (*axes, x.ndim)
    work = Work(*result_and_terms(x, axes, dtype))
    for tile in work.tiles(MAX_OUTPUTS) if work.out.size else ():
        for part in tile.parts():
            _moment(part.out, part.source, moment)
    return work.out
