"""What Numba compiles a call of `add` or `add_product` into, for the CPU and for a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import overload, typeof_impl

from reprosum._core.machine import define, portable
from reprosum._core.numba_internals import TypingError, cgutils, current_target
from reprosum._core.summation import planes
from reprosum._core.summation.planes import Planes
from reprosum.cpu.backend import NumbaType
from reprosum.cpu.backend import cells as on_cpu
from reprosum.numba import _cells
from reprosum.numba._kinds import DeviceCells, HostCells

Compiled = Callable[..., Any]

# Our helpers inherit these in place of the caller's: fastmath would optimise the errors away.
_ON_CPU = {"fastmath": False, "forceinline": True, "_nrt": False, "error_model": "numpy"}


def _is_usually_below(index: Any, size: int) -> bool:
    """Say whether 0 <= index < size, and keep the other case out of the hot path."""
    raise TypeError("only a kernel can call this")


def _emit_is_below(builder: ir.IRBuilder, index: ir.Value, size: ir.Value) -> ir.Value:
    bit = ir.IntType(1)
    kind, is_below = ir.FunctionType(bit, [bit, bit]), builder.icmp_unsigned("<", index, size)
    expect = cgutils.get_or_insert_function(builder.module, kind, "llvm.expect.i1")
    return builder.call(expect, [is_below, bit(1)])


define(_is_usually_below, types.boolean(types.int64, types.int64), _emit_is_below)


def _type_of(cells: HostCells, context: Any) -> NumbaType:
    """Numba would copy a global into the machine code, so that gets a type which we refuse."""
    words, *others = (typeof_impl(each, context) for each in cells)
    is_global = context.purpose.name == "constant"
    return types.NamedTuple([words.copy(readonly=is_global), *others], type(cells))


typeof_impl.register(HostCells, _type_of)


def _kind_of(cells: NumbaType) -> Any:
    kind = getattr(cells, "instance_class", None)
    if not (isinstance(kind, type) and issubclass(kind, HostCells | DeviceCells)):
        raise TypingError(f"cells has type {cells}, but must come from reprosum.numba.zeros()")
    is_for_gpu = current_target() == "cuda"
    if issubclass(kind, DeviceCells) != is_for_gpu:
        places = ("the CPU", "a GPU") if is_for_gpu else ("a GPU", "the CPU")
        raise TypingError("cells is on {}, but this kernel is for {}; see `like`".format(*places))
    if not (is_for_gpu or cells[0].mutable):
        raise TypingError("cells is a global, which Numba would copy; pass it as an argument")
    return kind


def _locator(kinds: list[NumbaType], is_tuple: bool) -> Compiled:
    """Return locate(header, shape, index), which gives the cell's number and whether it exists."""
    if not kinds:
        return portable(lambda header, shape, index: (0, True))
    axis, is_signed, locate_outer = len(kinds) - 1, kinds[-1].signed, _locator(kinds[:-1], True)
    pick: Compiled = portable((lambda index: index[axis]) if is_tuple else lambda index: index)

    def locate(header: int, shape: Any, index: Any) -> Any:
        (outer, exists), size = locate_outer(header, shape, index), shape[axis]
        position = given = np.int64(pick(index))
        if not exists:
            return 0, False
        if not _is_usually_below(position, size):
            position += size if is_signed else 0
            if not _is_usually_below(position, size):
                planes.note_bad_index(header, axis, int(given))
                return 0, False
        return outer * size + position, True

    return portable(locate)


def _checked_locator(axes: int, index: NumbaType) -> Compiled:
    is_tuple = isinstance(index, types.BaseTuple)
    kinds = list(index) if is_tuple else [index]
    if not all(isinstance(each, types.Integer) for each in kinds):
        raise TypingError(f"index has type {index}, but must be an integer or a tuple of them")
    if len(kinds) != axes:
        raise TypingError(f"index has {len(kinds)} integers, but cells has {axes} axes")
    return _locator(kinds, is_tuple)


def _require_real(**values: NumbaType) -> None:
    for name, kind in values.items():
        if not isinstance(kind, types.Float | types.Integer | types.Boolean):
            raise TypingError(f"{name} has type {kind}, but must be a real number")


@portable
def _host_layout(cells: Any) -> tuple[Any, Any]:
    """Return the header's address, and the shape."""
    return np.int64(cells.words.ctypes.data), cells.outline.shape[1:]


@portable
def _device_layout(cells: Any) -> tuple[Any, Any]:
    return cells.address, cells.shape


def _on_cpu(is_single: bool, is_product: bool) -> Compiled:
    add, add_product = on_cpu.add, on_cpu.add_product

    def put(cells: Any, header: int, cell: int, x: float, y: float) -> None:
        if is_product and not is_single:
            add_product(header, cell, x, y)
        else:
            add(header, cell, x * y if is_product else x)

    return portable(put)


def _on_gpu(is_single: bool, is_product: bool) -> Compiled:
    lowest = (planes.SINGLE if is_single else planes.DOUBLE).lowest

    def put(cells: Any, header: int, cell: int, x: float, y: float) -> None:
        target = Planes(header, header + 8 * planes.HEADER_WORDS, cells.size, lowest)
        if not is_product:
            planes.add(target, cell, x, 0, is_single)
        elif is_single:
            planes.add(target, cell, x * y, 0, False)
        else:
            high, low, scale = planes.split_product(x, y)
            planes.add(target, cell, high, scale, False)
            planes.add(target, cell, low, scale, False)

    return portable(put)


def _adder(cells: NumbaType, index: NumbaType, is_product: bool) -> Compiled:
    """Return add(cells, index, x, y), for cells and an index of these types."""
    kind = _kind_of(cells)
    convert, is_single = kind.dtype.type, kind.span == planes.SINGLE
    if issubclass(kind, DeviceCells):
        layout_of, axes, put = _device_layout, len(cells[1]), _on_gpu(is_single, is_product)
    else:
        layout_of, axes, put = _host_layout, cells[1].ndim - 1, _on_cpu(is_single, is_product)
    locate = _checked_locator(axes, index)

    def add(cells: Any, index: Any, x: Any, y: Any) -> None:
        header, shape = layout_of(cells)
        cell, exists = locate(header, shape, index)
        if exists:
            put(cells, header, cell, np.float64(convert(x)), np.float64(convert(y)))

    return portable(add)


def _add(cells: NumbaType, index: NumbaType, value: NumbaType) -> Compiled:
    add = _adder(cells, index, False)
    _require_real(value=value)
    return lambda cells, index, value: add(cells, index, value, 1.0)


def _add_product(cells: NumbaType, index: NumbaType, x: NumbaType, y: NumbaType) -> Compiled:
    add = _adder(cells, index, True)
    _require_real(x=x, y=y)
    return lambda cells, index, x, y: add(cells, index, x, y)


for _public, _typer in (_cells.add, _add), (_cells.add_product, _add_product):
    overload(_public, _ON_CPU, strict=False, target="cpu")(_typer)
    overload(_public, strict=False, target="generic")(_typer)
