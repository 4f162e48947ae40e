"""Products of sparse matrices, and sums, softmax and functions of one."""

import itertools
from fractions import Fraction

import pytest
import torch

import reprosum.torch as rt
from reprosum.torch._ops.sparse import algebra as sparse

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def holey(*shape):
    return torch.randn(shape, dtype=torch.float64) * (torch.rand(shape) < 0.5)


def shuffled(x):
    order = torch.randperm(x._nnz())
    return torch.sparse_coo_tensor(x._indices()[:, order], x._values()[order], x.shape)


def exactly(x):
    cells = [[Fraction()] * x.shape[1] for _ in range(x.shape[0])]
    for (i, j), value in zip(x._indices().T.tolist(), x._values().tolist(), strict=True):
        cells[i][j] += Fraction(value)
    return cells


@pytest.mark.parametrize("tile", [7, sparse.TILE_TERMS])
def test_products_and_sums_with_duplicates_are_exact_in_any_order(tile, monkeypatch):
    monkeypatch.setattr(sparse, "TILE_TERMS", tile)
    values = torch.randn(2, 400, dtype=torch.float64) * 10.0 ** torch.randint(-9, 9, (2, 400))
    a, b = (torch.sparse_coo_tensor(torch.randint(12, (2, 400)), x, (13, 13)) for x in values)
    rows, columns = exactly(a), list(zip(*exactly(b), strict=True))
    products = [[float(sum(map(Fraction.__mul__, x, y))) for y in columns] for x in rows]
    wanted = products, [float(sum(x)) for x in rows], float(sum(map(sum, rows)))

    def results():
        x, y = shuffled(a), shuffled(b)
        return (x @ y).to_dense().tolist(), x.sum(1).to_dense().tolist(), x.sum().item()

    assert results() != wanted
    with rt.reproducible():
        assert results() == results() == wanted


def assert_agrees(function, x, has_gradient=True):
    found = []
    for block in rt.reproducible, torch.enable_grad:
        leaf = x.detach().requires_grad_(has_gradient)
        with block():
            out = function(leaf)
            grads = torch.autograd.grad(out, leaf, out.detach()) if has_gradient else []
        found.append([(y.layout == out.layout, y.detach().to_dense()) for y in (out, *grads)])
        found[-1].append(str(out.layout) == str(function(x).layout))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("x", [holey(6, 6), torch.zeros(6, 6).double()], ids=["some", "none"])
def test_products_and_sums_of_two_agree_with_torch(x):
    assert_agrees(lambda a: torch.sparse.mm(a, a.t()), x.to_sparse())
    assert_agrees(lambda a: torch.addmm(a, a, a, beta=0.3, alpha=2), x.to_sparse_csr())
    assert_agrees(lambda a: a.add(a @ a, alpha=0.5), x.to_sparse_csr())
    assert_agrees(lambda a: torch.addmm(x, a, a), x.to_sparse_csr(), False)
    for left, right in itertools.product([CSR, CSC], repeat=2):
        assert_agrees(x.to_sparse(layout=left).mm, x.to_sparse(layout=right), False)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_sums_and_softmax_of_hybrid_tensors_agree_with_torch(rank):
    x = holey(3, 4, 5).to_sparse(rank)
    for axes in [0], [1], [-1], [0, 1], [0, 2], [0, 1, 2]:
        assert_agrees(lambda a, axes=axes: torch.sparse.sum(a, axes), x)
        for keeps in False, True:
            assert_agrees(lambda a, axes=axes, keeps=keeps: a.sum(axes, keeps), x, False)
    for function, axis in itertools.product(
        [torch.sparse.softmax, torch.sparse.log_softmax], range(3)
    ):
        assert_agrees(lambda a, function=function, axis=axis: function(a, axis), x)


def test_compressed_sums_agree_with_torch():
    for axes in [0], [1], [0, 1]:
        assert_agrees(lambda a, axes=axes: a.sum(axes, True), holey(5, 6).to_sparse_csr(), False)


def test_softmax_has_the_dense_recipes_bits():
    x = holey(9, 40).float().index_fill(1, torch.tensor(0), 1)
    with rt.reproducible():
        dense = x.masked_fill(x == 0, -torch.inf).softmax(1)
        assert torch.equal(torch.sparse.softmax(shuffled(x.to_sparse()), 1).to_dense(), dense)


@pytest.mark.parametrize("layout", [COO, CSR, CSC], ids=str)
def test_functions_have_the_dense_bits(layout):
    x = holey(5, 6).abs() / 5
    with rt.reproducible():
        for name in "sqrt", "tanh", "log1p", "asinh", "erfinv", "sin":
            out = getattr(x.to_sparse(layout=layout), name)()
            assert out.layout == layout and torch.equal(out.to_dense(), getattr(x, name)())
            assert torch.equal(
                getattr(x.to_sparse(layout=layout), f"{name}_")().to_dense(), out.to_dense()
            )
    assert_agrees(lambda a: a.pow(-0.5), x.to_sparse())


def test_a_tied_maximum_goes_to_the_lowest_column_in_any_order():
    for columns in [0, 1, 2], [2, 1, 0]:
        a, b = torch.sparse_csr_tensor([0, 3, 3], columns, [2.0] * 3, (2, 3)), torch.ones(3, 1)
        with rt.reproducible():
            out = torch.sparse.mm(a, b.requires_grad_(), "max")
            out.sum().backward()
        assert out.tolist() == [[2], [0]] and b.grad.tolist() == [[2], [0], [0]]
