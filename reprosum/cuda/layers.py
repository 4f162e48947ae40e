"""Softmax, the norms and their gradients. A team sums a group's terms, and writes its results.

A few long groups are split into pieces. Then the kernel runs twice: first each piece stores its
estimates, and then each merges them all and writes its own elements.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda, types

from reprosum._core.elementwise import pooled
from reprosum._core.elementwise.pooled import RowFormula
from reprosum._core.formats import FLOAT64, Format
from reprosum._core.machine import bits_float, portable
from reprosum._core.summation import estimate, moments, wide
from reprosum._core.summation.estimate import Estimate
from reprosum._core.summation.moments import Moment
from reprosum._core.summation.wide import WORDS
from reprosum._jobs.layers import Norm, Sharing
from reprosum._jobs.tiling import power_of_two_within
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty
from reprosum.cuda.common.layout import Share, Task, leads, own_task
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.elements import format_of, read_estimate, size_of, write_estimate
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.primitives import divide, opaque, quotient
from reprosum.cuda.runtime.teams import WARP, member_of, team_greatest, team_max, team_merge
from reprosum.cuda.sums import exact, ladder
from reprosum.cuda.sums.estimates import absorb_product

# A group whose elements lie in shorter runs than this has one thread, beside the next group's.
_LEAST_RUN = 8
MaybeArray = DeviceArray | None


class Dense(NamedTuple):
    address: Address  # 0 for none
    code: int


class Groups(NamedTuple):
    share: Share
    sharing: Sharing
    terms: int  # in each
    is_second_run: bool


class Slopes(NamedTuple):
    """What the terms of a norm's gradient are made from."""

    norm: Norm
    grad: Dense
    x: Dense
    mean: Dense
    inverse: Dense
    weight: Dense


@portable
def _read(x: Dense, number: int, default: float) -> float:
    return elements.read(x.address + number * size_of(x.code), x.code) if x.address else default


@portable
def _write(out: Dense, number: int, x: float) -> None:
    if out.address:
        elements.write_rounded(out.address + number * size_of(out.code), out.code, x)


@portable
def _element(sharing: Sharing, group: int, position: int) -> int:
    outer, inner = divide(position, sharing.repeats)
    return (outer * sharing.period + group) * sharing.repeats + inner


@portable
def _group(sharing: Sharing, element: int) -> int:
    return divide(quotient(element, sharing.repeats), sharing.period)[1]


@portable
def _has_all_terms(groups: Groups) -> bool:
    return groups.share.pieces == 1 or groups.is_second_run != 0


@portable
def _is_any_open(proved: bool, team: int) -> bool:
    """Say whether any team of the warp is open: they must go through the last rung together."""
    return team_max(0 if proved else 1, max(team, WARP)) != 0


def _make_summers(
    terms_of: Callable[..., tuple[float, float]], is_squared: bool = False
) -> tuple[Callable[..., tuple[Estimate, Estimate]], Callable[..., None]]:
    """Return what estimates a group's two sums, and what takes one of them exactly.

    terms_of(inputs, element) gives a term of each. The second may stand for its exact square.
    """

    def estimated(inputs: Any, groups: Groups, task: Task) -> tuple[Estimate, Estimate]:
        share, first, second = groups.share, (0.0, 0.0, 0.0), (0.0, 0.0, 0.0)
        stored = share.states + 48 * task.output * share.pieces
        if groups.is_second_run:
            for piece in range(member_of(share.team), share.pieces, share.team):
                first = estimate.merge(*first, read_estimate(stored + 48 * piece))
                second = estimate.merge(*second, read_estimate(stored + 48 * piece + 24))
        for position in range(task.start, 0 if groups.is_second_run else groups.terms, task.step):
            a, b = terms_of(inputs, _element(groups.sharing, task.output, position))
            first = estimate.absorb(*first, a)
            second = absorb_product(second, b, b) if is_squared else estimate.absorb(*second, b)
        first, second = team_merge(first, share.team), team_merge(second, share.team)
        if leads(share, task) and not _has_all_terms(groups):
            write_estimate(stored + 48 * task.piece, first)
            write_estimate(stored + 48 * task.piece + 24, second)
        return first, second

    def take_exactly(
        state: wide.State, inputs: Any, groups: Groups, group: int, which: int
    ) -> None:
        """Take one of a group's sums. A team whose group is -1 only keeps the others company."""
        team = groups.share.team
        exact.clear(state)
        for position in range(member_of(team), groups.terms if group >= 0 else 0, team):
            a, b = terms_of(inputs, _element(groups.sharing, group, position))
            if is_squared and which:
                wide.add_product(state, b, b)
            else:
                wide.add(state, b if which else a)
            exact.carry_if_due(state, quotient(position, team) + 1)
        exact.merge_team(state, team)

    return portable(estimated), portable(take_exactly)


