"""What may be asked of this package before anyone has imported DTensor, which is slow."""

from typing import Any

from reprosum._libraries.torch.compat import Arguments, Op, Options
from reprosum.torch._host.dtensors import is_sharded
from reprosum.torch._mode import hooks
from reprosum.torch._mode.hooks import RunOp


def whole(x: Any) -> Any:
    """Gather a DTensor, with no gradient. Anything else stays as it is."""
    if not is_sharded(x):
        return x
    from reprosum.torch._sharded import layouts

    return layouts.whole(x)


class Runner:
    def prepare(self) -> None:
        from reprosum.torch._sharded import shards

        shards.install()

    def follow(self, op: Op, run: RunOp, arguments: Arguments, options: Options) -> Any:
        from reprosum.torch._sharded import dispatch

        return dispatch.follow(op, run, arguments, options)


hooks.dtensor_runner = Runner()
