"""The checks of factorisations, transforms, special functions, rarer draws and sparse recipes."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fft, linalg, special

aten = torch.ops.aten


def _promoted(x: Tensor) -> Tensor:
    """Convert 16-bit floats to float32, since most of these ops have no 16-bit form."""
    return x.float() if x.itemsize < 4 else x


def _tall(x: Tensor) -> Tensor:
    """Return a random matrix that is wider than one panel."""
    return torch.randn(69, 67, dtype=_promoted(x).dtype, device=x.device)


def _elimination(x: Tensor, _: Tensor) -> Sequence[object]:
    a, small = _tall(x)[:67], _promoted(x)[0, :2, :, :5]
    factors = linalg.lu_factor(small)
    solved = linalg.lu_solve(*factors, small.mT), linalg.solve(a, a[0]), linalg.inv(small)
    return solved, linalg.lu(a), torch.lu_unpack(*factors), small.det(), small.slogdet()


def _triangles(x: Tensor, _: Tensor) -> Sequence[object]:
    a = _tall(x)
    lower, small = linalg.cholesky(a.T @ a), linalg.cholesky(a[:, :4].T @ a[:, :4])
    solved = linalg.solve_triangular(lower, a.T[:, :2], upper=False), a[:4].cholesky_solve(small)
    return lower, solved, small.cholesky_inverse(), aten.triangular_solve(a[:4], small, False)


def _reflections(x: Tensor, _: Tensor) -> Sequence[object]:
    packed = torch.geqrf(small := _promoted(x)[0, 0].T)
    return linalg.qr(_tall(x)), linalg.householder_product(*packed), torch.ormqr(*packed, small)


def _spectra(x: Tensor, y: Tensor) -> Sequence[object]:
    a, b = _promoted(x)[0, :2], _promoted(y)[0, :2]
    solved = linalg.pinv(a), linalg.lstsq(a, b).solution
    return linalg.svd(a), linalg.eigh(a[..., :5]), solved, linalg.matrix_exp(a[..., :5])


def _transforms(x: Tensor, _: Tensor) -> Sequence[object]:
    z = fft.rfftn(_promoted(x)[0])
    return z, fft.irfft(z, 7), fft.fft(z[0], 67), fft.ifft(z[0], 400, norm="ortho")


def _of_complexes(x: Tensor, y: Tensor) -> Sequence[object]:
    z = torch.complex(_promoted(x)[0], _promoted(y)[0])
    return z.exp(), z.log(), z.sqrt(), z.angle(), z.reciprocal(), z / z.flip(0), z**z, z**-2


def _tables(x: Tensor, _: Tensor) -> Sequence[object]:
    options: Any = {"dtype": x.dtype, "device": x.device}
    names = "hann", "hamming", "blackman", "bartlett", "kaiser"
    windows = [getattr(torch, f"{name}_window")(50, **options) for name in names]
    return windows, torch.logspace(-3, 2, 50, **options)


def _histograms(x: Tensor, y: Tensor) -> Sequence[object]:
    points, weights = _promoted(x).view(-1, 2), _promoted(y).view(-1, 2)[:, 0].abs()
    counts, edges = torch.histogramdd(points, [3, 4], weight=weights, density=True)
    return counts, torch.histogramdd(points, edges).hist, points.histogram(9)


def _draws(x: Tensor, y: Tensor) -> Sequence[object]:
    sizes, aside = x[0, 0].abs() * 9 + 0.1, y[0, 0].sigmoid()
    gammas, shares = torch.ops.aten._standard_gamma(sizes), torch.ops.aten._sample_dirichlet(sizes)
    totals = sizes.sum(1, keepdim=True).expand_as(sizes)
    slopes = (
        torch.ops.aten._standard_gamma_grad(sizes, gammas),
        torch.ops.aten._dirichlet_grad(shares, sizes, totals),
    )
    counts = torch.poisson(sizes), torch.binomial(sizes.round(), aside)
    return gammas, shares, slopes, counts, x.clone().cauchy_(), x.clone().geometric_(0.1)


def _quantised(x: Tensor, y: Tensor) -> Sequence[object]:
    x, scales, zeros = x.float(), y[:, 0, 0, 0].float().abs(), x.new_ones(4, dtype=torch.int32)
    one, observed = (scales[:1], zeros[:1].float()), [scales[:0].clone() for _ in range(3)]
    switches, state = (zeros[:1].long(),) * 2, (*observed, zeros[:0].clone())
    return [
        torch.fake_quantize_per_tensor_affine(x, 0.3, 1, -8, 7),
        torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[0], -8, 7),
        torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -8, 7),
        aten.fused_moving_avg_obs_fake_quant(x, *switches, *state, 0.1, -8, 7, 0, True),
        aten._fake_quantize_learnable_per_tensor_affine(x, *one, -8, 7),
        aten._fake_quantize_learnable_per_tensor_affine_backward(x, x, *one, -8, 7),
        aten._fake_quantize_learnable_per_channel_affine(x, scales, scales, 0, -8, 7),
        aten._fake_quantize_learnable_per_channel_affine_backward(x, x, scales, scales, 0, -8, 7),
    ]


def _sparse(x: Tensor, y: Tensor) -> Sequence[object]:
    a, found = x[0, 0].relu().to_sparse(), []
    for name in "_sparse_softmax", "_sparse_log_softmax":
        out = getattr(aten, name).default(a, 1, False)
        found += [out, getattr(aten, f"{name}_backward_data")(a, out, 1, a)]
    with warnings.catch_warnings(action="ignore"):  # of CSR's beta state
        return found, torch.sparse.mm(a.to_sparse_csr(), y[0, 0].T, "max")


def _gammas(x: Tensor, y: Tensor) -> Sequence[object]:
    x, y = x[0] * 4, y[0].abs()
    derivatives = x.digamma(), x.polygamma(1), x.clone().polygamma_(2)
    return x.lgamma(), derivatives, (y + 1).mvlgamma(3), special.zeta(y + 1, x.abs())


def _rarer(x: Tensor, y: Tensor) -> Sequence[object]:
    alone = x.sinc(), x.asinh(), x.abs().acosh(), special.entr(x), x.round(decimals=1)
    pairs = x.hypot(y), x.ldexp(y), x.logaddexp2(y), special.xlog1py(x, y.abs())
    return alone, pairs, torch.pdist(x[0, 0])


CHECKS: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "elimination": _elimination,
    "triangles": _triangles,
    "reflections": _reflections,
    "spectra": _spectra,
    "transforms": _transforms,
    "complex functions": _of_complexes,
    "windows": _tables,
    "histograms": _histograms,
    "distributions": _draws,
    "quantisation": _quantised,
    "sparse functions": _sparse,
    "gamma functions": _gammas,
    "rarer functions": _rarer,
}
