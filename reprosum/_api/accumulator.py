"""Accumulator."""

import numbers
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from reprosum._api import arguments
from reprosum._engine import serial
from reprosum._engine.accumulator import Sums
from reprosum._engine.backends import backend_of
from reprosum._engine.rationals import sums_of_products
from reprosum._jobs.dtypes import AnyArray
from reprosum._libraries import ndarrays
from reprosum._libraries.choice import is_tensor, library_named, library_of
from reprosum._libraries.protocol import Library, OwnArray, OwnDType


def dtype_name(dtype: OwnDType) -> str:
    """Return the name of a floating or complex dtype, which may be of any library."""
    name = str(dtype).removeprefix("torch.")
    if name not in serial.DTYPES and type(dtype).__module__ != "torch":
        name = ndarrays.named_dtype(dtype).name
    if name not in serial.DTYPES:
        raise TypeError(f"dtype is {name}, but an accumulator's is floating or complex")
    return name


def checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = (shape,) if isinstance(shape, numbers.Integral) else shape
    sizes = tuple(arguments.size(size, "a size in shape") for size in sizes)
    if not serial.is_sane_shape(sizes):
        raise MemoryError(f"shape is {sizes}, which is too large")
    return sizes


def _view(x: OwnArray, name: str) -> tuple[Library, Any]:
    """Return an operand's library, and the operand as the engine sees it."""
    library = library_of(x)
    return library, library.view_of(library.operand(x, name), name)


def _device_name(view: AnyArray) -> str:
    return "the CPU" if isinstance(view, np.ndarray) else f"GPU {view.gpu.ordinal}"