def _make_rounder(take_exactly: Callable[..., None]) -> Callable[..., int]:
    """Return what gives the bits of one of a group's sums, divided."""

    def rounded(
        inputs: Any, groups: Groups, group: int, which: int, value: Estimate, by: int, fmt: Format
    ) -> int:
        state = cuda.local.array(WORDS, types.int64)
        bits, proved = estimate.settle_closely(*estimate.divide(*value, float(by)), fmt)
        if _is_any_open(proved, groups.share.team):
            take_exactly(state, inputs, groups, -1 if proved else group, which)
            bits = bits if proved else wide.result(state, by, fmt)
        return bits

    return portable(rounded)


@functools.cache
def kernel_of(formula: RowFormula) -> Kernel:
    _, has_second, term, prepare, finish, _ = formula

    @portable
    def terms_of(inputs: tuple[Dense, Dense, float], at: int) -> tuple[float, float]:
        return term(_read(inputs[0], at, 0.0), _read(inputs[1], at, inputs[2])), 0.0

    estimated, take_exactly = _make_summers(terms_of)
    rounded = _make_rounder(take_exactly)

    def run(groups: Groups, x: Dense, y: Dense, out: Dense) -> None:
        task, peak = own_task(groups.share, groups.terms), -math.inf
        first = task.output * groups.terms
        if not has_second:
            for at in range(first + task.start, first + groups.terms, task.step):
                peak = _read(x, at, 0.0) if _read(x, at, 0.0) > peak else peak
            peak = team_greatest(peak, groups.share.team)
        value = estimated((x, y, peak), groups, task)[0]
        shared = prepare(
            bits_float(rounded((x, y, peak), groups, task.output, 0, value, 1, FLOAT64))
        )
        for at in range(first + task.start, first + groups.terms, task.step):
            own, other = _read(x, at, 0.0), _read(y, at, peak)
            _write(out, at, finish(own, other, shared, term(own, other)))

    run.__name__ = formula.name
    return Kernel(run)


@portable
def _twice(x: Dense, at: int) -> tuple[float, float]:
    return _read(x, at, 0.0), _read(x, at, 0.0)


_estimate_moments, _take_moment = _make_summers(_twice, is_squared=True)


@portable
def _mean_and_variance(
    x: Dense, groups: Groups, group: int, sums: tuple[Estimate, Estimate]
) -> tuple[float, float]:
    state, spread = cuda.local.array(WORDS, types.int64), cuda.local.array(WORDS, types.int64)
    moment = Moment(1, 0, groups.terms, groups.terms, 0, 0)
    mean, has_mean = estimate.settle(*estimate.divide(*sums[0], float(groups.terms)), FLOAT64)
    variance, proved = estimate.settle(*moments.combine(moment, sums[1], sums[0], sums[0]), FLOAT64)
    proved &= has_mean
    # Each use spends the exact sum, so it is taken twice, and then the sum of squares.
    for step in range(opaque(3) if _is_any_open(proved, groups.share.team) else 0):
        _take_moment(state, x, groups, -1 if proved else group, step >> 1)
        if not proved and step == 0:
            mean = wide.result(state, groups.terms, FLOAT64)
        elif not proved and step == 1:
            exact.clear(spread)
            wide.subtract_square(spread, state, 0)
        elif not proved:
            variance = moments.result(moment, state, spread, FLOAT64)
    return bits_float(mean), bits_float(variance)


class Forward(NamedTuple):
    weight: Dense
    bias: Dense
    out: Dense
    mean: Dense
    inverse: Dense
    running_mean: Dense
    running_variance: Dense


@Kernel
def normalise_groups(
    groups: Groups, x: Dense, own: Sharing, arrays: Forward, epsilon: float, momentum: float
) -> None:
    task = own_task(groups.share, groups.terms)
    group, sums = task.output, _estimate_moments(x, groups, task)
    if not _has_all_terms(groups):
        return
    mean, variance = _mean_and_variance(x, groups, group, sums)
    inverse = pooled.inverse_deviation(variance, epsilon)
    for position in range(task.start, groups.terms, task.step):
        at = _element(groups.sharing, group, position)
        number = _group(own, at)
        weight, bias = _read(arrays.weight, number, 1.0), _read(arrays.bias, number, 0.0)
        _write(arrays.out, at, pooled.normalised(_read(x, at, 0.0), mean, inverse, weight, bias))
    if task.start == 0:
        old = _read(arrays.running_mean, group, 0.0), _read(arrays.running_variance, group, 0.0)
        new = pooled.running_moments(old, mean, variance, float(groups.terms), momentum)
        _write(arrays.mean, group, mean)
        _write(arrays.inverse, group, inverse)
        _write(arrays.running_mean, group, new[0])
        _write(arrays.running_variance, group, new[1])


@portable
def _operands(given: Slopes, at: int) -> tuple[float, float, float, float, float]:
    group = _group(given.norm.statistics, at)
    mean, inverse = _read(given.mean, group, 0.0), _read(given.inverse, group, 0.0)
    weight = _read(given.weight, _group(given.norm.parameters, at), 1.0)
    return _read(given.grad, at, 0.0), _read(given.x, at, 0.0), mean, inverse, weight


