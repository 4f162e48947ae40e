"""The checks of reproducible(): every recipe, in float64, float32 and bfloat16.

Gradients are taken only where the derivative is ours, or an op of its own, so that the hashes hold
across torch's releases.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nn

import reprosum.torch as rt
from reprosum._selftest import mathematics
from reprosum._selftest.core import HASH_DIGITS

Check = Callable[[Tensor, Tensor], Any]

_SHAPE = 4, 6, 5, 8
_RELU_CELL = functools.partial(torch.nn.RNNCell, nonlinearity="relu")


def _each(
    library: object, names: str, call: Callable[..., Any] = lambda f, x, y: f(x)
) -> dict[str, Check]:
    return {
        name: lambda x, y, name=name: call(getattr(library, name), x, y)  # type: ignore[misc]
        for name in names.split()
    }


def _labels(x: Tensor, *shape: int) -> Tensor:
    return torch.randint(1, 6, shape, device=x.device)


def _recurrent(kind: Callable[..., torch.nn.Module], x: Tensor, **options: Any) -> Any:
    return kind(8, 3, **options, dtype=x.dtype, device=x.device)(x[0] if options else x[0, 0])


def _sampled(x: Tensor, y: Tensor) -> Tensor:
    with rt.samples([5, 2**40], step=3, seed=1):
        return nn.dropout(x, 0.3) + torch.randn_like(x)


def _sparse_mean(x: Tensor, y: Tensor) -> Any:
    """Average over a CSR matrix's rows. CUDA lacks this op, but inside the mode it has the rule."""
    with warnings.catch_warnings(action="ignore"):  # of CSR's beta state
        return torch.sparse.mm(x[0, 0].detach().relu().to_sparse_csr(), y[0, 0].T, "mean")


def _chains(x: Tensor, y: Tensor) -> list[Tensor]:
    factors = [x[0, 0], y[0, 0].T, y[0, 1, :, :1]]
    return [
        torch.ops.aten.einsum("ij,jk,kl->il", factors, path=[1, 2, 0, 1]),
        torch.linalg.multi_dot(factors),
        torch.ops.aten.chain_matmul(factors),
        torch.tensordot(x.mT, y.mT, 4),
    ]


def _batch_norms(x: Tensor, y: Tensor) -> list[Tensor]:
    mean, variance = x.new_zeros(6), x.new_ones(6)
    trained = nn.batch_norm(x, mean, variance, y[0, :, 0, 0], y[1, :, 0, 0], training=True)
    return [trained, nn.batch_norm(x, mean, variance)]


def _interpolations(x: Tensor, y: Tensor) -> list[Tensor]:
    modes = [(x[0], "linear", False), (x[None], "trilinear", False)]
    modes += [(x, mode, smooths) for mode in ("bilinear", "bicubic") for smooths in (False, True)]
    return [
        nn.interpolate(z, size, mode=mode, antialias=smooths, align_corners=size == 3)
        for z, mode, smooths in modes
        for size in (3, 11)
    ]


def _grid_samples(x: Tensor, y: Tensor) -> list[Tensor]:
    pairs = ("bilinear", "reflection"), ("nearest", "border"), ("bicubic", "zeros")
    flat = [nn.grid_sample(x, y[..., :2], mode, padding, False) for mode, padding in pairs]
    return [*flat, nn.grid_sample(x[:, None], y[:, None, ..., :3], align_corners=True)]


