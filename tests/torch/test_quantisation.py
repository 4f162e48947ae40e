"""Fake quantisation has the bits of torch's CPU kernels, and exact sums in its gradients."""

import pytest
import torch
from torch.ao import quantization

import reprosum.torch as rt

pytestmark = pytest.mark.filterwarnings("ignore")

VALUES = torch.randn(40, 3, 5, generator=torch.Generator().manual_seed(0)) * 2
SCALES, ZEROS = torch.tensor([0.1, 0.03, 0.5]), torch.tensor([0, 3, -2], dtype=torch.int32)


def both(run):
    with rt.reproducible():
        ours = run()
    return ours, run()


def values(dtype=torch.float32):
    return VALUES.to(dtype, copy=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
        lambda x: torch.fake_quantize_per_tensor_affine(x, SCALES[1], ZEROS[1], 0, 255),
        lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 1, -8, 7),
        lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS + 0.25, 1, -8, 7),
    ],
)
def test_fixed_grids(call, dtype):
    def run():
        out = call(x := values(dtype).requires_grad_())
        return out, torch.autograd.grad(out, x, x.detach())

    # torch rounds some float64 results to float32.
    torch.testing.assert_close(*both(run), rtol=1e-7 * (dtype == torch.float64), atol=0)


@pytest.mark.parametrize("has_channels", [False, True])
def test_learnt_grids(has_channels):
    def run(order=slice(None)):
        count, x = 3 if has_channels else 1, values()[order]
        given = [y.clone().requires_grad_() for y in (x, SCALES[:count], ZEROS[:count] + 0.25)]
        if has_channels:
            out = torch._fake_quantize_learnable_per_channel_affine(*given, 1, -8, 7, 0.5)
        else:
            out = torch._fake_quantize_learnable_per_tensor_affine(*given, -8, 7, 0.5)
        return out, *torch.autograd.grad(out, given, x.roll(1, 2))

    torch.testing.assert_close(*both(run), rtol=1e-5, atol=1e-4)
    orders = [torch.arange(40).roll(shift) for shift in range(9)]
    assert [len(x) > 1 for x in both(lambda: {rt.fingerprint(run(at)[2:]) for at in orders})] == [
        False,
        True,
    ]


@pytest.mark.parametrize("part", ["activation", "weight"])
@pytest.mark.parametrize(("backend", "version"), [("x86", 0), ("x86", 1), ("qnnpack", 1)])
def test_the_observers_of_quantisation_aware_training(backend, version, part):
    def run():
        layer = getattr(quantization.get_default_qat_qconfig(backend, version), part)()
        given = values() * 1e-6, values(), values().relu() * 3, values() - 1
        return [layer(x) for x in given], layer.state_dict()

    torch.testing.assert_close(*both(run), rtol=1e-6, atol=0)
