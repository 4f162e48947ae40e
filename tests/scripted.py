"""TorchScript needs its source in a file."""

import torch


def fusible(x):
    return (x * 1.1 + 0.3).exp().sigmoid() / 3.0


class Layer(torch.nn.Module):
    def forward(self, x, unused: int = 0):
        return fusible(x)
