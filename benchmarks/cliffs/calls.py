"""A call of every op that the mode replaces. Each parameter's name says what it is given."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, linalg
from torch.nn import functional as nn

aten = torch.ops.aten


def _makers(size: int) -> dict[str, Callable[[], Any]]:
    """Each tensor but `row` and `index` has about that many elements."""
    side, pixels, voxels = round(size**0.5), round((size / 64) ** 0.5), round((size / 8) ** (1 / 3))
    return {
        "x": partial(torch.randn, side, side),
        "unit": lambda: torch.rand(side, side) * 0.8 + 0.1,
        "near_one": lambda: torch.rand(side, side) * 0.02 + 0.99,
        "line": partial(torch.randn, size),
        "row": partial(torch.randn, side),
        "stack": partial(torch.randn, 4, side // 2, side // 2),
        "points": partial(torch.randn, size // 64, 64),
        "signal": partial(torch.randn, 4, 16, size // 64),
        "image": partial(torch.randn, 4, 16, pixels, pixels),
        "volume": partial(torch.randn, 2, 4, voxels, voxels, voxels),
        "filters": partial(torch.randn, 16, 16, 3, 3),
        "index": partial(torch.randint, side, (side,)),
        "indices": partial(torch.randint, side, (side, side)),
        "sparse": partial(_sparse, side, size // 8),
        "csr": lambda: _sparse(side, size // 8).coalesce().to_sparse_csr(),
        "matrix": partial(_positive, side // 2),
        "z": partial(torch.randn, side, side, dtype=torch.complex64),
    }


def _sparse(side: int, entries: int) -> Tensor:
    parts = torch.randint(side, (2, entries)), torch.randn(entries)
    return torch.sparse_coo_tensor(*parts, (side, side), check_invariants=False)


def _positive(side: int) -> Tensor:
    a = torch.randn(side, side)
    return a @ a.T / side + torch.eye(side)


def operands(function: Callable[..., Any], size: int) -> list[Tensor]:
    """A digit after a name asks for another of its kind."""
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.default is each.empty]
    torch.manual_seed(0)
    return [_makers(size)[name.rstrip("23")]() for name in names]


def _each(module: Any, names: str, form: Callable[[Any], Any], label: str = "") -> dict[str, Any]:
    return {name + label: form(getattr(module, name)) for name in names.split()}


def _spatial(name: str, form: Callable[[Any, int], Any], axes: str = "123") -> dict[str, Any]:
    """form(x, number of axes) is called on signals, images and volumes."""
    calls = (
        lambda signal: form(signal, 1),
        lambda image: form(image, 2),
        lambda volume: form(volume, 3),
    )
    return {f"{name} {n}d": calls[int(n) - 1] for n in axes}


def _pool(name: str, *sizes: int) -> dict[str, Any]:
    return _spatial(name, lambda x, n: getattr(nn, f"{name}{n}d")(x, *sizes), "23")


def _unpool(x: Tensor, n: int) -> Tensor:
    pooled = getattr(nn, f"max_pool{n}d")(x, 3, 2, return_indices=True)
    return getattr(nn, f"max_unpool{n}d")(*pooled, 3, 2, output_size=x.shape)


def _resize(mode: str, axes: str, **options: Any) -> dict[str, Any]:
    name = " ".join(["interpolate", mode, *options])
    return _spatial(name, lambda x, _: nn.interpolate(x, None, 1.5, mode, **options), axes)


def _sample(x: Tensor, n: int) -> Tensor:
    transform = (torch.eye(n, n + 1) * 0.9 + 0.05).expand(len(x), -1, -1)
    return nn.grid_sample(x, nn.affine_grid(transform, x.shape, False), align_corners=False)


def _recurrent(name: str, gates: int, is_cell: bool) -> Any:
    def call(points: Tensor, points2: Tensor) -> Any:
        weight, function = points2[: 64 * gates] / 8, getattr(torch, name)
        x = points if is_cell else points[: len(points) // 16 * 16].view(16, -1, 64)
        state = [x if is_cell else x[:1]] * 2
        hidden = state if name.startswith("lstm") else state[0]
        if is_cell:
            return function(x, hidden, weight, weight)
        return function(x, hidden, (weight, weight), False, 1, 0.0, True, False, False)

    return call


def _ctc(x: Tensor, indices: Tensor) -> Tensor:
    scores, lengths = x[:, :128].reshape(len(x), 4, 32).log_softmax(2), [len(x) // 4] * 4
    return nn.ctc_loss(scores, indices[:4] % 31 + 1, [len(x)] * 4, lengths)


def _attention(points: Tensor) -> Tensor:
    heads = points[: len(points) // 8 * 8].view(1, 8, -1, 64)
    return nn.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def _bag(mode: str, is_weighted: bool = False) -> Any:
    def call(points: Tensor, indices: Tensor, x: Tensor) -> Tensor:
        scales = x[:, :32] if is_weighted else None
        return nn.embedding_bag(indices[:, :32], points, mode=mode, per_sample_weights=scales)

    return call


def _reductions(reduce: str) -> dict[str, Any]:
    return {
        f"scatter_reduce {reduce}": lambda near_one, indices, near_one2: near_one.scatter_reduce(
            0, indices, near_one2, reduce
        ),
        f"segment_reduce {reduce}": lambda near_one: torch.segment_reduce(
            near_one.view(-1),
            reduce.removeprefix("a"),
            lengths=torch.full(near_one.shape[:1], len(near_one)),
        ),
    }


def _quantised(unit: Tensor, has_channels: bool) -> Any:
    scales, axis = unit[:, 0] if has_channels else unit[0, :1], [0] * has_channels
    kind = "channel" if has_channels else "tensor"
    learnt = getattr(torch, f"_fake_quantize_learnable_per_{kind}_affine")
    fixed = getattr(torch, f"fake_quantize_per_{kind}_affine")
    zeros = torch.zeros_like(scales, dtype=torch.int32)
    return learnt(unit, scales, scales, *axis, -8, 7) + fixed(
        unit, scales.detach(), zeros, *axis, -8, 7
    )


def _observed(x: Tensor) -> Tensor:
    on, state = (
        torch.ones(1, dtype=torch.int64),
        (*(torch.empty(0) for _ in range(3)), torch.empty(0).int()),
    )
    return torch.fused_moving_avg_obs_fake_quant(x, on, on, *state, 0.1, -128, 127, 0, True)


def _solved_by_lu(matrix: Tensor) -> Tensor:
    factors = linalg.lu_factor(matrix)
    return linalg.lu_solve(*factors, torch.lu_unpack(*factors)[2])


def _reflected(matrix: Tensor) -> Tensor:
    packed = matrix.detach().geqrf()
    return torch.ormqr(*packed, linalg.householder_product(*packed))


_WINDOWS = "hann_window hamming_window blackman_window bartlett_window kaiser_window"
_FACTORISATIONS = "cholesky det eigh inv lu matrix_exp pinv qr slogdet svdvals"
_UNARY = """asinh digamma lgamma sinc
    acos asin atan atanh cos cosh deg2rad erf erfc erfinv exp exp2 expm1 log log10 log1p
    log2 logit rad2deg reciprocal rsqrt sigmoid sin sinh sqrt tan tanh"""
_ACTIVATIONS = """celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu
    relu6 silu softplus softshrink dropout"""
_BINARY = """atan2 dist fmax fmin fmod floor_divide hypot ldexp logaddexp logaddexp2 maximum minimum
    pow remainder xlogy"""
_ALONG = """amax amin cumprod cumsum log_softmax logcumsumexp logsumexp mean median nansum prod
    mode nanmedian softmax sort std std_mean sum var var_mean"""
_LOSSES = """binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss
    smooth_l1_loss soft_margin_loss"""
_GATES = {"rnn_relu": 1, "rnn_tanh": 1, "gru": 3, "lstm": 4}

CALLS: dict[str, Callable[..., Any]] = {
    **_each(torch, _UNARY, lambda f: lambda unit: f(unit)),
    **_each(nn, _ACTIVATIONS, lambda f: lambda x: f(x)),
    "threshold": lambda x: nn.threshold(x, 0.1, 2.0),
    **_each(torch, _BINARY, lambda f: lambda unit, unit2: f(unit, unit2)),
    **_each(torch, _ALONG, lambda f: lambda near_one: f(near_one, 1), " of rows"),
    **_each(torch, _ALONG, lambda f: lambda near_one: f(near_one, 0), " of columns"),
    **_each(torch, "max min aminmax trace histc", lambda f: lambda x: f(x.detach())),
    **_each(nn, _LOSSES, lambda f: lambda unit, unit2: f(unit, unit2.detach())),
    **_each(torch, "add sub rsub", lambda f: lambda x, x2: f(x, x2, alpha=0.3), " with alpha"),
    **_each(torch, "addcdiv addcmul lerp addmm", lambda f: lambda x, x2, unit: f(x, x2, unit)),
    **_each(torch, "mm matmul", lambda f: lambda x, x2: f(x, x2)),
    **_each(torch, "dot vdot", lambda f: lambda line, line2: f(line, line2)),
    **_each(
        torch,
        "abs angle exp log reciprocal sgn sqrt",
        lambda f: lambda z: f(z),
        " of complex numbers",
    ),
    **_each(torch, "rand randn", lambda f: lambda x: f(x.shape)),
    **_each(torch, "rand_like randn_like bernoulli", lambda f: lambda unit: f(unit.detach())),
    **_each(
        Tensor,
        "uniform_ normal_ log_normal_ exponential_ bernoulli_ random_ cauchy_",
        lambda f: lambda x: f(x.detach()),
    ),
    **{name: _recurrent(name, n, False) for name, n in _GATES.items()},
    **{f"{name}_cell": _recurrent(f"{name}_cell", n, True) for name, n in _GATES.items()},
    **_pool("avg_pool", 3, 2),
    **_pool("max_pool", 3, 2),
    **_pool("adaptive_avg_pool", 7),
    **_pool("adaptive_max_pool", 7),
    **_spatial("max_unpool", _unpool, "23"),
    **_spatial("reflection pad", lambda x, n: nn.pad(x, (2, 2) * n, "reflect")),
    **_spatial("replication pad", lambda x, n: nn.pad(x, (2, 2) * n, "replicate")),
    **_spatial("grid_sample", _sample, "23"),
    **_resize("nearest", "123"),
    **_resize("nearest-exact", "123"),
    **_resize("linear", "1"),
    **_resize("bilinear", "2"),
    **_resize("bicubic", "2"),
    **_resize("trilinear", "3"),
    **_resize("bilinear", "2", antialias=True),
    **_resize("bicubic", "2", antialias=True),
    **{k: f for reduce in ("sum", "mean", "prod", "amax") for k, f in _reductions(reduce).items()},
    **{f"embedding_bag {mode}": _bag(mode) for mode in ("sum", "mean", "max")},
    "embedding_bag with weights": _bag("sum", True),
    "embedding_bag, no gradient": lambda points, indices: nn.embedding_bag(
        indices[:, :32], points.detach()
    ),
    "embedding": lambda x, index: nn.embedding(index, x),
    "embedding with max_norm": lambda x, index: nn.embedding(index, x.detach() * 1.0, max_norm=1),
    "mul of complex numbers": lambda z, z2: z * z2,
    "div by a number": lambda x: x / 3,
    "square": lambda x: x**2,
    "polar": lambda unit, x: torch.polar(unit, x),
    "glu": lambda points: nn.glu(points),
    "clamp": lambda x: x.clamp(0, 1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(0),
    "to float16": lambda x: x.double().half(),
    "copy to float16": lambda x: x.detach().half().copy_(x.double()),
    "arange": lambda line: torch.arange(0, len(line) / 10, 0.1),
    "linspace": lambda line: torch.linspace(0, 1, len(line)),
    "randint": lambda x: torch.randint(1000, x.shape),
    "randint_like": lambda indices: torch.randint_like(indices, 1000),
    "randperm": lambda line: torch.randperm(len(line)),
    "normal": lambda x, unit: torch.normal(x.detach(), unit.detach()),
    "multinomial": lambda unit: torch.multinomial(unit, 1),
    "multinomial with replacement": lambda unit: torch.multinomial(unit, 8, True),
    "topk": lambda x: x.topk(5),
    "topk among ties": lambda x: x.round().topk(5),
    "kthvalue": lambda x: x.kthvalue(5),
    "vector_norm": lambda x: torch.linalg.vector_norm(x),
    "vector_norm of order 3": lambda x: aten.norm(x, 3, [1]),
    "renorm": lambda x: x.renorm(2, 0, 1),
    "cross": lambda points, points2: torch.linalg.cross(points[:, :3], points2[:, :3]),
    "cdist": lambda x, x2: torch.cdist(x[:, :32], x2[:, :32]),
    "cdist of order 1": lambda x, x2: torch.cdist(x[:, :32], x2[:, :32], 1),
    "linear": lambda x, x2, row: nn.linear(x, x2, row),
    "bilinear": lambda points, x: nn.bilinear(
        points[:, :16], points[:, 16:32], x[:64, :64].reshape(16, 16, 16)
    ),
    "int8 mm": lambda indices: aten._int_mm(indices.char(), indices.char()),
    "mv": lambda x, row: x.mv(row),
    "addmv": lambda row, x, row2: row.addmv(x, row2, beta=0.5),
    "addr": lambda x, row, row2: x.addr(row, row2),
    "addmm with alpha and beta": lambda x, x2, x3: x.addmm(x2, x3, beta=0.3, alpha=0.7),
    "bmm": lambda stack, stack2: stack.bmm(stack2),
    "baddbmm": lambda stack, stack2, stack3: stack.baddbmm(stack2, stack3),
    "addbmm": lambda stack, stack2: stack[0].addbmm(stack, stack2),
    "grouped_mm": lambda points: aten._grouped_mm(
        points.detach(),
        points.detach()[:128].view(2, 64, 64),
        torch.tensor([64, len(points)]).int(),
    ),
    "einsum": lambda x, x2, x3: torch.einsum("ij,jk,kl->il", x, x2, x3),
    "tensordot": lambda x, x2: torch.tensordot(x.T, x2),
    "chain_matmul": lambda x, x2, x3: aten.chain_matmul([x, x2, x3]),
    "multi_dot": lambda x, x2, x3: torch.linalg.multi_dot([x, x2, x3]),
    "attention": _attention,
    "conv2d": lambda image, filters: nn.conv2d(image, filters, padding=1),
    "conv_transpose2d": lambda image, filters: nn.conv_transpose2d(image, filters, stride=2),
    "unfold of images": lambda image: nn.unfold(image, 3),
    "unfold of a line": lambda line: line.unfold(0, 8, 4),
    "batch_norm": lambda image: nn.batch_norm(image, None, None, training=True),
    "batch_norm, legit": lambda image: aten._native_batch_norm_legit(
        image, None, None, True, 0.1, 1e-5
    ),
    "group_norm": lambda image: nn.group_norm(image, 4),
    "layer_norm": lambda x, row: nn.layer_norm(x, row.shape, row),
    "rms_norm": lambda x, row: nn.rms_norm(x, row.shape, row),
    "weight_norm": lambda x, row: torch._weight_norm(x, row[:, None]),
    "cross_entropy": lambda x, index: nn.cross_entropy(x, index),
    "nll_loss of images": lambda image: nn.nll_loss(image, (image[:, 0] > 0).long()),
    "ctc_loss": _ctc,
    "bincount": lambda indices, x: indices.view(-1).bincount(x.detach().view(-1)),
    "scatter": lambda x, indices, x2: x.scatter(0, indices, x2),
    "scatter_add": lambda x, indices, x2: x.scatter_add(0, indices, x2),
    "scatter_add_": lambda x, indices, x2: x.detach().scatter_add_(0, indices, x2.detach()),
    "index_add_": lambda x, index, x2: x.detach().index_add_(0, index, x2.detach()),
    "gather": lambda x, indices: x.gather(0, indices),
    "index_add": lambda x, index, x2: x.index_add(0, index, x2),
    "index_select": lambda x, index: x.index_select(0, index),
    "index_copy": lambda x, index, x2: x.index_copy(0, index, x2),
    "index_reduce": lambda x, index, x2: x.index_reduce(0, index, x2, "mean"),
    "index": lambda x, index: x[index],
    "index_put": lambda x, index, x2: aten._unsafe_index_put(x, [index], x2, True),
    "put": lambda x, indices, x2: x.put(indices, x2, True),
    "coalesce": lambda sparse: sparse.coalesce(),
    "sparse to dense": lambda sparse: sparse.to_dense(),
    "sparse to CSR": lambda sparse: sparse.to_sparse_csr(),
    "sparse to CSC": lambda sparse: sparse.to_sparse_csc(),
    "sparse to a layout": lambda sparse: sparse.to_sparse(layout=torch.sparse_csr),
    "add of a sparse tensor": lambda x, sparse: x + sparse,
    "sparse mm": lambda sparse, x: torch.sparse.mm(sparse, x[:, :64]),
    "sparse mm with a mean": lambda csr, x: torch.sparse.mm(csr, x[:, :64].contiguous(), "mean"),
    **_each(linalg, _FACTORISATIONS, lambda f: lambda matrix: f(matrix)),
    **_each(linalg, "solve lstsq", lambda f: lambda matrix, matrix2: f(matrix, matrix2)),
    **_each(torch, _WINDOWS, lambda f: lambda line: f(len(line))),
    **_each(torch.fft, "fft rfft irfft fft2", lambda f: lambda x: f(x)),
    **_each(torch, "_standard_gamma poisson", lambda f: lambda unit: f(unit * 9)),
    **_each(
        torch.sparse, "sum softmax log_softmax", lambda f: lambda sparse: f(sparse, 1), ", sparse"
    ),
    **_each(
        aten,
        "_sparse_softmax_backward_data _sparse_log_softmax_backward_data",
        lambda f: lambda sparse: f(sparse, sparse, 1, sparse),
    ),
    "solve_triangular": lambda matrix: linalg.solve_triangular(matrix, matrix, upper=True),
    "triangular_solve": lambda matrix: aten.triangular_solve(matrix, matrix),
    "cholesky_solve": lambda matrix: matrix.cholesky_solve(torch.linalg.cholesky(matrix)),
    "cholesky_inverse": lambda matrix: matrix.cholesky_inverse(),
    "lu_solve": _solved_by_lu,
    "geqrf and ormqr": _reflected,
    "acosh": lambda unit: (unit + 1).acosh(),
    "entr": lambda unit: torch.special.entr(unit),
    "xlog1py": lambda x, unit: torch.special.xlog1py(x, unit),
    "zeta": lambda unit: torch.special.zeta(2.5, unit),
    "polygamma": lambda unit: unit.detach().polygamma(1).polygamma_(2),
    "mvlgamma": lambda unit: (unit + 1).mvlgamma(2),
    "round to decimals": lambda x: x.round(decimals=2),
    "logspace": lambda line: torch.logspace(0, 1, len(line)),
    "pdist": lambda x: torch.pdist(x[:, :32]),
    "histogram": lambda x: x.detach().histogram(100),
    "histogramdd": lambda x: torch.histogramdd(
        y := x.detach()[:, :2], torch.histogramdd(y, [9, 9])[1]
    )[0],
    "dirichlet": lambda unit: torch.distributions.Dirichlet(unit).rsample(),
    "binomial": lambda unit: torch.binomial(torch.full_like(unit, 50), unit.detach()),
    "geometric_": lambda x: x.detach().geometric_(0.1),
    "rrelu": lambda x: nn.rrelu(x, training=True),
    "fake quantisation": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7),
    "fake quantisation, learnt": lambda unit: _quantised(unit, False),
    "fake quantisation of channels": lambda unit: _quantised(unit, True),
    "fake quantisation, observed": _observed,
    "sparse times sparse": lambda sparse: torch.sparse.mm(sparse, sparse),
    "sum of CSR": lambda csr: aten._sparse_csr_sum(csr.detach(), [1], True),
    "sparse mm with a maximum": lambda csr, x: torch.sparse.mm(csr, x[:, :64].contiguous(), "max"),
    "sampled_addmm": lambda csr, x: torch.sparse.sampled_addmm(csr, x[:, :64], x[:64]),
}
