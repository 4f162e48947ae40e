"""Makes CPU tensors pass for CUDA ones, so that autograd runs over the emulated kernels."""

import contextlib
from types import SimpleNamespace
from unittest import mock


@contextlib.contextmanager
def tensors_on_gpu(machine, ordinal):
    import torch

    def data_ptr(x):
        storage = x.untyped_storage()
        if storage.nbytes() and not x._is_zerotensor():
            machine.register(storage, storage.data_ptr(), storage.nbytes(), ordinal)
        return torch._C.TensorBase.data_ptr(x)

    def current_stream(device):
        return SimpleNamespace(cuda_stream=machine.streams[device])

    changes = {
        "is_cuda": True,
        "is_cpu": False,
        "get_device": lambda x: ordinal,
        "data_ptr": data_ptr,
    }
    with (
        mock.patch.multiple(torch.Tensor, **changes),
        mock.patch.object(torch.cuda, "current_stream", current_stream),
    ):
        yield
