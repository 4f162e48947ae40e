"""Tensors: values, dtypes, gradients of every order, and torch's own checks of an op."""

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode

import reprosum as rs
from tests import oracle
from tests.helpers import array, assert_same_bits, hard, kinds, rngs, tensor

ROWS = torch.tensor([2, 0, 2, 2, 0])
ELEMENTS = torch.tensor([[1, 0], [1, 3], [1, 0], [0, 0]])
OFFSETS = torch.tensor([1, 1, 4])
NAN_MASK = torch.tensor([[0, 1, 0], [0, 1, 1], [0, 1, 0], [1, 1, 0], [0, 1, 0]], dtype=torch.bool)

# Each takes a (4, 3) base and (5, 3) terms.
CALLS = {
    "sum": lambda base, x: rs.sum(x),
    "sum over an axis": lambda base, x: rs.sum(x, 0, keepdim=True),
    "mean": lambda base, x: rs.mean(x, -1),
    "nansum": lambda base, x: rs.nansum(x.masked_fill(NAN_MASK, torch.nan), 0),
    "nanmean": lambda base, x: rs.nanmean(x.masked_fill(NAN_MASK, torch.nan), 1),
    "scatter_add": lambda base, x: rs.scatter_add(base, 0, ELEMENTS, x),
    "scatter_add_": lambda base, x: rs.scatter_add_(base * 1, 0, ELEMENTS, x),
    "index_add": lambda base, x: rs.index_add(base, 0, ROWS, x, alpha=0.3),
    "index_add_": lambda base, x: rs.index_add_(base * 1, 0, [2, 0, 2, 2, 0], x),
    "index_add_ on a view": lambda base, x: rs.index_add_((base * 1)[1:], 0, ROWS, x),
    "scatter": lambda base, x: rs.scatter(x, ROWS[:3], dim=1, dim_size=7, reduce="mean"),
    "scatter of unknown size": lambda base, x: rs.scatter(x, ROWS),
    "segment_csr": lambda base, x: rs.segment_csr(x, OFFSETS, reduce="mean"),
    "dot": lambda base, x: rs.dot(base[:, 0], x[1:, 1]),
    "matmul": lambda base, x: rs.matmul(base.view(2, 1, 2, 3), x[:4].view(2, 2, 3).mT),
    "matmul by a vector": lambda base, x: rs.matmul(base.view(2, 2, 3), x[0]),
    "linear": lambda base, x: rs.linear(base.view(2, 2, 3), x[:, :3], x[:, 0]),
    "cumsum": lambda base, x: rs.cumsum(x, 0),
    "var": lambda base, x: rs.var(x, 0),
    "norm": lambda base, x: rs.norm(x, dim=1, keepdim=True),
}
REAL_CALLS = {
    "dot with fold": lambda base, x: rs.dot(base[0], x[0], fold=3),
    "fold": lambda base, x: rs.sum(rs.scatter_add(base, 0, ELEMENTS, x, fold=3), fold=3),
    "bincount": lambda base, x: rs.bincount(ROWS, x[:, 0], 4) + rs.bincount(ROWS, minlength=4),
    "complex result": lambda base, x: rs.mean(x, 0, dtype=torch.complex128),
}
COMPLEX_CALLS = {
    "real by complex": lambda base, x: rs.linear(base.real, x, x[:, 0].imag),
    "complex alpha": lambda base, x: rs.index_add(base, 0, ROWS, x, alpha=0.3 - 2j),
}
CASES = [
    pytest.param(call, dtype, id=f"{name}, {dtype}")
    for dtype, more in ((torch.float64, REAL_CALLS), (torch.complex128, COMPLEX_CALLS))
    for name, call in (CALLS | more).items()
]


def operands(dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(n, 3, dtype=dtype, generator=generator, requires_grad=True) for n in (4, 5)]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "reprosum":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(("call", "dtype"), CASES)
@pytest.mark.slow
def test_gradcheck(call, dtype):
    assert gradcheck(call, operands(dtype), check_forward_ad=True)
    assert gradgradcheck(call, operands(dtype), check_fwd_over_rev=True)


@pytest.mark.parametrize(("call", "dtype"), CASES)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck itself reads one, for any op
def test_opcheck_of_each_op_that_a_call_and_its_backward_use(call, dtype):
    with Recorder() as recorder:
        out = call(*operands(dtype))
        out.backward(torch.ones_like(out))
    assert len(recorder.calls) >= 2
    for op, args in recorder.calls:
        torch.library.opcheck(op, [fresh(arg) for arg in args])


def fresh(arg):
    if not isinstance(arg, torch.Tensor):
        return arg
    return arg.detach().clone().requires_grad_(arg.is_floating_point() or arg.is_complex())


def assert_compiles_to_the_same_bits(call, dtype, **options):
    torch._dynamo.reset()
    results = []
    for function in call, torch.compile(call, fullgraph=True, **options):
        inputs = operands(dtype)
        out = function(*inputs)
        results.append([out, *grad(out, inputs, torch.ones_like(out), materialize_grads=True)])
    for compiled, eager in zip(*results, strict=True):
        assert_same_bits(compiled, eager)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("call", "dtype"), [case for case in CASES if "float64" in case.id or "alpha" in case.id]
)
@pytest.mark.slow
def test_compile_without_a_graph_break(call, dtype, dynamic):
    assert_compiles_to_the_same_bits(call, dtype, backend="aot_eager", dynamic=dynamic)


def test_compile_with_inductor():
    def model(base, x):
        return rs.mean(rs.index_add_(base * 2, 0, ROWS, x), 1) * rs.sum(
            rs.scatter(x, ROWS, 0, 4), 1
        )

    assert_compiles_to_the_same_bits(model, torch.float32)


