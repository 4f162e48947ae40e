"""Calls of a (6, 4, 5) tensor, for the safe ops and the routes that OpInfo's samples miss."""

import torch
from torch.nn import functional
from torch.nn.utils import rnn

aten = torch.ops.aten


def _unscale(x):
    x, found, scale = x.detach().float().clone(), torch.zeros(1), torch.tensor([3.0])
    torch._amp_foreach_non_finite_check_and_unscale_([x], found, scale.reciprocal())
    return x, torch._amp_update_scale_(scale, torch.zeros(1, dtype=torch.int32), found, 1.7, 0.3, 1)


def _questions(x):
    torch._assert_async(x.isfinite().all())
    aten._assert_tensor_metadata(x, dtype=x.dtype)
    answers = x.is_same_size(x), x.is_set_to(x), x.is_pinned(), torch.allclose(x, x * 1.1)
    return x * 2, *answers, aten._has_same_storage_numel(x, x)


def _creation(x):
    like = aten._new_zeros_with_same_feature_meta(x.detach(), x.detach())
    zeros = torch._efficientzerotensor(x.shape, dtype=x.dtype)
    aliased = x.new_empty(0).set_(x.detach().contiguous())
    return x + zeros, like, aten.lift(x), aten.lift_fresh_copy(x), aliased


def _sparse_structure(x):
    entries = x.detach().to_sparse()
    other = torch.sparse_coo_tensor(size=x.shape, dtype=x.dtype).resize_as_sparse_(entries)
    aten.copy_sparse_to_sparse_(other, entries)
    other += aten._sparse_coo_tensor_with_dims(
        x.ndim, 0, x.shape, dtype=x.dtype, layout=other.layout
    )
    other.sparse_resize_([size + 1 for size in x.shape], x.ndim, 0)
    aten._sparse_sum_backward(x.new_ones(()), entries, list(range(x.ndim)))
    cleared = entries.clone().sparse_resize_and_clear_(x.shape, x.ndim, 0)
    rows = x.detach().to_dense()[0].to_sparse_csr()
    parts = rows.crow_indices(), rows.col_indices(), rows.values()
    again = torch.sparse_compressed_tensor(*parts, rows.shape, layout=torch.sparse_csr)
    unwritten = aten._sparse_compressed_tensor_with_dims(
        0, 0, [2, 2], [], torch.int64, dtype=x.dtype, layout=torch.sparse_csr
    )
    built = torch.sparse_coo_tensor(entries.indices(), entries.values(), x.shape)._coalesced_(False)
    facts = entries.dense_dim(), entries.sparse_dim(), unwritten._nnz(), built.is_coalesced()
    return other, cleared, again, built, torch.tensor(facts)


def _csr_with_duplicates(x):
    """Row i has all of x[i] in its first column."""
    rows = x.detach().flatten(1)
    offsets, columns = torch.arange(len(rows) + 1) * rows.shape[1], torch.zeros(x.numel()).long()
    matrix = torch.sparse_csr_tensor(offsets, columns, rows.flatten(), (len(rows), 2))
    return matrix, matrix.to_sparse(), rows[:, :2].detach() * 0 + 1 + matrix


def _segments(reduce):
    return lambda x: torch.segment_reduce(x, reduce, lengths=torch.tensor([len(x)]))


def _ctc(x):
    """Samples come first here."""
    targets, lengths = torch.tensor([1, 2]).expand(len(x), 2), [2] * len(x)
    scores = functional.pad(x, (0, 2)).transpose(0, 1).log_softmax(2)
    return functional.ctc_loss(scores, targets, [len(scores)] * len(x), lengths, reduction="none")


def _matrices(x, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator, dtype=torch.float32).to(x) for shape in shapes]


def _chain(x):
    """The cheapest order is from the left for one row, and from the right for many."""
    return x[..., 0].reshape(len(x), -1), *_matrices(x, (4, 6), (6, 4))


EXTRAS = {
    "unscale": _unscale,
    "questions": _questions,
    "creation": _creation,
    "sparse structure": _sparse_structure,
    "sparse mask": lambda x: x.sparse_mask((x + x).detach().to_sparse()),
    "sparse degrees": lambda x: torch.sparse.sum(x.to_sparse(), 1),
    "sparse softmax": lambda x: torch.sparse.softmax(x.to_sparse(), 1),
    "sparse square": lambda x: torch.sparse.mm(x[0].to_sparse(), x[0].T.to_sparse()),
    "sparse projection": lambda x: aten._sparse_mask_projection(*[x.detach().to_sparse()] * 2),
    "sparse diagonals": lambda x: torch.sparse.spdiags(
        x[0, :1].detach(), torch.tensor([1]), (5, 5)
    ),
    "sparse cell": lambda x: x[1][2][3] * 1,
    "sparse into dense": lambda x: torch.ones(x.shape, dtype=x.dtype).mul_(x.detach()),
    "csr with duplicates": _csr_with_duplicates,
    "conjugate": lambda x: torch.view_as_real(torch.complex(x, x * x).conj_physical()),
    "conjugate into": lambda x: torch.conj_physical(x.detach(), out=x.new_empty(0)),
    "packed": lambda x: rnn.pack_padded_sequence(x, [x.shape[1]] * len(x), True).data,
    "unsafe": lambda x: (
        aten._unsafe_index(x, [None, torch.tensor([0, 0, 0])]),
        *x.unsafe_split_with_sizes([1, x.shape[1] - 1], 1),
    ),
    "as_strided_scatter": lambda x: x.contiguous().as_strided_scatter(x[0, 0], [x.shape[2]], [2]),
    "distinct": lambda x: x.detach().round().unique(return_counts=True),
    "distinct rows": lambda x: aten.unique_dim_consecutive(x.detach().round(), 0)[0],
    "padding": lambda x: [
        functional.pad(x[None] if axes == 3 else x, (0, 0) * axes, mode)
        for axes in (1, 2, 3)
        for mode in ("reflect", "replicate")
    ],
    "max pool 3d": lambda x: functional.max_pool3d(x[:, None, None], 1),
    "ctc": _ctc,
    "einsum of three": lambda x: torch.einsum("zi,ij,jk->zk", *_chain(x)),
    "multi_dot": lambda x: torch.linalg.multi_dot(_chain(x)),
    "chain_matmul": lambda x: torch.chain_matmul(*_chain(x)),
    "whole tensordot": lambda x: torch.tensordot(x, x.sin(), 3),
    **{f"segment {name}": _segments(name) for name in ("sum", "mean", "prod", "max")},
    "segment prod with a zero": lambda x: _segments("prod")(x - x.amax(0).detach()),
}
