"""Catches ops before torch picks their route or derivative, and gives autocast the CPU's lists."""

import functools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Arguments, Op, Options
from reprosum.torch._host.dispatch_keys import ABOVE_AUTOGRAD, IMPLICIT, has_kernel, overloads
from reprosum.torch._host.interrupts import mended
from reprosum.torch._mode.dispatch import current
from reprosum.torch._mode.routes import route_of
from reprosum.torch._ops.nn import attention
from reprosum.torch._ops.table import COMPOSITES, DERIVATIVES, FOREIGN, Rule

_CPU_AUTOCAST, _CUDA_AUTOCAST = compat.Key.AutocastCPU, compat.Key.AutocastCUDA
# On the CPU's list alone, but left as they are: these promote their own arguments, or are refused.
_NEED_NO_CAST = (
    "cat",
    "stack",
    "_addmm_activation",
    "mkldnn_rnn_layer",
    "_native_multi_head_attention",
)
# What the CPU casts to 16 bits though CUDA does so only further down, and what it promotes.
_CONVOLUTIONS, _PROMOTED = ("conv1d", "conv2d", "conv3d"), "index_copy"
# On both lists, but CUDA refuses the first, and only promotes the second.
_ON_BOTH_LISTS = "binary_cross_entropy", "grid_sampler"


def _is_cast_differently(op: Op) -> bool:
    name = op.overloadpacket.__name__
    is_on_one_list = has_kernel(op, _CPU_AUTOCAST) != has_kernel(op, _CUDA_AUTOCAST)
    return (is_on_one_list and name not in _NEED_NO_CAST) or name in _ON_BOTH_LISTS


def _as_the_cpu_casts(op: Op, arguments: Arguments, options: Options) -> Any:
    """Run an op of the CPU's list on CUDA tensors. Autocast leaves float64 alone."""
    name, narrow = op.overloadpacket.__name__, torch.get_autocast_dtype("cuda")

    def is_cast(x: Any) -> bool:
        return (
            isinstance(x, Tensor)
            and x.is_cuda
            and x.is_floating_point()
            and x.dtype != torch.double
        )

    stays_narrow = name == _PROMOTED and all(x.dtype == narrow for x in filter(is_cast, arguments))
    dtype = narrow if stays_narrow or name in _CONVOLUTIONS else torch.float32
    with compat.excluding(compat.KeySet(_CUDA_AUTOCAST)):
        return op(*[x.to(dtype) if is_cast(x) else x for x in arguments], **options)


class _Caught(NamedTuple):
    op: Op
    has_rule: bool
    is_cast_differently: bool
    autocasts: list[Any]  # the keys of autocast on which it has a kernel
    derivative: Rule | None


@mended
def _catch(caught: _Caught, keys: Any, *args: Any, **kwargs: Any) -> Any:
    (op, has_rule, differs, autocasts, derivative), mode = caught, current()
    if mode is not None:
        if kwargs.get("enable_gqa") and all(x.ndim > 2 and not x.is_nested for x in args[:3]):
            return op(*attention.ungrouped(*args[:3]), *args[3:], **kwargs | {"enable_gqa": False})
        if differs and torch.is_autocast_enabled("cuda"):
            if _CPU_AUTOCAST in autocasts and any(getattr(x, "is_cuda", False) for x in args):
                return _as_the_cpu_casts(op, args, kwargs)
            keys = keys.remove(_CUDA_AUTOCAST)
        # Autocast converts the arguments and calls the op afresh, so we shall see it again.
        if has_rule and not any(map(keys.has, autocasts)):
            if derivative is None and (route := route_of(op)).rule.when(*args, **kwargs):
                return mode.compose(op, route, args, kwargs)
            if derivative is not None and derivative.when(*args, **kwargs):
                return derivative.compute(*args, **kwargs)
    return op.redispatch(keys.remove(ABOVE_AUTOGRAD.key), *args, **kwargs)


@functools.cache
def _caught_by_name(name: str) -> _Caught:
    namespace, packet, *overload = re.split(r"::|\.", name)
    op = getattr(
        getattr(getattr(torch.ops, namespace), packet), overload[0] if overload else "default"
    )
    autocasts = [key for key in (_CPU_AUTOCAST, _CUDA_AUTOCAST) if has_kernel(op, key)]
    return _Caught(op, True, False, autocasts, None)


def catch_foreign(name: str) -> None:
    """Catch an op of FOREIGN, which its library need not have defined yet."""

    def kernel(keys: Any, /, *arguments: Any, **options: Any) -> Any:
        return _catch(_caught_by_name(name), keys, *arguments, **options)

    ABOVE_AUTOGRAD.catch(name, kernel)


def _register() -> None:
    ruled = {op for name in COMPOSITES for op in overloads(name) if has_kernel(op, IMPLICIT)}
    ruled |= {op for name in DERIVATIVES for op in overloads(name) if not op._schema.is_mutable}
    listed = {
        name.removeprefix("aten::").partition(".")[0]
        for key in (_CPU_AUTOCAST, _CUDA_AUTOCAST)
        for name in compat.op_names_on_key(key.name)
        if name.startswith("aten::")
    }
    differing = {op for name in listed for op in overloads(name) if _is_cast_differently(op)}
    for op in ruled | differing:
        autocasts = [key for key in (_CPU_AUTOCAST, _CUDA_AUTOCAST) if has_kernel(op, key)]
        derivative = DERIVATIVES.get(op.overloadpacket.__name__)
        caught = _Caught(op, op in ruled, op in differing, autocasts, derivative)
        ABOVE_AUTOGRAD.catch(op, functools.partial(_catch, caught))
    for name in FOREIGN:
        catch_foreign(name)


_register()
