"""Training with torch to the same bits, whatever the order, the ranks or the machine."""

import typing as _typing

from reprosum._libraries.torch import compat as _compat
from reprosum.torch._collectives import all_reduce, ddp_hook
from reprosum.torch._fan_out import fan_out
from reprosum.torch._fingerprint import fingerprint
from reprosum.torch._gradients import GradAccumulator

if _typing.TYPE_CHECKING or not _compat.missing:
    from reprosum.torch._batch.block import global_batch
    from reprosum.torch._data.loader import Loader
    from reprosum.torch._mode.block import reproducible
    from reprosum.torch._mode.process import disable, enable
    from reprosum.torch._rules import rule
    from reprosum.torch._samples import samples
    from reprosum.torch._trace.block import trace
else:
    Loader = rule = _compat.refuse
    reproducible = enable = disable = global_batch = samples = trace = _compat.refuse

__all__ = [
    "GradAccumulator",
    "Loader",
    "all_reduce",
    "ddp_hook",
    "disable",
    "enable",
    "fan_out",
    "fingerprint",
    "global_batch",
    "reproducible",
    "rule",
    "samples",
    "trace",
]
