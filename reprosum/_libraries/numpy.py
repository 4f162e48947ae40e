"""NumPy arrays, and whatever np.asarray takes."""

from typing import Any

import numpy as np

from reprosum._jobs.dtypes import Array, DType
from reprosum._libraries import ndarrays
from reprosum._libraries.protocol import Library


class NumPy(Library):
    name = "numpy"

    def operand(self, x: object, name: str) -> Any:
        return ndarrays.operand(x, name)

    def index(self, x: object, name: str, beside: object) -> Any:
        return ndarrays.index(x, name)

    def cast(self, x: Array, dtype: DType) -> Any:
        return x.astype(dtype)

    def from_view(self, out: Array) -> Any:
        return out if out.ndim else out[()]

    def device_of(self, x: object) -> str:
        return "cpu"

    def empty_on(self, device: str) -> Array:
        return np.empty(0)

    def target(self, x: object) -> Any:
        if not isinstance(x, np.ndarray):
            kind = type(x).__name__
            raise TypeError(f"input has type {kind}; only an array can be updated in place")
        return self.operand(x, "input")


LIBRARY = NumPy()
