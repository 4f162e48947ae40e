"""Plans for the back end's own functions, whichever library the arrays came from."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.runtime import plans
from reprosum.cuda.runtime.gpu import Gpu
from reprosum.cuda.runtime.recording import current

Function = TypeVar("Function", bound=Callable[..., DeviceArray | None])

# While a call is recorded each operand has a region of this size, beyond any real address.
_REGION = 1 << 58


def _signature_of(x: object) -> tuple[object, ...]:
    if type(x) is DeviceArray:
        return x.shape, x.strides, x.dtype, x.address & 7
    return (x, *map(type, x)) if isinstance(x, tuple) else (x, type(x))


def _prepare(gpu: Gpu, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    given, regions, results = list(arguments), list[range](), []
    for at, x in enumerate(arguments):
        if type(x) is DeviceArray:
            start = (len(regions) + 1) * _REGION
            regions.append(range(start, start + _REGION))
            given[at] = x.restrided(x.shape, x.strides, start + _REGION // 2 - (x.address & ~7))

    def call() -> list[range]:
        out = function(*given)
        results.append(None if out is None else (out.shape, out.dtype))
        return [] if out is None else [range(out.address, out.address + out.nbytes)]

    plan = plans.record(gpu, call, regions, 0)
    return plan and (plan, results[0])


def planned(function: Function) -> Function:
    """Make a function replay a plan when a call is repeated.

    Its arrays are on one stream, and it returns a new contiguous one or None.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> DeviceArray | None:
        arrays = [x for x in arguments if type(x) is DeviceArray]
        gpu, found = arrays[0].gpu, None
        if current.recording is None:
            signature = function, *map(_signature_of, arguments)
            found = plans.known(gpu, signature, _prepare, function, arguments)
        if found is None:
            return function(*arguments)
        (plan, result), out = found, None
        starts = [(x.address & ~7) - _REGION // 2 for x in arrays]
        if result is not None:
            out = DeviceArray.empty(gpu, *result)
            starts.append(out.address)
        return out if plan.run(gpu, starts, ()) else function(*arguments)

    return cast(Function, call)
