"""Tells whether torch's own ops would flush subnormals, which each thread decides for itself."""

from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch import compat
from reprosum.torch._dispatch_keys import untraced

SETTING = "torch.set_flush_denormal"
_LEAST = 5e-324
_GRAIN = 1 << 15  # torch gives a thread at least this many elements of plain arithmetic


def are_flushed_here() -> bool:
    return not _LEAST + _LEAST


def may_take_threads(*given: Any) -> bool:
    """Asking the threads sooner would start them, and a process cannot fork safely after that."""
    return any(type(x) is Tensor and x.is_cpu and x.numel() > _GRAIN for x in given)


def are_flushed_by_torchs_threads() -> bool:
    """A thread keeps for good the setting of the one that started it."""
    with (
        compat.without_modes(),
        untraced(),
        compat.without_torch_function(),
        compat.without_transforms(),
    ):
        bits = torch.ones(_GRAIN * torch.get_num_threads(), dtype=torch.int32, device="cpu")
        least = bits.view(torch.float32)
        least += least
        return not bits.all()
