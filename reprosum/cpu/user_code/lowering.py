"""The instructions that a user's compiled code gets in place of a call of one of our functions."""

from llvmlite import ir
from numba import types

from reprosum._core.numba_internals import as_dtype, cgutils
from reprosum.cpu.runtime.primitives import INT64, Context, Definition, NumbaType, primitive
from reprosum.cpu.runtime.shared import emit_shared
from reprosum.cpu.runtime.words import emit_call
from reprosum.cpu.user_code.calls import ENTRY, code_of


def _on_stack(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return cgutils.alloca_once_value(builder, value)


def _view(context: Context, builder: ir.IRBuilder, kind: NumbaType, x: ir.Value) -> list[ir.Value]:
    """Return the words of an array's View. A number, or room for one, is a 0-d array."""
    if isinstance(kind, types.Array):
        array, element, ndim = context.make_array(kind)(context, builder, x), kind.dtype, kind.ndim
        places = array.data, _on_stack(builder, array.shape), _on_stack(builder, array.strides)
    else:
        element, ndim, places = getattr(kind, "dtype", kind), 0, (x, x, x)
    data, shape, strides = (builder.ptrtoint(each, INT64) for each in places)
    return [data, INT64(code_of(as_dtype(element))), INT64(ndim), shape, strides]


@primitive
def run(job: NumbaType, axis: NumbaType, number: NumbaType, arrays: NumbaType) -> Definition:
    """Call calls.enter on a tuple: the result, and then the operands.

    If the result is given as a type of number, return one of those.
    """
    kinds = [types.unliteral(each) for each in arrays]
    result = kinds[0].dtype if isinstance(kinds[0], types.NumberClass) else types.none

    def emit(context: Context, builder: ir.IRBuilder, *given: ir.Value) -> ir.Value | None:
        values = cgutils.unpack_tuple(builder, given[3], len(kinds))
        for at, kind in enumerate(kinds):
            if isinstance(kind, types.NumberClass):
                values[at] = cgutils.alloca_once(builder, context.get_data_type(result))
            elif not isinstance(kind, types.Array):
                values[at] = _on_stack(
                    builder, context.get_value_as_data(builder, kind, values[at])
                )
        words = [
            context.cast(builder, given[0], job, types.int64),
            context.cast(builder, given[1], axis, types.int64),
            builder.bitcast(context.cast(builder, given[2], number, types.float64), INT64),
            INT64(len(kinds) - 1),
        ]
        for pair in zip(kinds, values, strict=True):
            words += _view(context, builder, *pair)
        address, kind = (
            builder.load(emit_shared(builder, ENTRY)),
            types.UniTuple(types.int64, len(words)),
        )
        _, has_raised = emit_call(
            context, builder, address, kind, cgutils.pack_array(builder, words)
        )
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, has_raised)):
            context.call_conv.return_exc(builder)
        return None if result is types.none else context.unpack_value(builder, result, values[0])

    return result, emit
