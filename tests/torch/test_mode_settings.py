"""Settings of torch's, and tensors that are not floats, under which a result could differ."""

import itertools
import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import reprosum.torch as rt
from reprosum.torch._mode import overrides
from tests.helpers import run_python
from tests.sweep.runs import OTHER_CPU


def test_a_float64_product_does_not_follow_the_order_of_its_factors():
    x = torch.rand(40, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 0.5
    orders = [x.roll(n)[torch.arange(40) * 7 % 40] for n in range(8)]
    assert len({float(each.prod()) for each in orders}) > 1
    with rt.reproducible():
        assert len({float(each.prod()) for each in orders}) == 1
        for order in itertools.permutations([2.0**900, 2.0**800, 2.0**-900, 2.0**-799]):
            assert torch.tensor(order, dtype=torch.float64).prod() == 2


def test_autograd_takes_no_threads_in_the_mode():
    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda _: seen.append(torch.autograd.is_multithreading_enabled()))
    with rt.reproducible():
        assert not torch.autograd.is_multithreading_enabled()
        with torch.autograd.set_multithreading_enabled(True):
            x.sum().backward()
    x.sum().backward()
    assert seen == [False, True]


def test_data_parallel_is_refused():
    model, x = nn.DataParallel(nn.Linear(2, 2)), torch.ones(2, 2)
    with rt.reproducible(), pytest.raises(NotImplementedError, match="DistributedDataParallel"):
        model(x)
    with rt.reproducible(allow=["nn.DataParallel"]):
        assert model(x).shape == (2, 2)


def least(count):
    return torch.ones(count, dtype=torch.int32).view(torch.float32)


def test_flushing_is_refused_whenever_it_was_turned_on():
    x = least(1)
    with rt.reproducible():
        assert (x + x).view(torch.int32) == 2
        try:
            torch.set_flush_denormal(True)
            with pytest.raises(NotImplementedError, match=r"set_flush_denormal\(False\)"):
                x + x
        finally:
            torch.set_flush_denormal(False)


def test_threads_that_were_started_while_flushing_are_refused():
    code = """
import torch, reprosum.torch as rt
torch.set_num_threads(2), torch.set_flush_denormal(True)
x = torch.ones(1 << 17, dtype=torch.int32).view(torch.float32)
torch.set_flush_denormal(False)
print((x + x).view(torch.int32).unique().tolist())
try:
    with rt.reproducible():
        print((x + x).view(torch.int32).unique().tolist())
except NotImplementedError as error:
    print(error)
"""
    plain, ours = run_python(code).splitlines()
    assert plain == "[0, 2]" and "in threads that torch started" in ours


@pytest.mark.parametrize("entry", overrides._OVERRIDES, ids=lambda x: x[1])
def test_a_function_that_torch_has_renamed_stops_the_mode(entry, monkeypatch):
    owner, name, _ = entry
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        for enter in rt.reproducible().__enter__, rt.enable:
            with pytest.raises(RuntimeError, match=f"lacks .*{name}"):
                enter()
    assert torch.tensor([1e8, 1, -1e8]).sum() == 0
    with rt.reproducible():
        assert torch.tensor([1e8, 1, -1e8]).sum() == 1


def quantised(values, scale=1.0, dtype=torch.quint8):
    with warnings.catch_warnings(action="ignore"):
        return torch.quantize_per_tensor(values, scale, 0, dtype)


@pytest.mark.filterwarnings("ignore")
def test_arithmetic_on_quantised_tensors_is_refused():
    layer = torch.ao.nn.quantized.Linear(8, 1)
    layer.set_weight_bias(quantised(torch.full((1, 8), 127.0), dtype=torch.qint8), None)
    layer.scale, x = 1080.0, quantised(torch.full((1, 1, 2, 8), 255.0))
    calls = [
        layer,
        torch.mean,
        torch.sigmoid,
        lambda x: torch.cat([x, x]),
        lambda x: functional.avg_pool2d(x, 2),
        lambda x: functional.interpolate(x, 3, mode="bilinear"),
        lambda x: torch.ops.quantized.add(x, x, 2.0, 0),
    ]
    with rt.reproducible():
        for call in calls:
            with pytest.raises(NotImplementedError, match="fake quantisation"):
                call(x)
        assert x.transpose(2, 3).clone().int_repr().unique().tolist() == [255]


def test_another_packages_op_is_refused_on_integers_too():
    @torch.library.custom_op("reprosum_tests::third", mutates_args=())
    def third(x: torch.Tensor) -> torch.Tensor:
        return (x / 3).long()

    with rt.reproducible(), pytest.raises(NotImplementedError, match=r"reprosum_tests\.third"):
        third(torch.arange(3))


_ON_INTEGERS = """
import torch, reprosum.torch as rt
from torch.nn.functional import interpolate
x = (torch.arange(3 * 31 * 29) * 7919 % 256).to(torch.uint8).view(1, 3, 31, 29)
def results():
    ways = [(mode, smooths) for mode in ("bilinear", "bicubic") for smooths in (False, True)]
    return rt.fingerprint([interpolate(x, (13, 47), mode=a, antialias=b) for a, b in ways])
print(results(), rt.reproducible()(results)())
"""


def test_resizing_an_image_of_bytes_does_not_follow_the_cpu():
    here, there = (run_python(_ON_INTEGERS, **x).split() for x in ({}, OTHER_CPU))
    assert here[1] == there[1] != here[0]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_an_image_of_bytes_is_resized_as_floats_are_and_then_rounded(mode):
    x = (torch.arange(3 * 9 * 7) * 7919 % 256).to(torch.uint8).view(1, 3, 9, 7)
    with rt.reproducible():
        ours = functional.interpolate(x, (5, 11), mode=mode)
    wanted = functional.interpolate(x.float(), (5, 11), mode=mode).clamp(0, 255)
    assert ours.dtype == torch.uint8 and (ours - wanted).abs().max() <= 0.501


def test_a_product_of_bytes_does_not_saturate():
    a = torch.full((32, 64), -128, dtype=torch.int8)
    with rt.reproducible() as mode:
        assert torch._int_mm(a, a.T).unique().tolist() == [64 * 128 * 128]
    assert "aten._int_mm" in mode.report()["replaced"]


@pytest.mark.parametrize(
    ("dtype", "wanted"),
    [
        (torch.int64, [-(2**63)] * 3 + [5 * 10**9, -300]),
        (torch.int32, [-(2**31)] * 4 + [-300]),
        (torch.uint32, [0, 0, 0, 5 * 10**9 % 2**32, 2**32 - 300]),
        (torch.int8, [0, 0, 0, 0, -44]),
    ],
)
def test_a_float_that_fits_no_integer_converts_alike_in_any_lane(dtype, wanted):
    x = torch.tensor([math.nan, math.inf, -1e30, 5e9, -300.7], dtype=torch.float64).repeat(13)
    with rt.reproducible():
        assert x.to(dtype).tolist() == torch.empty(65, dtype=dtype).copy_(x).tolist() == wanted * 13
