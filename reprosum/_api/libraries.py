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
