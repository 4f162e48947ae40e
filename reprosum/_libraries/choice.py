"""Finds the adapter for an array. Each is imported only once one of its arrays is met."""

import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from reprosum._libraries import numpy
from reprosum._libraries.ndarrays import is_cupy, is_dask
from reprosum._libraries.protocol import Library

# By the names that accumulators' pickles store, which must stay.
_ADAPTERS = {"numpy": "numpy", "torch": "torch.adapter", "cupy": "cupy"}

_FLOATS = frozenset(map(np.dtype, ("f2", "f4", "f8")))
# The libraries whose own arrays have been met, by the arrays' types.
_met: dict[type, Library] = {np.ndarray: numpy.LIBRARY}


def usual_views(*operands: Any) -> tuple[Library, bool, Sequence[Any]] | None:
    """Return the operands' library, whether a gradient is needed, and the engine's views.

    That is only for dense arrays of one library and device, of which the first holds real floats.
    """
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        return None
    kind = type(operands[0])
    if kind is not np.ndarray:
        if kind not in _met and torch is not None and kind in (torch.Tensor, torch.nn.Parameter):
            _met[kind] = library_of(operands[0])
        return _met[kind].usual_views(operands) if kind in _met else None
    for x in operands:
        if type(x) is not kind:
            return None
    return (numpy.LIBRARY, False, operands) if operands[0].dtype in _FLOATS else None


def is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def library_named(name: str) -> Library:
    library: Library = pkgutil.resolve_name(f"reprosum._libraries.{_ADAPTERS[name]}:LIBRARY")
    return library


def library_of(x: Any) -> Library:
    torch = sys.modules.get("torch")
    if (torch is None or not torch.compiler.is_dynamo_compiling()) and type(x) in _met:
        return _met[type(x)]
    # torch.compile can trace an import statement, but no other way of loading a module.
    if is_tensor(x):
        import reprosum._libraries.torch.adapter as adapter

        return adapter.LIBRARY
    if is_cupy(x):
        return library_named("cupy")
    compiler = getattr(torch, "compiler", None)
    if compiler is not None and compiler.is_compiling():
        import reprosum._libraries.torch.untraced_numpy as untraced

        return untraced.LIBRARY
    return numpy.LIBRARY


def lazy_library_of(x: Any, *others: Any) -> Library:
    """Do as library_of(x), for a call that stays lazy if any of these is a Dask array."""
    if "dask.array" in sys.modules and any([is_dask(each) for each in (x, *others)]):  # noqa: C419
        import reprosum._libraries.dask as dask

        return dask.LIBRARY
    return library_of(x)


def library_of_all(
    operands: dict[str, Any], is_lazy: bool = False
) -> tuple[Library, dict[str, Any]]:
    """Return the library of the first tensor, or else of the first operand, and its operands."""
    given = list(operands.values())
    first = ([x for x in given if is_tensor(x)] or given)[0]
    library = lazy_library_of(first, *given) if is_lazy else library_of(first)
    return library, {name: library.operand(x, name) for name, x in operands.items()}
