"""The public scatters, by name, on NumPy views: their sizes and the errors of their indices."""

from typing import NamedTuple, NoReturn

from reprosum._engine import indices, scatters
from reprosum._engine.dtypes import Array, DType
from reprosum._engine.indices import BadIndex


class Form(NamedTuple):
    """Everything about a scatter but its arrays."""

    name: str  # "scatter_add", "index_add", "scatter", "segment_csr" or "bincount"
    dim: int
    size: int | None = None  # scatter's dim_size, or bincount's minlength
    alpha: complex = 1
    mean: bool = False
    fold: int = 0


def _describe(form: Form, source: Array, index: Array) -> scatters.Scatter:
    if form.name == "scatter_add":
        return scatters.by_elements(source, form.dim, index, form.fold)
    return scatters.Scatter(source, form.dim, index, form.alpha, form.mean, form.fold)


def _cells(form: Form, index: Array) -> int:
    if form.size is None:
        return indices.cells_needed(index)
    return max(indices.cells_needed(index), form.size) if form.name == "bincount" else form.size


def _report(form: Form, index: Array, cells: int) -> NoReturn:
    limit = f"dimension {form.dim} of input has size {cells}"
    if form.name == "scatter":
        limit = f"dim_size is {cells}"
    indices.raise_index_error("x" if form.name == "bincount" else "index", index, cells, limit)


def compute(form: Form, base: Array | None, source: Array, index: Array, dtype: DType) -> Array:
    if form.name == "segment_csr":
        return scatters.segment(source, form.dim, index, form.mean, dtype)
    cells = _cells(form, index) if base is None else base.shape[form.dim]
    try:
        return scatters.scatter(base, _describe(form, source, index), cells, dtype)
    except BadIndex:
        _report(form, index, cells)


def update(form: Form, target: Array, source: Array, index: Array) -> None:
    try:
        scatters.update(target, _describe(form, source, index))
    except BadIndex:
        _report(form, index, target.shape[form.dim])


def count(index: Array, minlength: int) -> Array:
    """Return bincount without weights."""
    form = Form("bincount", 0, minlength)
    cells = _cells(form, index)
    try:
        return scatters.count(index, cells)
    except BadIndex:
        _report(form, index, cells)
