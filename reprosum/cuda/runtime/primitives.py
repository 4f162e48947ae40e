"""Memory by address, atomics, and a thread's place in the grid."""

from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import cuda, types

from reprosum._core.machine import bits_float, define, float_bits, portable
from reprosum.cuda.runtime.jit import THREADS

Value = TypeVar("Value")

INT64, _INT32 = ir.IntType(64), ir.IntType(32)
_GLOBAL, _SHARED = 1, 3


def instruction(result: type[Value], count: int, emit: Callable[..., Any]) -> Callable[..., Value]:
    """Return a function of that many int64, for kernels alone, that emit(builder, ...) lowers."""

    def function(*_: int) -> Value:
        raise TypeError("only a kernel can call an instruction")

    returned = {int: types.int64, float: types.float64}.get(result, types.CPointer(types.int64))
    define(function, returned(*[types.int64] * count), emit)
    return function


def _pointer(builder: ir.IRBuilder, address: ir.Value, bits: int) -> ir.Value:
    return builder.inttoptr(address, ir.IntType(bits).as_pointer(_GLOBAL))


def _loader(bits: int) -> Callable[[int], int]:
    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.zext(builder.load(_pointer(builder, address, bits), align=bits // 8), INT64)

    return instruction(int, 1, emit)


def _storer(bits: int) -> Callable[[int, int], int]:
    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
        narrow = builder.trunc(value, ir.IntType(bits))
        builder.store(narrow, _pointer(builder, address, bits), align=bits // 8)
        return value

    return instruction(int, 2, emit)


def _atomic(operation: str) -> Callable[[int, int], int]:
    """Return an atomic update that gives no result.

    LLVM's own would be an `atom`, for whose unused result a thread waits.
    """

    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
        kind = ir.FunctionType(ir.VoidType(), [INT64, INT64])
        builder.asm(
            kind, f"red.global.{operation} [$0], $1;", "l,l,~{memory}", [address, value], True
        )
        return value

    return instruction(int, 2, emit)


def _emit_claim(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
    pair = builder.cmpxchg(_pointer(builder, address, 64), INT64(0), value, "monotonic")
    return builder.extract_value(pair, 0)


def _emit_advance(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", _pointer(builder, address, 64), amount, "monotonic")


def _emit_swap32(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
    word, narrow = _pointer(builder, address, 32), builder.trunc(value, _INT32)
    return builder.zext(builder.atomic_rmw("xchg", word, narrow, "monotonic"), INT64)


def _emit_stepped(
    builder: ir.IRBuilder, address: ir.Value, count: ir.Value, stride: ir.Value
) -> ir.Value:
    """Emit address + count * stride as one instruction.

    LLVM would multiply in 64 bits, which takes five.
    """
    kind = ir.FunctionType(INT64, [_INT32, _INT32, INT64])
    operands = [builder.trunc(count, _INT32), builder.trunc(stride, _INT32), address]
    return builder.asm(kind, "mad.wide.s32 $0, $1, $2, $3;", "=l,r,r,l", operands, False)


def _shared_word(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    """Return a pointer to one of the block's shared words.

    cuda.shared.array would do, but its names clash between two uses of one helper.
    """
    name, kind = "reprosum_words", ir.ArrayType(INT64, THREADS)
    if name not in builder.module.globals:
        words = ir.GlobalVariable(builder.module, kind, name, _SHARED)
        words.linkage, words.initializer, words.align = "linkonce_odr", kind(ir.Undefined), 8
    return builder.gep(builder.module.globals[name], [INT64(0), number])


def _emit_store_shared(builder: ir.IRBuilder, number: ir.Value, value: ir.Value) -> ir.Value:
    builder.store(value, _shared_word(builder, number))
    return value


# A block shares one word for each of its threads.
load_shared = instruction(int, 1, lambda builder, at: builder.load(_shared_word(builder, at)))
store_shared = instruction(int, 2, _emit_store_shared)
# Loads extend with zeros. Every address is a multiple of the access's size.
load8, load16, load32, load = map(_loader, (8, 16, 32, 64))
store8, store16, store32, store = map(_storer, (8, 16, 32, 64))
atomic_add, atomic_max, atomic_or = map(_atomic, ("add.u64", "max.s64", "or.b64"))
# Stores a value if the word is zero, and returns what the word was.
claim = instruction(int, 2, _emit_claim)
# These add to a word, and replace one of 32 bits. Each returns what the word was.
advance, swap32 = instruction(int, 2, _emit_advance), instruction(int, 2, _emit_swap32)
# address + count * stride, for a count and a stride that fit int32.
stepped = instruction(int, 3, _emit_stepped)
# Tells the compiler that a number fits uint32.
unsigned = instruction(int, 1, lambda builder, x: builder.zext(builder.trunc(x, _INT32), INT64))
is_below = instruction(  # as unsigned numbers, so that a negative one is not
    int, 2, lambda builder, x, y: builder.zext(builder.icmp_unsigned("<", x, y), INT64)
)
# Hides a number from the optimiser. Unrolled, a loop over a wide state runs out of registers.
opaque = instruction(
    int,
    1,
    lambda builder, x: builder.asm(
        ir.FunctionType(INT64, [INT64]), "mov.b64 $0, $1;", "=l,l", [x], False
    ),
)
# Lets the scalar core index the int64 at an address.
words_at: Callable[[int], Any] = instruction(
    list,
    1,
    lambda builder, at: builder.addrspacecast(_pointer(builder, at, 64), INT64.as_pointer()),
)
# For operands that are not negative; Python's own also handle signs.
quotient = instruction(int, 2, lambda builder, x, y: builder.udiv(x, y))


@portable
def divide(x: int, y: int) -> tuple[int, int]:
    whole = quotient(x, y)
    return whole, x - whole * y


@portable
def load_float(address: int) -> float:
    return bits_float(load(address))


@portable
def store_float(address: int, x: float) -> None:
    store(address, float_bits(x))


@portable
def add_to(address: int, value: int) -> None:
    if value != 0:
        atomic_add(address, value)


@portable
def raise_to(address: int, value: int) -> None:
    """Raise a word to at least this value, atomically.

    Looking first keeps the threads from queueing at one word; a stale look is only too low.
    """
    if load(address) < value:
        atomic_max(address, value)


@portable
def set_flags(address: int, flags: int) -> None:
    if flags & ~load(address):
        atomic_or(address, flags)


@portable
def thread_in_block() -> int:
    return cuda.threadIdx.x + 0  # type: ignore[no-any-return]


@portable
def block_number() -> int:
    return cuda.blockIdx.x + 0  # type: ignore[no-any-return]


@portable
def thread_number() -> int:
    return block_number() * THREADS + thread_in_block()


@portable
def own_range(count: int) -> tuple[int, int]:
    """Return this thread's first number and its block's end; it takes every THREADS-th between.

    Each block has a stretch to itself, so that a sorted index sends blocks to different cells.
    """
    stretch = (quotient(count - 1, cuda.gridDim.x * THREADS) + 1) * THREADS if count else 0
    start = block_number() * stretch
    return start + thread_in_block(), min(start + stretch, count)
