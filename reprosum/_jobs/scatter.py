"""The one description of a scatter, which goes from the public call to the back end's passes."""

from typing import NamedTuple

from reprosum._jobs.dtypes import AnyArray
from reprosum._jobs.kinds import Call, Reduce


class BadIndex(Exception):
    """Some index is out of range. Whoever knows the arguments' names reports which."""


class BadOffsets(Exception):
    """An offset is below the one before it. The argument is its position."""


class Scatter(NamedTuple):
    """Everything about a scatter but its arrays, which go beside it as (base, source, index).

    The index is 1-D, with an entry for each row of the source along dim, or has the source's shape.
    """

    call: Call
    dim: int
    size: int | None = None  # scatter's dim_size, or bincount's minlength
    alpha: complex = 1
    reduce: Reduce = Reduce.SUM
    fold: int = 0

    @property
    def is_mean(self) -> bool:
        return self.reduce == Reduce.MEAN

    @property
    def is_sized_by_index(self) -> bool:
        """Say whether the index decides how many cells there are, if no base does."""
        return self.size is None or self.call == Call.BINCOUNT

    @property
    def source_name(self) -> str:
        return "source" if self.call == Call.INDEX_ADD else "src"

    def result_shape(self, source: tuple[int, ...], cells: int) -> tuple[int, ...]:
        return *source[: self.dim], cells, *source[self.dim + 1 :]

    def covered(self, target: AnyArray, source: AnyArray) -> AnyArray:
        """Return the part of the target that the terms can reach."""
        if target.shape == self.result_shape(source.shape, target.shape[self.dim]):
            return target
        sizes = enumerate(source.shape)
        return target[tuple(slice(None if axis == self.dim else n) for axis, n in sizes)]


class TermRange(NamedTuple):
    top: int  # the greatest exponent field of a finite term that is not zero
    bottom: int  # the least; above top if there is none
    has_specials: bool
    hubs: AnyArray | None  # for a GPU: notes that name the hubs, if the index has any


def without_repeats(index: AnyArray) -> AnyArray:
    """Cut each expanded axis down to one entry."""
    return index[tuple(slice(None if stride else 1) for stride in index.strides)]
