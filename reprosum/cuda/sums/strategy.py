"""Sums of real arrays."""

from reprosum._core.encoding import Encoding
from reprosum._jobs.dtypes import DType
from reprosum.cuda.common.arrays import DeviceArray, empty
from reprosum.cuda.common.repeats import planned
from reprosum.cuda.sums.ladder import Work, climb


def sum_over(x: DeviceArray, axes: tuple[int, ...], dtype: DType) -> Work:
    """Return the work of summing x over some axes, into a new array."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return Work(empty(x, [x.shape[axis] for axis in kept], dtype), x.transpose([*kept, *axes]))


@planned
def reduce_real(
    x: DeviceArray,
    source: Encoding | None,
    axes: tuple[int, ...],
    dtype: DType,
    divisor: DeviceArray | int | None,
    alpha: complex,
    fold: int,
) -> DeviceArray:
    work = sum_over(x, axes, dtype)._replace(alpha=alpha)
    if source is not None:
        work = work._replace(nan=source.nan, partner=source.partner * x.itemsize)
    if isinstance(divisor, int):
        work = work._replace(divisor=divisor)
    elif divisor is not None:
        work = work._replace(divisors=divisor.broadcast_to(work.out.shape))
    climb(work, fold)
    return work.out


@planned
def reduce_integers(x: DeviceArray, axes: tuple[int, ...], dtype: DType) -> DeviceArray:
    work = sum_over(x, axes, dtype)
    climb(work)
    return work.out