class Accumulator:
    """Sums that are held without rounding, so that no grouping or order of terms can change them.

    Args:
        shape: That of the result.
        dtype: The result's, floating or complex. Terms of any dtype count at their exact value.
        like: An array whose library and device the result has; by default NumPy's.
        fold: K from 2 to 52 for the K-fold binned sum, whose size does not depend on the data.

    It records no gradients, and is not for several threads at once. After an error it is unchanged.
    If Ctrl-C stops it part way through an addition, every later use raises RuntimeError.

    >>> first = reprosum.Accumulator().add([1e16, 1.0])
    >>> second = reprosum.Accumulator.from_bytes(reprosum.Accumulator().add(-1e16).to_bytes())
    >>> float(first.merge(second).result())
    1.0
    """

    __module__ = "reprosum"  # pickles name it by its public path

    def __init__(
        self,
        shape: int | Sequence[int] = (),
        dtype: OwnDType = "float64",
        *,
        like: OwnArray = None,
        fold: int | None = None,
    ) -> None:
        self._dtype, bins = dtype_name(dtype), arguments.bins(fold)
        is_complex = self._dtype.startswith("complex")
        if bins and is_complex:
            raise ValueError(f"fold is {fold}, but it is for real floating sums, not {self._dtype}")
        self._sums = Sums.of_nothing(self._adopt(like), checked_shape(shape), is_complex, bins)

    def _adopt(self, like: OwnArray) -> AnyArray:
        """Take an array's library and device, but keep no hold on its memory."""
        like = np.empty(0) if like is None else like
        self._library = _view(like, "like")[0]
        self._like = self._library.empty_on(self._library.device_of(like))
        return _view(self._like, "like")[1]

    def _current(self) -> Sums:
        """Return the sums, whose next work is queued on the caller's stream."""
        self._sums.change.require_finished()
        if not isinstance(self._sums.like, np.ndarray):
            self._sums.use_gpu(_view(self._like, "like")[1].gpu)
        return self._sums

    @property
    def shape(self) -> tuple[int, ...]:
        return self._sums.shape

    @property
    def dtype(self) -> OwnDType:
        return self._library.named_dtype(self._dtype)

    @property
    def fold(self) -> int | None:
        return self._sums.parts[0].fold or None

    def __repr__(self) -> str:
        return f"Accumulator({self.shape}, {self._dtype!r}, fold={self.fold})"

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self._sums.__sizeof__()

    def _require_here(self, view: AnyArray, name: str) -> None:
        if _device_name(view) != _device_name(self._sums.like):
            here = _device_name(self._sums.like)
            raise ValueError(f"{name} is on {_device_name(view)}, but the accumulator is on {here}")

    def _terms(self, x: OwnArray, name: str) -> AnyArray:
        view = _view(x, name)[1]
        self._require_here(view, name)
        if view.dtype.kind == "c" and len(self._sums.parts) == 1:
            raise TypeError(
                f"{name} has dtype {view.dtype}, but the accumulator's is {self._dtype}"
            )
        if self.fold and view.dtype.kind in "biu":
            raise ValueError(
                f"fold is {self.fold}, but it is for real floating sums, not {view.dtype}"
            )
        return view

    def add(self, x: OwnArray) -> Self:
        """Add terms whose shape ends with the accumulator's. Leading axes are summed over."""
        terms = self._terms(x, "x")
        self._require_ending(terms.shape, "x")
        self._current().add(terms)
        return self

    def _require_ending(self, shape: tuple[int, ...], name: str) -> None:
        if len(shape) < len(self.shape) or shape[len(shape) - len(self.shape) :] != self.shape:
            raise ValueError(f"{name} has shape {shape}, which does not end with {self.shape}")

    def add_products(self, x: OwnArray, y: OwnArray) -> Self:
        """Do as `add(x * y)`, with the products unrounded. The factors broadcast."""
        if self.fold:
            raise ValueError(f"fold is {self.fold}, but only an exact sum can hold products")
        views = self._terms(x, "x"), self._terms(y, "y")
        self._require_ending(shape := np.broadcast_shapes(*(z.shape for z in views)), "x * y")
        first, second = (backend_of(view).broadcast_to(view, shape) for view in views)
        ours = self._current()
        ours.merge(sums_of_products(first, second, self.shape, len(ours.parts) == 2))
        return self

    def index_add(self, index: OwnArray, source: OwnArray) -> Self:
        """Add each slice `source[i]` to slice `index[i]` of the sums."""
        terms = self._terms(source, "source")
        if not self.shape:
            raise ValueError("the accumulator has shape (), so it has no axis to index")
        if is_tensor(index) or ndarrays.is_cupy(index):
            entries = _view(index, "index")[1]
            if entries.size and entries.dtype.kind not in "iu":
                raise TypeError(f"index must hold integers, but has dtype {index.dtype}")
        else:
            entries = backend_of(terms).from_host(terms, ndarrays.index(index, "index"))
        self._require_here(entries, "index")
        if entries.ndim != 1 or terms.shape != (len(entries), *self.shape[1:]):
            raise ValueError(
                f"index has shape {entries.shape} and source has shape {terms.shape}, but they "
                f"must be (n,) and {('n', *self.shape[1:])}".replace("'", "")
            )
        limit = f"dimension 0 of the accumulator has size {self.shape[0]}"
        self._current().index_add(entries, terms, "index", limit)
        return self

    def merge(self, other: "Accumulator") -> Self:
        """Add the terms of another with the same shape, dtype and fold, on any device."""
        if not isinstance(other, Accumulator):
            raise TypeError(f"other has type {type(other).__name__}, but must be an Accumulator")
        if repr(other) != repr(self):
            raise ValueError(f"other is {other!r}, which does not match {self!r}")
        ours, theirs = self._current(), other._current()
        ours.merge(
            theirs
            if _device_name(theirs.like) == _device_name(ours.like)
            else theirs.copy_to(ours.like)
        )
        return self

    def __add__(self, other: object) -> Self:
        """Return a new accumulator with the terms of both. The integer 0 counts as an empty one."""
        if not (isinstance(other, Accumulator) or (type(other) is int and other == 0)):
            return NotImplemented
        total = type(self).__new__(type(self))
        ours = self._current()
        vars(total).update(vars(self), _sums=ours.copy_to(ours.like))
        return total.merge(other) if isinstance(other, Accumulator) else total

    __radd__ = __add__

    def result(self, *, divide_by: int = 1) -> OwnArray:
        """Return the sums over a positive integer, rounded once. More terms may follow."""
        divisor = arguments.divisor(divide_by)
        if self.fold and divisor != 1:
            raise ValueError(
                f"divide_by is {divisor}, but fold is {self.fold}, which cannot divide"
            )
        dtype = self._library.engine_dtype(self.dtype)
        return self._library.from_view(self._current().result(dtype, divisor))

    def to_bytes(self) -> bytes:
        """Return the state. The same terms give the same bytes, in any grouping, on any device."""
        return serial.write(self._current(), self._dtype)

    @classmethod
    def from_bytes(cls, data: bytes, *, like: OwnArray = None) -> Self:
        """Return the accumulator that `to_bytes` wrote. Damaged bytes raise ValueError."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data has type {type(data).__name__}, but must be bytes")
        new = cls.__new__(cls)
        new._open(bytes(data), like)
        return new

    def _open(self, data: bytes, like: OwnArray) -> None:
        sums, self._dtype = serial.read(data)
        view = self._adopt(like)
        self._sums = sums if isinstance(view, np.ndarray) else sums.copy_to(view)

    def __getstate__(self) -> tuple[bytes, str, str]:
        return self.to_bytes(), self._library.name, self._library.device_of(self._like)

    def __setstate__(self, state: tuple[bytes, str, str]) -> None:
        data, library, device = state
        self._open(data, library_named(library).empty_on(device))


def holding(sums: Sums, dtype: OwnDType, like: OwnArray) -> Accumulator:
    """Return an accumulator that takes over these sums, which are on the device of `like`."""
    total = Accumulator(sums.shape, dtype, like=like)
    total._sums = sums
    return total