VALUES: dict[str, Check] = {
    **_each(torch, "exp exp2 expm1 sin cos tan atan sinh cosh erf erfc deg2rad rad2deg"),
    **_each(torch, "log log2 log10 log1p sqrt rsqrt", lambda f, x, y: f(x.abs())),
    **_each(torch, "erfinv logit asin acos atanh", lambda f, x, y: f(x.sigmoid())),
    **_each(torch, "logaddexp atan2 xlogy dist cdist", lambda f, x, y: f(x, y.abs())),
    **_each(torch, "logsumexp std std_mean prod cumprod logcumsumexp", lambda f, x, y: f(x, 1)),
    **_each(torch, "addcmul addcdiv", lambda f, x, y: f(x, y, x.flip(0), value=0.1)),
    **_each(torch, "mul div floor_divide fmod remainder", lambda f, x, y: f(x, 0.3)),
    **_each(torch, "rand_like randn_like"),
    **_each(torch, "rand randn", lambda f, x, y: f(3, 50, dtype=x.dtype, device=x.device)),
    **_each(
        Tensor,
        "uniform_ normal_ log_normal_ exponential_ bernoulli_ random_",
        lambda f, x, y: f(x.clone()),
    ),
    "pow": lambda x, y: [x.abs() ** y, 1.5**y, *(x.abs() ** n for n in (2, 3, 0.5, -0.5, -1))],
    "scatter prod": lambda x, y: x.scatter_reduce(1, _labels(x, *_SHAPE), y, "prod"),
    "histc": lambda x, y: x.histc(9),
    "lerp": lambda x, y: [x.lerp(y, 0.1), x.lerp(y, y)],
    "complex": lambda x, y: [(z := torch.polar(x.double(), y.double())) * z.flip(0), z.sgn()],
    "conversion": lambda x, y: [x.double().half(), y.half().copy_(x.double())],
    "ranges": lambda x, y: [
        torch.arange(0.1, 9, 0.7, out=x.new_empty(0)),
        torch.linspace(-1, 0.3, 50, out=x.new_empty(0)),
    ],
    "cross": lambda x, y: torch.linalg.cross(x[..., :3], y[..., :3]),
    "vector_norm": lambda x, y: [torch.linalg.vector_norm(x, order, 1) for order in (1, 3, -0.5)],
    "renorm": lambda x, y: [
        x.renorm(2, 0, 9),
        nn.embedding(_labels(x, 3), x[0, :, 0].clone(), max_norm=1),
    ],
    "affine_grid": lambda x, y: nn.affine_grid(x[:, 0, :2, :3], [4, 1, 5, 7], False),
    "attention": lambda x, y: nn.scaled_dot_product_attention(
        x, y, y, dropout_p=0.1, is_causal=True
    ),
    "rms_norm": lambda x, y: nn.rms_norm(x, [8], y[0, 0, 0]),
    "weight_norm": lambda x, y: torch.ops.aten._weight_norm(x, y[:, :1, :1, :1]),
    "bilinear": lambda x, y: nn.bilinear(x[..., :5], y, x[0], y[0, :, 0, 0]),
    "recurrent": lambda x, y: [
        *(
            _recurrent(kind, x, num_layers=2, dropout=0.2, bidirectional=True)
            for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)
        ),
        _recurrent(torch.nn.RNN, x, nonlinearity="relu"),
        *(
            _recurrent(kind, x)
            for kind in (torch.nn.LSTMCell, torch.nn.GRUCell, torch.nn.RNNCell, _RELU_CELL)
        ),
    ],
    "binary_cross_entropy_with_logits": lambda x, y: nn.binary_cross_entropy_with_logits(
        x, y.sigmoid(), pos_weight=y.abs()
    ),
    "normal": lambda x, y: torch.normal(x, y.abs()),
    "bernoulli": lambda x, y: x.sigmoid().bernoulli(),
    "integers": lambda x, y: [
        _labels(x, 50),
        torch.randint_like(x, -3, 9),
        torch.randperm(50, device=x.device),
    ],
    "multinomial": lambda x, y: [
        x[0, 0].abs().multinomial(4, replaces) for replaces in (False, True)
    ],
    "samples": _sampled,
    "chains": _chains,
    **mathematics.CHECKS,
}
WITH_GRADIENTS: dict[str, Check] = {
    **_each(torch, "sigmoid tanh"),
    **_each(
        nn,
        "gelu silu mish elu celu softplus logsigmoid leaky_relu hardsigmoid hardswish",
    ),
    **_each(nn, "softshrink glu dropout"),
    **_each(nn, "softmax log_softmax", lambda f, x, y: f(x, 1)),
    **_each(
        nn, "mse_loss huber_loss smooth_l1_loss soft_margin_loss", lambda f, x, y: f(x, y.detach())
    ),
    "rrelu": lambda x, y: nn.rrelu(x, training=True),
    "logit with eps": lambda x, y: x.logit(0.1),
    "gelu by tanh": lambda x, y: nn.gelu(x, approximate="tanh"),
    "binary_cross_entropy": lambda x, y: nn.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()),
    "cross_entropy": lambda x, y: [
        nn.cross_entropy(x, _labels(x, 4, 5, 8), y[0, :, 0, 0].detach().abs()),
        nn.cross_entropy(x[0, 0], _labels(x, 5), ignore_index=2),
    ],
    "ctc_loss": lambda x, y: nn.ctc_loss(
        x[0].log_softmax(2),
        _labels(x, 5, 2),
        torch.tensor([6, 5, 6, 4, 3]),
        torch.tensor([2, 1, 2, 0, 2]),
        reduction="sum",
    ),
    "layer_norm": lambda x, y: nn.layer_norm(x, [5, 8], y[0, 0], y[0, 1]),
    "group_norm": lambda x, y: nn.group_norm(x, 2, y[0, :, 0, 0], y[1, :, 0, 0]),
    "batch_norm": _batch_norms,
    "interpolate": _interpolations,
    "grid_sample": _grid_samples,
    "pooling": lambda x, y: [
        *(f(x, 3, 2, 1, count_include_pad=False) for f in (nn.avg_pool2d, nn.avg_pool3d)),
        *(f(x, 3) for f in (nn.adaptive_avg_pool2d, nn.adaptive_avg_pool3d)),
    ],
    "embedding_bag": lambda x, y: nn.embedding_bag(
        _labels(x, 4, 3), x[0, :, 0], scale_grad_by_freq=True
    ),
    "sparse mean": _sparse_mean,
    "prod's gradient": lambda x, y: [x.prod(3), x.round().prod(1), x[0, 0].prod()],
    "segment prod": lambda x, y: torch.segment_reduce(
        x.round(), "prod", lengths=torch.tensor([1, 3], device=x.device)
    ),
}


def _results(name: str, dtype: torch.dtype, device: str) -> Any:
    torch.default_generator.manual_seed(0)
    x, y = (torch.randn(_SHAPE, dtype=dtype, device=device) * 2 for _ in range(2))
    if name in VALUES:
        with torch.no_grad():
            return VALUES[name](x, y)
    outs = WITH_GRADIENTS[name](x.requires_grad_(), y.requires_grad_())
    return [
        (out, torch.autograd.grad(out, (x, y), torch.randn_like(out), materialize_grads=True))
        for out in (outs if isinstance(outs, list) else [outs])
    ]


def hash_of(name: str, device: str) -> str:
    with torch.random.fork_rng([]), rt.reproducible():
        dtypes = torch.float64, torch.float32, torch.bfloat16
        return rt.fingerprint([_results(name, dtype, device) for dtype in dtypes])[:HASH_DIGITS]


def hashes(device: str) -> dict[str, str]:
    return {name: hash_of(name, device) for name in (*VALUES, *WITH_GRADIENTS)}
