"""What the rules are written in. They run below autograd, and outside the mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic
from reprosum._core.elementwise.formula import Formula
from reprosum._engine.backends import backend_of
from reprosum._jobs.kinds import Reduce
from reprosum._libraries.torch import compat, reductions, registry
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum._libraries.torch.tensors import view_of
from reprosum.torch._ops.captures import is_captured
from reprosum.torch._ops.table import Unsupported, is_inexact, open_capture, require

# A tensor or a Python number. To a type checker, complex covers float and int too.
Operand = Tensor | complex
Dims = int | Sequence[int] | None

HALVES = frozenset([torch.float16, torch.bfloat16])
DOUBLE = torch.float64
FLOATS = frozenset([*HALVES, torch.float32, DOUBLE])
# The values of a loss's `reduction`.
NONE, MEAN, SUM = range(3)


def _operand(x: Operand, device: torch.device) -> Any:
    """Return what a kernel on this device takes for x: a view or a float."""
    if not isinstance(x, Tensor):
        if isinstance(x, complex):
            raise Unsupported("for complex numbers")
        return float(x)
    if x.is_complex():
        raise Unsupported("for complex numbers")
    if x.layout is not torch.strided or x.is_nested or x.dtype not in NUMPY_DTYPES:
        raise Unsupported(f"for {x.dtype} in layout {x.layout}")
    if x.device != device:
        require(x.ndim == 0 and x.is_cpu)
        return float(x)
    return view_of(x if x.is_floating_point() or x.itemsize < 8 else x.to(DOUBLE))


def apply(formula: Formula, *operands: Operand, dtype: torch.dtype | None = None) -> Tensor:
    """Evaluate a formula on tensors that broadcast, and on numbers.

    The result is laid out as the first full-sized tensor, and by default has the first's dtype.
    """
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape, device = tensors[0].shape, tensors[0].device
    for x in tensors[1:]:
        shape = shape if x.shape == shape else torch.Size(np.broadcast_shapes(shape, x.shape))
        device = device if x.is_cpu else x.device
    views, dtype = [_operand(x, device) for x in operands], dtype or tensors[0].dtype
    require(dtype.is_floating_point)
    model = next((x for x in tensors if x.shape == shape and 0 not in x.stride()), None)
    if model is None:
        out = torch.empty(shape, dtype=dtype, device=device)
    else:
        out = torch.empty_like(model, dtype=dtype, device=device)
    if out.numel():
        result = view_of(out)
        backend_of(result).evaluate(formula, result, views)
    return out


def can_fuse(*tensors: Tensor | None) -> bool:
    """Say whether the CPU's kernels may read these tensors, and nobody is watching the steps."""
    given = [x for x in tensors if x is not None]
    is_dense = all(x.is_cpu and x.layout is torch.strided and not x.is_nested for x in given)
    return is_dense and all(x.dtype in FLOATS for x in given) and registry.is_eager(*given)


def beside(x: Tensor, like: Tensor) -> Tensor:
    """Move to another's device a tensor that is the same in every replay of a graph."""
    if x.is_cpu and is_captured(like):
        return open_capture("needs a table from the host").constant(x, like.device)
    return x.to(like.device)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert with one rounding."""
    return x if x.dtype == dtype else apply(arithmetic.times, x, 1, 1, dtype=dtype)


def converted(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Convert as torch does on x86: float64 goes to 16 bits through float32."""
    if dtype is None:
        return x
    return (x.float() if x.dtype == DOUBLE and dtype in HALVES else x).to(dtype)


def floating(*operands: Any) -> torch.dtype:
    """Return the dtype of a function of one or two operands that gives floats for integers."""
    dtype = operands[0].dtype if len(operands) == 1 else torch.result_type(*operands)
    return dtype if is_inexact(dtype) else torch.get_default_dtype()


def common_dtype(*tensors: Tensor) -> torch.dtype:
    """Promote as torch does: a 0-d tensor counts only if no other is of its kind."""
    dtype = torch.bool
    for x in [x for x in tensors if x.ndim and is_inexact(x.dtype)] or tensors:
        dtype = torch.promote_types(dtype, x.dtype)
    return dtype


def require_dense_floats(x: Tensor, *others: Tensor | None) -> None:
    """Check tensors that go straight to a kernel. They must be on one device."""
    for each in x, *others:
        if each is None:
            continue
        if each.layout is not torch.strided or each.is_nested or each.dtype not in FLOATS:
            require(is_inexact(each.dtype))
            raise Unsupported(
                "for complex numbers"
                if each.is_complex()
                else f"for {each.dtype} in layout {each.layout}"
            )
        require((each.is_cpu and x.is_cpu) or each.device == x.device)


def require_alike(*tensors: Tensor | None) -> None:
    require(len({(x.dtype, x.device) for x in tensors if x is not None}) == 1)


def axes_of(x: Tensor, dim: Dims) -> list[int]:
    """Return dim as sorted axes, counted from the front. None and no axes both mean all."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    rank = max(x.ndim, 1)
    require(all(-rank <= axis < rank for axis in listed))
    axes = sorted({axis % rank for axis in listed})
    require(len(axes) == len(listed))
    return axes if x.ndim else []


def total(
    x: Tensor, axes: Sequence[int], dtype: torch.dtype, divisor: Tensor | None = None
) -> Tensor:
    """Return the exact sum over these axes alone, which stay with size 1. They may be none."""
    out = reductions.reduce(x, divisor, axes, dtype, Reduce.SUM, 0)
    return out.view([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def formatted_like(out: Tensor, x: Tensor) -> Tensor:
    """Give a result channels last if the input has."""
    if x.ndim == out.ndim > 3:
        return out.contiguous(memory_format=compat.suggest_memory_format(x))
    return out.contiguous()


def as_meta(x: Tensor | None) -> Tensor | None:
    """Return a meta tensor like x, on which torch checks an op and gives its result's shape."""
    return None if x is None else torch.empty(x.shape, dtype=x.dtype, device="meta")


def each_axis(values: Sequence[int], count: int) -> list[int]:
    """Return a value for each of count axes, repeating a lone one."""
    return list(values) * count if len(values) == 1 else list(values)
