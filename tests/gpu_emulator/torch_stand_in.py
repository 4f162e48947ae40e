"""Makes CPU tensors pass for CUDA ones, so that autograd runs over the emulated kernels."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def tensors_on_gpu(machine, ordinal, is_checked=True):
    """Unchecked, their memory is not the machine's, and no kernel can use it."""
    import torch

    from reprosum._libraries.torch import compat, late_faults

    def data_ptr(x):
        storage = x.untyped_storage()
        if storage.nbytes() and not x._is_zerotensor():
            machine.register(storage, storage.data_ptr(), storage.nbytes(), ordinal)
            if machine.graph:
                machine.graph.keep(storage)
        return torch._C.TensorBase.data_ptr(x)

    def lazily(path, found=compat.lazily):
        return machine.streams.__getitem__ if path == compat.CURRENT_STREAM else found(path)

    def integer_product(left, right, out, multiply=compat.integer_product):
        """These are the limits of torch's on CUDA."""
        assert len(left) > 16 and not len(right) % 8 and not right.shape[1] % 8
        assert left.is_contiguous() and right.T.is_contiguous() and out.is_contiguous()
        machine.counts.update(gemms=1)
        return multiply(left, right, out=out)

    changes = {
        "is_cuda": True,
        "is_cpu": False,
        "get_device": ordinal.__index__,
    } | ({"data_ptr": data_ptr} if is_checked else {})
    with (
        mock.patch.multiple(torch.Tensor, **changes),
        mock.patch.multiple(compat, lazily=lazily, integer_product=integer_product),
        mock.patch.object(late_faults, "unsettled", set()),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: bool(machine.graph)),
    ):
        yield
