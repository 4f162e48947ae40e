"""var and norm, from the estimates of a sum of squares and of a sum."""

from reprosum._core.summation import moments
from reprosum._core.summation.moments import Moment
from reprosum.cuda.common import finish
from reprosum.cuda.common.layout import Target, View, at, locate
from reprosum.cuda.runtime.elements import read_estimate
from reprosum.cuda.runtime.jit import Kernel
from reprosum.cuda.runtime.primitives import store, thread_number


@Kernel
def finish_moments(
    target: Target, moment: Moment, squares: View, real: View, imag: View, any_open: int
) -> None:
    """Write each output, or mark it open and set the word at any_open."""
    if thread_number() < target.shape.size:
        where = locate(target.shape, thread_number())
        value = moments.combine(
            moment,
            read_estimate(at(squares, where)),
            read_estimate(at(real, where)),
            read_estimate(at(imag, where)),
        )
        if finish.write_estimated(
            finish.output_at(target, where), moments.finished(moment, value), False
        ):
            store(any_open, 1)
