"""The CPU's kernel for torch/_trace/checksums.py, which defines the sum."""

from reprosum._core.formats import NOT_A_NUMBER, infinity_bits, special_bits
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.layout import Source
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import format_of, item_size, read_integer
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Words, fetch_add, is_given

MULTIPLIER = 0x1E3779B97F4A7C15


@kernel("source")
def add_weighted(x: Source, run: int, firsts: Words, total: Words, start: int, stop: int) -> int:
    size, fmt, own = item_size(x), format_of(x), 0
    magnitudes, infinity = ~(-1 << fmt.bits - 1), infinity_bits(fmt)
    for row in range(start // run, -(-stop // run)):
        first, last = max(start, row * run), min(stop, (row + 1) * run)
        shift = (firsts[row] if is_given(firsts) else 0) - row * run + 1
        for i in range(first, last):
            bits, key = read_integer(x, i * size), (i + shift) * MULTIPLIER
            bits = bits << 64 - fmt.bits >> 64 - fmt.bits
            bits = special_bits(NOT_A_NUMBER, fmt) if bits & magnitudes > infinity else bits
            own += (bits ^ (bits >> 32) & 0xFFFFFFFF) * (key ^ key >> 29 | 1)
    fetch_add(total, own)
    return 0


def add_checksum(x: Array, firsts: Array | None, total: Array) -> None:
    """x holds adjacent floats, and is not empty. firsts has the position of each of its rows."""
    given = x, x.size if firsts is None else x.size // len(firsts), firsts, total
    teams.run_over(add_weighted[encoding_of(x.dtype)], given, x.size, x.size // 4)
