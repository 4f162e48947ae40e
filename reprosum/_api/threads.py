"""set_num_threads and get_num_threads."""

from reprosum._api import arguments
from reprosum.cpu import backend as cpu

_MOST = 1 << 31  # so that no product with it overflows in a kernel


def set_num_threads(n: int) -> None:
    """Set how many threads a call may use, for the whole process. No result depends on it."""
    count = arguments.integer(n, "n")
    if count < 1:
        raise ValueError(f"n must be at least 1, but is {count}")
    cpu.THREADS.value = min(count, _MOST)


def get_num_threads() -> int:
    """Return how many threads a call may use: at first OMP_NUM_THREADS, or else every CPU."""
    return cpu.THREADS.value
