"""An accumulator's bytes. docs/accumulator.md defines the format, which must stay readable."""

import hashlib
import math
import struct

import numpy as np

from reprosum._core.formats import NOT_A_NUMBER
from reprosum._core.summation import fold as folds
from reprosum._core.summation import limbs
from reprosum._engine.accumulator import Sums
from reprosum._engine.totals import MAX_CARRY, TERMS_A_CARRY, ExactTotals, FoldTotals
from reprosum._jobs.dtypes import Array

MAGIC, VERSION = b"reprosum", 1
# A dtype's number is its place here.
DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
MAX_DIMENSIONS, MAX_CELLS = 32, 1 << 48

_HEADER = struct.Struct("<8sHBBI")  # magic, version, dtype, fold, dimensions
_WINDOW = struct.Struct("<iIQ")  # first bin, bins, planes of flags
_CHECKSUM_BYTES = 32
_WORD = np.dtype("<i8")
_CARRIED_FOLD = 1 << 50


def is_sane_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) <= MAX_DIMENSIONS and math.prod(max(n, 1) for n in shape) <= MAX_CELLS


def _write_exact(totals: ExactTotals) -> list[bytes | Array]:
    """Return the sections of exact totals, in canonical form.

    It changes the totals, but not their sums.
    """
    flags = [totals.flags] if totals.flags is not None and totals.flags.any() else []
    if flags:
        totals.words[:, flags[0] != 0] = 0
    totals.carry()
    (used,) = totals.words.any(axis=1).nonzero()
    # A window that could start anywhere would let a few bytes ask for any amount of memory.
    first = min(totals.first + int(used[0]), limbs.LAST_WIDE_BIN) if len(used) else 0
    stop = totals.first + int(used[-1]) + 1 if len(used) else 0
    totals.cover(first, stop)
    words = totals.words[first - totals.first :][: stop - first]
    return [_WINDOW.pack(first, stop - first, len(flags)), words, *flags]


def _write_folds(totals: FoldTotals) -> list[bytes | Array]:
    totals.words[totals.words[:, 0] < 0, 1:] = 0
    return [totals.words]


def write(sums: Sums, dtype: str) -> bytes:
    fold, shape = sums.parts[0].fold, sums.shape
    sections = [_HEADER.pack(MAGIC, VERSION, DTYPES.index(dtype), fold, len(shape))]
    sections.append(struct.pack(f"<{len(shape)}Q", *shape))
    for part in sums.copy_to(np.empty(0)).parts:
        written = _write_folds(part) if fold else _write_exact(part)
        sections += [
            x if isinstance(x, bytes) else x.astype(_WORD, copy=False).tobytes() for x in written
        ]
    body = b"".join(sections)
    return body + hashlib.sha256(body).digest()


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(f"data is not a sound accumulator: {fault}")


class _Reader:
    """Takes bytes and words from the front of the data, allocating only for what it holds."""

    def __init__(self, body: memoryview) -> None:
        self.rest = body

    def take(self, size: int) -> memoryview:
        _require(size <= len(self.rest), "it is shorter than its header says")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def words(self, *shape: int) -> Array:
        return np.frombuffer(self.take(8 * math.prod(shape)), _WORD).astype(np.int64).reshape(shape)


def _are_within(words: Array, least: int, stop: int) -> bool:
    return words.size == 0 or bool(least <= words.min() and words.max() < stop)


def _read_exact(reader: _Reader, cells: int) -> ExactTotals:
    first, bins, has_flags = _WINDOW.unpack(reader.take(_WINDOW.size))
    _require(limbs.FIRST_BIN <= first <= limbs.LAST_WIDE_BIN, f"its first bin is {first}")
    _require(has_flags <= 1 and (cells or not bins), "its window is impossible")
    words, flags = reader.words(bins, cells), reader.words(cells) if has_flags else None
    half = 1 << (limbs.WIDTH - 1)
    _require(_are_within(words, -half, half), "a total is out of range")
    _require(flags is None or _are_within(flags, 0, NOT_A_NUMBER + 1), "a flag is unknown")
    return ExactTotals(words, first, flags)


def _read_folds(reader: _Reader, cells: int, fold: int) -> FoldTotals:
    words = reader.words(cells, 1 + 2 * fold)
    tops, totals, carries = words[:, 0], words[:, 1 : 1 + fold], words[:, 1 + fold :]
    _require(_are_within(tops, folds.SPECIAL + 1, folds.EMPTY + 1), "a top bin is out of range")
    is_carried = _are_within(totals, 0, _CARRIED_FOLD)
    _require(
        is_carried and _are_within(carries, -MAX_CARRY, MAX_CARRY + 1), "a total is out of range"
    )
    _require(not words[tops == folds.EMPTY, 1:].any(), "a cell with no terms has a total")
    return FoldTotals(words, (int(np.abs(carries).max(initial=0)) + 1) * TERMS_A_CARRY)


def read(data: bytes) -> tuple[Sums, str]:
    """Return the sums, on the CPU, and the name of their dtype."""
    _require(len(data) >= _HEADER.size + _CHECKSUM_BYTES, f"it has only {len(data)} bytes")
    body = memoryview(data)[:-_CHECKSUM_BYTES]
    reader = _Reader(body)
    magic, version, dtype, fold, dimensions = _HEADER.unpack(reader.take(_HEADER.size))
    _require(magic == MAGIC, f"it starts with {magic!r}")
    if version != VERSION:
        raise ValueError(
            f"data has format version {version}, but this release reads only version {VERSION}: "
            "it is damaged, or needs a newer reprosum"
        )
    checksum = hashlib.sha256(body).digest()
    _require(checksum == data[-_CHECKSUM_BYTES:], "its checksum is wrong, so it was cut or altered")
    _require(dtype < len(DTYPES), f"its dtype is number {dtype}")
    is_complex = DTYPES[dtype].startswith("complex")
    _require(fold != 1 and fold <= (0 if is_complex else folds.MAX_FOLD), f"its fold is {fold}")
    _require(dimensions <= MAX_DIMENSIONS, f"it has {dimensions} dimensions")
    shape = struct.unpack(f"<{dimensions}Q", reader.take(8 * dimensions))
    _require(is_sane_shape(shape), f"its shape is {shape}")
    cells = math.prod(shape)
    parts = [
        _read_folds(reader, cells, fold) if fold else _read_exact(reader, cells)
        for _ in range(1 + is_complex)
    ]
    sums = Sums(shape, parts)
    _require(write(sums, DTYPES[dtype]) == data, "it is not in canonical form")
    return sums, DTYPES[dtype]
