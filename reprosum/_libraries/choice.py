"""Finds the adapter for an array. Each is imported only once one of its arrays is met."""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from reprosum._libraries import numpy
from reprosum._libraries.ndarrays import is_cupy, is_dask
from reprosum._libraries.protocol import Library

# By the names that accumulators' pickles store, which must stay.
_ADAPTERS = {"numpy": "numpy", "torch": "torch.adapter", "cupy": "cupy"}

# The libraries whose own arrays have been met, by the arrays' types.
_met: dict[type, Library] = {np.ndarray: numpy.LIBRARY}


def usual_library(x: Any) -> Library | None:
    """Return x's library if x holds floats on the CPU in the usual way, and so needs no checks."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        return None
    library = _met.get(type(x))
    if library is None and torch is not None and type(x) in (torch.Tensor, torch.nn.Parameter):
        library = _met[type(x)] = library_of(x)
    return library if library is not None and library.is_usual(x) else None


def is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def checked_once(function: Callable[..., Any], given: tuple[Any, ...], *options: Any) -> Any:
    """Return function(*given, *options), from a plan if a GPU has one for such tensors."""
    if not (getattr(given[0], "is_cuda", False) is True and is_tensor(given[0])):
        return function(*given, *options)
    import reprosum._libraries.torch.registry as registry

    return registry.shortcut(function, given, options)


def updated_once(function: Callable[..., Any], given: tuple[Any, ...], *options: Any) -> Any:
    """Do as checked_once, for a function that changes its first operand and returns it."""
    if not (is_tensor(given[0]) and given[0].is_cuda):
        return function(*given, *options)
    import reprosum._libraries.torch.in_place as in_place

    return in_place.shortcut(function, given, options)


def add_few_rows(target: Any, index: Any, src: Any) -> bool:
    """Say whether a small index_add_ along the first axis could be done without any checks."""
    if not (is_tensor(target) and target.is_cpu):
        return False
    import reprosum._libraries.torch.in_place as in_place

    return in_place.add_few_rows(target, index, src)


def library_named(name: str) -> Library:
    library: Library = pkgutil.resolve_name(f"reprosum._libraries.{_ADAPTERS[name]}:LIBRARY")
    return library


def library_of(x: Any) -> Library:
    # torch.compile can trace an import statement, but no other way of loading a module.
    if is_tensor(x):
        import reprosum._libraries.torch.adapter as adapter

        return adapter.LIBRARY
    if is_cupy(x):
        return library_named("cupy")
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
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
