"""add_at."""

import contextlib
import math
from typing import Any

import numpy as np

from reprosum._api.scatters import index_add_, scatter
from reprosum._libraries import ndarrays, portable
from reprosum._libraries.choice import is_tensor, library_of
from reprosum._libraries.protocol import OwnArray


def _terms(a: OwnArray, values: OwnArray) -> list[Any]:
    """Return arrays that add up to the values, in the dtype of `a` if that holds them."""
    library, is_number = library_of(a), type(values) in (bool, int, float, complex)
    terms, own = portable.beside(values, a, "values"), library.dtype_of(a)
    kinds = ["biufc".index(library.kind_of(x.dtype).replace("u", "i")) for x in (a, terms)]
    if kinds[1] > kinds[0]:
        raise TypeError(f"values has dtype {terms.dtype}, which cannot be added to {a.dtype}")
    if is_number or library.kind_of(own) in "biu":
        return [portable.cast(terms, own)]
    addends = portable.exactly_beside(terms, own)
    return [portable.cast(x, library.promote(own, library.dtype_of(x))) for x in addends]


def _key(x: OwnArray) -> Any:
    """Check one index, and convert a foreign array such as pandas'. Indexing would drop a mask."""
    ndarrays.require_no_mask(x, "indices")
    is_foreign = hasattr(x, "__array__") and portable.module_of(x) is np
    return ndarrays.as_array(x, "indices") if is_foreign else x


def _spread(terms: OwnArray, shape: tuple[int, ...]) -> OwnArray:
    sizes = zip(terms.shape[::-1], shape[::-1], strict=False)
    if terms.ndim > len(shape) or any(ours not in (1, theirs) for ours, theirs in sizes):
        raise ValueError(f"values has shape {tuple(terms.shape)}, but the indices pick {shape}")
    return portable.broadcast(terms, shape)


def _add_rows(a: OwnArray, indices: Any, terms: OwnArray) -> bool:
    """Add whole rows, if the index is one array of integers from 0 in range. Say whether it was."""
    is_array = hasattr(indices, "ndim") and library_of(indices).kind_of(indices.dtype) in ("i", "u")
    if is_array and a.ndim and terms.dtype == a.dtype and (is_tensor(a) or not is_tensor(indices)):
        rows = _spread(terms, (*indices.shape, *a.shape[1:]))
        with contextlib.suppress(IndexError):
            index_add_(
                a, 0, indices.reshape(-1), rows.reshape(math.prod(indices.shape), *a.shape[1:])
            )
            return True
    return False


def _cells(shape: tuple[int, ...], indices: Any) -> Any:
    """Return the number, in C order, of each element that NumPy's indexing picks."""
    key = tuple(
        x if portable.module_of(x) is np else portable.to_host(x, "indices")
        for x in (indices if isinstance(indices, tuple) else (indices,))
    )
    offsets: list[Any] = [
        x * math.prod(shape[at + 1 :]) for at, x in enumerate(np.ix_(*map(np.arange, shape)))
    ]
    return np.asarray(sum(np.broadcast_to(x, shape)[key] for x in offsets or [0]))


def add_at(a: OwnArray, indices: Any, values: OwnArray) -> None:
    """Do `np.add.at(a, indices, values)`, with each element exact and rounded once.

    `indices` is anything that can index `a`, and negative ones count from the end. An element's
    own value is one more term. The values broadcast, and an array of them is never rounded to the
    dtype of `a` first. After an error `a` is unchanged.

    >>> a = np.zeros(2)
    >>> reprosum.add_at(a, [-1, 1, 1], [1e16, 1, -1e16])
    >>> a
    array([0., 1.])
    """
    if not (isinstance(a, np.ndarray) or is_tensor(a) or ndarrays.is_cupy(a)):
        raise TypeError(f"a has type {type(a).__name__}; only an array can be updated in place")
    addends = _terms(portable.checked(a, "a"), values)
    if portable.module_of(a) is np and np.may_share_memory(a, addends[0]):
        addends[0] = addends[0].copy()
    indices = tuple(map(_key, indices)) if isinstance(indices, tuple) else _key(indices)
    if len(addends) == 1 and _add_rows(a, indices, addends[0]):
        return
    shape, cells = tuple(a.shape), _cells(tuple(a.shape), indices)
    terms = portable.module_of(a).concatenate(
        [_spread(x, cells.shape).reshape(-1) for x in addends]
    )
    cells = np.tile(cells.reshape(-1), len(addends))
    is_flat = a.is_contiguous() if is_tensor(a) else a.flags.c_contiguous
    if is_flat and terms.dtype == a.dtype:
        index_add_(a.reshape(-1), 0, cells, terms)
        return
    named, slots = np.unique(cells, return_inverse=True)
    target = a if shape else a[None]
    where = tuple(portable.beside(x, a, "a") for x in np.unravel_index(named, shape or (1,)))
    every = portable.module_of(a).concatenate([portable.cast(target[where], terms.dtype), terms])
    slots = np.concatenate([np.arange(len(named)), slots])
    target[where] = scatter(every, slots, 0, len(named), dtype=library_of(a).dtype_of(a))
