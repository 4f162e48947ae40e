"""What an array library supplies to the public functions."""

import importlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from reprosum._engine import matmul, overlap, reductions, scatters, statistics
from reprosum._jobs.dtypes import AnyArray, part_dtype
from reprosum._jobs.kinds import Reduce
from reprosum._jobs.scatter import Scatter
from reprosum._libraries import ndarrays

Axes = tuple[int, ...]
# Each library has its own types for these.
Operand = Any  # a checked argument, as operand() returns it
OwnArray = Any  # an array as the library's users see it
OwnDType = Any

_FLOAT64 = np.dtype(np.float64)


class Library(Protocol):
    """An adapter. A new one subclasses this, and writes `name` and the six abstract methods.

    The rest follow NumPy's rules, and hand operands straight to the engine. A library with other
    rules, or with gradients or lazy results, overrides those too.
    """

    name: str  # as an accumulator's pickle stores it
    no_axes_means_all: bool = False
    scans_keep_0d: bool = False
    default_ddof: int = 0
    integer_mean: OwnDType = _FLOAT64

    @abstractmethod
    def operand(self, x: Any, name: str) -> Operand:
        """Check an argument of this name, and return it as the methods below take it."""

    @abstractmethod
    def index(self, x: Any, name: str, beside: Operand) -> Operand:
        """Do the same for integers, which may be a list, on the device of an operand."""

    @abstractmethod
    def cast(self, x: Operand, dtype: OwnDType) -> Operand:
        """Convert an operand as the library would."""

    @abstractmethod
    def from_view(self, out: AnyArray, /) -> OwnArray:
        """Return a result of the engine's as the library's own array."""

    @abstractmethod
    def device_of(self, x: OwnArray) -> str:
        """Name the device of one of the library's arrays."""

    @abstractmethod
    def empty_on(self, device: str) -> OwnArray:
        """Return an empty array on a device of that name."""

    def usual_views(self, operands: Any) -> tuple["Library", bool, list[Any]] | None:
        """Do as choice.usual_views, for a first operand of the library's own type."""
        return None

    def with_gradient(self, op: str, out: Any, given: Any, rest: Any) -> Any:
        """Wrap the engine's result for usual operands, as that of an op with these arguments."""
        return self.from_view(out)

    def is_writable(self, x: OwnArray) -> bool:
        """Say whether a usual array that needs no gradient may be updated in place."""
        return bool(x.flags.writeable)

    def note_written(self, x: OwnArray) -> None:
        """Tell the library that an array has been updated in place."""
        return

    def view_of(self, x: Operand, name: str) -> AnyArray:
        """Return an operand as the engine sees it."""
        return x

    def target(self, x: Any) -> Operand:
        """Do as operand() for one that will be updated in place, and so must not be copied."""
        return self.operand(x, "input")

    def bincount_operands(self, x: Any, weights: Any) -> tuple[Operand, Operand]:
        x = x if ndarrays.is_dask(x) else ndarrays.as_array(x, "x")
        x = self.index(x.astype(np.uint8) if x.dtype.kind == "b" else x, "x", None)
        return x, None if weights is None else self.operand(weights, "weights")

    def require_one_device(self, operands: dict[str, Operand | None]) -> None:
        """Raise unless the operands that are not None share a device."""
        return

    def shaped(self, out: Operand, shape: Sequence[int] | None) -> OwnArray:
        """Finish a result of reduce(), moment() or matmul(), giving it a shape if there is one."""
        return self.from_view(out if shape is None else out.reshape(shape))

    # The rules for dtypes.

    def kind_of(self, dtype: OwnDType) -> Any:
        """Return "b", "i", "u", "f" or "c", as NumPy does."""
        return ndarrays.kind_of(dtype)

    def dtype_of(self, x: Operand) -> OwnDType:
        return ndarrays.native(x.dtype)

    def named_dtype(self, dtype: object) -> OwnDType:
        """Return the dtype that a `dtype=` argument names."""
        if isinstance(dtype, str) and dtype == "bfloat16":
            importlib.import_module("ml_dtypes")  # which teaches NumPy the name
        return ndarrays.named_dtype(dtype)

    def engine_dtype(self, dtype: OwnDType) -> Any:
        return dtype

    def real_dtype(self, dtype: OwnDType) -> OwnDType:
        return part_dtype(dtype) if dtype.kind == "c" else dtype

    def promote(self, first: OwnDType, second: OwnDType, /) -> OwnDType:
        return np.promote_types(first, second)

    def integer_sum_dtype(self, x: Operand) -> OwnDType:
        return np.dtype(np.uint if x.dtype.kind == "u" else np.int_)

    def bincount_dtype(self, weights: Operand) -> OwnDType:
        return _FLOAT64

    # The work itself.

    def reduce(self, x: Operand, axes: Axes, dtype: OwnDType, kind: Reduce, fold: int) -> Operand:
        return reductions.reduce(x, axes, dtype, kind, fold)

    def moment(self, x: Operand, axes: Axes, dtype: OwnDType, kind: Reduce, ddof: float) -> Operand:
        return statistics.moment(x, axes, dtype, kind, ddof)

    def cumsum(self, x: Operand, axis: int, dtype: OwnDType) -> OwnArray:
        return self.from_view(statistics.cumsum(x, axis, dtype))

    def matmul(self, a: Operand, b: Operand, bias: Operand, dtype: OwnDType, fold: int) -> Operand:
        return matmul.matmul(a, b, bias, dtype, fold)

    def scatter(
        self, job: Scatter, input: Operand, src: Operand, index: Operand, dtype: OwnDType
    ) -> OwnArray:
        return self.from_view(scatters.scatter(job, input, src, index, dtype))

    def update(self, job: Scatter, input: Operand, src: Operand, index: Operand) -> None:
        overlap.require_updatable(input, index=index, **{job.source_name: src})
        scatters.update(job, input, src, index)

    def count(self, x: Operand, minlength: int) -> OwnArray:
        return self.from_view(scatters.count(x, minlength))
