"""Every function of another library that we wrap for good. docs/torch.md lists them for users.

Each is wrapped when it is first needed, and does as before for a thread that uses none of our
blocks. None is ever unwrapped, which would undo any wrapper that was put on since.
"""

import enum
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from reprosum._libraries.torch import compat

Function = Callable[..., Any]


class Patch(enum.Enum):
    """The owner's path, and the function's name."""

    THREAD_START = "threading:Thread", "start"
    SPAWN = "multiprocessing.spawn", "get_preparation_data"
    GRAPH_END = "torch.cuda:CUDAGraph", "capture_end"
    GRAPH_REPLAY = "torch.cuda:CUDAGraph", "replay"
    BATCHED_NMS = "torchvision.ops.boxes", "_batched_nms_coordinate_trick"
    COMPILED_ROI_ALIGN = "torchvision.ops.roi_align:", "is_compile_supported"
    TO_LOCAL = "torch.distributed.tensor:DTensor", "to_local"
    FROM_LOCAL = "torch.distributed.tensor:DTensor", "from_local"
    COLLECTIVE_RESULT = compat.WRAPPER_OF_COLLECTIVES
    FSDP_ALL_GATHER = compat.FSDP_GROUPS, "foreach_all_gather"
    FSDP_TO_UNSHARDED = f"{compat.FSDP_GROUPS}:FSDPParam", "to_unsharded"


_originals: dict[tuple[object, str], Function] = {}


def wrap(patch: Patch, wrapper_of: Callable[[Function], Function]) -> Function:
    """Put wrapper_of(original) in the original's place, once. Return the original."""
    path, name = patch.value
    try:
        original = getattr(owner := pkgutil.resolve_name(path), name)
    except (ImportError, AttributeError):
        compat.refuse_without([f"{path}.{name}"])
    if (owner, name) not in _originals:
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, (staticmethod if is_static else lambda x: x)(wrapper_of(original)))
        _originals[owner, name] = original
    return _originals[owner, name]
