"""reproducible() as a whole: what it catches, what it refuses, and what it leaves behind."""

import threading
import warnings

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

import reprosum as rs
import reprosum.torch as rt
from tests.helpers import ROOT, assert_same_bits
from tools import ops_page

TERMS = torch.tensor([1e8, 1.0, -1e8])
ONES = torch.ones(3)
BLOCKS = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


def randn(*shape, seed=0, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), **options)


@pytest.mark.parametrize("block", BLOCKS)
def test_every_spelling(block):
    cells = torch.zeros(3, dtype=torch.int64)
    spellings = [
        lambda: TERMS.sum(),
        lambda: torch.sum(TERMS, 0, out=torch.empty(0, dtype=torch.float32)),
        lambda: TERMS @ ONES,
        lambda: torch.matmul(TERMS[None], ONES, out=torch.empty(1)),
        lambda: torch.einsum("i,i", TERMS, ONES),
        lambda: functional.linear(TERMS[:2], ONES[None, :2], TERMS[2:]),
        lambda: torch.zeros(1).addmv_(TERMS[None], ONES),
        lambda: torch.zeros(1).scatter_add_(0, cells, TERMS),
        lambda: torch.index_add(torch.zeros(1), 0, cells, TERMS, out=torch.empty(1)),
        lambda: torch.zeros(1).index_put_([cells - 1], TERMS, accumulate=True),
        lambda: TERMS.clone().cumsum_(0)[2],
        lambda: torch._foreach_norm([TERMS], 1)[0] / 2e8,
    ]
    assert TERMS.sum() == 0
    with rt.reproducible(), BLOCKS[block]():
        assert [call().item() for call in spellings] == [1] * len(spellings)


def test_arguments_keep_their_meanings():
    with rt.reproducible():
        assert torch.addmm(ONES / 0 * 0, ONES[None], torch.eye(3), beta=0).tolist() == [[1, 1, 1]]
        assert torch.tensor([257.0, -256.0]).sum(dtype=torch.bfloat16) == 0  # cast first
        assert torch.tensor([1.5, 1.5]).sum(dtype=torch.int64) == 2
        target = ONES.clone()
        for error, call in (
            (IndexError, lambda: target.index_put_([torch.tensor([0, 3])], ONES[:2], True)),
            (RuntimeError, lambda: target.scatter_add_(0, torch.tensor([0, 3]), ONES)),
            (RuntimeError, lambda: target @ ONES.double()),
            (RuntimeError, lambda: functional.linear(target, torch.ones(2, 4))),
            (RuntimeError, lambda: target.add_(torch.ones(2, 3), alpha=2)),
            (RuntimeError, lambda: target.long().sqrt_()),
        ):
            with pytest.raises(error):
                call()
    assert target.tolist() == [1, 1, 1]


@pytest.mark.parametrize("block", BLOCKS)
def test_a_composite_takes_one_route_for_any_layout_and_batch(block):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder, attention = nn.TransformerEncoder(layer, 1).eval(), layer.self_attn.eval()
    for bias in attention.in_proj_bias, attention.out_proj.bias:
        nn.init.normal_(bias)
    x, padding = randn(4, 7, 16), torch.arange(7).expand(4, 7) > 4
    calls = [
        layer.linear1,
        # Whatever its BLAS, torch rounds this once or twice, according to the layout.
        lambda y: functional.linear(
            y.bfloat16(), *(p.bfloat16() for p in layer.linear1.parameters())
        ),
        lambda y: attention(y, y, y)[0],
        lambda y: encoder(y, src_key_padding_mask=padding[: len(y)]),
    ]

    def results(call):
        crossed = x.transpose(0, 1).contiguous().transpose(0, 1)
        return {
            rt.fingerprint(y)
            for y in (call(x), call(crossed), torch.cat([call(row[None]) for row in x]))
        }

    assert any(len(results(call)) > 1 for call in calls)
    with rt.reproducible():
        wanted = [results(call) for call in calls]
        with BLOCKS[block]():
            assert [results(call) for call in calls] == wanted
    assert all(len(each) == 1 for each in wanted)


def test_the_gradient_of_a_broadcast_matmul_is_one_sum():
    weight = torch.zeros(1, 1, 1, requires_grad=True)
    with rt.reproducible():
        (TERMS.view(3, 1, 1) @ weight).sum().backward()
    assert weight.grad == 1


def test_autocast():
    x, weight = randn(5, 300), randn(4, 300, seed=1).requires_grad_()
    with torch.autocast("cpu"), rt.reproducible():
        out = functional.linear(x, weight)
        out.sum().backward()
        assert functional.mse_loss(out, out).dtype == torch.float32
    assert_same_bits(out, rs.linear(x.bfloat16(), weight.bfloat16()))
    assert_same_bits(weight.grad[0], rs.sum(x.bfloat16(), 0).float())


def test_fake_cuda_tensors_take_the_cpus_route():
    def trace(device):
        with FakeTensorMode():
            x, w = torch.empty(2, 4, 8, device=device), torch.empty(8, device=device)
            with rt.reproducible() as mode:
                y = functional.linear(functional.dropout(x), x.narrow(0, 0, 1).view(4, 8))
                functional.scaled_dot_product_attention(y, y, y, dropout_p=0.1)
                functional.batch_norm(functional.rms_norm(x, [8], w), None, None, training=True)
                torch.lstm_cell(y.view(-1, 4), [y.view(-1, 4)] * 2, *[y.new_empty(16, 4)] * 2)
        return mode.report()

    assert trace("cuda") == trace("cpu") and "aten.native_dropout" in trace("cpu")["replaced"]


