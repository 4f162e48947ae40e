"""on_numpy as torch.compile sees it: every call is a graph break.

Traced code may change an array's strides, and the engine hands kernels raw pointers.
"""

import inspect
from types import SimpleNamespace

import torch

from reprosum._api import on_numpy

library = SimpleNamespace(
    **{
        name: torch.compiler.disable(value) if inspect.isfunction(inspect.unwrap(value)) else value
        for name, value in vars(on_numpy).items()
    }
)
