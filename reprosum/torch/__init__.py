"""Training with torch that does not depend on order, micro-batch schedule or number of ranks."""

from reprosum.torch._collectives import all_reduce, ddp_hook
from reprosum.torch._fan_out import fan_out
from reprosum.torch._gradients import GradAccumulator

__all__ = ["GradAccumulator", "all_reduce", "ddp_hook", "fan_out"]
