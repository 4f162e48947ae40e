"""Brings a scatter with a broadcast index down to rows and one index, and finds its extremes."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from reprosum._engine.backends import backend_of
from reprosum._engine.scatters import raise_index_error
from reprosum._jobs.scatter import BadIndex, without_repeats
from reprosum._libraries import portable
from reprosum._libraries.choice import is_tensor, library_of
from reprosum._libraries.protocol import OwnArray
from reprosum.cpu import backend as cpu


def fitted(index: OwnArray, shape: tuple[int, ...], dim: int) -> OwnArray:
    """Give an index src's dimensions. A vector goes along dim; others end in new axes of 1."""
    index = index[(*[None] * dim, ...)] if index.ndim == 1 else index
    index = index[(..., *[None] * (len(shape) - index.ndim))]
    pairs = zip(index.shape, shape, strict=False)
    if index.ndim > len(shape) or any(ours not in (1, theirs) for ours, theirs in pairs):
        raise ValueError(
            f"index has shape {tuple(index.shape)}, which does not broadcast to src's, {shape}"
        )
    return index


class ByCell(NamedTuple):
    """A scatter seen as rows, each of which goes to one cell.

    The axes along which the index varies are merged into the rows, with dim first.
    """

    index: OwnArray  # each row's cell
    size: int  # of the result along dim
    axes: tuple[int, ...]
    shape: tuple[int, ...]  # of src

    @classmethod
    def of(cls, src: OwnArray, index: OwnArray, dim: int, size: int | None) -> "ByCell":
        shape, library = tuple(src.shape), library_of(src)
        entries = library.index(index, "index", library.operand(src, "src"))
        view = library.view_of(entries, "index")
        distinct = without_repeats(view).reshape(-1)
        try:
            size = backend_of(view).cells_needed(distinct) if size is None else size
            if distinct.size:
                backend_of(view).survey_terms(None, distinct, size)
        except BadIndex:
            raise_index_error(
                "index", view, sys.maxsize if size is None else size, f"dim_size is {size}"
            )
        index = entries if is_tensor(entries) else portable.beside(index, src, "index")
        index = fitted(portable.cast(index, library.named_dtype("int64")), shape, dim)
        strides = index.stride() if is_tensor(index) else index.strides
        others = [
            at
            for at, n in enumerate(index.shape)
            if at != dim and n != 1 and (strides[at] or not n)
        ]
        axes = dim, *others
        index = index[tuple(slice(None) if at in axes else 0 for at in range(len(shape)))]
        module, kept = portable.module_of(src), sorted(axes)
        index = module.moveaxis(
            module.broadcast_to(index, [shape[at] for at in kept]), kept.index(dim), 0
        )
        if others:
            count = math.prod(index.shape[1:])
            offsets = portable.beside(np.arange(count).reshape(index.shape[1:]), src, "src")
            index = index * count + offsets
        return cls(index.reshape(-1), size, axes, shape)

    @property
    def _groups(self) -> int:
        return math.prod(self.shape[at] for at in self.axes[1:])

    @property
    def cells(self) -> int:
        return self.size * self._groups

    def flat(self, x: OwnArray) -> OwnArray:
        """Return (row, column) for src, or (cell, column) for a result."""
        x = portable.module_of(x).moveaxis(x, self.axes, tuple(range(len(self.axes))))
        return x.reshape(math.prod(x.shape[: len(self.axes)]), math.prod(x.shape[len(self.axes) :]))

    def shaped(self, x: OwnArray, length: int | None = None) -> OwnArray:
        """Undo flat(), for a result or for something of this length along dim."""
        rest = [n for at, n in enumerate(self.shape) if at not in self.axes]
        first = self.size if length is None else length
        x = x.reshape(first, *(self.shape[at] for at in self.axes[1:]), *rest)
        x = portable.module_of(x).moveaxis(x, tuple(range(len(self.axes))), self.axes)
        return x.contiguous() if is_tensor(x) else x.copy() if not x.flags.c_contiguous else x

    def extremes(self, src: OwnArray, is_max: bool) -> tuple[OwnArray, OwnArray]:
        """Return flat results and their positions along dim: 0 and the length, if empty."""
        if library_of(src).kind_of(src.dtype) == "c":
            raise TypeError(f"src has dtype {src.dtype}, which has no maximum or minimum")
        x = self.flat(src)
        rows: Any
        if is_tensor(x):
            from reprosum._libraries.torch import extremes

            values, rows = extremes.of_cells(x, self.index, self.cells, is_max)
        else:
            hosts = portable.to_host(x, "src"), portable.to_host(self.index, "index")
            found, rows = cpu.find_extremes(*hosts, self.cells, is_max)
            values = portable.from_host(found, src)
        return values, rows if self._groups <= 1 else rows // self._groups
