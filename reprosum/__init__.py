"""Floating-point sums, scatters and products that return the exact result, rounded once."""

from reprosum._api.functions import *  # noqa: F403
from reprosum._api.functions import __all__ as __all__
from reprosum._api.version import __version__ as __version__
from reprosum._libraries import hooks as _hooks


def _register_with_dtensor() -> None:
    from reprosum.torch._sharded import dispatch  # DTensor is slow to import

    dispatch.register_our_ops()


_hooks.on_dtensor.append(_register_with_dtensor)
