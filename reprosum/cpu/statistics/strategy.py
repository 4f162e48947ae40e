"""Running sums of real arrays, and moments."""

import math

import numpy as np

from reprosum._core.summation.moments import Moment
from reprosum._jobs.dtypes import Array, DType, encoding_of
from reprosum.cpu.common.axes import plan_axes
from reprosum.cpu.common.layout import Axes, Factors, Layout, Terms
from reprosum.cpu.runtime import recording
from reprosum.cpu.statistics import moments, prefixes
from reprosum.cpu.sums import passes
from reprosum.cpu.sums.ladder import make_target
from reprosum.cpu.sums.passes import ESTIMATE, UNROUNDED, Encodings

# Estimates are held for this many outputs at a time.
MAX_OUTPUTS = 1 << 19


def scan(x: Array, out: Array) -> None:
    """Fill out with the running sums along the rows of real (outer, row, column)."""
    (outers, rows, columns), (outer, row, column) = x.shape, x.strides
    layout = Layout(Axes(outers, outer, None), 1, columns, column, Axes(rows, row, None), rows)
    terms, target = Terms(x, layout, None, None), make_target(out)
    encodings = Encodings(encoding_of(x.dtype), encoding_of(out.dtype))
    pieces, totals = prefixes.count_pieces(outers, rows, columns), None
    if pieces > 1:
        earlier = x[:, : rows // pieces * (pieces - 1)].reshape(outers, pieces - 1, -1, columns)
        plan = plan_axes(earlier.shape, earlier.strides, (2,), False)
        totals = np.empty(plan.shape, ESTIMATE)
        passes.estimate_sums(
            plan.terms(earlier), make_target(totals), encodings._replace(result=UNROUNDED)
        )
    if prefixes.estimate_prefixes(terms, target, encodings, pieces, totals):
        prefixes.resolve_prefixes(terms, target, encodings)


def scan_integers(x: Array, axis: int, dtype: DType) -> Array:
    return np.ascontiguousarray(np.cumsum(x, axis, dtype))


def reduce_moment(x: Array, axes: tuple[int, ...], dtype: DType, moment: Moment) -> Array:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    if math.prod([x.shape[axis] for axis in kept]) > MAX_OUTPUTS:
        longest = max(kept, key=x.shape.__getitem__)
        halves = [
            reduce_moment(half, axes, dtype, moment) for half in np.array_split(x, 2, longest)
        ]
        return np.concatenate(halves, kept.index(longest))
    parts = [x.real, x.imag] if moment.parts == 2 else [x]
    plan, source = plan_axes(x.shape, x.strides, axes, True), encoding_of(parts[0].dtype)
    out = np.empty(plan.shape, dtype)
    squares, sums = recording.scratch((2, len(parts), *plan.shape), ESTIMATE)
    for number, terms in enumerate(map(plan.terms, parts)):
        factors = Factors(terms.source, plan.layout, 0)
        encodings = Encodings(source, UNROUNDED, source)
        passes.estimate_sums(terms, make_target(squares[number, ...]), encodings, factors)
        if moment.terms:
            passes.estimate_sums(terms, make_target(sums[number, ...]), encodings)
    target, encodings = make_target(out), Encodings(source, encoding_of(dtype))
    terms = plan.terms(parts[0])
    if moments.finish_moments(terms, target, encodings, moment, squares, sums):
        moments.resolve_moments(terms, target, encodings, moment)
    return plan.in_result_order(out)
