"""The gradient of a weighted average: a fixed recipe in float64."""

import torch
from torch import Tensor

from reprosum._jobs.kinds import Reduce
from reprosum._libraries.torch.compat import Context
from reprosum._libraries.torch.matmul import matmul
from reprosum._libraries.torch.reductions import for_input, reduce, spread


class _WithValue(torch.autograd.Function):
    """Gives a value the gradient of a stand-in."""

    @staticmethod
    def forward(ctx: Context, stand_in: Tensor, value: Tensor) -> Tensor:
        ctx.dtype = stand_in.dtype
        return value.clone()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        return spread(for_input(grad, ctx.dtype), None, (), ctx.dtype, grad.shape), None


def with_gradient(value: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """Attach the gradient to an average's value. x and the weights are (output, term)."""
    double = torch.complex128 if x.is_complex() else torch.float64
    x, weights = x.to(double), weights.double()
    above = matmul(x[:, None], weights[..., None], None, double, 0).view(-1)
    below = reduce(weights, None, (1,), torch.float64, Reduce.SUM, 0)
    parts = [part / below for part in ((above.real, above.imag) if x.is_complex() else (above,))]
    stand_in = torch.complex(*parts) if x.is_complex() else parts[0]
    out: Tensor = _WithValue.apply(stand_in, value)
    return out
