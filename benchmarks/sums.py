"""The sum cases."""

import math
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import xsum

import reprosum as rs
from benchmarks.harness import Case, Race, draw, require_same_bits, tensor
from tests import oracle


def _xsum(x: np.ndarray) -> float:
    accumulator = xsum.xsum_large_accumulator()
    xsum.xsum_add(accumulator, x)
    return float(xsum.xsum_round(accumulator))


def exact_total(x: np.ndarray) -> Fraction:
    """Add up integer totals for each exponent: the oracle, but quick."""
    fraction, exponent = np.frexp(x.astype(np.float64))
    whole, parts = np.ldexp(fraction, 53).astype(np.int64), 0
    for shift in 0, 18, 36:  # pieces small enough that bincount adds them without error
        piece = whole >> shift if shift == 36 else (whole >> shift) & (2**18 - 1)
        sums = np.bincount(exponent + 1074, piece)
        parts += sum(int(total) << (place + shift) for place, total in enumerate(sums))
    return Fraction(parts, 2 ** (1074 + 53))


def total(
    shape: tuple[int, ...], axis: int | None, dtype: Any, kind: str, fold: int | None
) -> Race:
    x = draw(kind, shape, dtype)

    def check(out: Any) -> None:
        if fold:
            require_same_bits(out, rs.sum(np.random.default_rng(0).permutation(x), fold=fold))
            require_same_bits(rs.sum(x[:200_000], fold=fold), oracle.reduce(x[:200_000], fold=fold))
        elif axis is None:
            require_same_bits(out, oracle.scalar(exact_total(x), dtype))
        else:
            for at in np.random.default_rng(0).integers(0, len(out), 8):
                require_same_bits(out[at], oracle.scalar(exact_total(x.take(at, 1 - axis)), dtype))

    race = Race(lambda: rs.sum(x, axis, fold=fold), {"np.sum": lambda: np.sum(x, axis)}, check)
    if x.size > 100:
        race.peers["torch.sum"] = partial(tensor(x).sum, axis)
    if axis is None and kind == "normal" and not fold and x.size <= 3e7:
        wide = x.astype(np.float64)
        race.beside = {"math.fsum": lambda: math.fsum(wide.data), "xsum": lambda: _xsum(wide)}
    return race


def _case(
    target: float | None, size: str, axis: int | None, dtype: Any, fold: int | None, kind: str
) -> Case:
    shape = tuple(int(float(side)) for side in size.split(" x "))
    name = f"sum {np.dtype(dtype).name}, {size}" + ("" if axis is None else f", axis {axis}")
    name += (f", fold={fold}" if fold else "") + ("" if kind == "normal" else f", {kind}")
    return Case(name, target, partial(total, shape, axis, dtype, kind, fold))


_TABLE: list[tuple[float, str, int | None, Any, int | None]] = [
    (1.5, "3e7", None, np.float32, None),
    (1.5, "3e7", None, np.float64, None),
    *(
        (2, size, axis, dtype, None)
        for size in ("4096 x 4096", "2e6 x 8")
        for dtype in (np.float32, np.float64)
        for axis in (0, 1)
    ),
    (2, "3e7", None, np.float64, 3),
]

CASES = [
    *(_case(*row, "normal") for row in _TABLE),
    _case(5, "100", None, np.float64, None, "normal"),
    _case(None, "3e8", None, np.float32, None, "normal"),
    *(_case(15, *row, "whole range") for _, *row in _TABLE),
]
