"""The public scatters, by name: their sizes and the errors of their indices."""

from typing import NamedTuple, NoReturn

import numpy as np

from reprosum._engine import scatters
from reprosum._engine.backends import backend_of
from reprosum._engine.dtypes import AnyArray, DType
from reprosum._engine.scatters import BadIndex, BadOffsets


class Form(NamedTuple):
    """Everything about a scatter but its arrays."""

    name: str  # "scatter_add", "index_add", "scatter", "segment_csr" or "bincount"
    dim: int
    size: int | None = None  # scatter's dim_size, or bincount's minlength
    alpha: complex = 1
    mean: bool = False
    fold: int = 0


def _describe(form: Form, source: AnyArray, index: AnyArray) -> scatters.Scatter:
    if form.name == "scatter_add":
        return scatters.by_elements(source, form.dim, index, form.fold)
    return scatters.Scatter(source, form.dim, index, form.alpha, form.mean, form.fold)


def _cells(form: Form, index: AnyArray) -> int:
    if form.size is not None and form.name != "bincount":
        return form.size
    return max(int(backend_of(index).cells_needed(index)), form.size or 0)


def raise_index_error(name: str, index: AnyArray, cells: int, limit: str) -> NoReturn:
    """Report the first entry that is out of range. limit says where `cells` comes from."""
    backend, index = backend_of(index), scatters.without_repeats(index)
    where = tuple(map(int, np.unravel_index(backend.first_outside(index, cells), index.shape)))
    value = backend.read_entry(index, where)
    reason = "an index cannot be negative" if value < 0 else limit
    raise IndexError(f"{name}[{', '.join(map(str, where))}] is {value}, but {reason}") from None


def _report(form: Form, index: AnyArray, cells: int) -> NoReturn:
    limit = f"dimension {form.dim} of input has size {cells}"
    if form.name == "scatter":
        limit = f"dim_size is {cells}"
    raise_index_error("x" if form.name == "bincount" else "index", index, cells, limit)


def _segment(form: Form, source: AnyArray, indptr: AnyArray, dtype: DType) -> AnyArray:
    backend, rows = backend_of(source), source.shape[form.dim]
    try:
        return backend.segment(source, form.dim, indptr, form.mean, dtype)
    except BadOffsets as error:
        (at,) = error.args
        entry, before = (backend.read_entry(indptr, (i,)) for i in (at, at - 1))
        raise ValueError(
            f"indptr must not decrease, but indptr[{at}] is {entry} after {before}"
        ) from None
    except BadIndex:
        limit = f"dimension {form.dim} of src has size {rows}"
        raise_index_error("indptr", indptr, rows + 1, limit)


def compute(
    form: Form, base: AnyArray | None, source: AnyArray, index: AnyArray, dtype: DType
) -> AnyArray:
    if form.name == "segment_csr":
        return _segment(form, source, index, dtype)
    cells = _cells(form, index) if base is None else base.shape[form.dim]
    try:
        return backend_of(source).scatter(base, _describe(form, source, index), cells, dtype)
    except BadIndex:
        _report(form, index, cells)


def update(form: Form, target: AnyArray, source: AnyArray, index: AnyArray) -> None:
    try:
        backend_of(target).update(target, _describe(form, source, index))
    except BadIndex:
        _report(form, index, target.shape[form.dim])


def count(index: AnyArray, minlength: int) -> AnyArray:
    """Return bincount without weights."""
    form = Form("bincount", 0, minlength)
    cells = _cells(form, index)
    try:
        return backend_of(index).count(index, cells)
    except BadIndex:
        _report(form, index, cells)