def test_an_unsupported_op_and_nested_blocks():
    with rt.reproducible() as outer:
        with pytest.raises(NotImplementedError, match=r'aten.i0 .*unsupported="warn"'):
            ONES.i0()
        with rt.reproducible("warn") as inner, pytest.warns(match="aten.i0") as caught:
            assert [ONES.i0().sum().item() > len(ONES) for _ in range(2)] == [True, True]
        with pytest.raises(NotImplementedError, match=r"aten\.i0"):
            torch.arange(3).i0()
        assert torch.arange(3).bitwise_not().sum() == -6
    assert len(caught) == 1 and inner.report() == {
        "replaced": {"aten.sum": 2},
        "safe": {"aten._local_scalar_dense": 2},
        "unsupported": {"aten.i0": 2},
    }
    assert outer.report()["unsupported"] == {"aten.i0": 4}
    with pytest.raises(ValueError, match="unsupported must be"):
        rt.reproducible("ignore")


def test_leaving_restores_everything_and_other_threads_are_left_alone():
    def state():
        keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        plain = functional.linear(TERMS, ONES).item(), TERMS.sum().item()
        return repr(keys), torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled(), plain

    before, elsewhere = state(), []
    with pytest.raises(RuntimeError, match="size"), rt.reproducible():
        thread = threading.Thread(target=lambda: elsewhere.append(state()))
        thread.start()
        thread.join()
        assert state() != before
        ONES[:2].dot(ONES)
    assert state() == before == elsewhere[0]


def test_a_backward_pass_outside_the_block_warns():
    x = ONES.clone().requires_grad_()
    with rt.reproducible():
        losses = [x[[0, 0, 1]].sum() * 2 for _ in range(2)]
        losses[0].backward()
    with pytest.warns(match="outside reproducible"):
        losses[1].backward()


def test_compiled_code_runs_eagerly():
    graphs = []

    def record(graph, _):
        graphs.append(graph)
        return graph

    function = torch.compile(lambda x: functional.linear(x.sqrt() * TERMS, ONES), backend=record)
    with rt.reproducible(), warnings.catch_warnings(action="ignore"):
        assert function(ONES) == 1 and not graphs


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_function_transforms():
    with rt.reproducible():
        assert torch.func.grad(lambda w: (w * TERMS).sum())(torch.tensor(0.0)) == 1
        assert torch.func.vmap(torch.matmul)(TERMS.expand(2, 3), ONES.expand(2, 3)).tolist() == [
            1,
            1,
        ]
        assert torch.func.jvp(torch.sum, (ONES,), (TERMS,))[1] == 1


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 4, 3),
        nn.ConvTranspose2d(4, 4, 3, 2),
        nn.BatchNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.LayerNorm(6),
        nn.Upsample(size=9, mode="bilinear"),
        nn.Upsample(size=9),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d(2),
        nn.MaxPool2d(2),
        nn.ReflectionPad2d(1),
        nn.GELU(),
        nn.Softmax(1),
        nn.Dropout(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_channels_last_is_kept_as_torch_keeps_it_and_changes_no_bit(layer):
    def run(layout):
        torch.manual_seed(0)
        x = randn(2, 4, 5, 6).contiguous(memory_format=layout).requires_grad_()
        out = layer(x)
        return out, torch.autograd.grad(out, x, out.detach())[0]

    wanted = run(torch.channels_last)
    with rt.reproducible():
        got = run(torch.channels_last)
        assert rt.fingerprint(got) == rt.fingerprint(run(torch.contiguous_format))
    assert [x.stride() for x in got] == [x.stride() for x in wanted]


def test_the_list_of_ops_is_the_tables():
    assert (ROOT / "docs" / "ops.md").read_text() == ops_page.page()


def test_a_vectorised_jacobian_has_the_bits_of_a_loop():
    lstm, norm = torch.nn.LSTM(4, 4), torch.nn.LayerNorm(4)

    def model(x):
        return (norm(lstm(x)[0]) @ x.T).softmax(1).var(0) + x.sum(1)

    x = torch.randn(5, 4)
    with rt.reproducible():
        found = [torch.autograd.functional.jacobian(model, x, vectorize=v) for v in (False, True)]
    assert_same_bits(*found)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: torch.linalg.eig(torch.eye(2)), "torch.linalg.eigh"),
        (lambda: torch.linalg.inv(torch.eye(2) * 1j), "view_as_real"),
        (lambda: torch.special.bessel_j0(ONES), "constant table"),
        (lambda: torch.special.legendre_polynomial_p(ONES, 2), "recurrence"),
        (lambda: torch.igamma(ONES, ONES), "docs/ops.md"),
    ],
)
def test_a_refusal_advises_and_says_what_the_way_out_costs(call, advice):
    with (
        rt.reproducible(),
        pytest.raises(NotImplementedError, match=f"{advice}.*gives up the guarantee"),
    ):
        call()
