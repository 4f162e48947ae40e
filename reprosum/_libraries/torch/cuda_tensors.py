"""torch tensors on a GPU."""

from typing import Any

import torch

from reprosum._libraries.torch import compat, late_faults
from reprosum._libraries.torch.memory import NUMPY_DTYPES, resolved
from reprosum.cuda.backend import DeviceArray, Gemm, Gpu

_TORCH_DTYPES = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}


class TorchGpu(Gpu):
    def __init__(self, x: torch.Tensor) -> None:
        self.device, ordinal = x.device, x.get_device()
        self.may_report_late = late_faults.thread.is_in_rule
        super().__init__(ordinal, compat.lazily(compat.CURRENT_STREAM)(ordinal))

    def reserve(self, size: int) -> tuple[torch.Tensor, int]:
        owner = torch.empty(size, dtype=torch.uint8, device=self.device)
        return owner, owner.data_ptr()

    def export(self, x: DeviceArray) -> torch.Tensor:
        """Return x as a tensor. To autograd, the result is not a view."""
        out = torch.empty(0, dtype=_TORCH_DTYPES[x.dtype], device=self.device)
        if x.size == 0:
            return out.resize_(x.shape)
        offset = (x.address - x.owner.data_ptr()) // x.itemsize
        return out.set_(x.owner.untyped_storage(), offset, x.shape)  # type: ignore

    def queue_product(self, product: Gemm, owners: tuple[Any, Any, Any]) -> None:
        items, rows, columns, length = product[3:7]
        shapes = (rows, length), (columns, length), (rows, columns)
        dtypes = (
            (torch.int8, torch.int8, torch.int32) if product.is_integer else [torch.float64] * 3
        )
        left, right, out = (
            owner.view(dtype).as_strided(
                (items, lines, size),
                (lines * size, size, 1),
                (address - owner.data_ptr()) // dtype.itemsize,
            )
            for owner, address, (lines, size), dtype in zip(
                owners, product[:3], shapes, dtypes, strict=True
            )
        )
        if not product.is_integer:
            torch.bmm(left, right.mT, out=out)
            return
        for ours, theirs, result in zip(left, right.mT, out, strict=True):  # it takes no batch
            compat.integer_product(ours, theirs, out=result)

    def note_post(self) -> None:
        if not torch.cuda.is_current_stream_capturing():  # or a replay will look
            late_faults.unsettled.add(self.ordinal)


def view_of(x: torch.Tensor) -> DeviceArray:
    (x, address), gpu, dtype = resolved(x), TorchGpu(x), NUMPY_DTYPES[x.dtype]
    if address == 0:
        return DeviceArray.zeros(gpu, x.shape, dtype)
    strides = tuple([stride * dtype.itemsize for stride in x.stride()])
    return DeviceArray(gpu, x, address, dtype, tuple(x.shape), strides)
