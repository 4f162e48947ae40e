"""Reading and writing an element whose encoding is known only at run time, by its code."""

from collections.abc import Callable

from llvmlite import ir

from reprosum._core import formats
from reprosum._core.encoding import Encoding, emit_widen
from reprosum._core.formats import NOT_A_NUMBER, Format
from reprosum._core.machine import bits_float, portable
from reprosum._core.summation.estimate import OPEN, Estimate
from reprosum.cuda.runtime import primitives
from reprosum.cuda.runtime.primitives import instruction, load, load_float, store, store_float

# A code is a kind plus the base-2 logarithm of the size in bytes.
UNSIGNED, SIGNED, BOOL, FLOAT, BRAIN_FLOAT = 0, 4, 8, 12, 16
FLOAT16, FLOAT32, FLOAT64, BFLOAT16 = FLOAT + 1, FLOAT + 2, FLOAT + 3, BRAIN_FLOAT + 1
ESTIMATE = 20 + 3  # three float64: a sum that is not yet rounded

_DIGIT = (1 << 32) - 1


def _widener(encoding: Encoding) -> Callable[[int], float]:
    def emit(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
        return emit_widen(builder, builder.trunc(bits, ir.IntType(encoding.bits)), encoding)

    return instruction(float, 1, emit)


_from_float16 = _widener(Encoding("f", *formats.FLOAT16))
_from_bfloat16 = _widener(Encoding("f", *formats.BFLOAT16))
_from_float32 = _widener(Encoding("f", *formats.FLOAT32))
_from_signed = _widener(Encoding("i", 64, 53))
_from_unsigned = _widener(Encoding("u", 64, 53))


@portable
def size_of(code: int) -> int:
    return 1 << (code & 3)


@portable
def is_integer(code: int) -> bool:
    return code < FLOAT


@portable
def precision_of(code: int) -> int:
    """Return how many significant bits an element can have."""
    if is_integer(code):
        return 8 * size_of(code)
    return 53 if code == FLOAT64 else 24 if code == FLOAT32 else 11 if code == FLOAT16 else 8


@portable
def format_of(code: int) -> Format:
    return Format(8 * size_of(code), precision_of(code))


@portable
def read_bits(address: int, code: int) -> int:
    size = size_of(code)
    if size == 4:
        return primitives.load32(address)
    if size == 8:
        return load(address)
    return primitives.load16(address) if size == 2 else primitives.load8(address)


@portable
def write_bits(address: int, code: int, bits: int) -> None:
    size = size_of(code)
    if size == 4:
        primitives.store32(address, bits)
    elif size == 8:
        store(address, bits)
    elif size == 2:
        primitives.store16(address, bits)
    else:
        primitives.store8(address, bits)


@portable
def write_rounded(address: int, code: int, x: float) -> None:
    """Round once and store. All NaNs come out alike."""
    fmt = format_of(code)
    bits = formats.round_float(x, fmt) if x == x else formats.special_bits(NOT_A_NUMBER, fmt)
    write_bits(address, code, bits)


@portable
def _extend_sign(bits: int, code: int) -> int:
    unused = 64 - 8 * size_of(code)
    return bits << unused >> unused


@portable
def _as_integer(bits: int, code: int) -> int:
    if code == BOOL:
        return min(bits, 1)
    return _extend_sign(bits, code) if code >= SIGNED else bits


@portable
def read_integer(address: int, code: int) -> int:
    """Read an integer as an int64. A uint64 of 2**63 or more is negative."""
    return _as_integer(read_bits(address, code), code)


@portable
def read_as(address: int, code: int, result: int) -> int:
    """Return an integer that is to be added into a result of that code: to a bool, as 0 or 1."""
    value = read_integer(address, code)
    return 1 if result == BOOL and value != 0 else value


@portable
def write_integer(address: int, code: int, value: int) -> None:
    write_bits(address, code, 1 if code == BOOL and value != 0 else value)


@portable
def widen(bits: int, code: int) -> float:
    """Convert an element's bits to float64.

    A 64-bit integer that float64 may not hold becomes NaN, which no estimate settles.
    """
    if code == FLOAT32:
        return _from_float32(bits)
    if code == FLOAT64:
        return bits_float(bits)
    if code == BFLOAT16:
        return _from_bfloat16(bits)
    if code == FLOAT16:
        return _from_float16(bits)
    return _from_unsigned(bits) if code < SIGNED else _from_signed(_as_integer(bits, code))


@portable
def read(address: int, code: int) -> float:
    return widen(read_bits(address, code), code)


@portable
def count_parts(code: int) -> int:
    """Return how many float64 it takes to hold any element exactly."""
    return 2 if precision_of(code) > 53 else 1


@portable
def read_part(address: int, code: int, part: int) -> float:
    """Read one of the count_parts(code) float64 that add up to an element exactly."""
    if count_parts(code) == 1:
        return read(address, code)
    bits = load(address)
    if part == 0:
        return float(bits & _DIGIT)
    return float(bits >> 32 if code >= SIGNED else (bits >> 32) & _DIGIT) * 2.0**32


@portable
def read_estimate(address: int) -> Estimate:
    return load_float(address), load_float(address + 8), load_float(address + 16)


@portable
def write_estimate(address: int, value: Estimate) -> None:
    store_float(address, value[0])
    store_float(address + 8, value[1])
    store_float(address + 16, value[2])


@portable
def is_open(address: int, code: int) -> bool:
    return _extend_sign(read_bits(address, code), code) == OPEN
