"""dot, matmul and linear."""

from collections.abc import Sequence
from typing import Any

from reprosum._api import arguments, sparse, usual
from reprosum._libraries.choice import library_of_all
from reprosum._libraries.protocol import Library, OwnArray, OwnDType


def _promoted(library: Library, operands: list[Any]) -> tuple[list[Any], Any]:
    """Return the operands and their common dtype, to which integers beside floats are converted."""
    common = library.dtype_of(operands[0])
    for x in operands[1:]:
        common = library.promote(common, library.dtype_of(x))
    if library.kind_of(common) in "biu":
        return operands, common
    real = library.real_dtype(common)
    return [
        library.cast(x, real) if library.kind_of(x.dtype) in "biu" else x for x in operands
    ], common


def _batch_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...] | None:
    """Return the broadcast of two shapes, or None if they do not fit."""
    a, b = (1,) * (len(b) - len(a)) + tuple(a), (1,) * (len(a) - len(b)) + tuple(b)
    for i in range(len(a)):
        if a[i] != b[i] and a[i] != 1 and b[i] != 1:
            return None
    return tuple([b[i] if a[i] == 1 else a[i] for i in range(len(a))])


def _misfit(given: dict[str, OwnArray], reason: str) -> ValueError:
    shapes = " and ".join([f"{name} has shape {tuple(x.shape)}" for name, x in given.items()])
    return ValueError(f"{shapes}, but {reason}")


def _multiply(
    library: Library, given: dict[str, OwnArray], b_is_transposed: bool, dtype: Any, fold: Any
) -> OwnArray:
    """Check and multiply the two factors in `given`, which may also hold a bias, by name."""
    library.require_one_device(given)
    (a, b, *bias), common = _promoted(library, list(given.values()))
    result = arguments.result_dtype(library, common, "the product", dtype, False)
    for x in given.values():
        bins = arguments.fold(fold, library, x, result)
    if a.ndim == 0 or b.ndim == 0:
        raise _misfit(given, "a factor needs at least one dimension")
    left = a[None] if a.ndim == 1 else a
    right = b[:, None] if b.ndim == 1 else b.mT if b_is_transposed else b
    if arguments.differ(left.shape[-1], right.shape[-2]):
        raise _misfit(given, f"the inner sizes, {left.shape[-1]} and {right.shape[-2]}, differ")
    batch = _batch_shape(left.shape[:-2], right.shape[:-2])
    if batch is None:
        raise _misfit(given, "their batch dimensions do not broadcast")
    shape = (
        *batch,
        *([left.shape[-2]] if a.ndim > 1 else []),
        *([right.shape[-1]] if b.ndim > 1 else []),
    )
    if bias and _batch_shape(bias[0].shape, shape) != shape:
        raise _misfit(given, f"bias must broadcast to the result's, {shape}")
    added = (bias[0][..., None] if b.ndim == 1 else bias[0]) if bias else None
    return library.shaped(library.matmul(left, right, added, result, bins), shape)


def dot(x: OwnArray, y: OwnArray, *, dtype: OwnDType = None, fold: int | None = None) -> OwnArray:
    """Return the exact sum of the exact products of two 1-D arrays, rounded once.

    Args:
        x, y: Tensors, CuPy arrays or what `np.asarray` takes. Neither is conjugated.
        dtype: The result's dtype, by default the operands' common one. They are never cast to it.
        fold: K from 2 to 52 for ReproBLAS's K-fold binned sum of the products, each rounded to
            float64.

    >>> float(reprosum.dot([1e200, 1.0, 1e200], [1e200, 3.0, -1e200]))
    3.0
    """
    is_usual = dtype is fold is None and getattr(x, "ndim", 0) == getattr(y, "ndim", 0) == 1
    if is_usual and (found := usual.product(x, y)) is not None:
        return found
    library, given = library_of_all({"x": x, "y": y}, is_lazy=True)
    if given["x"].ndim != 1 or given["y"].ndim != 1:
        raise _misfit(given, "dot takes 1-D arrays; matmul takes others")
    return _multiply(library, given, False, dtype, fold)


def matmul(a: OwnArray, b: OwnArray, *, dtype: OwnDType = None) -> OwnArray:
    """Return `a @ b`, with each entry exact and rounded once.

    Batch dimensions broadcast, and a 1-D operand is a row on the left or a column on the right, as
    in NumPy and torch. `dtype` is as for `dot`. One factor may be a sparse array of SciPy's or
    torch's; both then have at most two dimensions.

    >>> reprosum.matmul([[1e16, 1.0, -1e16]], np.ones((3, 2)))
    array([[1., 1.]])
    """
    if dtype is None and (found := usual.product(a, b)) is not None:
        return found
    if sparse.is_sparse(a) or sparse.is_sparse(b):
        return sparse.product(matmul, a, b, dtype)
    library, given = library_of_all({"a": a, "b": b}, is_lazy=True)
    return _multiply(library, given, False, dtype, None)


def linear(x: OwnArray, weight: OwnArray, bias: OwnArray = None) -> OwnArray:
    """Return `x @ weight.T + bias`, with the bias inside each entry's one rounding.

    Args:
        x: Of shape `(..., inputs)`.
        weight: Of shape `(outputs, inputs)`, or `(inputs,)`.
        bias: None, or anything that broadcasts to the result.

    >>> reprosum.linear([1e16, 1.0], [[1.0, 1.0]], [-1e16])
    array([1.])
    """
    if (found := usual.linear(x, weight, bias)) is not None:
        return found
    operands = (
        {"x": x, "weight": weight} if bias is None else {"x": x, "weight": weight, "bias": bias}
    )
    library, given = library_of_all(operands)
    if given["weight"].ndim > 2:
        raise _misfit(given, "weight must be 1-D or 2-D")
    return _multiply(library, given, True, None, None)
