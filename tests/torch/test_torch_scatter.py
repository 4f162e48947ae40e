"""reprosum.torch_scatter, against loops over each cell."""

import itertools

import numpy as np
import pytest
import torch

import reprosum.torch as rt
from reprosum import torch_scatter
from reprosum._libraries.torch import extremes
from tests.helpers import KINDS, hard, run_python, tensor

BY_CELL = {
    "sum": torch.sum,
    "mean": lambda x: x.sum() / max(len(x), 1),
    "mul": torch.prod,
    "min": lambda x: x.min() if len(x) else x.sum(),
    "max": lambda x: x.max() if len(x) else x.sum(),
    "std": lambda x: x.std() if len(x) > 1 else x.sum() * 0,
    "logsumexp": lambda x: x.logsumexp(0) if len(x) else x.sum(),
}
FUNCTIONS = [*BY_CELL, "softmax", "log_softmax"]
SEGMENTS = "sum", "mean", "min", "max"
# The shape of an index into a (3, 7, 2) tensor, and its axis.
FORMS = [((7,), 1), ((3, 7), 1), ((3, 7, 2), -2), ((1, 7, 2), 1), ((3,), 0), ((2,), -1)]


def first(result):
    return result[0] if isinstance(result, tuple) else result


def by_loops(name, src, index, dim, size):
    lines = src.movedim(dim, -1)
    cells = torch_scatter.broadcast(index, src, dim).movedim(dim, -1)
    out = src.new_zeros(lines.shape if "softmax" in name else (*lines.shape[:-1], size))
    for at, cell in itertools.product(np.ndindex(lines.shape[:-1]), range(size)):
        terms = lines[at][cells[at] == cell]
        if "softmax" in name:
            out[at][cells[at] == cell] = getattr(terms, name)(0)
        else:
            out[at][cell] = BY_CELL[name](terms)
    return out.movedim(-1, dim)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("shape", "dim"), FORMS)
def test_values_and_gradients(name, shape, dim):
    torch.manual_seed(0)
    src, index = (
        torch.randn(3, 7, 2, dtype=torch.float64, requires_grad=True),
        torch.randint(3, shape),
    )

    def function(x):
        return first(getattr(torch_scatter, f"scatter_{name}")(x, index, dim, dim_size=4))

    torch.testing.assert_close(function(src), by_loops(name, src, index, dim, 4))
    assert torch.autograd.gradcheck(function, [src], fast_mode=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_shuffling_changes_no_bit_in_or_out_of_the_mode_or_scripted(name):
    torch.manual_seed(0)
    src, index, order = torch.randn(300, 5), torch.randint(9, (300,)), torch.randperm(300)
    function = getattr(torch_scatter, f"scatter_{name}")

    def results(function, rows):
        x = src.clone().requires_grad_()
        out = first(function(x[rows], index[rows], 0))
        out = out[rows.argsort()] if "softmax" in name else out
        return rt.fingerprint([out, torch.autograd.grad(out, x, out.detach() * 0.7 + 1)[0] + 0])

    wanted = results(function, torch.arange(300))
    assert results(function, order) == results(torch.jit.script(function), order) == wanted
    assert rt.reproducible()(results)(function, order) == wanted
    theirs = [torch.zeros(9, 5).index_add(0, index[rows], src[rows]) for rows in (order, ...)]
    assert not torch.equal(*theirs)


def test_the_argument_is_the_lowest_position_and_an_empty_cell_has_the_length():
    src, index = torch.tensor([2.0, 5, 5, -1, -1]), torch.tensor([0, 0, 0, 2, 2])
    out, where = torch_scatter.scatter_max(src, index)
    assert (out.tolist(), where.tolist()) == ([5, 0, -1], [1, 5, 3])
    out, where = torch_scatter.scatter_min(src, index, out=torch.tensor([3.0, 7, -2]))
    assert (out.tolist(), where.tolist()) == ([2, 7, -2], [0, 5, 5])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8", "u8"])
def test_the_route_for_a_gpu_finds_the_kernels_rows(kind, dtype):
    x = tensor(hard(np.random.default_rng(0), kind, (60, 5), f"f{dtype[1]}").view(dtype))
    for is_max in True, False:
        given = x, torch.arange(60) % 7, 9, is_max
        rows = extremes.cpu.find_extremes(x.numpy(), given[1].numpy(), 9, is_max)[1]
        assert extremes.rows_by_torch(*given).tolist() == rows.tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32])
