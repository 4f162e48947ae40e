"""Puts a little of the host's data on the GPU as kernels' arguments.

Unlike a copy that never waits, and a CUDA graph can hold it.
"""

from typing import NamedTuple

import numpy as np

from reprosum._jobs.dtypes import Array
from reprosum.cuda.common.arrays import DeviceArray, empty
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.primitives import store, thread_number

_WORDS = THREADS

Words = NamedTuple("Words", [(f"word{n}", int) for n in range(_WORDS)])  # type: ignore[misc]


@Kernel
def store_words(words: Words, target: Address) -> None:
    store(target + 8 * thread_number(), words[thread_number()])


def constant(like: DeviceArray, x: Array) -> DeviceArray:
    """Return x beside another array. It is in the machine's byte order."""
    data = x.tobytes()
    rows = np.frombuffer(data + bytes(-len(data) % (8 * _WORDS)), np.int64).reshape(-1, _WORDS)
    out = empty(like, (rows.size,), np.int64)
    for number, row in enumerate(rows.tolist()):
        out.gpu.launch(store_words, _WORDS, tuple(row), out.address + 8 * _WORDS * number)
    return out.view(x.dtype)[: x.size].reshape(x.shape)
