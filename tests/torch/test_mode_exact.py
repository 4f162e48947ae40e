"""The mode's exact ops against the oracle, and the ties that it settles."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import reprosum.torch as rt
from reprosum.torch._ops import weighted
from reprosum.torch._ops.nn import convolution
from tests import oracle
from tests.gpu_emulator import emulated_gpu
from tests.helpers import KINDS, array, assert_same_bits, hard, kinds, rngs, tensor

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:invalid value")
few = settings(max_examples=15)
each_dtype = pytest.mark.parametrize(
    "dtype", [oracle.BFLOAT16, np.dtype("f4"), np.dtype("f8")], ids=str
)
finite_kinds = st.sampled_from([kind for kind in KINDS if kind != "specials"])
ROWS = torch.tensor([2, 0, 2, 2, 0, 2])
GRID = ROWS.view(6, 1).expand(6, 4)

# Linear maps of a (6, 4) matrix, with coefficients that every dtype holds.
LINEAR = {
    "sum": lambda x: x.sum(0),
    "cumsum": lambda x: x.cumsum(0),
    "trace": torch.trace,
    "scatter_add": lambda x: x.new_zeros(3, 4).scatter_add(0, GRID, x),
    "scatter_reduce": lambda x: x.new_zeros(3, 4).scatter_reduce(
        0, GRID, x, "sum", include_self=False
    ),
    "index_add": lambda x: x.new_zeros(3, 4).index_add(0, ROWS, x, alpha=-2),
    "index_put": lambda x: x.new_zeros(3, 3).index_put([GRID - 3, GRID.flip(0)], x, True),
    "put": lambda x: x.new_zeros(3).put(GRID, x, True),
    "segment_reduce": lambda x: torch.segment_reduce(x, "sum", lengths=torch.tensor([4, 0, 2])),
    "indexing": lambda x: x[ROWS],
    "gather": lambda x: x.gather(0, GRID),
    "index_select": lambda x: x.index_select(0, ROWS),
    "repeat_interleave": lambda x: x.repeat_interleave(ROWS * 2, 0),
    "unfold": lambda x: x.unfold(0, 4, 1),
    "fold": lambda x: functional.fold(x, (3, 4), (2, 3)),
    "embedding": lambda x: functional.embedding(ROWS, x),
    "embedding_bag": lambda x: functional.embedding_bag(
        ROWS.repeat(4), x, torch.tensor([0, 0, 5]), mode="sum"
    ),
    "weighted bag": lambda x: functional.embedding_bag(
        ROWS[None], x, mode="sum", per_sample_weights=(ROWS[None] - 3).to(x.dtype)
    ),
    "nll_loss": lambda x: functional.nll_loss(x, ROWS, reduction="sum"),
    "sparse": lambda x: (
        torch.sparse_coo_tensor(
            [ROWS.tolist(), [0, 1, 2, 3, 1, 5]], [1, 2, 3, 4, 5, 6], (3, 6), dtype=x.dtype
        )
        @ x
    ),
    "nearest": lambda x: functional.interpolate(x[None, None], (15, 9), mode="nearest-exact"),
    "reflection": lambda x: functional.pad(x[None], (3, 3, 4, -1), "reflect"),
    "replication": lambda x: functional.pad(x[None], (3, 0, 2, 2), "replicate"),
    "avg_pool": lambda x: functional.avg_pool2d(x[None], 4, 1, 1),
    "adaptive_avg_pool": lambda x: functional.adaptive_avg_pool2d(x[None], (3, 3)),
}


@each_dtype
@pytest.mark.parametrize("name", LINEAR)
def test_linear_ops_and_their_gradients(name, dtype, monkeypatch):
    monkeypatch.setattr(weighted, "TILE_TERMS", 40)
    call, rng = LINEAR[name], np.random.default_rng(0)
    columns = [call(basis.view(6, 4)).reshape(-1) for basis in torch.eye(24, dtype=torch.float64)]
    matrix = torch.stack(columns, 1).numpy()
    for kind in "cancelling", "ties", "whole range", "near overflow":
        x, upstream = hard(rng, kind, 24, dtype), hard(rng, kind, len(matrix), dtype)
        x[np.isinf(x)] = upstream[np.isinf(upstream)] = 1  # the matrix's zeros are not terms
        leaf = tensor(x).requires_grad_()
        with rt.reproducible():
            out = call(leaf.view(6, 4)).reshape(-1)
            out.backward(tensor(upstream))
        for got, factor, terms in (out, matrix, x), (leaf.grad, matrix.T, upstream):
            assert (
                array(got).tolist() == oracle.matmul(factor, terms[:, None], dtype)[:, 0].tolist()
            )


@each_dtype
@few
@given(rngs, kinds)
def test_means(dtype, rng, kind):
    x = hard(rng, kind, (6, 4), dtype)
    wanted, given = oracle.reduce(x, 0, mean=True), tensor(x)
    cells = torch.zeros(6, 4, dtype=torch.int64)
    with rt.reproducible():
        for got in (
            given.mean(0),
            given[:1].scatter_reduce(0, cells[1:], given[1:], "mean")[0],
            torch.segment_reduce(given, "mean", offsets=torch.tensor([0, 6]))[0],
            functional.embedding_bag(torch.arange(6)[None], given)[0],
            functional.avg_pool2d(given[None], (6, 1))[0, 0],
        ):
            assert_same_bits(got, wanted)
        assert_same_bits(functional.nll_loss(-given, cells[:, 0]), wanted[0])
        assert_same_bits(given.var(0), oracle.moment(x, 0, dtype, 1))


@pytest.mark.parametrize("first", [-1.0, math.inf])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_an_ignored_target_takes_nothing_from_the_first_class(first, reduction):
    def run():
        x = torch.tensor([[-1.0, -2.0], [-3.0, -4.0]], requires_grad=True)
        target, weight = torch.tensor([1, -100]), torch.tensor([first, 2.0])
        out = functional.nll_loss(x, target, weight, reduction=reduction)
        return out.detach(), torch.autograd.grad(out.sum(), x)[0]

    for got, wanted in zip(rt.reproducible()(run)(), run(), strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.parametrize("dtype", [oracle.BFLOAT16, "f4", "f8"], ids=str)
@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo, torch.sparse_csr], ids=str)
@few
@given(
    rngs,
    st.sampled_from(["normal", "cancelling", "ties", "specials"]),
    st.sampled_from([1, 0.3, -2]),
    st.sampled_from([1, 0.7]),
)
def test_alpha_and_beta_are_inside_the_rounding(dtype, layout, rng, kind, alpha, beta):
    base, a, b = (hard(rng, kind, shape, dtype) for shape in ((3, 4), (3, 5), (5, 4)))
    a[abs(oracle.numbers(a)) < 2.0**-900] = (
        1  # a stored entry, whose product with alpha does not underflow
    )
    a[abs(oracle.numbers(a)) > 2.0**900] = np.inf
    wanted = []
    for i, j in np.ndindex(3, 4):
        parts = [
            oracle.exact_dot(oracle.numbers(x), oracle.numbers(y))
            for x, y in ((a[i], b[:, j]), (base[i, j, None], [1]))
        ]
        specials = [
            p * f for p, f in zip(parts, (alpha, beta), strict=True) if oracle.is_special(p)
        ]
        total = (
            sum(specials)
            if specials
            else parts[0] * oracle.exact_sum([alpha]) + parts[1] * oracle.exact_sum([beta])
        )
        wanted.append(oracle.rounded(total, dtype))
    factor = tensor(a) if layout == torch.strided else tensor(a).to_sparse(layout=layout)
    with rt.reproducible():
        got = torch.addmm(tensor(base), factor, tensor(b), alpha=alpha, beta=beta)
    assert_same_bits(got, oracle.as_array(wanted, (3, 4), dtype))


@each_dtype
@few
@given(rngs, finite_kinds, st.sampled_from([0.1, -3, 2.0**-30]))
def test_add_with_alpha_and_sqrt(dtype, rng, kind, alpha):
    x, y = hard(rng, kind, (2, 50), dtype)
    wanted = oracle.matmul(np.stack([x, y], 1), np.array([[1], [alpha]]), dtype)[:, 0]
    with rt.reproducible():
        assert array(torch.sub(tensor(x), tensor(y), alpha=-alpha)).tolist() == wanted.tolist()
        roots = [
            oracle.rounded(oracle.root(oracle.exact_sum([t])), dtype)
            for t in oracle.numbers(abs(x))
        ]
        assert array(tensor(abs(x)).sqrt()).tolist() == roots


def test_add_with_alpha_does_not_round_twice():
    with rt.reproducible():
        assert torch.add(torch.ones(1), torch.ones(1), alpha=2.0**-24 + 2.0**-76) == 1 + 2.0**-23


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axes", [1, 2, 3])
@settings(max_examples=8)
@given(rngs, st.sampled_from(["cancelling", "ties"]))
def test_convolution(axes, transposed, rng, kind):
    groups, kernel = int(rng.integers(1, 3)), rng.integers(1, 4 if axes < 3 else 3, axes)
    stride = rng.integers(1, 4, axes)
    dilation = rng.integers(1, 3, axes)
    padding = rng.integers(0, 2, axes)
    options = (
        stride.tolist(),
        padding.tolist(),
        dilation.tolist(),
        transposed,
        ((stride - 1) * transposed).tolist(),
        groups,
    )
    sizes = (kernel - 1) * dilation + 3 if not transposed else np.full(axes, 3)
    x, weight = (
        hard(rng, kind, shape, "f4") for shape in ((2, 2, *sizes), (2, 2 // groups, *kernel))
    )
    operands = [tensor(y) for y in (x, weight, hard(rng, kind, 2, "f4"))]
    upstream = tensor(hard(rng, kind, torch.convolution(*operands, *options).shape, "f4"))

    def results(given, grad):
        leaves = [y.clone().requires_grad_() for y in given]
        out = torch.convolution(*leaves, *options)
        return out.detach(), *torch.autograd.grad(out, leaves, grad)

    def digits(y):
        """Cut into integers so small that torch's float64 convolutions of them are exact."""
        whole = np.vectorize(lambda t: int(oracle.exact_sum([t]) * 2**150), "O")(oracle.numbers(y))
        found = {at: (abs(whole) >> at & 2**20 - 1) * np.sign(whole) for at in range(0, 220, 20)}
        return {at: torch.from_numpy(d.astype("f8")) for at, d in found.items() if d.any()}

    xs, weights, biases, grads = map(digits, (*operands, upstream))
    zeros, totals = [y.double() * 0 for y in (*operands, upstream)], [0] * 4

    def add(number, shift, *given):
        totals[number] += (
            results(given[:3], given[3])[number].numpy().astype(int).astype(object) << shift
        )

    for number in range(4):
        add(number, 0, *zeros)
    for (i, a), (j, b) in itertools.product(xs.items(), weights.items()):
        add(0, i + j, a, b, *zeros[2:])
    for i, a in biases.items():
        add(0, i + 150, *zeros[:2], a, zeros[3])
    for i, g in grads.items():
        add(3, i + 150, *zeros[:3], g)
        for j, b in weights.items():
            add(1, i + j, zeros[0], b, zeros[2], g)
        for j, a in xs.items():
            add(2, i + j, a, *zeros[1:3], g)
    with pytest.MonkeyPatch.context() as patch, rt.reproducible():
        patch.setattr(convolution, "TILE_ELEMENTS", 100)
        found = results(operands, upstream)
    for got, total in zip(found, totals, strict=True):
        wanted = [oracle.rounded(oracle.Fraction(t, 2**300), "f4") for t in total.flat]
        assert_same_bits(got, oracle.as_array(wanted, total.shape, "f4"))


