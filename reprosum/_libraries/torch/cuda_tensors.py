"""torch tensors on a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from reprosum._jobs.dtypes import DType
from reprosum._libraries.torch import compat, late_faults
from reprosum._libraries.torch.memory import NUMPY_DTYPES, PLAIN_TYPES, REAL_DTYPES, resolved
from reprosum.cuda.backend import DeviceArray, Gpu

_TORCH_DTYPES = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}


class TorchGpu(Gpu):
    def __init__(self, x: torch.Tensor) -> None:
        self.device, ordinal = x.device, x.get_device()
        self.may_report_late = late_faults.thread.is_in_rule
        super().__init__(ordinal, compat.lazily(compat.CURRENT_STREAM)(ordinal))

    def reserve(self, shape: tuple[int, ...], dtype: DType) -> tuple[torch.Tensor, int]:
        if (own := _TORCH_DTYPES.get(dtype)) is None:
            own, shape = torch.uint8, (math.prod(shape) * dtype.itemsize,)
        owner = torch.empty(size=shape, dtype=own, device=self.device)
        return owner, owner.data_ptr()

    def export(self, x: DeviceArray) -> torch.Tensor:
        """Return x as a tensor. To autograd, the result is not a view."""
        owner: torch.Tensor = x.owner
        dtype = _TORCH_DTYPES[x.dtype]
        if owner.shape == x.shape and owner.dtype is dtype:
            return owner
        out = torch.empty(0, dtype=dtype, device=self.device)
        if x.size == 0:
            return out.resize_(x.shape)
        offset = (x.address - owner.data_ptr()) // x.itemsize
        return out.set_(owner.untyped_storage(), offset, x.shape)  # type: ignore

    def multiply(self, left: DeviceArray, right: DeviceArray, out: DeviceArray) -> None:
        matrices = self.export(left), self.export(right).mT, self.export(out)
        if left.dtype.kind == "f":
            torch.bmm(matrices[0], matrices[1], out=matrices[2])
            return
        for ours, theirs, result in zip(*matrices, strict=True):  # it takes no batch
            compat.integer_product(ours, theirs, out=result)

    def note_post(self) -> None:
        if not torch.cuda.is_current_stream_capturing():  # or a replay will look
            late_faults.unsettled.add(self.ordinal)


def _at(address: int, x: torch.Tensor, dtype: DType, gpu: Gpu) -> DeviceArray:
    strides: tuple[int, ...] = ()
    for step in x.stride():
        strides += (step * dtype.itemsize,)
    return DeviceArray(gpu, x, address, dtype, tuple(x.shape), strides)


def view_of(x: torch.Tensor) -> DeviceArray:
    (x, address), gpu, dtype = resolved(x), TorchGpu(x), NUMPY_DTYPES[x.dtype]
    return _at(address, x, dtype, gpu) if address else DeviceArray.zeros(gpu, x.shape, dtype)


def plain_views(tensors: Sequence[Any]) -> list[DeviceArray] | None:
    """View ordinary real tensors whose values lie in one GPU's memory as they are."""
    gpu, views = TorchGpu(tensors[0]), []
    for x in tensors:
        if type(x) not in PLAIN_TYPES or x.device != gpu.device or x.layout is not torch.strided:
            return None
        if x.is_nested or x.is_neg() or compat.is_batched(x):
            return None
        if (dtype := REAL_DTYPES.get(x.dtype)) is None or not (address := x.data_ptr()):
            return None
        views.append(_at(address, x, dtype, gpu))
    return views
