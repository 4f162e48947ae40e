"""Makes CPU tensors pass for CUDA ones, so that autograd runs over the emulated kernels."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def tensors_on_gpu(machine, ordinal, is_checked=True):
    """Unchecked, their memory is not the machine's, and no kernel can use it."""
    import torch

    from reprosum._libraries.torch import compat

    def data_ptr(x):
        storage = x.untyped_storage()
        if storage.nbytes() and not x._is_zerotensor():
            machine.register(storage, storage.data_ptr(), storage.nbytes(), ordinal)
            if machine.graph:
                machine.graph.keep(storage)
        return torch._C.TensorBase.data_ptr(x)

    def lazily(path, found=compat.lazily):
        return machine.streams.__getitem__ if path == compat.CURRENT_STREAM else found(path)

    changes = {
        "is_cuda": True,
        "is_cpu": False,
        "get_device": ordinal.__index__,
    } | ({"data_ptr": data_ptr} if is_checked else {})
    with (
        mock.patch.multiple(torch.Tensor, **changes),
        mock.patch.object(compat, "lazily", lazily),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: bool(machine.graph)),
    ):
        yield
