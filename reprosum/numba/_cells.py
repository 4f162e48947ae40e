"""The cells' functions, as Python calls them."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from reprosum._api.accumulator import Accumulator, checked_shape, dtype_name, holding
from reprosum._core.summation import planes
from reprosum._engine import reductions
from reprosum._engine.accumulator import Sums
from reprosum._engine.backends import backend_of
from reprosum._engine.planes import totals_of_planes
from reprosum._engine.totals import WORD
from reprosum._jobs.dtypes import AnyArray, Array
from reprosum._libraries import numpy
from reprosum._libraries.choice import is_tensor, library_named, library_of
from reprosum._libraries.protocol import Library
from reprosum.cpu.backend import cells as on_cpu
from reprosum.numba import _kinds
from reprosum.numba._kinds import Cells, DeviceCells, HostCells

Index = int | tuple[int, ...]

_KINDS = {
    "float32": (_kinds.HostCells32, _kinds.DeviceCells32),
    "float64": (_kinds.HostCells64, _kinds.DeviceCells64),
}


def zeros(shape: int | Sequence[int], dtype: Any = "float64", like: Any = None) -> Cells:
    """Return empty cells, to which any number of threads may add at once.

    Args:
        shape: That of the result.
        dtype: float64 or float32. Each value is converted to it before it is added.
        like: An array whose library and device the cells and their result have; by default NumPy's.

    >>> cells = rn.zeros(2)
    >>> for value in 1e16, 1.0, -1e16:
    ...     rn.add(cells, -1, value)
    >>> rn.result(cells)
    array([0., 1.])
    """
    sizes, name = checked_shape(shape), dtype_name(dtype)
    if name not in _KINDS:
        raise TypeError(f"dtype is {name}, but cells are float32 or float64")
    if len(sizes) > planes.MAX_AXES:
        raise ValueError(f"shape has {len(sizes)} sizes, but cells have at most {planes.MAX_AXES}")
    (on_host, on_device), like = _KINDS[name], np.empty(0) if like is None else like
    library, count = library_of(like), math.prod(sizes)
    view = library.view_of(library.operand(like, "like"), "like")
    if isinstance(view, np.ndarray):
        outline = np.broadcast_to(False, (1, *sizes))
        return on_host(on_cpu.new_words(count, on_host.span), outline, is_tensor(like))
    words = backend_of(view).zeros(view, (planes.HEADER_WORDS + on_host.span.planes * count,), WORD)
    words.gpu.wait_for_all_streams()
    cells = on_device(words.address, sizes, count)
    cells.library, cells.owner = library, library.from_view(words)
    return cells


def _checked(cells: Any) -> Cells:
    if not isinstance(cells, Cells):
        raise TypeError(f"cells has type {type(cells).__name__}, but must come from zeros()")
    return cells


def _out_of_range(index: int, axis: int, shape: tuple[int, ...]) -> IndexError:
    return IndexError(f"an index is {index}, but axis {axis} of the cells has size {shape[axis]}")


def _cell(shape: tuple[int, ...], index: Any) -> int:
    given, cell = index if isinstance(index, tuple) else (index,), 0
    if len(given) != len(shape):
        raise TypeError(f"index has {len(given)} integers, but the cells have shape {shape}")
    for axis, (each, size) in enumerate(zip(given, shape, strict=True)):
        if not isinstance(each, numbers.Integral) or isinstance(each, bool):
            raise TypeError(f"index holds a {type(each).__name__}, but must hold integers")
        if not -size <= (position := operator.index(each)) < size:
            raise _out_of_range(position, axis, shape)
        cell = cell * size + position % size
    return cell


def _converted(cells: Cells, value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real | np.bool_):
        raise TypeError(f"{name} has type {type(value).__name__}, but must be a real number")
    with np.errstate(over="ignore"):
        return float(np.asarray(value).astype(cells.dtype))


def _add_product(cells: Cells, index: Any, x: float, y: float) -> None:
    cell = _cell(cells.shape, index)
    if isinstance(cells, DeviceCells):
        cells = cells.from_python or vars(cells).setdefault(
            "from_python", zeros(cells.shape, cells.dtype)
        )
    on_cpu.add_from_python(cells[0], cell, x, y)


def add(cells: Cells, index: Index, value: float) -> None:
    """Add a value to one cell, in Python, in `@njit` or `prange`, or in `@cuda.jit`.

    `index` has an integer for each axis, and a negative one counts from the end. One that is out
    of range adds nothing: Python raises IndexError at once, and after a kernel `result` does.
    """
    _add_product(cells, index, _converted(_checked(cells), value, "value"), 1.0)


def add_product(cells: Cells, index: Index, x: float, y: float) -> None:
    """Do as `add` for x * y, which is not rounded."""
    _add_product(cells, index, _converted(_checked(cells), x, "x"), _converted(cells, y, "y"))


def _raise_any_fault(header: Array, shape: tuple[int, ...]) -> None:
    if axis := int(header[planes.BAD_AXIS]):
        raise _out_of_range(int(header[planes.BAD_INDICES + axis - 1]), axis - 1, shape)
    if header[planes.HAS_OVERFLOWED]:
        raise OverflowError(
            "a cell took more than 2**30 atomic additions, so its sum is lost; move the sums to an "
            "accumulator and clear the cells more often"
        )


def _host_contents(cells: HostCells) -> on_cpu.Contents:
    _raise_any_fault(cells.words, cells.shape)
    return on_cpu.contents_of(cells.words)


def _device_planes(cells: DeviceCells) -> tuple[AnyArray, dict[int, AnyArray]]:
    """Return the words, and those planes that are not all zeros. A kernel may be on any stream."""
    words, count = cells.view(), math.prod(cells.shape)
    words.gpu.wait_for_all_streams()
    _raise_any_fault(words[: planes.HEADER_WORDS].to_host(), cells.shape)
    every = words[planes.HEADER_WORDS :].reshape(cells.span.planes, count)
    is_used = backend_of(words).reduce_integers(every, (1,), np.dtype(bool)).to_host()
    return words, {plane: every[plane] for plane in is_used.nonzero()[0].tolist()}


def _sums(cells: Cells) -> Sums:
    count, lowest = math.prod(cells.shape), cells.span.lowest
    if isinstance(cells, HostCells):
        pairs, used = _host_contents(cells)
        sums = Sums(cells.shape, [totals_of_planes(pairs, count, used, lowest)])
        for terms in pairs[..., 0], pairs[..., 1]:
            sums.add(terms)
        return sums
    words, used = _device_planes(cells)
    sums = Sums(cells.shape, [totals_of_planes(words, count, used, lowest)])
    if cells.from_python:
        sums.merge(_sums(cells.from_python).copy_to(words))
    return sums


def _library(cells: Cells) -> Library:
    if isinstance(cells, DeviceCells):
        return cells.library
    return library_named("torch") if cells.is_of_torch else numpy.LIBRARY


def result(cells: Cells, dtype: Any = None) -> Any:
    """Return an array of each cell's exact sum, rounded once. The cells stay as they are.

    No kernel may be adding to them meanwhile; on a GPU this waits for all that are queued. Raises
    IndexError if a kernel was given an index out of range.
    """
    library = _library(_checked(cells))
    name = cells.dtype.name if dtype is None else dtype_name(dtype)
    wanted = library.engine_dtype(library.named_dtype(name))
    if isinstance(cells, HostCells) and not (held := _host_contents(cells)).planes:
        return library.from_view(reductions.reduce(held.pairs, (0, 2), wanted).reshape(cells.shape))
    return library.from_view(_sums(cells).result(wanted))


def clear(cells: Cells) -> None:
    """Empty the cells, and forget any bad index."""
    if isinstance(cells := _checked(cells), HostCells):
        on_cpu.clear(cells.words)
        return
    words, cells.from_python = cells.view(), None
    words.gpu.wait_for_all_streams()
    words.fill_bytes(0).gpu.wait_for_all_streams()


def accumulator(cells: Cells) -> Accumulator:
    """Return an `Accumulator` with the same sums, which can be stored, sent and merged."""
    library = _library(_checked(cells))
    like = cells.owner if isinstance(cells, DeviceCells) else library.from_view(np.empty(0))
    return holding(_sums(cells), cells.dtype, like)