@portable
def _slope_terms(given: Slopes, at: int) -> tuple[float, float]:
    return pooled.norm_terms(*_operands(given, at))


_estimate_slopes, _take_slopes = _make_summers(_slope_terms)
_rounded_slopes = _make_rounder(_take_slopes)


@Kernel
def sum_slopes(groups: Groups, given: Slopes, to_x: Dense, first: Dense, second: Dense) -> None:
    """Write a norm's gradient to to_x or, without it, write each group's two sums.

    With to_x, the sums' means are read if they are given.
    """
    task, means = own_task(groups.share, groups.terms), (0.0, 0.0)
    if to_x.address and first.address:
        means = _read(first, task.output, 0.0), _read(second, task.output, 0.0)
    else:
        sums, by = _estimate_slopes(given, groups, task), groups.terms if to_x.address else 1
        for which in range(opaque(2) if _has_all_terms(groups) else 0):
            out, value = (second, sums[1]) if which else (first, sums[0])
            fmt = format_of(out.code if out.address else elements.FLOAT64)
            bits = _rounded_slopes(given, groups, task.output, which, value, by, fmt)
            means = means[1], bits_float(bits)
            if out.address and task.start == 0:
                elements.write_bits(out.address + task.output * size_of(out.code), out.code, bits)
    is_due = to_x.address != 0 and _has_all_terms(groups)
    for position in range(task.start, groups.terms if is_due else 0, task.step):
        at = _element(groups.sharing, task.output, position)
        _write(to_x, at, pooled.norm_slope(*_operands(given, at), means, 0.0))


def _dense(*arrays: MaybeArray) -> list[Dense]:
    return [Dense(0, 0) if x is None else Dense(x.address, walks.code_of(x.dtype)) for x in arrays]


def _launch(
    kernel: Kernel, x: DeviceArray, sharing: Sharing, can_split: bool, *rest: object
) -> None:
    gpu, count, team = x.gpu, x.size // sharing.period, 1
    if sharing.repeats >= _LEAST_RUN or sharing.period == 1:
        team = THREADS if count >= 4 * THREADS else power_of_two_within(count // 4, WARP)
    if count <= ladder.FEW_TERMS and x.size <= ladder.FEW_IN_ALL and sharing.period > 1:
        # It is all in the cache, so larger teams do in one launch what pieces would in two.
        most = min(count // 8, gpu.capacity // sharing.period)
        team, can_split = (
            max(team, THREADS if most >= THREADS else power_of_two_within(most, WARP)),
            False,
        )
    # Each piece merges all the estimates, which should not be more work than its own terms.
    pieces = min(ladder.count_pieces(gpu, sharing.period, count, team), math.isqrt(count))
    share = Share(0, sharing.period, pieces if can_split else 1, team, 1, 0)
    if share.pieces > 1:
        states = empty(x, (sharing.period, pieces, 2), walks.ESTIMATE)
        share = share._replace(states=states.address)
    for run in range(min(share.pieces, 2)):
        gpu.launch(kernel, ladder.threads_of(share), Groups(share, sharing, count, run > 0), *rest)


def map_rows(formula: RowFormula, x: DeviceArray, y: MaybeArray, out: DeviceArray) -> None:
    rows = Sharing(x.shape[-1], x.size // x.shape[-1])
    _launch(kernel_of(formula), x, rows, False, *_dense(x, y, out))


def normalise(
    norm: Norm, x: DeviceArray, arrays: tuple[MaybeArray, ...], epsilon: float, momentum: float
) -> None:
    given = *_dense(x), norm.parameters, Forward(*_dense(*arrays)), epsilon, momentum
    _launch(normalise_groups, x, norm.statistics, True, *given)


def norm_gradients(
    norm: Norm,
    grad: DeviceArray,
    x: DeviceArray,
    given: tuple[MaybeArray, ...],
    outs: tuple[MaybeArray, ...],
) -> None:
    (mean, inverse, weight, *means), (to_x, to_weight, to_bias) = given, outs
    if mean is None:
        repeats, period = norm.statistics
        shape, step = (period, x.size // (repeats * period), repeats), repeats * x.itemsize
        terms = x.restrided(shape, (step, step * period, x.itemsize))
        mean = empty(x, (period,), float)
        ladder.climb(ladder.Work(mean, terms, divisor=x.size // period))
    if to_weight is not None or to_bias is not None:
        unweighted = Slopes(norm, *_dense(grad, x, mean, inverse, None))
        _launch(sum_slopes, x, norm.parameters, True, unweighted, *_dense(None, to_bias, to_weight))
    if to_x is not None:
        scaled = Slopes(norm, *_dense(grad, x, mean, inverse, weight))
        _launch(sum_slopes, x, norm.statistics, True, scaled, *_dense(to_x, *means))
