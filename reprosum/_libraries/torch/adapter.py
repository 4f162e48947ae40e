"""Tensors, and torch's rules for result dtypes. torch.compile traces this, down to the ops."""

from typing import Any

import torch
from torch import Tensor

from reprosum._jobs.kinds import Reduce
from reprosum._jobs.scatter import Scatter
from reprosum._libraries import ndarrays
from reprosum._libraries.protocol import Axes, Library
from reprosum.cpu.backend import interrupts_held

with interrupts_held():  # an import that was cut short would define its ops again
    from reprosum._libraries.torch import (
        in_place,
        matmul,
        reductions,
        scatters,
        statistics,
        tensors,
    )
    from reprosum._libraries.torch.memory import NUMPY_DTYPES
    from reprosum._libraries.torch.registry import EAGER, is_unwatched, needs_grad

_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_FLOATS = frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64])


class Torch(Library):
    name, default_ddof, integer_mean = "torch", 1, torch.float32
    no_axes_means_all = scans_keep_0d = True

    operand, index = staticmethod(tensors.operand), staticmethod(tensors.index)
    kind_of, named_dtype = staticmethod(tensors.kind_of), staticmethod(tensors.named_dtype)
    from_view, promote = staticmethod(tensors.from_view), staticmethod(torch.promote_types)

    def usual_views(self, operands: Any) -> tuple[Library, bool, list[Any]] | None:
        if operands[0].dtype not in _FLOATS or not is_unwatched():
            return None
        views, has_gradient = [], False
        for x in operands:
            if (view := tensors.plain_view(x)) is None:
                found = tensors.on_gpu().plain_views(operands) if operands[0].is_cuda else None
                return None if found is None else (self, needs_grad(*operands), found)
            views.append(view)
            has_gradient |= x.requires_grad
        return self, has_gradient and torch.is_grad_enabled(), views

    def with_gradient(self, op: str, out: Any, given: Any, rest: Any) -> Tensor:
        return EAGER[op](*given, (lambda *_: tensors.from_view(out), rest, True))

    def is_writable(self, x: Tensor) -> bool:
        return not x.is_inference()

    def note_written(self, x: Tensor) -> None:
        torch.autograd.graph.increment_version(x)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def device_of(self, x: Tensor) -> str:
        return str(x.device)

    def empty_on(self, device: str) -> Tensor:
        return torch.empty(0, device=device)

    def view_of(self, x: Tensor, name: str) -> Any:
        if not (x.is_cpu or x.is_cuda):
            raise TypeError(f"{name} is on {x.device}, but only the CPU and CUDA are supported")
        return tensors.view_of(x)

    def bincount_operands(self, x: Any, weights: Any) -> tuple[Tensor, Tensor | None]:
        if weights is None:
            return tensors.index(x, "x", x), None
        if not isinstance(weights, Tensor):
            weights = tensors.from_host(ndarrays.operand(weights, "weights"), x.device)
        return tensors.index(x, "x", weights), tensors.operand(weights, "weights")

    def require_one_device(self, operands: dict[str, Any]) -> None:
        given = [(name, x.device) for name, x in operands.items() if x is not None]
        first, device = given[0]
        for name, other in given[1:]:
            if other != device:
                raise ValueError(f"{first} is on {device}, but {name} is on {other}")
        if device.type not in ("cpu", "cuda", "meta"):
            raise TypeError(f"{first} is on {device}, but only the CPU and CUDA are supported")

    def _supported(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            self.require_one_device({"x": x})
        return x

    def shaped(self, out: Tensor, shape: Any) -> Tensor:
        return out if shape is None or out.ndim == len(shape) else out.view(shape)

    def dtype_of(self, x: Tensor) -> torch.dtype:
        return x.dtype

    def engine_dtype(self, dtype: torch.dtype) -> Any:
        return NUMPY_DTYPES[dtype]

    def real_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return _PARTS.get(dtype, dtype)

    def integer_sum_dtype(self, x: Tensor) -> torch.dtype:
        return torch.int64

    def bincount_dtype(self, weights: Tensor) -> torch.dtype:
        return torch.float32 if weights.dtype == torch.float32 else torch.float64

    def reduce(self, x: Tensor, axes: Axes, dtype: Any, kind: Reduce, fold: int) -> Tensor:
        return reductions.reduce(self._supported(x), None, axes, dtype, kind, fold)

    def moment(self, x: Tensor, axes: Axes, dtype: Any, kind: Reduce, ddof: float) -> Tensor:
        return statistics.moment(self._supported(x), axes, dtype, kind, ddof)

    def cumsum(self, x: Tensor, axis: int, dtype: Any) -> Tensor:
        return statistics.cumsum(self._supported(x), axis, dtype)

    def matmul(self, a: Tensor, b: Tensor, bias: Any, dtype: Any, fold: int) -> Tensor:
        if dtype.is_floating_point or dtype.is_complex or a.is_cuda:  # which has no integer matmul
            return matmul.matmul(a, b, bias, dtype, fold)
        # torch multiplies neither bools nor wide unsigned integers; int64 wraps to the same values.
        common = dtype if dtype.is_signed or dtype == torch.uint8 else torch.int64
        out = torch.matmul(a.to(dtype).to(common), b.to(dtype).to(common))
        return (out if bias is None else out + bias.to(common)).to(dtype)

    def scatter(self, job: Scatter, input: Any, src: Tensor, index: Tensor, dtype: Any) -> Tensor:
        if not (src.is_cpu and index.is_cpu and (input is None or input.is_cpu)):
            self.require_one_device({"input": input, "src": src, "index": index})
        return scatters.scatter(input, src, index, dtype, *job)

    def update(self, job: Scatter, input: Tensor, src: Tensor, index: Tensor) -> None:
        if not (input.is_cpu and src.is_cpu and index.is_cpu):
            self.require_one_device({"input": input, job.source_name: src, "index": index})
        in_place.update(job, input, src, index)

    def count(self, x: Tensor, minlength: int) -> Tensor:
        return scatters.count(self._supported(x), minlength)


LIBRARY = Torch()
