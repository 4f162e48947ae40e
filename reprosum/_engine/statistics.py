"""cumsum, var and norm."""

from reprosum._core.summation.moments import Moment
from reprosum._engine import reductions
from reprosum._engine.backends import backend_of, from_parts
from reprosum._jobs.dtypes import AnyArray, DType, as_3d, as_pairs, is_integral, part_dtype
from reprosum._jobs.kinds import Reduce

# ddof is a multiple of 2**-DDOF_BITS.
DDOF_BITS = 8
_NORM, _DEVIATION = Reduce.NORM, Reduce.DEVIATION  # members are slow to look up


def cumsum(x: AnyArray, axis: int, dtype: DType) -> AnyArray:
    backend = backend_of(x)
    if is_integral(dtype):
        return backend.scan_integers(x, axis, dtype)
    if dtype.kind == "c" and x.dtype.kind != "c":
        return from_parts(dtype, cumsum(x, axis, part_dtype(dtype)), None)
    out = backend.empty(x, x.shape, dtype)
    if out.size:
        backend.scan(*(as_3d(as_pairs(y) if dtype.kind == "c" else y, axis) for y in (x, out)))
    return out


def moment(x: AnyArray, axes: tuple[int, ...], dtype: DType, kind: Reduce, ddof: float) -> AnyArray:
    """Return the variance, its root or the norm over the axes."""
    if dtype.kind == "c":
        return from_parts(dtype, moment(x, axes, part_dtype(dtype), kind, ddof), None)
    backend, shape, count, is_norm = backend_of(x), x.shape, 1, kind == _NORM
    for axis in axes:
        count *= shape[axis]
    if x.size == 0 or (not is_norm and count <= ddof):
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        no_terms = backend.empty(x, (0, *kept), dtype)  # their sum is 0, and their mean NaN
        return reductions.reduce(no_terms, (0,), dtype, Reduce.SUM if is_norm else Reduce.MEAN)
    parts, shift = 2 if x.dtype.kind == "c" else 1, DDOF_BITS if ddof % 1 else 0
    if is_norm:
        return backend.reduce_moment(x, axes, dtype, Moment(parts, x.itemsize // 2, 0, 1, 0))
    divisor, is_root = (count << shift) - int(ddof * (1 << shift)), int(kind == _DEVIATION)
    fields = parts, x.itemsize // 2, count, divisor, shift, is_root
    return backend.reduce_moment(x, axes, dtype, Moment._make(fields))
