"""The global generators of torch, Python and NumPy."""

# ruff: noqa: NPY002

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from reprosum._libraries.torch import compat
from reprosum.torch._host.interrupts import undone


def reseed(*key: int | str) -> None:
    digest = hashlib.sha256(",".join(map(str, key)).encode()).digest()
    torch.default_generator.manual_seed(int.from_bytes(digest[:8], "little"))
    random.seed(int.from_bytes(digest[8:16], "little"))
    np.random.seed(np.frombuffer(digest[16:], "<u4"))


def position() -> tuple[Any, ...]:
    """Return a value that changes whenever one of them is drawn from."""
    numpys = [np.asarray(x).tobytes() for x in np.random.get_state()]
    with compat.without_python_dispatch():
        return torch.default_generator.get_state().numpy().tobytes(), random.getstate(), numpys


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Restore the generators when the block ends."""
    torchs, pythons = torch.default_generator.get_state(), random.getstate()
    numpys = np.random.get_state()

    def restore() -> None:
        torch.default_generator.set_state(torchs)
        random.setstate(pythons)
        np.random.set_state(numpys)

    return undone(lambda: None, restore)
