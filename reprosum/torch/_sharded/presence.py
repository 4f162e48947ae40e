"""Recognises a DTensor without importing it."""

import sys
from typing import Any

from torch import Tensor


def is_sharded_type(kind: type) -> bool:
    module: Any = sys.modules.get("torch.distributed.tensor")
    return issubclass(kind, getattr(module, "DTensor", ()))


def is_sharded(x: Any) -> bool:
    return type(x) is not Tensor and is_sharded_type(type(x))


def local(x: Any) -> Any:
    """Return this rank's shard of a DTensor. Anything else stays as it is."""
    return x._local_tensor if is_sharded(x) else x


def whole(x: Any) -> Any:
    """Gather a DTensor, with no gradient. Anything else stays as it is."""
    if not is_sharded(x):
        return x
    from reprosum.torch._sharded import layouts

    return layouts.whole(x)
