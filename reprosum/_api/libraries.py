"""Chooses between on_numpy and on_torch, two modules with the same functions."""

import sys
from typing import Any

from reprosum._api import on_numpy


def is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def library_of(x: Any) -> Any:
    if not is_tensor(x):
        return on_numpy
    # torch.compile can trace an import statement, but no other way of loading a module.
    import reprosum._api.on_torch as on_torch

    return on_torch


def library_of_all(operands: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return torch if any operand is a tensor, else NumPy, and the operands as its arrays."""
    library = on_numpy
    for x in operands.values():
        if is_tensor(x):
            library = library_of(x)
    return library, {name: library.operand(x, name) for name, x in operands.items()}
