"""Rounds pending sums over all ranks. An estimate settles most cells, and bins the rest."""

from collections.abc import Callable

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum._libraries.torch.tensors import from_view
from reprosum.torch._exact.merging import BUCKET_WORDS, buckets
from reprosum.torch._exact.pending import PendingSum
from reprosum.torch._exact.ranks import Ranks
from reprosum.torch._ops.common import apply

# The roundings of the bound itself, of the bins' sum, and of the subtraction and division below.
_OWN_ROUNDINGS = 8
_INTEGERS = {2: torch.int16, 4: torch.int32}


def _bracket(estimate: Tensor, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the results, and where the two ends of the interval do not give the same one."""
    total, error = estimate
    low = apply(arithmetic.scaled_difference, total, error, 1, count, dtype=dtype)
    high = apply(arithmetic.scaled_difference, total, error.neg_(), 1, count, dtype=dtype)
    bits = _INTEGERS[dtype.itemsize]
    return low, (low.view(bits) != high.view(bits)).logical_or_(low.isnan())


def _by_estimates(sums: list[PendingSum], count: int, ranks: Ranks) -> list[Tensor]:
    estimates = [pending.estimate(ranks.size + _OWN_ROUNDINGS) for pending in sums]
    ranks.add(estimates)
    brackets = [_bracket(estimates.pop(0), count, pending.dtype) for pending in sums]
    # The ranks' float sums may differ, so a cell is open if it is on any. Bools add as OR.
    ranks.add([is_open for _, is_open in brackets])
    chosen = [is_open.nonzero()[:, 0] for _, is_open in brackets]
    totals = [x.exactly(y[1], at) for x, y, at in zip(sums, brackets, chosen, strict=True)]
    ranks.merge(totals)
    for (out, _), at, exact in zip(brackets, chosen, totals, strict=True):
        if len(at):
            out[at] = from_view(exact.result(NUMPY_DTYPES[out.dtype], count))
    return [out for out, _ in brackets]


def _by_bins(sums: list[PendingSum], count: int, ranks: Ranks) -> list[Tensor]:
    ranks.merge([pending.totals for pending in sums])
    return [from_view(x.totals.result(NUMPY_DTYPES[x.dtype], count)) for x in sums]


def _by_rows(pending: PendingSum, rows: list[int], count: int, ranks: Ranks) -> Tensor:
    index = torch.tensor(rows, dtype=torch.int64, device=pending.device)
    ranks.merge([totals := pending.of_rows(index)])
    out = torch.zeros(pending.shape, dtype=pending.dtype, device=pending.device)
    if rows:
        values = from_view(totals.result(NUMPY_DTYPES[pending.dtype], count)).view(len(rows), -1)
        out.view(-1, values.shape[1])[index] = values
    return out


def rounded(
    sums: list[PendingSum],
    count: int,
    ranks: Ranks,
    keep: Callable[[int, Tensor], Tensor] = lambda _, x: x,
) -> list[Tensor]:
    """Return each sum over count. Every rank gives the same list, and they are used up.

    `keep` gets each result with its number as soon as it is made, and may return only a part of it.
    """
    for pending in sums:
        if pending.totals.nbytes and pending.totals.cells > BUCKET_WORDS:
            pending.move_to_bins()  # an estimate beside its bins would take too much memory
    everyones = ranks.gather("the rounding", [(bool(x.kept), x.rows_in_use()) for x in sums])
    sizes, keeps, results = [pending.totals.cells for pending in sums], {}, {}
    for at, said in enumerate(zip(*everyones, strict=True)):
        if all(rows is not None for _, rows in said):
            used = sorted({row for _, rows in said for row in rows})
            results[at] = keep(at, _by_rows(sums[at], used, count, ranks))
            sums[at].clear()
        else:
            keeps[at] = any(is_kept for is_kept, _ in said)
    # The smallest go first, which frees their factors before the largest estimate is made.
    order = sorted(keeps, key=sizes.__getitem__)
    for is_kept, way in (False, _by_bins), (True, _by_estimates):
        for bucket in buckets([at for at in order if keeps[at] == is_kept], sizes.__getitem__):
            outs = way([sums[at] for at in bucket], count, ranks)
            for at, out in zip(bucket, outs, strict=True):
                results[at] = keep(at, out.view(sums[at].shape))
                sums[at].clear()
    return [results[at] for at in range(len(sums))]
