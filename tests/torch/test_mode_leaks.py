"""Results that once followed an order, a size, a device or what was installed."""

import contextlib
import itertools
import math
import sys
from fractions import Fraction

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode

import reprosum as rs
import reprosum.torch as rt
from reprosum.torch._host.dispatch_keys import has_kernel, overloads
from tests.helpers import assert_same_bits, run_python

TERMS = 1e8, 1.0, -1e8
pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:torch.chain_matmul")


def randn(*shape, seed=0, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), **options)


@pytest.mark.parametrize(
    "chain",
    [
        lambda *factors: torch.einsum("zi,ij,jk->zk", *factors),
        lambda *factors: torch.linalg.multi_dot(factors),
        torch.chain_matmul,
    ],
)
def test_a_chain_of_products_goes_from_left_to_right(chain):
    assert torch.backends.opt_einsum.is_available()
    x, a, b = randn(64, 16), randn(16, 16, seed=1), randn(16, 16, seed=2)
    assert not torch.equal(chain(x, a, b), x @ a @ b)
    with rt.reproducible():
        results = chain(x, a, b)[:1], chain(x[:1], a, b)
    for result in results:
        assert_same_bits(result, rs.matmul(rs.matmul(x[:1], a), b))


def in_one_cell(terms):
    return torch.sparse_coo_tensor([[0] * len(terms)], terms, (2,), check_invariants=True)


@pytest.mark.parametrize(
    "call",
    [
        torch.abs,
        torch.relu,
        torch.sign,
        torch.ceil,
        torch.nan_to_num,
        lambda x: x // 1,
        lambda x: x[0].expand(2),
        lambda x: x.unbind()[0].expand(2),
        lambda x: torch.ones(2).mul_(x),
        lambda x: (torch.ones(1, 2) * x).to_dense()[0],
        lambda x: torch.sparse_csr_tensor([0, 3], [0] * 3, x._values(), (1, 2)).to_dense()[0],
    ],
)
def test_an_op_that_adds_duplicates_inside(call):
    def results():
        orders = itertools.permutations(TERMS)
        return {call(in_one_cell(list(order))).to_dense()[0].item() for order in orders}

    assert results() == {0, 1}
    with rt.reproducible():
        assert results() == {1}


def test_a_lone_minus_zero_keeps_its_sign_and_duplicates_have_one_fingerprint():
    with rt.reproducible():
        assert in_one_cell([-0.0]).signbit().to_dense().tolist() == [True, False]
    hashes = {rt.fingerprint(in_one_cell(list(x))) for x in itertools.permutations(TERMS)}
    assert hashes == {rt.fingerprint(torch.tensor([1.0, 0]))}


def gradient_of_prod(x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(x.prod(), x)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("special", [None, 0.0, math.inf, "tie"])
def test_the_gradient_of_prod_in_any_order(dtype, special):
    x = randn(11).to(dtype)
    if special is not None:
        x[[3, 7] if special == "tie" else [3]] = -x[0] if special == "tie" else special
    orders = [torch.randperm(11, generator=torch.Generator().manual_seed(n)) for n in range(12)]

    def results():
        return {rt.fingerprint(gradient_of_prod(x[order])[order.argsort()]) for order in orders}

    assert special is not None or len(results()) > 1
    with rt.reproducible():
        assert len(results()) == 1


def test_the_gradient_of_prod_is_the_product_of_the_others():
    """Sorted, these factors would underflow a float64 on the way."""
    x = torch.cat([randn(12).abs() * 1e-30, 1e30 / randn(12).abs(), randn(4, seed=1)])
    factors = [Fraction(value) for value in x.tolist()]
    wanted = torch.tensor([float(math.prod(factors) / factor) for factor in factors])
    with rt.reproducible():
        assert_same_bits(gradient_of_prod(x), wanted)
        assert x.prod() == torch.tensor(float(math.prod(factors)))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_prod_under_every_kind_of_differentiation():
    x = torch.tensor([[2, 0, 2, -3], [0.5, 0, 0, 4], [1, 2, 3, 4]], dtype=torch.float64)

    def results():
        hessian = torch.func.hessian(lambda y: y.prod(1, keepdim=True).sum())(x)
        return hessian, torch.func.vmap(torch.func.grad(torch.prod))(x)

    wanted = results()
    with rt.reproducible():
        torch.testing.assert_close(results(), wanted)
        assert torch.autograd.gradgradcheck(lambda y: y.prod(0), x.clone().requires_grad_())


def test_cdist_of_order_zero_has_a_gradient_of_zeros():
    x, y = (randn(2, 3, seed=seed).round().requires_grad_() for seed in range(2))
    wanted = torch.cdist(x, y, 0)
    with rt.reproducible():
        got = torch.cdist(x, y, 0)
        got.sum().backward()
    assert_same_bits(got, wanted)
    for grad in x.grad, y.grad:
        assert_same_bits(grad, torch.zeros(2, 3))


@pytest.fixture
def foreach_by_default(monkeypatch):
    """Make torch choose for the CPU as it does for CUDA."""
    for module in torch.optim.Optimizer.__module__, "torch.optim.swa_utils":
        owner = sys.modules[module]
        monkeypatch.setattr(owner, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])


