"""Copies between any two layouts."""

from reprosum.cuda.common.layout import Shape, View, at, locate
from reprosum.cuda.runtime.elements import read_bits, write_bits
from reprosum.cuda.runtime.jit import THREADS, Kernel
from reprosum.cuda.runtime.primitives import own_range


@Kernel
def copy(shape: Shape, target: View, source: View, flipped: int) -> None:
    """Copy each element's bits, inverting those that are set in flipped."""
    start, stop = own_range(shape.size)
    for number in range(start, stop, THREADS):
        where = locate(shape, number)
        bits = read_bits(at(source, where), source.code)
        write_bits(at(target, where), source.code, bits ^ flipped)