def test_max_pooling_adds_its_gradients_exactly():
    x = torch.tensor([[0.0, 0, 1, 0, 0]], requires_grad=True)
    with rt.reproducible():
        functional.max_pool1d(x, 3, 1).backward(torch.tensor([[1e8, 1, -1e8]]))
    assert x.grad.tolist() == [[0, 0, 1, 0, 0]]


def test_duplicate_sparse_entries():
    x = torch.sparse_coo_tensor([[1, 1, 1]], [1e8, 1, -1e8], (2,))
    assert x.to_dense().tolist() == [0, 0]
    with rt.reproducible():
        for got in (
            x.to_dense(),
            x.coalesce().to_dense(),
            torch.zeros(2) + x,
            (x + x).to_dense() / 2,
        ):
            assert got.tolist() == [0, 1]


def test_the_last_of_duplicate_indices_wins():
    index, values = torch.arange(100_000) % 2, torch.arange(100_000.0)
    with rt.reproducible() as mode:
        for call in "index_put_", "put_", "index_copy_", "scatter_":
            first = {"index_put_": [[index]], "put_": [index]}.get(call, [0, index])
            assert getattr(torch.zeros(2), call)(*first, values).tolist() == [99_998, 99_999]
        torch.zeros(2).index_copy_(0, index[:2], values[:2])
    assert len(mode.report()["replaced"]) == 4 and "aten.index_copy_" in mode.report()["safe"]


