"""Chooses between on_numpy, on_torch, on_cupy and on_dask, modules with the same functions."""

import sys
from typing import Any

from reprosum._api import on_numpy
from reprosum._arrays.ndarrays import is_cupy, is_dask


def is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def library_of(x: Any) -> Any:
    # torch.compile can trace an import statement, but no other way of loading a module.
    if is_tensor(x):
        import reprosum._api.on_torch as on_torch

        return on_torch
    if is_cupy(x):
        import reprosum._api.on_cupy as on_cupy

        return on_cupy
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    if compiler is not None and compiler.is_compiling():
        import reprosum._api.on_numpy_untraced as untraced

        return untraced.library
    return on_numpy


def lazy_library_of(x: Any, *others: Any) -> Any:
    """Do as library_of(x), for a call that stays lazy if any of these is a Dask array."""
    if "dask.array" in sys.modules and any([is_dask(each) for each in (x, *others)]):  # noqa: C419
        import reprosum._api.on_dask as on_dask

        return on_dask
    return library_of(x)


def library_of_all(operands: dict[str, Any], is_lazy: bool = False) -> tuple[Any, dict[str, Any]]:
    """Return torch if any operand is a tensor, else NumPy, and the operands as its arrays."""
    given = list(operands.values())
    first = ([x for x in given if is_tensor(x)] or given)[0]
    library = lazy_library_of(first, *given) if is_lazy else library_of(first)
    return library, {name: library.operand(x, name) for name, x in operands.items()}
