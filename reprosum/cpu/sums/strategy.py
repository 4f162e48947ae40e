"""Sums of real arrays, which are never copied."""

import math
from typing import NamedTuple

import numpy as np

from reprosum._core.encoding import Encoding
from reprosum._jobs.dtypes import Array, DType
from reprosum.cpu.common import outputs
from reprosum.cpu.common.axes import TABLE_WORDS, terms_of
from reprosum.cpu.common.layout import SHORT_POSITIONS, Codes, Target, work_on
from reprosum.cpu.runtime.elements import encoded_at
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, stack_words
from reprosum.cpu.runtime.room import Room
from reprosum.cpu.runtime.views import CODES, View, count_of
from reprosum.cpu.sums.ladder import climb


class Options(NamedTuple):
    """The fields of a Target."""

    alpha: float = 1.0
    alpha_imag: float = 0.0
    complex_alpha: int = 0
    divisors: Floats = None
    repeats: int = 1
    period: int = 1
    fold: int = 0


_DEFAULTS = Options()


@kernel()
def reduce(
    room: Room, x: View, source: int, summed: int, out: View, divisor: float, options: Options
) -> int:
    """Write the sums of x over some axes.

    summed has a bit for each axis. A divisor of 0 or more stands for the options' own.
    """
    outputs, tables, one = count_of(out), stack_words(2 * TABLE_WORDS), as_floats(stack_words(1))
    if outputs == 0:
        return 0
    alpha, alpha_imag, is_complex, divisors, repeats, period, fold = options
    if divisor >= 0:
        one[0], divisors, repeats = divisor, one, outputs
    target = Target(
        out.data, encoded_at(0), alpha, alpha_imag, is_complex, divisors, repeats, period, fold
    )
    codes = Codes(source or x.code, out.code, 0, SHORT_POSITIONS)
    return climb(work_on(room, terms_of(x, summed, tables), target, codes, outputs))


def _divided_by(divisor: Array, shape: tuple[int, ...], options: Options) -> Options:
    """Return the options with these divisors, which broadcast to the result."""
    last = max([axis for axis, size in enumerate(divisor.shape) if size > 1], default=-1)
    repeats = math.prod(shape[last + 1 :])
    if last >= 0 and divisor.size != divisor.shape[last]:
        divisor, repeats = np.broadcast_to(divisor, shape), 1
    values = np.ascontiguousarray(divisor, np.float64)
    return options._replace(divisors=values, repeats=repeats, period=values.size)


def reduce_real(
    x: Array,
    source: Encoding | None,
    axes: tuple[int, ...],
    dtype: DType,
    divisor: Array | int | None,
    alpha: complex,
    fold: int,
) -> Array:
    options, is_complex = _DEFAULTS, type(alpha) is complex
    summed, kept_of, may_turn = outputs.CHOICES[x.ndim, axes]
    # A complex alpha needs each number's parts side by side.
    if may_turn and not is_complex and (turn := outputs.turned(x, axes)):
        if isinstance(divisor, np.ndarray) and divisor.ndim:
            divisor = divisor.transpose(turn.kept)
        return turn.undone(reduce_real(turn.x, source, axes, dtype, divisor, alpha, fold))
    out = np.empty(kept_of(x.shape), dtype)
    if alpha != 1 or is_complex or fold:
        options = Options(alpha.real, alpha.imag, is_complex, fold=fold)
    if divisor is not None and not isinstance(divisor, int):
        options, divisor = _divided_by(divisor, out.shape, options), None
    count = -1 if divisor is None else divisor
    reduce[()].run((x, CODES[source] if source else 0, summed, out, count, options))
    return out


def reduce_integers(x: Array, axes: tuple[int, ...], dtype: DType) -> Array:
    return np.asarray(np.add.reduce(x, axes, dtype), order="C")
