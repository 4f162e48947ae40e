"""The ladder on a GPU. The host never asks what is open: rung 3 is queued, and mostly idles."""

import math
from typing import NamedTuple

import numpy as np

from reprosum._core.summation.estimate import can_scale
from reprosum._core.summation.moments import Moment
from reprosum._jobs.dtypes import is_integral
from reprosum._jobs.tiling import power_of_two_within, tiles_within
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty, zeros
from reprosum.cuda.common.layout import AXES, KEEP_NAN, Share, Target, Terms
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
        return self.source.itemsize < 8 and (self.factor is None or self.factor.itemsize < 8)

    def summed_axes(self) -> walks.Axes:
        return walks.join([self.source, self.factor], slice(self.out.ndim, None), True)

    def kept_axes(self) -> walks.Axes:
        arrays = self.source, self.factor, self.out, self.base, self.divisors
        # A complex alpha needs each number's parts side by side.
        return walks.join(arrays, slice(self.out.ndim), not isinstance(self.alpha, complex))

    def describe(self) -> tuple[Terms, Target]:
        arrays = self.source, self.factor, self.out, self.base, self.divisors
        shape, source, factor, *results = walks.describe(self.kept_axes(), arrays)
        positions, *along = walks.describe(self.summed_axes(), arrays[:2], located=False)
        alpha = self.alpha.real, self.alpha.imag, isinstance(self.alpha, complex)
        return (
            Terms(positions, source, along[0], factor, along[1], self.nan, self.partner),
            Target(shape, results[0], results[1], results[2], self.divisor, *alpha),
        )

    def continued_from(self, partial_sums: DeviceArray) -> "Work":
        return self._replace(source=partial_sums, factor=None, nan=KEEP_NAN, partner=0)

    def parts(self) -> list["Work"]:
        """Return the same work in parts that have few enough axes for a kernel."""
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
        return [self.at(tile) for tile in tiles_within(self.out.shape, outputs)]


def count_pieces(gpu: Gpu, outputs: int, terms: int, team: int) -> int:
    return max(min(gpu.capacity // (outputs * team), terms // (team * MIN_RUN)), 1)


def _share(gpu: Gpu, terms: Terms, target: Target) -> Share:
    """Put neighbouring threads on one output's terms if those are the closer in memory."""
    outputs, count, team = target.shape.size, terms.positions.size, 1
    if abs(terms.source_along.first) <= (abs(terms.source.first) or math.inf):
        is_long = count >= THREADS * (1 if outputs * THREADS <= gpu.capacity else MIN_RUN)
        team = THREADS if is_long else power_of_two_within(count // estimates.BATCH, WARP)
    return Share(0, outputs, count_pieces(gpu, outputs, count, team), team, 1, 0)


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


def _in_output_order(states: DeviceArray, work: Work) -> DeviceArray:
    """View (output, piece), whose outputs are in a kernel's order, with the axes of work.out."""
    strides, stride = [0] * work.out.ndim, states.strides[0]
    for axis in walks.fastest_first(work.source.strides[: work.out.ndim]):
        strides[axis], stride = stride, stride * work.out.shape[axis]
    return states.restrided((*work.out.shape, states.shape[1]), (*strides, states.itemsize))


def _reduce_fastest_axis(work: Work, axes: walks.Axes, overflow_free: bool) -> Work:
    """Return what is left to do after estimating the sums along one of several axes."""
    kept, sizes = work.out.ndim, [size for size, _ in axes[::-1]]

    def joined(x: DeviceArray, number: int) -> DeviceArray:
        strides = [each[number] for _, each in axes[::-1]]
        return x.restrided((*x.shape[:kept], *sizes), (*x.strides[:kept], *strides))

    source, factor = joined(work.source, 0), None if work.factor is None else joined(work.factor, 1)
    partial = empty(work.out, source.shape[:-1], walks.ESTIMATE)
    for part in Work(partial, source, factor, nan=work.nan, partner=work.partner).parts():
        estimate(part, overflow_free)
    return work.continued_from(partial)


def estimate(work: Work, overflow_free: bool) -> None:
    """Rungs 1 and 2: write every output or mark it open. Integers are simply summed."""
    gpu, axes, wraps = work.out.gpu, work.summed_axes(), is_integral(work.out.dtype)
    if len(axes) > 1 and axes[0][0] >= LONG_AXIS and not wraps:
        for part in _reduce_fastest_axis(work, axes, overflow_free).parts():
            estimate(part, overflow_free)
        return
    terms, target = work.describe()
    share = _share(gpu, terms, target)
    if share.pieces > 1:
        states = empty(
            work.out, (share.outputs, share.pieces), np.int64 if wraps else walks.ESTIMATE
        )
        share = share._replace(states=states.address)
    if wraps:
        gpu.launch(estimates.sum_integers, threads_of(share), terms, target, share)
    else:
        kernel = estimates.estimate_sums if work.factor is None else estimates.estimate_products
        gpu.launch(kernel, threads_of(share), terms, target, share, overflow_free)
    if share.pieces > 1:
        source = _in_output_order(states, work)
        estimate(work.continued_from(source), overflow_free)


def resolve(work: Work) -> None:
    """Rung 3: write every output that is marked open."""
    gpu, (terms, target) = work.out.gpu, work.describe()
    share = share_open(gpu, target.shape.size, terms.positions.size)
    if share.pieces > 1:
        states = zeros(work.out, (share.outputs, exact.STATE_BYTES), np.uint8)
        share = share._replace(states=states.address)
    gpu.launch(exact.sum_exactly, threads_of(share), terms, target, share)
    if share.pieces > 1:
        gpu.launch(exact.finish_exactly, share.outputs, target, share, NO_MOMENT)


def _sum_folds(work: Work, fold: int) -> None:
    gpu, (terms, target) = work.out.gpu, work.describe()
    share = _share(gpu, terms, target)
    if share.pieces == 1 or share.outputs > MAX_SHARED_FOLDS:
        share = share._replace(pieces=1)
        gpu.launch(folds.sum_folds, threads_of(share), terms, target, share, fold)
        return
    states = zeros(work.out, (share.outputs, folds.STATE_BYTES), np.uint8)
    share = share._replace(states=states.address)
    gpu.launch(folds.sum_folds, threads_of(share), terms, target, share, fold)
    gpu.launch(folds.finish_folds, share.outputs, target, states.address, fold)


def _is_small(work: Work) -> bool:
    return bool(work.source.size <= min(FEW_TERMS * work.out.size, FEW_IN_ALL))


def _sum_wholly(work: Work) -> None:
    """The terms are in the cache, so a team may take an output's whatever their layout."""
    gpu, (terms, target) = work.out.gpu, work.describe()
    outputs, count = target.shape.size, terms.positions.size
    team = power_of_two_within(min(count // estimates.BATCH, gpu.capacity // outputs), THREADS)
    share, later = Share(0, outputs, 1, team, 1, 0), team_for_open(count, 1)
    gpu.launch(settling.sum_wholly, outputs * team, terms, target, share, work.overflow_free, later)


def climb(work: Work, fold: int = 0) -> None:
    """Write every output. work.out is contiguous."""
    if work.out.size == 0:
        return
    is_estimated = can_scale(work.alpha)
    if not is_estimated:
        work.out.fill_bytes(0xFF)  # all open
    for part in work.parts():
        if fold:
            _sum_folds(part, fold)
            continue
        if is_estimated and _is_small(part) and not is_integral(work.out.dtype):
            _sum_wholly(part)
            continue
        if is_estimated:
            estimate(part, work.overflow_free)
        if not is_integral(work.out.dtype):
            resolve(part)