def optimised(kind, **options):
    weight = nn.Parameter(randn(40, 30))
    optimiser = getattr(torch.optim, kind)([weight], **options)
    for step in range(8):
        weight.grad = randn(40, 30, seed=step)
        optimiser.step()
    return rt.fingerprint(weight)


@pytest.mark.parametrize("kind", ["NAdam", "RAdam", "Adagrad", "ASGD", "Adafactor", "AdamW"])
@pytest.mark.usefixtures("foreach_by_default")
def test_an_optimisers_default_is_the_loop_on_every_device(kind):
    with rt.reproducible():
        assert optimised(kind) == optimised(kind, foreach=False)
        if kind in ("NAdam", "RAdam", "Adagrad"):
            assert optimised(kind) != optimised(kind, foreach=True)
    assert kind != "NAdam" or optimised(kind) == optimised(kind, foreach=True)


def test_weight_averaging_is_the_cpus_on_every_device(request):
    def averaged():
        layer = nn.Linear(50, 50, bias=False)
        average = torch.optim.swa_utils.AveragedModel(layer)
        for step in range(4):
            layer.weight.data = randn(50, 50, seed=step)
            average.update_parameters(layer)
        return rt.fingerprint(average)

    plain, ours = averaged(), rt.reproducible()(averaged)()
    request.getfixturevalue("foreach_by_default")
    assert averaged() != plain and rt.reproducible()(averaged)() == ours


AUTOCAST_CALLS = [
    *(torch.exp, torch.sum, torch.rsqrt, torch.prod, functional.softplus, lambda x: x**2),
    lambda x: x.softmax(0),
    lambda x: x.cumsum(0),
    lambda x: x.norm(),
    lambda x: functional.layer_norm(x, [4]),
    lambda x: functional.rms_norm(x, [4]),
    lambda x: functional.pad(x, (1, 1), "reflect"),
    lambda x: functional.avg_pool3d(x.unsqueeze(0), 1),
    lambda x: functional.interpolate(x, 6),
    lambda x: functional.conv1d(x.float(), x.float().narrow(2, 0, 3), padding="same"),
    lambda x: functional.linear(x.float(), x.flatten(0, 1)),
    lambda x: functional.binary_cross_entropy(x, x),
    lambda x: functional.cross_entropy(x, x),
    lambda x: torch.dot(x.float().flatten(), x.float().flatten()),
    lambda x: torch.einsum("ijk,ijk->ijk", x.float(), x.float()),
    lambda x: x.index_copy(0, x.new_zeros(4, dtype=torch.int64), x.float()),
    lambda x: torch.cat([x, x.float()]),
]