def test_numpy_input_inside_compiled_code():
    def call(x):
        return rs.sum(x.T, 0), rs.matmul(x, x.T), rs.scatter(x, [0, 1, 0, 1, 1])

    x = hard(np.random.default_rng(0), "lognormal", (5, 3), "f8")
    torch._dynamo.reset()
    for compiled, eager in zip(torch.compile(call, backend="eager")(x), call(x), strict=True):
        assert_same_bits(compiled, eager)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_function_transforms():
    x = operands(torch.float64)[1].detach()
    ours = torch.func.hessian(lambda x: rs.sum(rs.scatter(x, ROWS, 0, 4) ** 2))(x)
    theirs = torch.func.hessian(lambda x: (x.new_zeros(4, 3).index_add(0, ROWS, x) ** 2).sum())(x)
    assert torch.equal(ours, theirs)
    assert_same_bits(torch.vmap(rs.sum)(x), rs.sum(x, 1))


@pytest.mark.parametrize("dtype", oracle.FLOATS + oracle.COMPLEX, ids=str)
@given(rngs, kinds)
def test_values_and_two_orders_of_gradient_are_exact(dtype, rng, kind):
    src, outer, inner = (hard(rng, kind, shape, dtype) for shape in ((40, 3), (5, 3), (40, 3)))
    index = rng.integers(0, 5, 40)
    counts, zeros = np.bincount(index, minlength=5), np.zeros_like(outer)

    def check(call, value, first, second):
        x, upstream = tensor(src).requires_grad_(), tensor(outer).requires_grad_()
        out = call(x)
        assert_same_bits(out, value)
        (gradient,) = grad(out, x, upstream, create_graph=True)
        assert_same_bits(gradient, oracle.as_array(first, src.shape, dtype))
        assert_same_bits(grad(gradient, upstream, tensor(inner))[0], second)

    picked = list(
        zip(oracle.numbers(outer[index]).flat, np.repeat(counts[index], 3).tolist(), strict=True)
    )
    check(
        lambda x: rs.scatter(x, index, 0, 5, "mean"),
        oracle.scatter(zeros, 0, index, src, mean=True),
        [oracle.total([g], dtype, count) for g, count in picked],
        oracle.scatter(zeros, 0, index, inner, mean=True),
    )
    check(
        lambda x: rs.index_add(tensor(zeros), 0, index, x, alpha=0.1),
        oracle.scatter(zeros, 0, index, src, 0.1),
        [oracle.products([g], [0.1], dtype) for g, _ in picked],
        oracle.scatter(zeros, 0, index, inner, 0.1),
    )
    check(
        lambda x: rs.mean(x.view(8, 5, 3), 0),
        oracle.reduce(src.reshape(8, 5, 3), 0, mean=True),
        [oracle.total([g], dtype, 8) for g in oracle.numbers(outer).flat] * 8,
        oracle.reduce(inner.reshape(8, 5, 3), 0, mean=True),
    )


def test_a_gradient_is_rounded_to_its_dtype_once():
    upstream = torch.tensor(1 + 2.0**-8 + 2.0**-40, dtype=torch.float64)
    assert upstream.bfloat16() == 1  # torch's own cast rounds twice
    x = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    assert grad(rs.sum(x, dtype=torch.float64), x, upstream)[0].tolist() == [1 + 2.0**-7] * 2
    out = rs.scatter(x, [0, 0], dtype=torch.float64)
    assert grad(out, x, upstream[None])[0].tolist() == [1 + 2.0**-7] * 2


def test_torchs_scatter_depends_on_order_and_ours_does_not():
    generator = torch.Generator().manual_seed(0)
    src, index = torch.randn(5000, generator=generator), torch.arange(5000) % 10
    orders = [torch.randperm(5000, generator=generator) for _ in range(5)]
    for function, distinct in (torch.scatter_add, 5), (rs.scatter_add, 1):
        results = {array(function(torch.zeros(10), 0, index[o], src[o])).tobytes() for o in orders}
        assert len(results) == distinct


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int32, torch.float16, torch.float32]
)
def test_dtypes_follow_torch(dtype):
    x = torch.tensor([100, 0, 100, 100, 1]).to(dtype)
    assert_same_bits(rs.sum(x), x.sum())
    assert_same_bits(rs.index_add(x, 0, ROWS, x), x.index_add(0, ROWS, x))
    assert_same_bits(rs.bincount(ROWS, x), torch.bincount(ROWS, x))
    assert rs.mean(x).dtype == (dtype if dtype.is_floating_point else torch.float32)
    assert rs.sum(x[None], ()).shape == ()


def test_in_place_updates_are_seen_by_autograd():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    product = (weight * x).sum()
    rs.index_add_(x, 0, [0], torch.ones(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    for target in weight, weight[:2]:
        with pytest.raises(RuntimeError, match="leaf Variable"):
            rs.index_add_(target, 0, [0], torch.ones(1))
    assert weight.tolist() == [1, 1, 1]
    with torch.no_grad():
        assert rs.index_add_(weight, 0, [0], torch.ones(1)).tolist() == [2, 1, 1]


def test_inference_mode():
    with torch.inference_mode():
        x = rs.index_add_(torch.ones(2), 0, [0], torch.ones(1))
        assert rs.sum(x).is_inference()
    with pytest.raises(RuntimeError, match="inference"):
        rs.index_add_(x, 0, [0], torch.ones(1))
    assert x.tolist() == [2, 1]


def test_meta_tensors():
    x = torch.empty(5, 3, device="meta")
    assert rs.scatter(x, ROWS.tolist(), 0, 9).shape == (9, 3)
    assert rs.mean(x, 0).is_meta


def test_an_operand_can_still_be_resized():
    x = torch.ones(3)
    rs.sum(x)
    assert x.resize_(1000).shape == (1000,)
