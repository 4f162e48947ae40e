"""Products by int8, for a GPU whose float64 is slow. docs/proofs.md has the bound.

Each line is scaled and rounded to integers. Their residues are multiplied, one gemm for each
modulus, and the Chinese remainder theorem gives the integers' exact product.
"""

import math
from collections.abc import Callable
from typing import Any

from reprosum._core.formats import exponent_field, power_of_two
from reprosum._core.machine import float_bits, fma, portable
from reprosum._core.summation import slices
from reprosum._core.summation.estimate import Estimate, two_sum
from reprosum.cuda.matmul.lines import Line, element, note_facts, place_of
from reprosum.cuda.runtime.primitives import divide, load32, quotient, store8, unsigned
from reprosum.cuda.runtime.teams import team_float_sum

# They are pairwise coprime. Floats of 16 bits take the first few, and float32 all.
MODULI = 256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217
FEW, ALL = 8, len(MODULI)
# A chunk is shorter than twice this, so that no sum of products of int8 leaves an int32.
CHUNK = 1 << 15

_ANCHOR = 1.5 * power_of_two(52)
_OFFSET = 1 << 47  # above any line's norm
_SIGN = 1 << 31

Step = Callable[..., Any]


def _greatest_norm(count: int) -> float:
    """Two such lines, once rounded, have a product of under 0.499 times that of the moduli."""
    return math.isqrt(math.prod(MODULI[:count]) // 2) * (1 - power_of_two(-9))


_FEW_NORM, _ALL_NORM = _greatest_norm(FEW), _greatest_norm(ALL)


def _storer(moduli: tuple[int, ...]) -> Step:
    """Return what stores an integer's residues, unrolled so that each divisor is a constant."""
    if not moduli:
        return portable(lambda address, pitch, number: None)
    modulus, rest = moduli[0], _storer(moduli[1:])
    second, third, start = 2**16 % modulus, 2**32 % modulus, (128 - _OFFSET) % modulus

    def store_each(address: int, pitch: int, number: int) -> None:
        short = (number & 0xFFFF) + (number >> 16 & 0xFFFF) * second + (number >> 32) * third
        store8(address, divide(unsigned(short + start), modulus)[1] - 128)
        rest(address + pitch, pitch, number)

    return portable(store_each)


_store_few, _store_rest = _storer(MODULI[:FEW]), _storer(MODULI[FEW:])


@portable
def fill_planes(line: Line, count: int) -> None:
    """Fill that many planes of int8, and the facts, from a line of floats below float64."""
    planes, squares, cut = line.planes, 0.0, 0.0
    for i in range(line.first, planes.length, line.team):
        x = element(line, i)
        squares = fma(x, x, squares)
    norm, pitch = (
        slices.norm_bound(team_float_sum(squares, line.team)),
        planes.lines * planes.length,
    )
    is_usual, most = 0 < norm < math.inf, _FEW_NORM if count == FEW else _ALL_NORM
    exponent = exponent_field(most / norm) - 1023 if is_usual else 0
    for i in range(line.first, planes.length, line.team):
        x = element(line, i) * power_of_two(exponent) if is_usual else 0.0
        anchored, address = x + _ANCHOR, planes.values + place_of(line, 0, i)
        lost, number = x - (anchored - _ANCHOR), float_bits(anchored) - float_bits(_ANCHOR)
        cut = fma(lost, lost, cut)
        _store_few(address, pitch, number + _OFFSET)
        if count > FEW:
            _store_rest(address + FEW * pitch, pitch, number + _OFFSET)
    dropped = slices.norm_bound(team_float_sum(cut, line.team))
    scaled = norm * power_of_two(exponent) + dropped
    note_facts(line, (power_of_two(-exponent), scaled, dropped if is_usual else norm))


def _weigher(moduli: tuple[int, ...], whole: int, shift: int) -> Step:
    """Return what adds up each residue times its weight, in two limbs that do not carry."""
    if not moduli:
        return portable(lambda address, pitch: (0, 0))
    modulus, rest = moduli[0], _weigher(moduli[1:], whole, shift)
    others = whole // modulus
    upper, lower = divmod(others * pow(others, -1, modulus), 1 << shift)

    def weigh(address: int, pitch: int) -> tuple[int, int]:
        residue = divide(unsigned(load32(address) ^ _SIGN), modulus)[1]
        high, low = rest(address + pitch, pitch)
        return high + residue * upper, low + residue * lower

    return portable(weigh)


def _combiner(count: int) -> Callable[[int, int], Estimate]:
    whole = math.prod(MODULI[:count])
    shift = (whole.bit_length() + 1) // 2
    weigh, (upper, lower) = _weigher(MODULI[:count], whole, shift), divmod(whole, 1 << shift)

    def combine(address: int, pitch: int) -> Estimate:
        high, low = weigh(address, pitch)
        # The low limbs move this quotient by under 2**-18, and the norms leave a margin of 2**-10.
        turns = quotient(high + upper // 2, upper)
        high, low = high - turns * upper, low - turns * lower - _SIGN
        high, low = high + (low >> shift), low & (1 << shift) - 1
        total, rest = two_sum(float(high) * power_of_two(shift), float(low))
        return total, rest, 0.0

    return portable(combine)


_combine_few, _combine_all = _combiner(FEW), _combiner(ALL)


@portable
def combined(address: int, pitch: int, count: int) -> Estimate:
    """Return the exact product of two lines of integers, from that many int32."""
    return _combine_few(address, pitch) if count == FEW else _combine_all(address, pitch)
