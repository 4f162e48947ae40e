"""Sums of real arrays."""

from reprosum._core.encoding import Encoding
from reprosum._jobs.dtypes import DType
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.common.layout import KEEP_NAN
from reprosum.cuda.sums.ladder import Work, climb


def result_and_terms(
    x: DeviceArray, axes: tuple[int, ...], dtype: DType
) -> tuple[DeviceArray, DeviceArray]:
    """Return room for x's sums over some axes, and x with those axes last."""
    kept = len(x.shape) - len(axes)
    if axes and min(axes) != kept:
        x = x.transpose([*[axis for axis in range(len(x.shape)) if axis not in axes], *axes])
    return DeviceArray.empty(x.gpu, x.shape[:kept], dtype), x


def reduce_real(
    x: DeviceArray,
    source: Encoding | None,
    axes: tuple[int, ...],
    dtype: DType,
    divisor: DeviceArray | int | None,
    alpha: complex,
    fold: int,
) -> DeviceArray:
    (out, x), divisors = result_and_terms(x, axes, dtype), None
    nan, partner = (KEEP_NAN, 0) if source is None else (source.nan, source.partner * x.itemsize)
    if not isinstance(divisor, int):
        divisors, divisor = None if divisor is None else divisor.broadcast_to(out.shape), 1
    climb(Work(out, x, None, None, divisors, divisor, alpha, nan, partner), fold)
    return out


def reduce_integers(x: DeviceArray, axes: tuple[int, ...], dtype: DType) -> DeviceArray:
    work = Work(*result_and_terms(x, axes, dtype))
    climb(work)
    return work.out
