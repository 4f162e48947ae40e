"""A sample or a collated part is any nesting of mappings, lists and values."""

import copy
import numbers
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor

from reprosum.torch._data.graphs import is_graph
from reprosum.torch._fingerprint import fingerprint


def _is_flat(x: Any) -> bool:
    return isinstance(x, list | tuple) and all(type(each) in (int, float) for each in x)


def leaves(x: Any) -> Iterator[Any]:
    """Yield the values in a nest. A list of numbers is one leaf, and so is an image."""
    if isinstance(x, Tensor | str | bytes | numbers.Number):
        yield x
    elif _is_flat(x) or hasattr(x, "__array_interface__"):
        array = np.asarray(x)
        yield array if array.dtype.kind in "biufc" else str(array.tolist())
    elif is_graph(x):
        yield from leaves(x.to_dict())
    elif isinstance(x, Mapping | list | tuple):
        for each in x.values() if isinstance(x, Mapping) else x:
            yield from leaves(each)


def digest(x: Any) -> str:
    return fingerprint(list(leaves(x)))


def shapes(x: Any) -> list[tuple[int, ...]]:
    return [tuple(getattr(each, "shape", ())) for each in leaves(x)]


def size(x: Any) -> int:
    sizes = (len(y) if isinstance(y, str) else np.prod(np.shape(y)) for y in leaves(x))
    return int(sum(sizes))


def copied(x: Any) -> Any:
    """Copy a nest. A deep copy of a tensor that is a slice would take the whole data set along."""
    if isinstance(x, Tensor):
        return x.detach().clone()
    if isinstance(x, MutableMapping):
        out = copy.copy(x)
        out.update({key: copied(value) for key, value in x.items()})
        return out
    if type(x) in (list, tuple):
        return type(x)(x if _is_flat(x) else map(copied, x))
    return x.copy() if isinstance(x, np.ndarray) else x
