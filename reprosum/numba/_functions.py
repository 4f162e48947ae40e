"""Lets `@njit` code call sum, mean, var, std, norm, cumsum, dot, matmul, bincount and add_at.

Each call makes its result, and has one kernel of ours fill it. That asks Python's own function if
it meets anything unusual, so the bits and the errors are those of a call from Python.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from reprosum._api import functions
from reprosum._core.machine import portable
from reprosum._core.numba_internals import TypingError, as_dtype, tuple_setitem
from reprosum._jobs.dtypes import Array, DType, part_dtype
from reprosum._libraries import numpy
from reprosum.cpu.backend import NO_AXIS, Job, NumbaType, calls, run_for_user

Compiled = Callable[..., Any]

# As an axis of add_at, these say that its indices are a tuple, and that its values are a number.
_IN_A_TUPLE, _A_NUMBER = 1, 2
_FLOAT64 = np.dtype(np.float64)


def _in_python(call: calls.Call, arrays: list[Array]) -> None:
    (out, *operands), job = arrays, Job(call.job)
    function, options = getattr(functions, job.name), dict[str, Any]()
    if job is Job.add_at:
        (*indices, values), form = operands, 0 if call.axis == NO_AXIS else call.axis
        given = tuple(indices) if form & _IN_A_TUPLE else indices[0]
        function(out, given, values.item() if form & _A_NUMBER else values)
        return
    if job is Job.bincount:
        options["minlength"] = int(call.number)
    else:
        options["dtype"] = out.dtype
    if job in (Job.var, Job.std):
        options["ddof"] = call.number
    if call.axis != NO_AXIS:
        options["axis"] = call.axis
    out[...] = function(*operands, **options)


def _is_absent(given: Any) -> bool:
    """An argument that is left out comes as its default, or as a type that holds that."""
    return not isinstance(given, types.Type) or isinstance(given, types.Omitted | types.NoneType)


def _dtype_of(x: NumbaType, name: str, kinds: str = "biufc", ndims: range = range(33)) -> DType:
    is_numeric = isinstance(getattr(x, "dtype", None), types.Number | types.Boolean)
    if not (isinstance(x, types.Array) and is_numeric and as_dtype(x.dtype).kind in kinds):
        what = "integers" if "f" not in kinds else "numbers" if "c" in kinds else "real numbers"
        raise TypingError(f"{name} has type {x}, but in compiled code must be an array of {what}")
    if x.ndim not in ndims:
        raise TypingError(f"{name} has {x.ndim} dimensions, which this function cannot take")
    found: DType = as_dtype(x.dtype)
    return found


def _result_dtype(given: Any, default: DType) -> DType:
    if _is_absent(given):
        return default
    if not isinstance(given, types.NumberClass | types.DType):
        raise TypingError(f"dtype has type {given}, but in compiled code is as np.float32")
    found: DType = as_dtype(given.dtype)
    return found


def _require_number(given: Any, name: str, kind: Any, what: str) -> None:
    if not (_is_absent(given) or isinstance(given, kind)):
        raise TypingError(f"{name} has type {given}, but in compiled code must be {what}")


def _default_dtype(job: Job, dtype: DType) -> DType:
    if job in (Job.sum, Job.cumsum):
        return np.asarray(np.zeros(0, dtype).sum()).dtype
    if dtype.kind in "biu":
        return _FLOAT64
    return part_dtype(dtype) if dtype.kind == "c" and job is not Job.mean else dtype


def _or(given: Any, default: Any) -> Compiled:
    """Return a compiled function of this argument, which gives the default if it is absent."""
    return portable((lambda _: default) if _is_absent(given) else lambda x: x)


@portable
def _without(shape: Any, axis: int) -> Any:
    """Drop an axis. If there is no such axis, Python will say so."""
    kept = shape[:-1]
    for at in range(axis + len(shape) if axis < 0 else axis, len(kept)):
        kept = tuple_setitem(kept, max(at, 0), shape[max(at, 0) + 1])
    return kept


def _along_axis(job: Job, x: NumbaType, axis: Any, dtype: Any, ddof: Any = None) -> Compiled:
    """Return the compiled reduce(x, axis, ddof)."""
    _require_number(axis, "axis", types.Integer, "an integer or None")
    _require_number(ddof, "ddof", types.Integer | types.Float, "a number or None")
    element = _result_dtype(dtype, _default_dtype(job, _dtype_of(x, "x"))).type
    number, axis_of, ddof_of = int(job), _or(axis, NO_AXIS), _or(ddof, 0)

    def to_number(x: Any, axis: Any, ddof: Any) -> Any:
        return run_for_user(number, axis_of(axis), ddof_of(ddof), (element, x))

    def to_array(x: Any, axis: Any, ddof: Any) -> Any:
        out = np.empty(shape_of(x, axis), element)
        run_for_user(number, axis_of(axis), ddof_of(ddof), (out, x))
        return out

    if job is Job.cumsum:
        is_flat = _is_absent(axis) or x.ndim == 0
        shape_of = portable((lambda x, _: (x.size,)) if is_flat else lambda x, _: x.shape)
    else:
        shape_of = portable(lambda x, axis: _without(x.shape, axis))
    is_number = job is not Job.cumsum and (_is_absent(axis) or x.ndim <= 1)
    return portable(to_number if is_number else to_array)


def _product(job: Job, names: str, a: NumbaType, b: NumbaType, dtype: Any) -> Compiled:
    """Return the compiled multiply(a, b)."""
    ndims = range(1, 2 if job is Job.dot else 33)
    default = np.result_type(
        *(_dtype_of(x, name, ndims=ndims) for x, name in zip((a, b), names, strict=True))
    )
    number, element = int(job), _result_dtype(dtype, default).type
    if a.ndim == b.ndim == 1:
        return portable(lambda a, b: run_for_user(number, NO_AXIS, 0, (element, a, b)))
    shape_of: Compiled
    if min(a.ndim, b.ndim) > 2:
        shape_of = lambda a, b: np.broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + b[-1:]  # noqa: E731
    elif b.ndim == 1:
        shape_of = lambda a, b: a[:-1]  # noqa: E731
    else:
        shape_of = lambda a, b: b[:-2] + a[:-1] + b[-1:]  # noqa: E731
    shape_of = portable(shape_of)

    def multiply(a: Any, b: Any) -> Any:
        out = np.empty(shape_of(a.shape, b.shape), element)
        run_for_user(number, NO_AXIS, 0, (out, a, b))
        return out

    return portable(multiply)


def _implements(job: Job) -> Callable[[Compiled], None]:
    """Register a function from the arguments' types to a compiled one with the same parameters.

    Any other argument of the public function is refused by its name.
    """

    def register(typer: Compiled) -> None:
        taken = inspect.signature(typer).parameters

        @functools.wraps(typer)
        def checked(*arguments: Any, **options: Any) -> Any:
            for name in options.keys() - taken.keys():
                raise TypingError(f"{job.name}() does not take {name} in compiled code")
            return typer(*arguments, **options)

        overload(getattr(functions, job.name), {"fastmath": False}, strict=False, target="cpu")(
            checked
        )

    return register


def _total(job: Job) -> Compiled:
    def typer(x: Any, axis: Any = None, dtype: Any = None) -> Compiled:
        reduce = _along_axis(job, x, axis, dtype)
        return lambda x, axis=None, dtype=None: reduce(x, axis, None)

    return typer


def _spread(job: Job) -> Compiled:
    def typer(x: Any, axis: Any = None, ddof: Any = None, dtype: Any = None) -> Compiled:
        reduce = _along_axis(job, x, axis, dtype, ddof)
        return lambda x, axis=None, ddof=None, dtype=None: reduce(x, axis, ddof)

    return typer


for _job in Job.sum, Job.mean, Job.norm, Job.cumsum:
    _implements(_job)(_total(_job))
for _job in Job.var, Job.std:
    _implements(_job)(_spread(_job))


@_implements(Job.dot)
def _dot(x: Any, y: Any, dtype: Any = None) -> Compiled:
    multiply = _product(Job.dot, "xy", x, y, dtype)
    return lambda x, y, dtype=None: multiply(x, y)


@_implements(Job.matmul)
def _matmul(a: Any, b: Any, dtype: Any = None) -> Compiled:
    multiply = _product(Job.matmul, "ab", a, b, dtype)
    return lambda a, b, dtype=None: multiply(a, b)


@_implements(Job.bincount)
def _bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Compiled:
    _dtype_of(x, "x", "biu", range(1, 2))
    _require_number(minlength, "minlength", types.Integer, "an integer")
    number, element = int(Job.bincount), np.intp
    operands: Compiled = portable(lambda x, weights: (x,))
    if not _is_absent(weights):
        dtype = _dtype_of(weights, "weights", ndims=range(1, 2))
        element = numpy.LIBRARY.bincount_dtype(np.empty(0, dtype)).type
        operands = portable(lambda x, weights: (x, weights))

    def count(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
        needed = np.int64(x.max()) + 1 if len(x) else 0
        out = np.empty(max(needed, np.int64(minlength), 0), element)
        run_for_user(number, NO_AXIS, minlength, (out,) + operands(x, weights))  # noqa: RUF005
        return out

    return count


@_implements(Job.add_at)
def _add_at(a: Any, indices: Any, values: Any) -> Compiled:
    _dtype_of(a, "a")
    is_tuple = isinstance(indices, types.BaseTuple)
    if not a.mutable:
        raise TypingError("a is read-only")
    for each in indices if is_tuple else [indices]:
        if not isinstance(each, types.Integer):
            _dtype_of(each, "indices", "biu")
    is_number = isinstance(values, types.Number | types.Boolean)
    if not is_number:
        _dtype_of(values, "values")
    is_by_rows = isinstance(indices, types.Array) and as_dtype(indices.dtype).kind != "b"
    form = _IN_A_TUPLE * is_tuple + _A_NUMBER * is_number
    number, axis = int(Job.add_at), NO_AXIS if is_by_rows and not form else form
    listed = portable((lambda x: x) if is_tuple else lambda x: (x,))

    def update(a: Any, indices: Any, values: Any) -> None:
        run_for_user(number, axis, 0, (a,) + listed(indices) + (values,))  # noqa: RUF005

    return update


calls.prepare(_in_python)
