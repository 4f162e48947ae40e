"""Lists the ops that a training step reaches on fake tensors, of the CPU and of a GPU.

It changes torch for the life of the process, so only a new process may call it.
"""

import collections
import contextlib
import json
import warnings

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import functional
from torch.utils import cpp_extension
from torch.utils._python_dispatch import TorchDispatchMode

import reprosum.torch as rt
from tests import models
from tests.gpu_emulator.kernels import build

# Without one, a build for the CPU can neither index nor differentiate a fake CUDA tensor.
_GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>);
"""


def _of_layers(make, *shape):
    def builder():
        model, x = make(), torch.randn(shape)
        return model, lambda: torch.utils._pytree.tree_leaves(model(x))[0].square().mean()

    return builder


class _Others(nn.Module):
    """Layers for which CUDA has a fused or a cuDNN kernel."""

    def __init__(self):
        super().__init__()
        self.norms = nn.Sequential(nn.InstanceNorm2d(4), nn.GroupNorm(2, 4), nn.RMSNorm(6))
        self.grow = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.ConvTranspose2d(4, 4, 3))
        self.turn = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))

    def forward(self, x):
        x = self.turn(self.grow(self.norms(x)))
        grid = functional.affine_grid(x[:, 0, :2, :3], x.shape, align_corners=True)
        return functional.grid_sample(x, grid, align_corners=True).softmax(1, torch.float64)


MODELS = models.MODELS | {
    "GAT": lambda: models.graph("GAT", heads=2, add_self_loops=False),
    "GCN": lambda: models.graph(add_self_loops=False),
    "LSTM": _of_layers(lambda: nn.LSTM(4, 4, 2, dropout=0.1, bidirectional=True), 3, 2, 4),
    "GRU": _of_layers(lambda: nn.GRU(4, 4), 3, 2, 4),
    "RNN": _of_layers(lambda: nn.RNN(4, 4), 3, 2, 4),
    "cells": _of_layers(lambda: nn.Sequential(nn.GRUCell(4, 4), nn.LSTMCell(4, 4)), 2, 4),
    "encoder": _of_layers(lambda: nn.TransformerEncoderLayer(16, 2, 16), 8, 2, 16),
    "others": _of_layers(_Others, 2, 4, 6, 6),
}


def _backward(loss):
    """torch's engine would ask the driver for a context."""
    grads = {loss.grad_fn: {0: torch.ones_like(loss)}}
    while grads:
        node = max(grads, key=lambda x: -1 if hasattr(x, "variable") else x._sequence_nr())
        given = grads.pop(node)
        if hasattr(node, "variable"):
            node.variable.grad = given[0].sum_to_size(node.variable.shape)
            continue
        run = node if callable(node) else node.apply
        outs = run(*map(given.get, range(len(node._input_metadata))))
        outs = outs if isinstance(outs, tuple) else [outs]
        for (target, at), grad in zip(node.next_functions, outs, strict=False):
            if target is not None and grad is not None:
                wanted = target._input_metadata[at]
                grad = grad.sum_to_size(wanted.shape).to(wanted.dtype)
                held = grads.setdefault(target, {})
                held[at] = held[at] + grad if at in held else grad


class _Lister(TorchDispatchMode):
    """The mode passes on every op that has no values. Copies to the device are left out."""

    def __init__(self):
        super().__init__()
        self.ops = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops[str(op)] += op.namespace != "prim" and op is not torch.ops.aten._to_copy.default
        return op(*args, **kwargs)


def _ops_of(builder, device, scope):
    with FakeTensorMode(shape_env=ShapeEnv()), _Lister() as lister, scope():
        with torch.device(device):
            model, loss = builder()
        out = loss()
        with torch.no_grad():
            _backward(out)
        assert any(x.grad is not None and x.grad.device.type == device for x in model.parameters())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for make in models.OPTIMISERS.values():
            make(model.parameters()).step()
    return lister.ops


def _only_on_a_gpu(name, scope):
    return sorted(_ops_of(MODELS[name], "cuda", scope) - _ops_of(MODELS[name], "cpu", scope))


def print_differences():
    """Print the ops that each model runs more often on a GPU in the mode, and one control."""
    if not torch.backends.cuda.is_built():
        folders = [f"-I{path}" for path in cpp_extension.include_paths()]
        folders += [f"-L{path}" for path in cpp_extension.library_paths()]
        build(_GUARD, f"-std=c++20 -shared -fPIC {' '.join(folders)} -Wl,--no-as-needed -lc10")
        # With no CUDA kernel at all, it would be taken apart. This one never runs.
        torch.library.impl("aten::silu_backward", "CUDA", lambda grad, x: None)
    warnings.simplefilter("ignore")
    found = {name: _only_on_a_gpu(name, rt.reproducible) for name in MODELS}
    print(json.dumps([found, _only_on_a_gpu("encoder", contextlib.nullcontext)]))
