"""Training with torch to the same bits, whatever the order, the ranks or the machine."""

from reprosum.torch._collectives import all_reduce, ddp_hook
from reprosum.torch._fan_out import fan_out
from reprosum.torch._gradients import GradAccumulator
from reprosum.torch._mode.block import reproducible

__all__ = ["GradAccumulator", "all_reduce", "ddp_hook", "fan_out", "reproducible"]