def test_ties():
    zeros = torch.tensor([0.0, -0.0] * 33)
    with rt.reproducible():
        for x in zeros, -zeros:
            assert not any(
                y.signbit().any() for y in (x.maximum(-x), x.max(), x.amax(0), x.clamp(min=0))
            )
            assert all(y.signbit().all() for y in (x.minimum(-x), x.min(), x.aminmax().min))
            cells = torch.zeros(66, dtype=torch.int64)
            assert not x[:1].scatter_reduce(0, cells, x, "amax").signbit()
        x = torch.arange(5000) % 2
        assert x.topk(40).indices.tolist() == list(range(1, 80, 2))
        assert x.float().argsort()[:40].tolist() == list(range(0, 80, 2))
        assert x.float().kthvalue(3).indices == 4 and x.median(0).indices == 4998


def test_a_number_meets_a_16_bit_tensor_in_float32():
    x = tensor(hard(np.random.default_rng(0), "normal", 999, oracle.BFLOAT16))
    with rt.reproducible():
        got = x + 0.1, x * 0.1, x / 0.3, x * torch.tensor(0.1)
        assert_same_bits(torch.tensor(0.1, dtype=torch.float64) + x, got[0])
    wide = x.float()
    for ours, wanted in zip(
        got, (x.double() + 0.1, wide * 0.1, wide / 0.3, wide * 0.1), strict=True
    ):
        assert_same_bits(ours, wanted.bfloat16())


