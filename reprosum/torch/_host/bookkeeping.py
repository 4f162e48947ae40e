"""The dispatch key on which a batch sees ops, and a way past it for our own bookkeeping."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.tensors import SCALAR_TYPES
from reprosum.torch._host.dispatch_keys import ABOVE_AUTOGRAD, SpareKey
from reprosum.torch._host.dtensors import is_sharded

# It lies below ABOVE_AUTOGRAD, and above autocast and autograd.
BATCH_KEY = SpareKey("TESTING_ONLY_GenericWrapper")
AUTOCASTS = compat.Key.AutocastCPU, compat.Key.AutocastCUDA
_NO_CASTS = compat.KeySet(AUTOCASTS[0]) | compat.KeySet(AUTOCASTS[1])
_SKIPPED = BATCH_KEY.as_set | ABOVE_AUTOGRAD.as_set | _NO_CASTS


def without_autocast() -> Any:
    return compat.excluding(_NO_CASTS)


@contextlib.contextmanager
def bookkeeping() -> Iterator[None]:
    """Run torch's own ops, unseen by the mode and by autograd."""
    with compat.excluding(_SKIPPED), compat.without_python_dispatch(), torch.no_grad():
        yield


@contextlib.contextmanager
def bookkeeping_on(*tensors: object) -> Iterator[None]:
    """Do as bookkeeping(), but let a DTensor keep its own dispatch."""
    if not any(map(is_sharded, tensors)):
        with bookkeeping():
            yield
        return
    with compat.excluding(_SKIPPED), compat.without_modes(), torch.no_grad():
        yield


def tensors_in(*given: object) -> list[Tensor]:
    found = []
    for x in given:
        if type(x) in SCALAR_TYPES:
            continue
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, list | tuple):
            # A subclass may refuse len(), or yield something else than it holds.
            found += tensors_in(*(list if isinstance(x, list) else tuple).__iter__(x))  # type: ignore[arg-type]
    return found
