"""Recognises a DTensor without importing it."""

import sys
from typing import Any

from torch import Tensor

from reprosum._libraries.torch import compat


def is_sharded_type(kind: type) -> bool:
    module: Any = sys.modules.get("torch.distributed.tensor")
    return issubclass(kind, getattr(module, "DTensor", ()))


def is_sharded(x: object) -> bool:
    return type(x) is not Tensor and is_sharded_type(type(x))


def local(x: Any) -> Any:
    """Return this rank's shard of a DTensor. Anything else stays as it is."""
    return compat.local_shard(x) if is_sharded(x) else x