@pytest.mark.parametrize("name", LINEAR)
def test_on_the_emulator(name):
    def results():
        leaf = tensor(hard(np.random.default_rng(0), "lognormal", (6, 4), "f4")).requires_grad_()
        with rt.reproducible():
            out = LINEAR[name](leaf)
            return out, *torch.autograd.grad(out, leaf, out.detach())

    with emulated_gpu(seed=1) as gpu, gpu.tensors():
        got = results()
    assert gpu.launches and rt.fingerprint(got) == rt.fingerprint(results())


@pytest.mark.filterwarnings("ignore:Sparse")
def test_products_heed_lazy_conjugates_and_negatives():
    z = torch.randn(3, 4, 4, dtype=torch.complex128)
    for lazy in z.conj(), z.conj().imag:
        found = []
        for x in lazy, lazy.resolve_conj().resolve_neg():
            sparse = x[0].clone().to_sparse_csr()
            with rt.reproducible():
                scaled = [x.baddbmm(x, x, beta=3, alpha=2), x[0].addbmm(x, x, beta=3, alpha=2)]
                found.append(
                    rt.fingerprint([*scaled, x[1].mT @ sparse, x[0].addmm(x[1], x[2], beta=3)])
                )
        assert found[0] == found[1]


def test_cudas_out_dtype_rounds_once_to_float32():
    a, b = torch.tensor([[256.0, 1.0]]).bfloat16(), torch.ones(2, 1).bfloat16()
    with rt.reproducible():
        found = [
            torch.mm(a, b, torch.float32),
            torch.bmm(a[None], b[None], torch.float32),
            torch.addmm(b[0], a, b, torch.float32) - 1,
            torch.baddbmm(b[0].float(), a[None], b[None], torch.float32) - 1,
        ]
        assert [x.item() for x in found] == [257] * 4 and torch.mm(a, b).item() == 256
