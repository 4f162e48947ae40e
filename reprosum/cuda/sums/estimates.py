"""Rungs 1 and 2 for sums and dot products, and sums of integers."""

from numba import cuda, types

from reprosum._core.formats import exponent_field
from reprosum._core.machine import fma, portable, product
from reprosum._core.summation import bins, estimate
from reprosum._core.summation.estimate import Estimate
from reprosum.cuda.common import finish
from reprosum.cuda.common.layout import (
    COUNT_NUMBERS,
    KEEP_NAN,
    Share,
    Target,
    Task,
    Terms,
    Where,
    at,
    leads,
    locate,
    own_task,
)
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.elements import ESTIMATE, precision_of, read
from reprosum.cuda.runtime.jit import Kernel
from reprosum.cuda.runtime.primitives import load, load16, load32, store
from reprosum.cuda.runtime.teams import team_merge, team_sum

# A thread keeps this many loads in flight, and fits one grid to them.
BATCH = 8

Batch = list[float]  # in registers


@portable
def apply_nan_rule(terms: Terms, address: int, x: float) -> float:
    if terms.nan == KEEP_NAN:
        return x
    other = read(address + terms.partner, terms.source.code) if terms.partner else x
    return 0.0 if x != x or other != other else 1.0 if terms.nan == COUNT_NUMBERS else x


@portable
def _load_batch(batch: Batch, address: int, stride: int, code: int) -> None:
    """Read floats. Choosing the encoding once lets all the loads start together."""
    if code == elements.FLOAT32:
        for i in range(BATCH):
            batch[i], address = elements.widen(load32(address), elements.FLOAT32), address + stride
    elif code == elements.FLOAT64:
        for i in range(BATCH):
            batch[i], address = elements.widen(load(address), elements.FLOAT64), address + stride
    elif code == elements.BFLOAT16:
        for i in range(BATCH):
            batch[i], address = elements.widen(load16(address), elements.BFLOAT16), address + stride
    else:
        for i in range(BATCH):
            batch[i], address = elements.widen(load16(address), elements.FLOAT16), address + stride


@portable
def absorb_batch(value: Estimate, batch: Batch, precision: int) -> Estimate:
    """Add a batch by pre-rounding into two bins: under half the arithmetic of absorbing each."""
    top, bottom = 0, 2047
    for i in range(BATCH):
        field = exponent_field(batch[i])
        top, bottom = max(top, field), min(bottom, field if batch[i] != 0 else 2047)
    if top > bins.LAST_FIELD or not bins.fits(top, bottom, precision, 2):
        for i in range(BATCH):
            value = estimate.absorb(*value, batch[i])
        return value
    anchor, high, low = bins.block_anchor(max(top, 1)), 0.0, 0.0
    for i in range(BATCH):
        on_grid, rest = bins.split(batch[i], anchor)
        high, low = high + on_grid, low + rest
    return estimate.merge(*value, (high, low, 0.0))


@portable
def absorb_product(value: Estimate, x: float, y: float) -> Estimate:
    rounded = product(x, y)
    lost = estimate.underflow_loss(x, y, rounded)
    return estimate.merge(*value, (rounded, fma(x, y, -rounded), lost))


@portable
def _estimate_batches(terms: Terms, source: int, factor: int, task: Task) -> tuple[Estimate, int]:
    """Add the whole batches of floats that lie along one axis. Return the next position too."""
    batch, others = cuda.local.array(BATCH, types.float64), cuda.local.array(BATCH, types.float64)
    value, position = (0.0, 0.0, 0.0), task.start
    precision = precision_of(terms.source.code) + (precision_of(terms.factor.code) if factor else 0)
    while position + (BATCH - 1) * task.step < terms.positions.size:
        stride = terms.source_along.first
        _load_batch(batch, source + position * stride, task.step * stride, terms.source.code)
        if factor:
            stride = terms.factor_along.first
            _load_batch(others, factor + position * stride, task.step * stride, terms.factor.code)
        position += BATCH * task.step
        if factor and precision > 53:
            for i in range(BATCH):
                value = absorb_product(value, batch[i], others[i])
            continue
        if factor:
            for i in range(BATCH):
                batch[i] *= others[i]
        elif terms.nan != KEEP_NAN:
            for i in range(BATCH):
                kept = 1.0 if terms.nan == COUNT_NUMBERS else batch[i]
                batch[i] = kept if batch[i] == batch[i] else 0.0
        value = absorb_batch(value, batch, precision)
    return value, position


@portable
def _is_float(code: int) -> bool:
    return elements.FLOAT <= code < ESTIMATE


@portable
def estimate_terms(terms: Terms, where: Where, task: Task, factor: int) -> Estimate:
    """Estimate this thread's terms of one output. factor is the address of its first, or 0."""
    source = at(terms.source, where)
    value, start, code = (0.0, 0.0, 0.0), task.start, terms.source.code
    is_flat = terms.positions.first == terms.positions.size and not terms.partner
    if is_flat and _is_float(code) and (not factor or _is_float(terms.factor.code)):
        value, start = _estimate_batches(terms, source, factor, task)
    while start < terms.positions.size:
        along = locate(terms.positions, start)
        address, start = source + at(terms.source_along, along), start + task.step
        if code == ESTIMATE:
            value = estimate.merge(*value, elements.read_estimate(address))
        elif factor:
            y = read(factor + at(terms.factor_along, along), terms.factor.code)
            value = absorb_product(value, read(address, code), y)
        else:
            value = estimate.absorb(*value, apply_nan_rule(terms, address, read(address, code)))
    return value


@portable
def _estimate_all(
    terms: Terms, target: Target, share: Share, overflow_free: bool, has_factors: bool
) -> None:
    task = own_task(share, terms.positions.size)
    where = locate(target.shape, task.output)
    factor = at(terms.factor, where) if has_factors else 0
    value = team_merge(estimate_terms(terms, where, task, factor), share.team)
    if leads(share, task) and share.pieces > 1:
        number = task.output * share.pieces + task.piece
        elements.write_estimate(share.states + 24 * number, value)
    elif leads(share, task):
        finish.write_estimated(finish.output_at(target, where), value, overflow_free)


@Kernel
def estimate_sums(terms: Terms, target: Target, share: Share, overflow_free: bool) -> None:
    """Write each output or mark it open. Pieces go to the states, as (output, piece)."""
    _estimate_all(terms, target, share, overflow_free, False)


@Kernel
def estimate_products(terms: Terms, target: Target, share: Share, overflow_free: bool) -> None:
    """Do the same with factors, whose registers a sum without them is spared."""
    _estimate_all(terms, target, share, overflow_free, True)


@Kernel
def sum_integers(terms: Terms, target: Target, share: Share) -> None:
    """Do as estimate_sums for a result that wraps."""
    task, total, result = own_task(share, terms.positions.size), 0, target.out.code
    where = locate(target.shape, task.output)
    source, factor = at(terms.source, where), at(terms.factor, where)
    for position in range(task.start, terms.positions.size, task.step):
        along = locate(terms.positions, position)
        term = elements.read_as(source + at(terms.source_along, along), terms.source.code, result)
        if factor:
            address = factor + at(terms.factor_along, along)
            term *= elements.read_as(address, terms.factor.code, result)
        total += term
    total = team_sum(total, share.team)
    if leads(share, task) and share.pieces > 1:
        store(share.states + 8 * (task.output * share.pieces + task.piece), total)
    elif leads(share, task):
        finish.write_wrapped(finish.output_at(target, where), total)
