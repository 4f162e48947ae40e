"""samples."""

import contextlib
import hashlib
import struct
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from reprosum._api import arguments
from reprosum._libraries import ndarrays
from reprosum.torch._mode import dispatch
from reprosum.torch._ops import keys


@contextlib.contextmanager
def samples(ids: Any, *, step: int, seed: int = 0) -> Iterator[None]:
    """Inside `reproducible()`, give each row of a random op the values of its sample.

    A sample then has the same dropout mask on any rank and at any place in any batch, provided that
    the other dimensions are the same: pad to a fixed length. Tensors must be batch-first.

    Args:
        ids: The global id of each of the batch's rows.
        step, seed: Inside the block, torch's CPU generator is seeded from these.

    >>> def mask(ids):
    ...     with rt.reproducible(), rt.samples(ids, step=3):
    ...         return torch.dropout(torch.ones(len(ids), 50), 0.5, True)
    >>> torch.equal(mask([7, 8, 9])[2], mask([9])[0])
    True
    """
    numbers = ndarrays.index(ids.tolist() if isinstance(ids, torch.Tensor) else ids, "ids")
    if numbers.ndim != 1:
        raise ValueError(f"ids must be 1-D, but has shape {numbers.shape}")
    text = f"{arguments.integer(seed, 'seed')},{arguments.integer(step, 'step')}"
    generator_seed, *salt = struct.unpack_from("<3I", hashlib.sha256(text.encode()).digest())
    own, batch = keys.batches.own, keys.Batch(numbers.astype(np.int64), (salt[0], salt[1]))
    modes_before = None if dispatch.current() else own.modes_entered
    with keys.shared_generator.seeded_for(batch, generator_seed):
        yield
    if modes_before == own.modes_entered and not dispatch.current():
        warnings.warn(
            "samples() was used without reproducible(), so no row had its own values", stacklevel=3
        )
