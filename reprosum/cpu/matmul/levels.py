"""The ladder of a matrix product: picks how many slices each tile needs."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np

from reprosum._core.formats import FLOAT32
from reprosum._core.summation.slices import MAX_LENGTH, plane_pairs
from reprosum.cpu.matmul.attempt import Array, Attempt, Product, Region, matrices_of
from reprosum.cpu.matmul.gemm import RIVALS_BLAS, roundings
from reprosum.cpu.matmul.regions import MAGNITUDES, attempts, has_room_to_slice, shares
from reprosum.cpu.runtime import pool, recording
from reprosum.cpu.sums.ladder import RESOLVE_SHARE, make_target, open_outputs

# Matrices with no more products than this each are multiplied without BLAS on any CPU.
SMALL = 1 << 19
MAX_LEVEL = 6
# The share of float64 entries that one slice leaves open grows as the length times a term's
# roundings. Beyond this, two slices are quicker.
_ONE_SLICE_DOUBT = 1280**2
# An entry costs about this many times as much on rung 3 as in a float64 product.
_RESOLVE_COST = 500
_SAMPLE_LINES = 16
# A glance at this many lines of each side costs about 2% of a product of that many terms.
_GLANCE, LOOK_AHEAD_FROM = 3, 1 << 26
_CANCELLED = 2.0**-20


def first_level(product: Product) -> int:
    if product.encodings.result.precision > FLOAT32.precision:
        length = product.left.array.shape[-1]
        doubt = length * (length if product.uses_blas else roundings(length))
        return 1 if doubt <= _ONE_SLICE_DOUBT else 2
    return 0 if product.encodings.stay_in_range else 1


def _needs_blas(product: Product, is_sliced: bool) -> bool:
    sides = *product.target.out.shape[1:], product.left.array.shape[-1]
    if math.prod(sides) <= SMALL:
        return False
    return not RIVALS_BLAS or sides[-1] > MAX_LENGTH or (is_sliced and not has_room_to_slice())


def _open_after_patterns(attempt: Attempt) -> int:
    attempt.settle_by_pattern()
    return attempt.left_open


def _spread(found: Array) -> Array:
    return found[np.linspace(0, len(found) - 1, min(len(found), _SAMPLE_LINES), dtype=int)]


def _level_for_sample(product: Product, region: Region, failed: int) -> int | None:
    """Return the cheapest level that settles a sample of the open entries, if one does."""
    is_open = open_outputs(region.of(product.target.out))
    item = int(is_open.sum(axis=(1, 2)).argmax())
    rows = region.rows.start + _spread(is_open[item].any(1).nonzero()[0])
    columns = region.columns.start + _spread(is_open[item].any(0).nonzero()[0])
    levels = [MAGNITUDES] * (failed == 0) + list(range(max(failed, 0) + 1, MAX_LEVEL + 1))
    return _cheapest(levels, product, region.items.start + item, rows, columns)


def _widened(x: Array) -> Array:
    if x.dtype.kind == "V":  # bfloat16, which is the top half of a float32
        x = (x.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return x.astype(np.float64)


def _level_foreseen(product: Product) -> int | None:
    """Look at a few entries of a large product, to spare one that cancels its first attempt."""
    left, right = (x.array[(0,) * (x.array.ndim - 2)] for x in (product.left, product.right))
    if left.size * len(right) < LOOK_AHEAD_FROM or min(len(left), len(right)) < 16 * _GLANCE:
        return None
    ours, theirs = (x[len(x) // n :: len(x) // _GLANCE + 1] for x, n in ((left, 13), (right, 17)))
    with np.errstate(all="ignore"):
        terms = _widened(ours)[:, None] * _widened(theirs)
        if (abs(terms.sum(2)) < _CANCELLED * abs(terms).sum(2)).mean() < 0.5:
            return None
    recording.spoil()
    rows, columns = (_spread(np.arange(len(x))) for x in (left, right))
    return _cheapest(range(first_level(product), MAX_LEVEL + 1), product, 0, rows, columns)


def _cheapest(
    levels: Iterable[int], product: Product, item: int, rows: Array, columns: Array
) -> int | None:
    at = np.unravel_index(item, product.left.array.shape[:-2])
    left, right = product.left.array[at][rows], product.right.array[at][columns]
    out = np.empty((1, len(rows), len(columns)), product.target.out.dtype)
    bias = product.bias and matrices_of(product.bias.array[at][np.ix_(rows, columns)])
    uses_blas = _needs_blas(product, True)  # as the tile will: our own kernel has a tighter bound
    sides = matrices_of(left), matrices_of(right)
    sample = Product(*sides, bias, make_target(out), product.encodings, uses_blas).with_base()
    whole = Region(*map(range, out.shape))
    best, least_cost = None, math.inf
    for level in levels:
        products = 2 if level == MAGNITUDES else len(plane_pairs(level))
        if products >= least_cost:
            break
        share = sum(map(_open_after_patterns, attempts(sample, whole, level))) / out.size
        cost = products + _RESOLVE_COST * share
        if share <= RESOLVE_SHARE and cost < least_cost:
            best, least_cost = level, cost
    return best


def _try_level(
    product: Product, region: Region, level: int
) -> tuple[int, list[tuple[Region, int]]]:
    """Return how many entries are left for rung 3, and the tiles that want a higher level."""
    left_open, hard = 0, []
    for attempt in attempts(product, region, level):
        attempt.settle_by_pattern()
        was_retried = 0 < attempt.left_open <= attempt.most_to_retry or recording.is_wanted()
        if was_retried:
            attempt.retry()
        if attempt.left_open > RESOLVE_SHARE * attempt.size:
            higher = _level_for_sample(product, attempt.region, level)
            if higher is not None:
                hard.append((attempt.region, higher))
                continue
            if not was_retried:
                attempt.retry()
        left_open += attempt.left_open
    return left_open, hard


def _redo(product: Product, region: Region, level: int) -> int:
    """A sample can mislead, so the parts of a tile may climb further."""
    left_open, hard = _try_level(product, region, level)
    return left_open + sum(_redo(product, *tile) for tile in hard)


def multiply(product: Product) -> int:
    """Return how many entries are left open."""
    whole, foreseen = Region(*map(range, product.target.out.shape)), _level_foreseen(product)
    level = first_level(product) if foreseen is None else foreseen
    if _needs_blas(product, level > 0):
        product = product.with_base()._replace(uses_blas=True)
        tried = [_try_level(product, whole, max(level, first_level(product)))]
    else:
        product = product.with_base() if level else product
        regions = shares(whole, product.left.array.shape[-1])
        tried = recording.each(partial(_try_level, product, level=level), regions)
    left_open, hard = sum(n for n, _ in tried), [tile for _, found in tried for tile in found]
    if not hard:
        return left_open
    product = product.with_base()._replace(uses_blas=_needs_blas(product, True))
    if product.uses_blas:
        return left_open + sum(_redo(product, *tile) for tile in hard)
    return left_open + sum(pool.run_all(lambda tile: _redo(product, *tile), hard))
