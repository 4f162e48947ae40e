"""samples() for padded and for concatenated samples."""

import numpy as np
import pytest
import torch

import reprosum.torch as rt

DRAWS = {
    "dropout": lambda *shape: torch.dropout(torch.ones(shape), 0.5, True),
    "randn": torch.randn,
    "randint": lambda *shape: torch.randint(1000, shape),
}


def drawn(name, shape, ids, **options):
    with rt.reproducible(), rt.samples(ids, step=3, **options):
        return DRAWS[name](*shape)


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("shape", [(5, 9), (2, 5, 5), (2, 3, 4, 5)])
def test_padding_on_the_right_changes_no_draw(name, shape):
    padded, corner = (3, *(size + 2 for size in shape)), (1, *map(slice, shape))
    for ragged in True, False:
        alone = drawn(name, (1, *shape), [8], ragged=ragged)[0]
        assert torch.equal(drawn(name, padded, [7, 8, 9], ragged=ragged)[corner], alone) == ragged


def test_ragged_draws_differ_along_every_axis():
    values = drawn("randn", (4, 3, 4, 5, 6), [0, 1], ragged=True)
    assert len(values.unique()) > 0.99 * values.numel()


@pytest.mark.parametrize("name", DRAWS)
def test_a_graphs_rows_keep_their_draws_beside_any_neighbour(name):
    nodes = torch.tensor([0] * 13 + [1] * 19)
    alone = drawn(name, (19, 8), [5], rows=[torch.zeros(19, dtype=torch.int32)])
    assert torch.equal(drawn(name, (32, 8), [4, 5], rows=[nodes])[13:], alone)
    assert not torch.equal(drawn(name, (32, 8), [4, 5])[13:], alone)
    mixed = np.random.default_rng(0).permutation(nodes.numpy())
    assert torch.equal(drawn(name, (32, 8), [4, 5], rows=[[0, 1, 1], mixed])[mixed == 1], alone)


def test_a_row_for_each_graph_follows_the_ids():
    pooled = drawn("randn", (2, 8), [4, 5], rows=[[0, 1, 1]])
    assert torch.equal(pooled[1:], drawn("randn", (1, 8), [5], rows=[[0, 0]]))


@pytest.mark.parametrize(
    ("rows", "error", "text"),
    [
        ([[0, 0, 1, 1], [0, 1, 1, 1]], ValueError, "two different vectors"),
        ([[0, 1, 1]], ValueError, "leading dimension"),
        ([[0, 2, 1, 1]], IndexError, "holds 2"),
        ([[[0, 1]]], ValueError, "1-D"),
        (3, TypeError, "sequence of vectors"),
    ],
)
def test_bad_rows_raise(rows, error, text):
    with pytest.raises(error, match=text):
        drawn("randn", (4, 3), [4, 5], rows=rows)
