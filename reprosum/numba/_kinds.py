"""What holds cells. Numba passes a NamedTuple to any kernel, and types it by its class."""

from typing import NamedTuple, NoReturn

import numpy as np

from reprosum._core.summation import planes
from reprosum._jobs.dtypes import AnyArray, Array, DType
from reprosum._libraries.protocol import Library


class _OnHost(NamedTuple):
    words: Array
    outline: Array  # of shape (1, *shape), with no memory: prange passes on no tuple in a tuple
    is_of_torch: bool


class _OnDevice(NamedTuple):
    address: int
    shape: tuple[int, ...]
    size: int


class _Cells:
    shape: tuple[int, ...]
    dtype: DType
    span: planes.Span

    def __repr__(self) -> str:
        return f"<{self.dtype} cells of shape {self.shape}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("cells cannot be pickled or copied; use reprosum.numba.accumulator(cells)")


class _Single:
    dtype: DType = np.dtype(np.float32)
    span = planes.SINGLE


class _Double:
    dtype: DType = np.dtype(np.float64)
    span = planes.DOUBLE


class HostCells(_Cells, _OnHost):
    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.outline.shape[1:]


class DeviceCells(_Cells, _OnDevice):
    library: Library
    owner: object  # the library's array of the words
    from_python: HostCells | None = None  # what add() was given outside a kernel

    def view(self) -> AnyArray:
        return self.library.view_of(self.library.operand(self.owner, "cells"), "cells")


class HostCells32(_Single, HostCells):
    pass


class HostCells64(_Double, HostCells):
    pass


class DeviceCells32(_Single, DeviceCells):
    pass


class DeviceCells64(_Double, DeviceCells):
    pass


Cells = HostCells | DeviceCells
