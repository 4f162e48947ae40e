"""The outputs of a scatter, as the kernel that writes them sees them: one a thread."""

from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum._jobs.scatter import Scatter
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.common.finish import Output
from reprosum.cuda.common.layout import Shape, View, Where, at, locate
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.jit import Address
from reprosum.cuda.runtime.primitives import load, thread_number
from reprosum.cuda.scatter.faults import has_failed
from reprosum.cuda.scatter.indices import Guard


class Cells(NamedTuple):
    shape: Shape
    out: View
    base: View
    keys: View  # if given, the cells are slots, and out and base have no stride for them
    key_stride: int  # that of their cells
    mean: bool
    report: Address  # on the index


class Work(NamedTuple):
    """A scatter's operands. Every array is (outer, row or cell, column, part)."""

    job: Scatter
    out: DeviceArray
    base: DeviceArray | None
    source: DeviceArray | None  # None for ones
    indices: DeviceArray  # of the terms' shape, or a segment_csr's offsets as they are
    keys: DeviceArray | None  # if the index holds slots, their cells; out and base then have one
    key_stride: int
    guard: Guard

    def describe(self, *others: DeviceArray | None) -> tuple[Cells, list[View]]:
        """Return the outputs, and the views of other arrays of their shape."""
        shape, out, base, keys, *views = walks.walk(self.out, self.base, self.keys, *others)
        mean, report = self.job.is_mean, self.guard.report
        return Cells(shape, out, base, keys, self.key_stride, mean, report), views

    def wrapping_alpha(self) -> int:
        """Return alpha as the int64 that multiplies a sum of integers."""
        factor = int(self.job.alpha.real)
        return factor != 0 if self.out.dtype.kind == "b" else (factor + 2**63) % 2**64 - 2**63


@portable
def own_cell(cells: Cells, alpha: float) -> tuple[bool, Where, Output]:
    """Say whether this thread has an output to compute, and return its place and itself.

    After a bad index every output is written as if it had no terms.
    """
    where, shift = locate(cells.shape, thread_number()), 0
    is_named = thread_number() < cells.shape.size
    if is_named and cells.keys.address:
        key = load(at(cells.keys, where))
        is_named, shift = key != 0, (key - 1) * cells.key_stride
    base = at(cells.base, where) + shift if cells.base.address else 0
    output = Output(at(cells.out, where) + shift, cells.out.code, base, 1, alpha)
    if is_named and has_failed(cells.report):
        write_untouched(output)
        is_named = False
    return is_named, where, output


@portable
def with_count(cells: Cells, output: Output, count: int) -> Output:
    divisor = count if cells.mean else 1
    return Output(output.address, output.code, output.base, divisor, output.alpha)


@portable
def write_untouched(output: Output) -> None:
    bits = elements.read_bits(output.base, output.code) if output.base else 0
    elements.write_bits(output.address, output.code, bits)
