"""var, std and norm of Dask arrays, from each chunk's unrounded sums and sums of squares."""

import math
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.core import flatten

from reprosum._engine import rationals, statistics
from reprosum._engine.accumulator import Sums
from reprosum._engine.backends import from_parts
from reprosum._jobs.dtypes import Array, DType, part_dtype
from reprosum._jobs.kinds import Reduce
from reprosum._libraries import ndarrays
from reprosum._libraries.dask_graphs import FAN_IN


class _Partial(NamedTuple):
    terms: int
    sums: Sums
    squares: Sums


class _Box:
    """Hides a _Partial from Dask, which would take a tuple for a task, and a list for chunks."""

    def __init__(self, held: _Partial) -> None:
        self.held = held

    def __sizeof__(self) -> int:
        return self.held.sums.__sizeof__() + self.held.squares.__sizeof__()


def _no_sums(shape: tuple[int, ...], is_complex: bool) -> list[Sums]:
    return [Sums.of_nothing(np.empty(0), shape, each, 0) for each in (is_complex, False)]


def _of_chunk(chunk: Array, axes: tuple[int, ...]) -> _Box:
    x = np.moveaxis(ndarrays.operand(chunk, "a chunk of x"), axes, range(len(axes)))
    shape, is_complex = x.shape[len(axes) :], x.dtype.kind == "c"
    sums, squares = _no_sums(shape, is_complex)
    sums.add(x)
    for part in (x.real, x.imag) if is_complex else (x,):
        squares.merge(rationals.sums_of_products(part, part, shape, False))
    return _Box(_Partial(math.prod(x.shape[: len(axes)]), sums, squares))


def _merge(nested: Any, **_: object) -> _Box:
    parts = [box.held for box in (flatten(nested) if isinstance(nested, list) else [nested])]
    sums, squares = _no_sums(parts[0].sums.shape, len(parts[0].sums.parts) == 2)
    for part in parts:
        sums.merge(part.sums)
        squares.merge(part.squares)
    return _Box(_Partial(sum(part.terms for part in parts), sums, squares))


def _finish(nested: Any, result: DType, kind: Reduce, ddof: float, **_: object) -> Any:
    count, sums, squares = _merge(nested).held
    values = rationals.values_of(squares.parts[0])
    if kind != Reduce.NORM:
        totals = zip(*map(rationals.values_of, sums.parts), strict=True)
        values = [
            (square - sum(x * x for x in total) / count) / (count - Fraction(ddof))
            if isinstance(square, Fraction) and count > max(ddof, 0)
            else math.nan
            for square, total in zip(values, totals, strict=True)
        ]
    values = values if kind == Reduce.VARIANCE else [*map(rationals.root, values)]
    out = rationals.rounded(values, part_dtype(result) if result.kind == "c" else result)
    return (from_parts(result, out, None) if result.kind == "c" else out).reshape(sums.shape)[()]


def moment(x: da.Array, axes: tuple[int, ...], dtype: DType, kind: Reduce, ddof: float) -> da.Array:
    meta, every = np.empty((0,) * x.ndim, dtype), tuple(range(x.ndim))
    if not axes:
        return x.map_blocks(
            lambda y: statistics.moment(np.asarray(y), (), dtype, kind, ddof), meta=meta
        )
    boxes = da.blockwise(
        partial(_of_chunk, axes=axes), every, x, every, meta=meta, token="reprosum-chunk"
    )
    return da.reduction(
        boxes,
        lambda box, **_: box,
        partial(_finish, result=dtype, kind=kind, ddof=ddof),
        axes,
        dtype=dtype,
        split_every=FAN_IN,
        combine=_merge,
        name="reprosum",
        concatenate=False,
        meta=np.empty((0,) * (x.ndim - len(axes)), dtype),
    )
