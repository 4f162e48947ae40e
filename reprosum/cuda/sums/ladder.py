"""The ladder on a GPU. The host never asks what is open: rung 3 is queued, and mostly idles."""

import math
from typing import NamedTuple

from reprosum._core.summation.estimate import can_scale
from reprosum._core.summation.moments import Moment
from reprosum._jobs.dtypes import is_integral
from reprosum._jobs.tiling import power_of_two_within, tiles_within
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty
from reprosum.cuda.common.layout import AXES, KEEP_NAN, NOTHING, Shape, Share, Target, Terms, View
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.gpu import Gpu
from reprosum.cuda.runtime.jit import THREADS
from reprosum.cuda.runtime.teams import WARP
from reprosum.cuda.sums import estimates, exact, folds, settling

# A thread is given at least this many terms before another is called in.
MIN_RUN = 16
# Several summed axes are done one at a time, if the fastest has this many terms.
LONG_AXIS = 64
# Only this many K-fold sums are split into pieces, since each then needs a large state.
MAX_SHARED_FOLDS = 1 << 13
# Sums with up to this many terms each, and this many in all, take one launch.
FEW_TERMS, FEW_IN_ALL = 1 << 14, 1 << 21
NO_MOMENT = Moment(0, 0, 0, 0, 0)


class Work(NamedTuple):
    """out = (base + alpha * the sum of source * factor) / divisor. The last axes are summed."""

    out: DeviceArray
    source: DeviceArray
    factor: DeviceArray | None = None
    base: DeviceArray | None = None
    divisors: DeviceArray | None = None
    divisor: int = 1
    alpha: complex = 1.0
    nan: int = KEEP_NAN
    partner: int = 0

    @property
    def overflow_free(self) -> bool:
        factor = self.factor
        return self.source.dtype.itemsize < 8 and (factor is None or factor.dtype.itemsize < 8)

    def summed_axes(self) -> walks.Axes:
        return walks.join((self.source, self.factor), True, len(self.out.shape))

    def kept_axes(self) -> walks.Axes:
        arrays = self.source, self.factor, self.out, self.base, self.divisors
        # A complex alpha needs each number's parts side by side.
        return walks.join(arrays, not isinstance(self.alpha, complex), 0, len(self.out.shape))

    def describe(self) -> tuple[Terms, Target]:
        out, source, factor, base, divisors, divisor, alpha, nan, partner = self
        arrays, is_complex = (source, factor, out, base, divisors), isinstance(alpha, complex)
        shape, terms, factors, results, bases, counts = walks.describe(self.kept_axes(), arrays)
        positions, along, factors_along = walks.describe(self.summed_axes(), arrays[:2], False)
        return (
            Terms(positions, terms, along, factors, factors_along, nan, partner),
            Target(shape, results, bases, counts, divisor, alpha.real, alpha.imag, is_complex),
        )

    def parts(self) -> list["Work"]:
        """Return the same work in parts that have few enough axes for a kernel."""
        if len(self.source.shape) <= AXES:
            return [self]
        if len(self.summed_axes()) > AXES:  # then a factor can only be the source itself
            x, size = self.source, 2 if self.partner else 1
            x = x.restrided((*x.shape, size), (*x.strides, self.partner)).copy()[..., 0]
            factor = None if self.factor is None else x
            return self._replace(source=x, factor=factor, partner=(size - 1) * x.itemsize).parts()
        if len(self.kept_axes()) <= AXES:
            return [self]
        keys = self.out.split_keys(self.out.ndim - isinstance(self.alpha, complex))
        return [part for key in keys for part in self.at(key).parts()]

    def at(self, key: tuple[slice, ...]) -> "Work":
        return Work._make(x[key] if isinstance(x, DeviceArray) else x for x in self)

    def tiles(self, outputs: int) -> list["Work"]:
        """Return parts that have at most that many outputs each."""
        if self.out.size <= outputs:
            return [self]
        return [self.at(tile) for tile in tiles_within(self.out.shape, outputs)]


