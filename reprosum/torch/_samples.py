"""samples."""

import contextlib
import hashlib
import struct
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from reprosum._api import arguments
from reprosum._libraries import ndarrays
from reprosum.torch._mode import dispatch
from reprosum.torch._ops import keys


def _vector(given: Any, name: str) -> keys.Integers:
    numbers = ndarrays.index(given.tolist() if isinstance(given, torch.Tensor) else given, name)
    if numbers.ndim != 1:
        raise ValueError(f"{name} must be 1-D, but has shape {numbers.shape}")
    return numbers.astype(np.int64)


def _rows(given: Any, count: int) -> tuple[keys.Integers, ...]:
    is_one = isinstance(given, torch.Tensor | np.ndarray) and given.ndim == 1
    if not isinstance(given, Iterable):
        raise TypeError(f"rows has type {type(given).__name__}, but must be a sequence of vectors")
    vectors = [_vector(x, f"rows[{at}]") for at, x in enumerate([given] if is_one else given)]
    for at, vector in enumerate(vectors):
        if len(outside := vector[(vector < 0) | (vector >= count)]):
            raise IndexError(f"rows[{at}] holds {outside[0]}, which is no position in {count} ids")
    return tuple(vectors)


def seeded_by_rows(
    ids: Any, step: int, seed: int, is_ragged: bool, rows: Any
) -> contextlib.AbstractContextManager[None]:
    """Return the block of samples(), which does not mind if the mode is off."""
    numbers = _vector(ids, "ids")
    vectors = _rows(rows, len(numbers))
    text = f"{arguments.integer(seed, 'seed')},{arguments.integer(step, 'step')}"
    generator_seed, *salt = struct.unpack_from("<3I", hashlib.sha256(text.encode()).digest())
    batch = keys.Batch(numbers, (salt[0], salt[1]), bool(is_ragged or vectors), vectors)
    return keys.shared_generator.seeded_for(batch, generator_seed)


@contextlib.contextmanager
def samples(
    ids: Any, *, step: int, seed: int = 0, ragged: bool = False, rows: Any = ()
) -> Iterator[None]:
    """Inside `reproducible()`, give each row of a random op the values of its sample.

    A sample then has the same dropout mask on any rank and at any place in any batch. Tensors must
    be batch-first.

    Args:
        ids: The global id of each of the batch's rows.
        step, seed: Inside the block, torch's CPU generator is seeded from these.
        ragged: Let an element follow its coordinates, so that padding on the right changes nothing.
            Without it the other dimensions must be the same in every batch.
        rows: For samples that are concatenated, such as graphs: vectors that give, for each node or
            edge, its sample's position in `ids`. It implies `ragged`.

    >>> def mask(ids):
    ...     with rt.reproducible(), rt.samples(ids, step=3):
    ...         return torch.dropout(torch.ones(len(ids), 50), 0.5, True)
    >>> torch.equal(mask([7, 8, 9])[2], mask([9])[0])
    True
    """
    own = keys.batches.own
    modes_before = None if dispatch.current() else own.modes_entered
    with seeded_by_rows(ids, step, seed, ragged, rows):
        yield
    if modes_before == own.modes_entered and not dispatch.current():
        warnings.warn(
            "samples() was used without reproducible(), so no row had its own values", stacklevel=3
        )
