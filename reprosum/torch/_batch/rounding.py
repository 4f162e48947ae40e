"""Rounds tallies once, over all ranks. An estimate settles most cells, and exact sums the rest."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic
from reprosum._libraries.torch.tensors import NUMPY_DTYPES, from_view
from reprosum.torch._batch.ranks import Ranks
from reprosum.torch._batch.tally import Tally
from reprosum.torch._merging import BUCKET_WORDS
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


def _by_estimates(tallies: list[Tally], count: int, ranks: Ranks) -> list[Tensor]:
    estimates = [tally.estimate(ranks.size + _OWN_ROUNDINGS) for tally in tallies]
    ranks.add(estimates)
    brackets = [_bracket(estimates.pop(0), count, tally.dtype) for tally in tallies]
    # The ranks' float sums may differ, so a cell is open if it is on any. Bools add as OR.
    ranks.add([is_open for _, is_open in brackets])
    chosen = [is_open.nonzero()[:, 0] for _, is_open in brackets]
    totals = [x.exactly(y[1], at) for x, y, at in zip(tallies, brackets, chosen, strict=True)]
    ranks.merge(totals)
    for (out, _), at, exact in zip(brackets, chosen, totals, strict=True):
        if len(at):
            out[at] = from_view(exact.result(NUMPY_DTYPES[out.dtype], count))
    return [out for out, _ in brackets]


def _by_bins(tallies: list[Tally], count: int, ranks: Ranks) -> list[Tensor]:
    ranks.merge([tally.totals for tally in tallies])
    return [from_view(x.totals.result(NUMPY_DTYPES[x.dtype], count)) for x in tallies]


def _by_rows(tally: Tally, rows: list[int], count: int, ranks: Ranks) -> Tensor:
    index = torch.tensor(rows, dtype=torch.int64, device=tally.device)
    ranks.merge([totals := tally.of_rows(index)])
    out = torch.zeros(tally.shape, dtype=tally.dtype, device=tally.device)
    if rows:
        values = from_view(totals.result(NUMPY_DTYPES[tally.dtype], count)).view(len(rows), -1)
        out.view(-1, values.shape[1])[index] = values
    return out


def _buckets(numbers: list[int], sizes: list[int]) -> Iterator[list[int]]:
    bucket: list[int] = []
    for number in numbers:
        if bucket and sum(sizes[each] for each in bucket) + sizes[number] > BUCKET_WORDS:
            yield bucket
            bucket = []
        bucket.append(number)
    if bucket:
        yield bucket


def rounded(
    tallies: list[Tally],
    count: int,
    ranks: Ranks,
    keep: Callable[[int, Tensor], Tensor] = lambda _, x: x,
) -> list[Tensor]:
    """Return each sum over count. Every rank gives the same tallies, and they are used up.

    `keep` gets each result with its number as soon as it is made, and may cut it down.
    """
    for tally in tallies:
        if tally.totals.nbytes and tally.totals.cells > BUCKET_WORDS:
            tally.fold()  # an estimate beside its bins would take too much memory
    everyones = ranks.gather("the rounding", [(bool(x.kept), x.rows_in_use()) for x in tallies])
    sizes, keeps, results = [tally.totals.cells for tally in tallies], {}, {}
    for at, said in enumerate(zip(*everyones, strict=True)):
        if all(rows is not None for _, rows in said):
            used = sorted({row for _, rows in said for row in rows})
            results[at] = keep(at, _by_rows(tallies[at], used, count, ranks))
            tallies[at].clear()
        else:
            keeps[at] = any(is_kept for is_kept, _ in said)
    # The smallest go first, which frees their factors before the largest estimate is made.
    order = sorted(keeps, key=sizes.__getitem__)
    for is_kept, way in (False, _by_bins), (True, _by_estimates):
        for bucket in _buckets([at for at in order if keeps[at] == is_kept], sizes):
            outs = way([tallies[at] for at in bucket], count, ranks)
            for at, out in zip(bucket, outs, strict=True):
                results[at] = keep(at, out.view(tallies[at].shape))
                tallies[at].clear()
    return [results[at] for at in range(len(tallies))]
