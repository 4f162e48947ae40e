"""cumsum, var and norm."""

import math

import numpy as np

from reprosum._core.formats import NOT_A_NUMBER, special_bits
from reprosum._engine.axes import plan_axes
from reprosum._engine.dtypes import (
    Array,
    DType,
    as_3d,
    as_pairs,
    as_words,
    encoding_of,
    from_parts,
    is_integral,
    part_dtype,
)
from reprosum._engine.ladder import make_target
from reprosum.cpu import moments, passes, prefixes
from reprosum.cpu.layout import Axes, Factors, Layout, Terms
from reprosum.cpu.passes import ESTIMATE, UNROUNDED, Encodings

# ddof is a multiple of 2**-DDOF_BITS.
DDOF_BITS = 8
# Estimates are held for this many outputs at a time.
MAX_OUTPUTS = 1 << 19


def _scan(x: Array, out: Array) -> None:
    """Fill out with the running sums along the rows of real (outer, row, lane)."""
    (outers, rows, lanes), (outer, row, lane) = x.shape, x.strides
    layout = Layout(Axes(outers, outer, None), 1, lanes, lane, Axes(rows, row, None), rows)
    terms, target = Terms(x, layout, None, None), make_target(out)
    encodings = Encodings(encoding_of(x.dtype), encoding_of(out.dtype))
    pieces, totals = prefixes.count_pieces(outers, rows, lanes), None
    if pieces > 1:
        earlier = x[:, : rows // pieces * (pieces - 1)].reshape(outers, pieces - 1, -1, lanes)
        plan = plan_axes(earlier.shape, earlier.strides, (2,), False)
        totals = np.empty(plan.shape, ESTIMATE)
        passes.estimate_sums(
            plan.terms(earlier), make_target(totals), encodings._replace(result=UNROUNDED)
        )
    if prefixes.estimate_prefixes(terms, target, encodings, pieces, totals):
        prefixes.resolve_prefixes(terms, target, encodings)


def cumsum(x: Array, axis: int, dtype: DType) -> Array:
    if is_integral(dtype):
        return np.ascontiguousarray(np.cumsum(x, axis, dtype))
    if dtype.kind == "c" and x.dtype.kind != "c":
        return from_parts(dtype, cumsum(x, axis, part_dtype(dtype)), None)
    out = np.empty(x.shape, dtype)
    if out.size:
        _scan(*(as_3d(as_pairs(y) if dtype.kind == "c" else y, axis) for y in (x, out)))
    return out


def _moment(x: Array, axes: tuple[int, ...], dtype: DType, moment: moments.Moment) -> Array:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    if math.prod([x.shape[axis] for axis in kept]) > MAX_OUTPUTS:
        longest = max(kept, key=x.shape.__getitem__)
        halves = [_moment(half, axes, dtype, moment) for half in np.array_split(x, 2, longest)]
        return np.concatenate(halves, kept.index(longest))
    parts = [x.real, x.imag] if moment.parts == 2 else [x]
    plan, source = plan_axes(x.shape, x.strides, axes, True), encoding_of(parts[0].dtype)
    out, (squares, sums) = (
        np.empty(plan.shape, dtype),
        np.empty((2, len(parts), *plan.shape), ESTIMATE),
    )
    for number, terms in enumerate(map(plan.terms, parts)):
        factors, encodings = (
            Factors(terms.source, plan.layout, 0),
            Encodings(source, UNROUNDED, source),
        )
        passes.estimate_sums(terms, make_target(squares[number, ...]), encodings, factors)
        if moment.terms:
            passes.estimate_sums(terms, make_target(sums[number, ...]), encodings)
    target, encodings = make_target(out), Encodings(source, encoding_of(dtype))
    if moments.finish_moments(target, encodings, moment, squares, sums):
        moments.resolve_moments(plan.terms(parts[0]), target, encodings, moment)
    return plan.in_result_order(out)


def moment(x: Array, axes: tuple[int, ...], dtype: DType, ddof: float | None) -> Array:
    """Return the variance over the axes, or the norm if there is no ddof."""
    if dtype.kind == "c":
        return from_parts(dtype, moment(x, axes, part_dtype(dtype), ddof), None)
    count = math.prod([x.shape[axis] for axis in axes])
    if x.size == 0 or (ddof is not None and count <= ddof):
        out = np.zeros([size for axis, size in enumerate(x.shape) if axis not in axes], dtype)
        if ddof is not None:
            as_words(out).fill(special_bits(NOT_A_NUMBER, encoding_of(dtype).format))
        return out
    parts = 2 if x.dtype.kind == "c" else 1
    if ddof is None:
        return _moment(x, axes, dtype, moments.Moment(parts, x.itemsize // 2, 0, 1, 0))
    shift = 0 if ddof == int(ddof) else DDOF_BITS
    divisor = (count << shift) - int(ddof * 2**shift)
    return _moment(x, axes, dtype, moments.Moment(parts, x.itemsize // 2, count, divisor, shift))