def count_pieces(gpu: Gpu, outputs: int, terms: int, team: int) -> int:
    return max(min(gpu.capacity // (outputs * team), terms // (team * MIN_RUN)), 1)


def _team_and_pieces(gpu: Gpu, terms: Terms, outputs: int) -> tuple[int, int]:
    """Put neighbouring threads on one output's terms if those are the closer in memory."""
    count, team = terms.positions.size, 1
    if abs(terms.source_along.first) <= (abs(terms.source.first) or math.inf):
        is_long = count >= THREADS * (1 if outputs * THREADS <= gpu.capacity else MIN_RUN)
        team = THREADS if is_long else power_of_two_within(count // estimates.BATCH, WARP)
    return team, count_pieces(gpu, outputs, count, team)


def team_for_open(terms: int, least: int) -> int:
    """Return the team for an open output. least is 1 or WARP."""
    return THREADS if terms >= THREADS * WARP else WARP if terms >= THREADS else least


def share_open(gpu: Gpu, outputs: int, terms: int) -> Share:
    """Share out the outputs that may be open."""
    team = team_for_open(terms, 1)
    pieces = count_pieces(gpu, outputs, terms, team) if team == THREADS else 1
    return Share(0, outputs, pieces, team, max(min(outputs * team // gpu.capacity, team), 1), 0)


def threads_of(share: Share) -> int:
    return -(-share.outputs // share.group) * share.pieces * share.team


def _reduce_fastest_axis(work: Work, overflow_free: bool) -> Work:
    """Return what is left to do after estimating the sums along one of several axes."""
    kept, (sizes, axes) = work.out.ndim, zip(*work.summed_axes()[::-1], strict=True)

    def joined(x: DeviceArray) -> DeviceArray:
        strides = [x.strides[axis] for axis in axes]
        return x.restrided((*x.shape[:kept], *sizes), (*x.strides[:kept], *strides))

    source, factor = joined(work.source), None if work.factor is None else joined(work.factor)
    partial = empty(work.out, source.shape[:-1], walks.ESTIMATE)
    for part in Work(partial, source, factor, nan=work.nan, partner=work.partner).parts():
        estimate(part, *part.describe(), overflow_free)
    return work._replace(source=partial, factor=None, nan=KEEP_NAN, partner=0)


def _estimate_in_pieces(gpu: Gpu, terms: Terms, target: Target, overflow_free: bool) -> None:
    """Estimate floats, or sum integers. The pieces' sums are the terms of a further launch."""
    (outputs, first, second, third), wraps = target.shape, elements.is_integer(target.out.code)
    team, pieces = _team_and_pieces(gpu, terms, outputs)
    code, size = (elements.SIGNED + 3, 8) if wraps else (elements.ESTIMATE, walks.ESTIMATE.itemsize)
    _owner, states = gpu.scratch(outputs * pieces * size) if pieces > 1 else (None, 0)
    given = outputs * pieces * team, terms, target, Share(0, outputs, pieces, team, 1, states)
    if wraps:
        gpu.launch(estimates.sum_integers, *given)
    else:
        has_factor = terms.factor is not NOTHING
        kernel = estimates.estimate_products if has_factor else estimates.estimate_sums
        gpu.launch(kernel, *given, overflow_free)
    if pieces > 1:
        step, plane = pieces * size, pieces * size * first * second
        across = View(states, code, step, step * first, plane, plane * third)
        positions, along = Shape(pieces, pieces, 1, 1), View(0, code, size, 0, 0, 0)
        sums = Terms(positions, across, along, NOTHING, NOTHING, KEEP_NAN, 0)
        _estimate_in_pieces(gpu, sums, target, overflow_free)


def estimate(work: Work, terms: Terms, target: Target, overflow_free: bool) -> None:
    """Rungs 1 and 2: write every output or mark it open."""
    positions = terms.positions
    if LONG_AXIS <= positions.first < positions.size:
        for part in _reduce_fastest_axis(work, overflow_free).parts():
            estimate(part, *part.describe(), overflow_free)
    else:
        _estimate_in_pieces(work.out.gpu, terms, target, overflow_free)


def _resolve(gpu: Gpu, terms: Terms, target: Target) -> None:
    """Rung 3: write every output that is marked open."""
    share = share_open(gpu, target.shape.size, terms.positions.size)
    if share.pieces > 1:
        _owner, states = gpu.scratch(share.outputs * exact.STATE_BYTES, is_cleared=True)
        share = share._replace(states=states)
    gpu.launch(exact.sum_exactly, threads_of(share), terms, target, share)
    if share.pieces > 1:
        gpu.launch(exact.finish_exactly, share.outputs, target, share, NO_MOMENT)


def _sum_folds(gpu: Gpu, terms: Terms, target: Target, fold: int) -> None:
    outputs = target.shape.size
    team, pieces = _team_and_pieces(gpu, terms, outputs)
    if pieces == 1 or outputs > MAX_SHARED_FOLDS:
        share = Share(0, outputs, 1, team, 1, 0)
        gpu.launch(folds.sum_folds, threads_of(share), terms, target, share, fold)
        return
    _owner, states = gpu.scratch(outputs * folds.STATE_BYTES, is_cleared=True)
    share = Share(0, outputs, pieces, team, 1, states)
    gpu.launch(folds.sum_folds, threads_of(share), terms, target, share, fold)
    gpu.launch(folds.finish_folds, outputs, target, states, fold)


def _sum_wholly(gpu: Gpu, terms: Terms, target: Target, overflow_free: bool) -> None:
    """The terms are in the cache, so a team may take an output's whatever their layout."""
    outputs, count = target.shape.size, terms.positions.size
    team = power_of_two_within(min(count // estimates.BATCH, gpu.capacity // outputs), THREADS)
    share, later = Share(0, outputs, 1, team, 1, 0), team_for_open(count, 1)
    gpu.launch(settling.sum_wholly, outputs * team, terms, target, share, overflow_free, later)


def climb(work: Work, fold: int = 0) -> None:
    """Write every output. work.out is contiguous."""
    if work.out.size == 0:
        return
    gpu, is_estimated = work.out.gpu, can_scale(work.alpha)
    if not is_estimated:
        work.out.fill_bytes(0xFF)  # all open
    for part in work.parts():
        (terms, target), size = part.describe(), part.source.size
        if fold:
            _sum_folds(gpu, terms, target, fold)
        elif is_integral(work.out.dtype):
            _estimate_in_pieces(gpu, terms, target, True)
        elif is_estimated and size <= FEW_IN_ALL and size <= FEW_TERMS * part.out.size:
            _sum_wholly(gpu, terms, target, work.overflow_free)
        else:
            if is_estimated:
                estimate(part, terms, target, work.overflow_free)
            _resolve(gpu, terms, target)
