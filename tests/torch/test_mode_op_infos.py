"""Replaced ops agree with torch on its own samples: values, gradients, strides and errors."""

import pytest
import torch

import reprosum.torch as rt
from tests import op_infos

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

_COMPLEX = """
    sum mean cumsum trace dot vdot mv mm bmm addmm addmv addr baddbmm addbmm matmul einsum add
    sub rsub mul abs sgn scatter_add index_add index_put put index_copy gather index_select
    repeat_interleave unfold take __getitem__ var std linalg.vector_norm
    exp log sqrt pow angle reciprocal div.no_rounding_mode fft.fft fft.ifft2 fft.irfft
    fft.hfftn stft
"""
_REAL = """
    nansum scatter scatter_reduce.sum scatter_reduce.mean scatter_reduce.prod
    scatter_reduce.amax index_reduce.mean _segment_reduce.lengths _segment_reduce.offsets
    div.floor_rounding rsqrt lerp addcmul addcdiv arange linspace
    maximum minimum fmax clamp amax max.reduction_no_dim topk sort kthvalue median exp2
    expm1 log2 log10 log1p sin cos tan sinh cosh tanh atan atan2 asin acos atanh erf erfc
    erfinv sigmoid logit logaddexp xlogy polar linalg.cross softmax log_softmax logsumexp
    logcumsumexp prod cumprod var_mean std_mean norm dist renorm cdist native_layer_norm
    native_batch_norm grid_sampler_3d _upsample_bilinear2d_aa
    histc histogram histogramdd logspace round.decimals_3 round.decimals_neg_3 mode nanmedian hypot
    sinc asinh acosh logaddexp2 special.entr special.xlog1py special.zeta lgamma digamma
    polygamma.polygamma_n_2 mvlgamma.mvlgamma_p_3 fft.rfft fft.rfftn fft.ihfft2 sparse.mm.reduce
    cholesky_solve cholesky_inverse triangular_solve geqrf ormqr lu_unpack matrix_exp
    logdet
"""
_LINALG = """
    cholesky_ex det slogdet inv lu lu_factor_ex lu_solve solve solve_triangular qr eigvalsh svdvals
    householder_product pinv pinv.hermitian lstsq matrix_rank cond
"""
_LAYERS = """
    linear bilinear embedding embedding_bag conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d unfold interpolate.nearest interpolate.nearest-exact
    interpolate.linear interpolate.bilinear interpolate.trilinear interpolate.bicubic
    interpolate.area grid_sample pad.reflect pad.replicate pad.replicate_negative avg_pool1d
    avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d max_pool2d max_pool3d
    adaptive_max_pool2d adaptive_max_pool3d max_unpool2d nll_loss mse_loss l1_loss cross_entropy
    binary_cross_entropy binary_cross_entropy_with_logits ctc_loss huber_loss smooth_l1_loss
    soft_margin_loss kl_div layer_norm batch_norm group_norm instance_norm rms_norm gelu silu
    mish elu celu selu softplus logsigmoid leaky_relu hardswish hardtanh softshrink glu pdist
"""
NAMES = [*_COMPLEX.split(), *_REAL.split(), *(f"nn.functional.{name}" for name in _LAYERS.split())]
NAMES += [f"linalg.{name}" for name in _LINALG.split()]
# torch leaves these results as views of LAPACK's work space.
_OWN_STRIDES = {"linalg.lstsq", "linalg.solve"}
_SAFE_WITHOUT_DUPLICATES = {"scatter", "index_copy"}
# torch refuses an out= tensor that overlaps the input; we write it afterwards.
_LAXER = {"kthvalue"}


def is_small(sample):
    return not isinstance(sample.input, torch.Tensor) or sample.input.numel() < 20_000


@pytest.mark.parametrize("name", NAMES)
def test_op(name):
    def keep(sample):  # importing PyG replaces torch.index_select by one that refuses 0-d input
        if name == "logit" and sample.args and (sample.args[0] or 0) > 0.5:
            return False  # the limits cross, and which wins differs between releases of torch
        return is_small(sample) and (name != "index_select" or sample.input.ndim > 0)

    replaced = {}
    for dtype in (
        torch.float64,
        torch.float32,
        *([torch.complex128] if name in _COMPLEX.split() else []),
    ):
        most = 20 if dtype == torch.float64 else 4
        replaced |= op_infos.assert_agrees(name, dtype, most, keep, name not in _OWN_STRIDES)[
            "replaced"
        ]
    assert replaced or name in _SAFE_WITHOUT_DUPLICATES
    if name not in _LAXER:
        op_infos.assert_same_errors(name)


def test_attention():
    name = "nn.functional.scaled_dot_product_attention"
    op_infos.assert_agrees(name, torch.float64, keep=lambda x: not x.kwargs.get("dropout_p"))


def test_bincount():
    assert op_infos.assert_agrees("bincount", torch.int64)["replaced"]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_the_gradients_of_sparse_and_grouped_products(layout):
    generator, ends = torch.Generator().manual_seed(0), torch.tensor([4, 4, 12], dtype=torch.int32)
    a, b = (torch.randn(shape, generator=generator) for shape in ((12, 8), (3, 8, 4)))
    for call, left, right in (
        (torch.sparse.mm, a.relu().to_sparse(layout=layout), b[0]),
        (lambda x, y: torch._grouped_mm(x, y, ends), a, b),
    ):
        found = []
        for block in rt.reproducible, torch.enable_grad:
            leaves = [x.detach().requires_grad_() for x in (left, right)]
            with block():
                out = call(*leaves)
                grads = torch.autograd.grad(out, leaves, out.detach())
            found.append([x.to_dense() for x in (out, *grads)])
        torch.testing.assert_close(*found)
