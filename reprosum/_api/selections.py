"""where=, initial= and out=, for any reduction."""

from collections.abc import Callable
from typing import Any

import numpy as np

from reprosum._api import arguments
from reprosum._api.arguments import Axis
from reprosum._libraries import ndarrays, portable
from reprosum._libraries.choice import is_tensor, lazy_library_of, library_of
from reprosum._libraries.protocol import OwnArray, OwnDType

Reduction = Callable[[OwnArray], OwnArray]  # of (output, term)


def mask_for(x: OwnArray, where: OwnArray) -> OwnArray:
    mask = portable.beside(where, x, "where")
    if lazy_library_of(mask).kind_of(mask.dtype) != "b":
        raise TypeError(f"where must hold bools, but has dtype {mask.dtype}")
    sizes = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if mask.ndim > x.ndim or any(ours not in (1, theirs) for ours, theirs in sizes):
        raise ValueError(f"where has shape {tuple(mask.shape)}, but x has shape {tuple(x.shape)}")
    return portable.broadcast(mask, tuple(x.shape))


def present(
    x: OwnArray, where: OwnArray, dtype: OwnDType, out: OwnArray
) -> tuple[OwnArray, OwnArray, OwnDType]:
    """Return x, where and dtype so that pandas' missing integers are left out, as NaN would be."""
    if (found := ndarrays.without_missing(x)) is None:
        return x, where, dtype
    x, mask = found
    dtype = np.float64 if dtype is None and out is None else dtype
    return x, mask if where is None else mask & mask_for(x, where), dtype


def zeroed(x: OwnArray, where: OwnArray) -> OwnArray:
    """Return x with zeros in place of the elements that `where` leaves out."""
    x = portable.checked(x, "x", is_lazy=True)
    module = portable.module_of(x)
    return module.where(mask_for(x, where), x, module.zeros_like(x))


def _along_lines(
    x: OwnArray, axis: Axis, dim: Axis, keep: bool, reduce: Callable[..., Any]
) -> OwnArray:
    axes, shape = arguments.reduction(library_of(x), x, axis, dim, keep)
    shape = [n for at, n in enumerate(x.shape) if at not in axes] if shape is None else shape
    return portable.scalar_if_0d(reduce(portable.as_lines(x, axes), axes).reshape(shape))


def _of_selected(
    reduce: Reduction, x: OwnArray, where: OwnArray, axis: Axis, dim: Axis, keep: bool
) -> OwnArray:
    """Reduce the elements that `where` picks. Outputs with equally many terms go together."""
    x = portable.checked(x, "x")
    mask, module = mask_for(x, where), portable.module_of(x)

    def by_counts(lines: Any, axes: tuple[int, ...]) -> Any:
        kept = portable.as_lines(mask, axes)
        counts = portable.to_host(kept.sum(1), "where")
        order = np.argsort(counts, kind="stable")
        sizes, starts = np.unique(counts[order], return_index=True)
        results = []
        for size, members in zip(sizes.tolist(), np.split(order, starts[1:]), strict=False):
            rows = slice(None) if len(sizes) == 1 else portable.beside(members, x, "x")
            results.append(reduce(lines[rows][kept[rows]].reshape(len(members), size)))
        if len(results) < 2:
            return results[0] if results else reduce(lines)
        return module.concatenate(results)[portable.beside(np.argsort(order), x, "x")]

    return _along_lines(x, axis, dim, keep, by_counts)


def with_initial(
    reduce: Reduction,
    x: OwnArray,
    initial: OwnArray,
    dtype: OwnDType,
    axis: Axis,
    dim: Axis,
    keep: bool,
) -> OwnArray:
    """Reduce with one more term, which as in NumPy is first converted to the result's dtype."""
    x = portable.checked(x, "x")
    first, library = portable.beside(initial, x, "initial"), library_of(x)
    if first.ndim:
        raise ValueError(f"initial must be a number, but has shape {tuple(first.shape)}")
    kinds = [library.kind_of(each) for each in (first.dtype, dtype)]
    if "biufc".index(kinds[0]) > max("biufc".index(kinds[1]), 2):
        raise TypeError(f"initial is {initial!r}, which a result of {dtype} cannot hold")
    if kinds[1] in "iu" and portable.cast(first, dtype).item() != first.item():
        raise OverflowError(f"initial is {initial!r}, which a result of {dtype} cannot hold")

    def with_a_column(lines: Any, _: Any) -> Any:
        terms = portable.exactly_beside(lines, dtype)
        column = portable.broadcast(portable.cast(first, dtype), (len(lines), 1))
        return reduce(portable.module_of(x).concatenate([column, *terms], 1))

    return _along_lines(x, axis, dim, keep, with_a_column)


def dtype_for(out: OwnArray, dtype: OwnDType) -> OwnDType:
    """Return the result's dtype. With `out` it is that array's, so that there is one rounding."""
    if out is None:
        return dtype
    if not (isinstance(out, np.ndarray) or is_tensor(out) or ndarrays.is_cupy(out)):
        raise TypeError(f"out has type {type(out).__name__}, but must be an array")
    ndarrays.require_no_mask(out, "out")
    library = library_of(out)
    if dtype is not None and library.named_dtype(dtype) != library.dtype_of(out):
        raise TypeError(f"dtype is {dtype}, but out has dtype {out.dtype}")
    return library.dtype_of(out)


def delivered(result: Any, out: OwnArray) -> OwnArray:
    """Write the result to `out` and return that, or just return the result."""
    if out is None:
        return result
    if portable.module_of(out) is not portable.module_of(result):
        raise TypeError(f"out has type {type(out).__name__}, but x is another kind of array")
    if tuple(out.shape) != tuple(result.shape):
        raise ValueError(
            f"out has shape {tuple(out.shape)}, but the result's is {tuple(result.shape)}"
        )
    out[...] = result
    return out


def reduced(
    function: Callable[..., Any],
    x: OwnArray,
    axis: Axis,
    dim: Axis,
    keep: bool,
    dtype: OwnDType,
    options: tuple[Any, ...],
    where: OwnArray,
    out: OwnArray,
) -> OwnArray:
    """Return function(x, axis, dim, keep, dtype, *options) of the elements that `where` picks."""
    dtype = dtype if out is None else dtype_for(out, dtype)
    if where is None:
        return delivered(function(x, axis, dim, keep, dtype, *options), out)

    def reduce(lines: Any) -> Any:
        return function(lines, 1, None, False, dtype, *options)

    return delivered(_of_selected(reduce, x, where, axis, dim, keep), out)
