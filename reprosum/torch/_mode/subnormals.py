"""Tells whether torch's own ops would flush subnormals, which each thread decides for itself."""

from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Arguments
from reprosum.torch._host.dispatch_keys import untraced

SETTING = "torch.set_flush_denormal"
_LEAST = 5e-324
_GRAIN = 1 << 15  # torch gives a thread at least this many elements of plain arithmetic


def are_flushed_here() -> bool:
    return not _LEAST + _LEAST


def may_take_threads(out: Any, arguments: Arguments) -> bool:
    """Say whether an op was large enough for torch's threads.

    Asking the threads sooner would start them, and a process cannot fork safely after that.
    """
    if type(out) is Tensor and out.numel() > _GRAIN and out.is_cpu:
        return True
    first = arguments[0] if arguments else None
    return type(first) is Tensor and first.numel() > _GRAIN and first.is_cpu


def are_flushed_by_torchs_threads() -> bool:
    """Test torch's threads, each of which keeps for good the setting of the one that started it."""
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
