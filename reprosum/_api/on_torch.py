"""The public functions' work on tensors, and torch's rules for result dtypes.

torch.compile traces all of this, down to the registered ops.
"""

from typing import Any

import torch
from torch import Tensor

from reprosum._arrays import ndarrays, tensors
from reprosum._autograd import in_place, products, reductions, scatters, statistics
from reprosum._engine.forms import Form

operand, kind_of, named_dtype = tensors.operand, tensors.kind_of, tensors.named_dtype
index = tensors.index

from_view, dtype_named, engine_dtype = tensors.from_view, named_dtype, tensors.NUMPY_DTYPES.get

NAME = "torch"
NO_AXES_MEANS_ALL = True
SCANS_KEEP_0D = True
DEFAULT_DDOF = 1
INTEGER_MEAN = torch.float32
_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def view_of(x: Tensor, name: str) -> Any:
    if not (x.is_cpu or x.is_cuda):
        raise TypeError(f"{name} is on {x.device}, but only the CPU and CUDA are supported")
    return tensors.view_of(x)


def device_of(x: Tensor) -> str:
    return str(x.device)


def empty_on(device: str) -> Tensor:
    return torch.empty(0, device=device)


def dtype_of(x: Tensor) -> torch.dtype:
    return x.dtype


def integer_sum_dtype(x: Tensor) -> torch.dtype:
    return torch.int64


def target(x: Any) -> Tensor:
    return operand(x, "input")


def require_one_device(operands: dict[str, Tensor | None]) -> None:
    given = [(name, x.device) for name, x in operands.items() if x is not None]
    first, device = given[0]
    for name, other in given[1:]:
        if other != device:
            raise ValueError(f"{first} is on {device}, but {name} is on {other}")
    if device.type not in ("cpu", "cuda", "meta"):
        raise TypeError(f"{first} is on {device}, but only the CPU and CUDA are supported")


def _supported(x: Tensor) -> Tensor:
    if not x.is_cpu:
        require_one_device({"x": x})
    return x


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return _PARTS.get(dtype, dtype)


def promote(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    return torch.promote_types(first, second)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def shaped(out: Tensor, shape: Any) -> Tensor:
    return out if shape is None or out.ndim == len(shape) else out.view(shape)


def reduce(
    x: Tensor, axes: tuple[int, ...], dtype: torch.dtype, mean: bool, skip_nan: bool, fold: int
) -> Tensor:
    return reductions.reduce(_supported(x), None, axes, dtype, mean, skip_nan, fold)


def cumsum(x: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return statistics.cumsum(_supported(x), axis, dtype)


def moment(x: Tensor, axes: tuple[int, ...], dtype: torch.dtype, ddof: float | None) -> Tensor:
    return statistics.moment(_supported(x), axes, dtype, ddof)


def matmul(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, fold: int) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex or a.is_cuda:  # which has no integer matmul
        return products.matmul(a, b, bias, dtype, fold)
    # torch multiplies neither bools nor wide unsigned integers; int64 wraps to the same values.
    common = dtype if dtype.is_signed or dtype == torch.uint8 else torch.int64
    out = torch.matmul(a.to(dtype).to(common), b.to(dtype).to(common))
    return (out if bias is None else out + bias.to(common)).to(dtype)


def scatter(
    input: Tensor | None, src: Tensor, index: Tensor, dtype: torch.dtype, form: Form
) -> Tensor:
    if not (src.is_cpu and index.is_cpu and (input is None or input.is_cpu)):
        require_one_device({"input": input, "src": src, "index": index})
    return scatters.scatter(input, src, index, dtype, *form)


def update(input: Tensor, src: Tensor, index: Tensor, form: Form, src_name: str) -> None:
    if not (input.is_cpu and src.is_cpu and index.is_cpu):
        require_one_device({"input": input, src_name: src, "index": index})
    in_place.update(input, src, index, form, src_name)


def bincount_operands(x: Any, weights: Any) -> tuple[Tensor, Tensor | None]:
    if weights is None:
        return index(x, "x", x), None
    if not isinstance(weights, Tensor):
        weights = tensors.from_host(ndarrays.operand(weights, "weights"), x.device)
    return index(x, "x", weights), operand(weights, "weights")


def bincount_dtype(weights: Tensor) -> torch.dtype:
    return torch.float32 if weights.dtype == torch.float32 else torch.float64


def count(x: Tensor, minlength: int) -> Tensor:
    return scatters.count(_supported(x), minlength)