def autocast_dtypes(device):
    with FakeTensorMode(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
        x, found = torch.empty(4, 4, 4, dtype=torch.bfloat16, device=device), []
        for call in AUTOCAST_CALLS:
            try:
                with torch.autocast(device, torch.bfloat16):
                    found.append(call(x).dtype)
            except RuntimeError:
                found.append("raises")
        return found


def test_autocast_follows_the_cpus_lists_on_cuda():
    wanted = autocast_dtypes("cpu")
    assert sum(a != b for a, b in zip(autocast_dtypes("cuda"), wanted, strict=True)) > 10
    with rt.reproducible():
        assert autocast_dtypes("cuda") == autocast_dtypes("cpu") == wanted


def test_the_ops_on_both_autocast_lists_are_those_known_to_be_cast_alike():
    """A new name here needs comparing by hand: torch does not tell an op's policy."""
    names = {
        x[6:].partition(".")[0] for x in torch._C._dispatch_get_all_op_names() if x[:6] == "aten::"
    }
    both = {
        name
        for name in names
        if hasattr(torch.ops.aten, name)
        for op in overloads(name)
        if has_kernel(op, "AutocastCPU") and has_kernel(op, "AutocastCUDA")
    }
    narrow = """_convolution addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_tbc conv_transpose1d
        conv_transpose2d conv_transpose3d linalg_vecdot linear matmul mm prelu
        scaled_dot_product_attention"""
    wide = """binary_cross_entropy binary_cross_entropy_with_logits cdist grid_sampler kl_div
        nll_loss2d prod"""
    both.discard("linalg_matrix_sqrth")  # which the mode refuses
    assert {name for name in both if not name.endswith("_loss")} == {*narrow.split(), *wide.split()}


def test_cudas_fused_widening_softmax_has_the_cpus_gradient():
    out, grad = randn(4000, 50).softmax(1), randn(4000, 50, seed=1)
    with rt.reproducible():
        for op in torch._softmax_backward_data, torch._log_softmax_backward_data:
            assert_same_bits(op(grad, out, 1, torch.float16), op(grad, out, 1, out.dtype).half())


def test_cuda_under_torchs_deterministic_mode():
    def ops(device):
        with FakeTensorMode(), rt.reproducible() as mode:
            functional.interpolate(torch.empty(1, 1, 4, 4, device=device), 7, mode="bilinear")
            functional.pad(torch.empty(1, 1, 4, 4, device=device), [1] * 4, "replicate")
            functional.max_pool3d(torch.empty(1, 4, 4, 4, device=device), 2, return_indices=True)
        return mode.report()

    torch.use_deterministic_algorithms(True)
    try:
        assert ops("cuda")["replaced"] == ops("cpu")["replaced"] == {"aten.upsample_bilinear2d": 1}
        assert {"aten.replication_pad2d", "aten.max_pool3d_with_indices"} < set(ops("cuda")["safe"])
    finally:
        torch.use_deterministic_algorithms(False)


def test_torchscripts_fuser():
    code = """
import torch, reprosum.torch as rt
from tests.scripted import Layer, fusible
torch._C._jit_override_can_fuse_on_cpu(True)
torch._C._jit_set_te_must_use_llvm_cpu(False)
x = torch.linspace(-3, 3, 1000)
def hashes(function):
    return {rt.fingerprint(function(x)) for _ in range(4)}
def is_fused():
    return "TensorExprGroup" in str(torch.jit.last_executed_optimized_graph())
wanted = rt.reproducible()(hashes)(fusible)
for scripted in torch.jit.script(fusible), torch.jit.script(Layer()), torch.jit.trace(fusible, x):
    for _ in range(2):
        print(rt.reproducible()(hashes)(scripted) == wanted, end=" ")
        print(hashes(scripted).isdisjoint(wanted) and is_fused(), end=" ")
"""
    assert run_python(code).split() == ["True"] * 12


def test_code_that_was_compiled_earlier_or_as_one_graph_runs_eagerly():
    runs = []

    def backend(graph, _):
        return lambda *given: (runs.append(1), graph(*given))[1]

    function, x = (
        torch.compile(lambda y: y.sum(), backend=backend, fullgraph=True),
        torch.tensor(TERMS),
    )
    assert function(x) == 0
    with rt.reproducible():
        assert function(x) == 1 and len(runs) == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_higher_order_op_is_refused_by_name():
    x = randn(1, 1, 4, 16)
    with (
        rt.reproducible(),
        pytest.raises(NotImplementedError, match=r"^higher_order\.flex_attention"),
    ):
        flex_attention(x, x, x)
    with rt.reproducible(allow=["higher_order.flex_attention"]):
        got = flex_attention(x, x, x)
    torch.testing.assert_close(got, functional.scaled_dot_product_attention(x, x, x))


@pytest.mark.parametrize("is_outside", [False, True])
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_flops_are_counted_and_counting_changes_no_bit(is_outside, grad_mode):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.SiLU(), nn.Upsample(7, mode="bilinear")),
        nn.Linear(7, 5),
    )
    x = randn(2, 2, 6, 6)

    def run(*blocks):
        with contextlib.ExitStack() as stack:
            for block in *blocks, grad_mode():
                stack.enter_context(block)
            out = model(x)
            if out.requires_grad:
                model.zero_grad()
                out.square().sum().backward()
            return rt.fingerprint([out, [each.grad for each in model.parameters()]])

    theirs, ours = FlopCounterMode(display=False), FlopCounterMode(display=False)
    run(theirs)
    blocks = (ours, rt.reproducible()) if is_outside else (rt.reproducible(), ours)
    assert run(*blocks) == run(rt.reproducible())
    assert ours.get_total_flops() == theirs.get_total_flops() > 0
