"""Adapts an op's rule to its in-place, out= and _foreach spellings."""

import inspect
from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch.compat import Arguments, Op
from reprosum.torch._ops.common import converted
from reprosum.torch._ops.elementwise.arithmetic import are_safe
from reprosum.torch._ops.reductions.statistics import norms_of_each
from reprosum.torch._ops.table import REPLACED, UPDATES, Kind, Rule, Test, always, call, require
from reprosum.torch._sparse import to_dense

_FOREACH_NAMES = {
    "norm": "linalg_vector_norm",
    "zero": "zeros_like",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
}


def _written(target: Tensor, result: Tensor) -> Tensor:
    require(torch.can_cast(result.dtype, target.dtype) and result.shape == target.shape)
    if target.layout is torch.strided and result.layout is not torch.strided:
        result = to_dense(result)
    return target.copy_(converted(result, target.dtype))


def _in_place(rule: Rule, shortcut: Test | None) -> Rule:
    def compute(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if shortcut is not None and shortcut(x, *arguments, **options):
            return x
        return _written(x, rule.compute(x, *arguments, **options))

    return rule._replace(compute=compute)


def _with_outs(rule: Rule, names: list[str]) -> Rule:
    """Return a rule's out= form. The op's dtype and device default to the out tensor's."""
    accepted = inspect.signature(rule.compute).parameters

    def split(options: dict[str, Any]) -> tuple[list[Tensor], dict[str, Any]]:
        outs = [options.pop(name) for name in names]
        for key in "dtype", "device":
            if key in accepted and options.get(key) is None:
                options[key] = getattr(outs[0], key)
        return outs, options

    def compute(*arguments: Any, **options: Any) -> Any:
        outs, options = split(options)
        results = rule.compute(*arguments, **options)
        for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
            _written(out if out.shape == result.shape else out.resize_(result.shape), result)
        return tuple(outs) if len(outs) > 1 else outs[0]

    return Rule(
        compute, rule.kind, lambda *given, **options: rule.when(*given, **split(options)[1])
    )


def _can_update(x: Tensor, y: Any, *alpha: Any) -> bool:
    """Say whether torch's own in-place sum or product is safe, and cannot fail."""
    if alpha or not are_safe(x, y) or x.layout is not torch.strided:
        return False
    return not isinstance(y, Tensor) or (y.ndim == 0 and y.device == x.device)


def _are_scaled_together(targets: list[Tensor], factor: Any) -> bool:
    """Say whether torch's own one launch would make just one rounded product for each element."""
    if not (isinstance(factor, Tensor) and factor.is_cuda and factor.itemsize >= 4):
        return False
    is_apart = len({x.untyped_storage().data_ptr() for x in (*targets, factor)}) > len(targets)
    return is_apart and all(x.dtype == factor.dtype for x in targets)


def _is_sparse_update(given: Arguments) -> bool:
    x, y = given[:2]
    is_sparse = isinstance(y, Tensor) and y.is_sparse and x.layout is torch.strided
    return is_sparse and x.is_floating_point() and (x.shape, x.dtype) == (y.shape, y.dtype)


def _foreach(name: str, is_in_place: bool) -> Rule:
    """Do the tensors one by one, so that grouping them changes nothing."""

    def compute(*arguments: Any, **options: Any) -> Any:
        count, results = max(len(x) for x in arguments if isinstance(x, list)), []
        if name.startswith("addc") and len(arguments) > 3 and isinstance(arguments[3], Tensor):
            arguments = *arguments[:3], arguments[3].tolist()
        lists = [x if isinstance(x, list) else [x] * count for x in arguments]
        calls = list(zip(*lists, strict=True))
        is_simple = is_in_place and name in ("add", "sub", "mul") and not options
        if is_simple and all(_can_update(*each) for each in calls):
            if name == "mul" and _are_scaled_together(*arguments):
                return torch.ops.aten._foreach_mul_(*arguments)
            for x, y in calls:
                getattr(x, f"{name}_")(y)
            return None
        if name == "linalg_vector_norm" and not any([*arguments[2:], *options.values()]):
            return norms_of_each(*arguments[:2])
        if is_in_place and name in ("add", "sub") and all(map(_is_sparse_update, calls)):
            for x, *rest in calls:
                if not UPDATES[name](x, *rest, **options):
                    _written(x, call(name, x, *rest, **options))
            return None
        for each in calls:
            if name.startswith("addc") and len(each) > 3:
                each, options = each[:3], {"value": each[3]}
            elif name == "linalg_vector_norm" and len(each) > 2:
                each, options = each[:2], {"dtype": each[2]}
            results.append(call(name, *each, **options))
        if not is_in_place:
            return results
        for target, result in zip(arguments[0], results, strict=True):  # only once none was refused
            _written(target, result)
        return None

    return Rule(compute, Kind.RECIPE, always)


def spelled(op: Op, name: str, table: dict[str, Rule]) -> Rule | None:
    """Return the table's rule for an op, adapted to its spelling, if there is one."""
    is_in_place = name.endswith("_") and not name.endswith("__")
    base = name.removesuffix("_") if is_in_place else name
    outs = [argument.name for argument in op._schema.arguments if argument.is_out]
    if base.startswith("_foreach_") and table is REPLACED and not outs:
        base = base.removeprefix("_foreach_")
        return _foreach(_FOREACH_NAMES.get(base, base), is_in_place)
    if name in table:
        return _with_outs(table[name], outs) if outs else table[name]
    return _in_place(table[base], UPDATES.get(base)) if base in table else None