def test_out_holds_one_more_term(dtype):
    src, index = torch.tensor([1, 2, 4], dtype=dtype), torch.tensor([0, 0, 2])
    wanted = {"sum": [6, 3, 7], "mul": [6, 3, 12], "mean": [3, 3, 7], "max": [3, 3, 4]}
    for reduce, values in wanted.items():
        out = torch.full((3,), 3, dtype=dtype)
        assert torch_scatter.scatter(src, index, 0, out, reduce=reduce) is out
        assert out.tolist() == values


def test_a_products_gradient_at_zeros():
    src = torch.tensor([0.0, 2, 3, 0, 0, 5], requires_grad=True)
    torch_scatter.scatter_mul(src, torch.tensor([0, 0, 0, 1, 1, 1])).sum().backward()
    assert src.grad.tolist() == [6, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("reduce", SEGMENTS)
@pytest.mark.parametrize(
    "indptr", [[0, 2, 5, 5, 6], [[0, 2, 5, 5, 6], [0, 0, 1, 3, 6]], [[0, 2, 5, 5, 6]]]
)
def test_segments_and_gathers(reduce, indptr):
    indptr = torch.tensor(indptr)
    dim, torch_seed = indptr.ndim - 1, torch.manual_seed(0)
    src = torch.randn(
        (2, 6, 3)[1 - dim :], dtype=torch.float64, generator=torch_seed
    ).requires_grad_()
    index = (torch.arange(6)[:, None] >= indptr[..., None, 1:]).sum(-1)
    wanted = by_loops(reduce, src, index, dim, 4)
    for form, given in ("coo", index), ("csr", indptr):
        out = first(getattr(torch_scatter, f"segment_{reduce}_{form}")(src, given))
        torch.testing.assert_close(out, wanted)
        segment, gather = (
            getattr(torch_scatter, f"{each}_{form}") for each in ("segment", "gather")
        )
        assert torch.equal(
            gather(out, given), out.gather(dim, torch_scatter.broadcast(index, src, dim))
        )
        assert torch.autograd.gradcheck(
            lambda x, f=segment, g=gather, y=given: g(f(x, y, reduce=reduce), y),
            [src],
            fast_mode=True,
        )


@pytest.mark.parametrize("reduce", SEGMENTS)
def test_no_elements(reduce):
    x, none = torch.randn(0, 0, 0, 16, requires_grad=True), torch.tensor([], dtype=torch.long)
    for out in (
        torch_scatter.scatter(x, none, 0, dim_size=0, reduce=reduce),
        torch_scatter.segment_coo(x, none, dim_size=0, reduce=reduce),
        torch_scatter.segment_csr(x, none, reduce=reduce),
        torch_scatter.gather_coo(x, none),
        torch_scatter.gather_csr(x, none),
    ):
        assert torch.autograd.grad(out, x, torch.ones_like(out))[0].shape == out.shape == x.shape


@pytest.mark.parametrize(
    ("error", "text", "options"),
    [
        (IndexError, "is 3", {"index": torch.tensor([0, 3])}),
        (ValueError, "reduce must be", {"reduce": "median"}),
        (TypeError, "must hold integers", {"index": torch.ones(2)}),
        (TypeError, "out has dtype", {"src": torch.ones(2).double()}),
    ],
)
def test_bad_input_leaves_out_alone(error, text, options):
    out = torch.ones(2)
    with pytest.raises(error, match=text):
        torch_scatter.scatter(
            **{"src": torch.ones(2), "index": torch.tensor([0, 1]), "out": out} | options
        )
    assert out.tolist() == [1, 1]


@pytest.mark.slow
def test_a_third_party_finds_it():
    code = """
import reprosum.torch_scatter, torch
reprosum.torch_scatter.install()
from torch_scatter.composite import scatter_softmax
import torch_geometric
from torch_geometric.utils import segment
total = segment(torch.tensor([1e8, 1, -1e8]), torch.tensor([0, 3]))
print(torch_geometric.typing.WITH_TORCH_SCATTER, total.item())
"""
    assert run_python(code) == "True 1.0"


def test_a_mean_into_out_is_rounded_once():
    src = torch.tensor([2.875, 0.07421875, 0.001708984375], dtype=torch.float16, requires_grad=True)
    index = torch.zeros(3, dtype=torch.int64)
    for mean in torch_scatter.segment_mean_coo, torch_scatter.scatter_mean:
        out = mean(src, index, out=torch.tensor([0, 7], dtype=torch.float16))
        assert out.tolist() == [0.9833984375, 7]
    assert torch.autograd.grad(3 * out[0], src)[0].tolist() == [1, 1, 1]
    large = torch.full((3,), 60000, dtype=torch.float16)
    assert mean(large, index, out=large[:1] / 10).tolist() == [62016]
