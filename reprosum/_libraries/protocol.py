"""What an array library supplies to the public functions."""

import importlib
from abc import abstractmethod
from typing import Any, Protocol

import numpy as np

from reprosum._engine import matmul, overlap, reductions, scatters, statistics
from reprosum._jobs.dtypes import AnyArray, part_dtype
from reprosum._jobs.kinds import Reduce
from reprosum._jobs.scatter import Scatter
from reprosum._libraries import ndarrays

Axes = tuple[int, ...]

_FLOAT64 = np.dtype(np.float64)


class Library(Protocol):
    """A new library subclasses this, and writes `name` and the six abstract methods.

    The rest follow NumPy's rules, and hand operands straight to the engine. A library with other
    rules, or with gradients or lazy results, overrides those too.
    """

    name: str  # as an accumulator's pickle stores it
    no_axes_means_all: bool = False
    scans_keep_0d: bool = False
    default_ddof: int = 0
    integer_mean: Any = _FLOAT64

    @abstractmethod
    def operand(self, x: Any, name: str) -> Any:
        """Check an argument of this name, and return it as the methods below take it."""

    @abstractmethod
    def index(self, x: Any, name: str, beside: Any) -> Any:
        """Do the same for integers, which may be a list, on the device of an operand."""

    @abstractmethod
    def cast(self, x: Any, dtype: Any) -> Any:
        """Convert an operand as the library would."""

    @abstractmethod
    def from_view(self, out: AnyArray, /) -> Any:
        """Return a result of the engine's as the library's own array."""

    @abstractmethod
    def device_of(self, x: Any) -> str:
        """Name the device of one of the library's arrays."""

    @abstractmethod
    def empty_on(self, device: str) -> Any:
        """Return an empty array on a device of that name."""

    def usual_views(self, operands: Any) -> tuple["Library", bool, list[Any]] | None:
        """Do as choice.usual_views, for a first operand of the library's own type."""
        return None

    def with_gradient(self, op: str, out: Any, given: Any, rest: Any) -> Any:
        """Wrap the engine's result for usual operands, as that of an op with these arguments."""
        return self.from_view(out)

    def is_writable(self, x: Any) -> bool:
        """Say so of a usual array that needs no gradient."""
        return bool(x.flags.writeable)

    def note_written(self, x: Any) -> None:
        return

    def view_of(self, x: Any, name: str) -> AnyArray:
        """Return an operand as the engine sees it."""
        return x

    def target(self, x: Any) -> Any:
        """Do as operand() for one that will be updated in place, and so must not be copied."""
        return self.operand(x, "input")

    def bincount_operands(self, x: Any, weights: Any) -> tuple[Any, Any]:
        x = x if ndarrays.is_dask(x) else ndarrays.as_array(x, "x")
        x = self.index(x.astype(np.uint8) if x.dtype.kind == "b" else x, "x", None)
        return x, None if weights is None else self.operand(weights, "weights")

    def require_one_device(self, operands: dict[str, Any]) -> None:
        """Operands may be None."""
        return

    def shaped(self, out: Any, shape: Any) -> Any:
        """Finish a result of reduce(), moment() or matmul(), giving it a shape if there is one."""
        return self.from_view(out if shape is None else out.reshape(shape))

    # Dtypes are the library's own.

    def kind_of(self, dtype: Any) -> Any:
        """Return "b", "i", "u", "f" or "c", as NumPy does."""
        return ndarrays.kind_of(dtype)

    def dtype_of(self, x: Any) -> Any:
        return ndarrays.native(x.dtype)

    def named_dtype(self, dtype: Any) -> Any:
        """Return the dtype that a `dtype=` argument names."""
        if isinstance(dtype, str) and dtype == "bfloat16":
            importlib.import_module("ml_dtypes")  # which teaches NumPy the name
        return ndarrays.named_dtype(dtype)

    def engine_dtype(self, dtype: Any) -> Any:
        return dtype

    def real_dtype(self, dtype: Any) -> Any:
        return part_dtype(dtype) if dtype.kind == "c" else dtype

    def promote(self, first: Any, second: Any, /) -> Any:
        return np.promote_types(first, second)

    def integer_sum_dtype(self, x: Any) -> Any:
        return np.dtype(np.uint if x.dtype.kind == "u" else np.int_)

    def bincount_dtype(self, weights: Any) -> Any:
        return _FLOAT64

    # The work itself.

    def reduce(self, x: Any, axes: Axes, dtype: Any, kind: Reduce, fold: int) -> Any:
        return reductions.reduce(x, axes, dtype, kind, fold)

    def moment(self, x: Any, axes: Axes, dtype: Any, kind: Reduce, ddof: float) -> Any:
        return statistics.moment(x, axes, dtype, kind, ddof)

    def cumsum(self, x: Any, axis: int, dtype: Any) -> Any:
        return self.from_view(statistics.cumsum(x, axis, dtype))

    def matmul(self, a: Any, b: Any, bias: Any, dtype: Any, fold: int) -> Any:
        return matmul.matmul(a, b, bias, dtype, fold)

    def scatter(self, job: Scatter, input: Any, src: Any, index: Any, dtype: Any) -> Any:
        return self.from_view(scatters.scatter(job, input, src, index, dtype))

    def update(self, job: Scatter, input: Any, src: Any, index: Any) -> None:
        overlap.require_updatable(input, index=index, **{job.source_name: src})
        scatters.update(job, input, src, index)

    def count(self, x: Any, minlength: int) -> Any:
        return self.from_view(scatters.count(x, minlength))
