"""What a tensor's memory holds, in NumPy's terms."""

import numpy as np
import torch

from reprosum._jobs.dtypes import DType
from reprosum._libraries.torch import compat

NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
# NumPy has no bfloat16, so its bits travel as two bytes of void.
NUMPY_DTYPES: dict[torch.dtype, DType] = {
    **{getattr(torch, name): np.dtype(name) for name in NAMES},
    torch.bfloat16: np.dtype("V2"),
}
REAL_DTYPES = {dtype: numpy for dtype, numpy in NUMPY_DTYPES.items() if numpy.kind != "c"}
PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


def resolved(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return a tensor whose memory holds its values, and their address; 0 if all are zeros."""
    if x.is_neg() or x.is_conj():
        x = x.detach().resolve_conj().resolve_neg()
    address = x.data_ptr()
    if address == 0 and x.numel() and not compat.is_zero_tensor(x):
        raise ValueError(f"a tensor of shape {tuple(x.shape)} has had its storage freed")
    return x, address
