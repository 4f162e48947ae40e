"""A batch's unrounded gradients: the parameters', and those of transformed tensors."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from reprosum.torch._batch.origins import Origin, Transformed
from reprosum.torch._batch.sharding import Sharding
from reprosum.torch._batch.transforms import Identity, Transform
from reprosum.torch._exact import bins, cells
from reprosum.torch._exact.pending import Budget, PendingSum
from reprosum.torch._exact.rank_shares import RankShares
from reprosum.torch._exact.ranks import Ranks
from reprosum.torch._exact.rounding import rounded
from reprosum.torch._exact.summands import Matmuls, Summand, Terms
from reprosum.torch._gradients import gradient_dtype
from reprosum.torch._host.bookkeeping import bookkeeping
from reprosum.torch._host.dtensors import local
from reprosum.torch._ops.common import DOUBLE

Gather = Callable[[str, Any], list[Any]]


@dataclasses.dataclass
class _TransformedSum:
    pending: PendingSum
    transform: Transform | None  # None on a rank that never computed it


def _products(values: Tensor, factors: Tensor, where: Tensor) -> list[Summand]:
    return [Terms(where, values, factors)]


class Gradients:
    """Holds a pending sum for each parameter and each transform, and rounds them at the end."""

    def __init__(self, parameters: list[Tensor], names: list[str], sharding: Sharding) -> None:
        self.parameters, self.names, self.sharding = parameters, names, sharding
        self.holds_a_part = False  # whose sums FSDP's ranks have yet to share out
        self._shares = RankShares(sharding.ranks)
        self.is_collecting = False  # whether the running backward pass would write to .grad
        self.sparse: set[int] = set()  # tables that were asked for sparse gradients...
        self._dense: set[int] = set()  # ...which a product overrules
        # Under FSDP whole bins would be too large, so the ranks share out their sums instead.
        count = sum(local(x).numel() for x in parameters if x.requires_grad)
        self._budget = Budget(count, may_use_bins=not sharding.fsdp)
        self._by_parameter: dict[int, PendingSum] = {}
        self._by_transform: dict[Identity, _TransformedSum] = {}
        self._of_this_part: dict[Any, Transform] = {}
        self._by_part: set[frozenset[Identity]] = set()  # what each part transformed

    def names_in(self, origin: Origin) -> str:
        numbers = [x.parameters if isinstance(x, Transformed) else [x] for x, _ in origin]
        return self._named({number for each in numbers for number in each})

    def _named(self, numbers: Iterable[int]) -> str:
        return " and ".join(self.names[number] for number in sorted(numbers))

    def _pending(self, number: int) -> PendingSum:
        if number not in self._by_parameter:
            x = self.parameters[number]
            self._by_parameter[number] = PendingSum(
                self.sharding.shape_of(number, x), gradient_dtype(x), x.device
            )
        return self._by_parameter[number]

    def _sum_of(self, identity: Identity, transform: Transform | None = None) -> _TransformedSum:
        if identity not in self._by_transform:
            device = self.parameters[identity.parameters[0]].device
            pending = PendingSum(identity.shape, identity.dtype, device)
            self._by_transform[identity] = _TransformedSum(pending, transform)
        return self._by_transform[identity]

    def _transform(self, source: Transformed) -> Transform:
        edge = source.edge.node, source.edge.output_nr
        if edge not in self._of_this_part:
            if complexes := [x for x in source.parameters if self.parameters[x].is_complex()]:
                raise NotImplementedError(
                    f"global_batch() has no exact sum for {self._named(complexes)}, which is "
                    "complex; hold its real and imaginary parts instead"
                )
            self.is_collecting = False  # its probes are backward passes too
            self._of_this_part[edge] = Transform(source)
            self.is_collecting = True
        return self._of_this_part[edge]

    def add_terms(self, origin: Origin, summands: Callable[[Tensor], Iterable[Summand]]) -> None:
        """Add a weight's terms to its sources. `summands` makes them from a map of cells."""
        for source, where in origin:
            if isinstance(source, int):
                if source in self.sharding.local_parts:
                    local_part = self.sharding.local_parts[source]
                    with bookkeeping():
                        where = local_part.own_cells(where, self._pending(source).device)
                self.add_own_terms(source, where, summands)
            elif where.numel():
                transform = self._transform(source)
                with bookkeeping():
                    pending = self._sum_of(transform.identity, transform).pending
                    self._add(pending, summands(transform.distinct_cells(where)))

    def add_own_terms(
        self, number: int, where: Tensor, summands: Callable[[Tensor], Iterable[Summand]]
    ) -> None:
        """Add terms to a parameter's sum, at cells that are those of this rank's part of it."""
        with bookkeeping():
            pending = self._pending(number)
            found = list(summands(where)) if where.numel() and pending.totals.cells else []
            self._dense |= {number for summand in found if isinstance(summand, Matmuls)}
            self._add(pending, found)

    def _add(self, pending: PendingSum, summands: Iterable[Summand]) -> None:
        for summand in summands:
            if all(x.numel() for x in summand.tensors()):
                self._budget.add(pending, summand.to(pending.device))

    def end_part(self) -> None:
        self._by_part.add(frozenset(x.identity for x in self._of_this_part.values()))
        self._of_this_part = {}
        self.holds_a_part = bool(self.sharding.fsdp) and self.sharding.ranks.size > 1
        if not self.sharding.fsdp:
            self._join_prefixes(lambda _, own: [own])

    def share_out(self) -> None:
        """Share out the sums, but only once some rank is over its budget, since that is slow."""
        own = set(self._by_parameter), self._budget.is_exceeded()
        numbers, are_full = zip(
            *self.sharding.ranks.gather("the sums to share out", own), strict=True
        )
        for number in sorted(set().union(*numbers)) if any(are_full) else ():
            self._shares.take(number, self._pending(number))
        self.holds_a_part = False

    def _join_prefixes(self, gather: Gather) -> list[Identity]:
        """Add each sum to that of the largest tensor of which it is a prefix. Return the rest."""
        known = [
            *dict.fromkeys(x for own in gather("transforms", [*self._by_transform]) for x in own)
        ]
        pairs = [(a, b) for a in known for b in known if a.could_be_a_prefix_of(b)]
        if not pairs:
            return known
        held = {
            key: x.transform for key, x in self._by_transform.items() if x.transform is not None
        }
        proved = []
        for a, b in pairs:
            with self.sharding.unsharded(a.parameters):
                proved += [(a, b)] if b in held and held[b].digest(a.shape) == a.digest else []
        proved = [pair for own in gather("prefixes", proved) for pair in own]
        largest = dict(sorted(proved, key=lambda pair: (pair[1].shape, pair[1].digest)))
        for small, large in largest.items():
            if small in self._by_transform:
                pending = self._by_transform.pop(small).pending
                with bookkeeping():
                    pending.move_to_bins()
                    prefix = cells.whole(large.shape)[tuple(map(slice, small.shape))]
                    bins.merge_at(self._sum_of(large).pending.totals, prefix, pending.totals)
                self._budget.sums.pop(pending, None)
        self._by_part = {frozenset(largest.get(x, x) for x in part) for part in self._by_part}
        return [identity for identity in known if identity not in largest]

    def _require_alike_parts(
        self, known: list[Identity], parts: list[frozenset[Identity]], ranks: Ranks
    ) -> None:
        for numbers in dict.fromkeys(identity.parameters for identity in known):
            kin = {identity for identity in known if identity.parameters == numbers}
            if not any(kin <= part for part in parts):
                message = (
                    f"the parts transformed {self._named(numbers)} in different ways before any "
                    "sample met the result, so the gradient would depend on the split. The "
                    "transformation may use a part's size, or state that each forward pass changes"
                )
                ranks.fail(NotImplementedError(message))

    def _send_back(self, count: int, ranks: Ranks) -> None:
        """Add each transform's gradient, times the count, to its parameters' sums as one term."""
        known = self._join_prefixes(ranks.gather)
        if not known:
            return
        held = {key for key, x in self._by_transform.items() if x.transform is not None}
        said = ranks.gather("the parts' transforms", (held, self._by_part))
        self._require_alike_parts(known, [part for _, parts in said for part in parts], ranks)
        with bookkeeping():
            grads = rounded([self._sum_of(identity).pending for identity in known], count, ranks)
        for identity in known:
            grad, transform = grads.pop(0), self._by_transform.pop(identity).transform
            owner = next(rank for rank, (theirs, _) in enumerate(said) if identity in theirs)
            with self.sharding.unsharded(identity.parameters):
                found = transform.send_back(grad) if transform and owner == ranks.rank else ()
            for number, each in zip(identity.parameters, found, strict=False):
                if each is not None:
                    with bookkeeping():
                        times = torch.full((), count, dtype=DOUBLE, device=each.device)
                        terms = functools.partial(_products, each.to_dense(), times)
                    self.add_terms(((number, cells.whole(each.shape)),), terms)

    def rounded(self, count: int, ranks: Ranks) -> dict[int, Tensor]:
        """Return the gradient of each parameter that some rank used."""
        self._send_back(count, ranks)
        said = ranks.gather("the parameters", (set(self._by_parameter), self.sparse, self._dense))
        used, sparse, dense = (set().union(*each) for each in zip(*said, strict=True))
        numbers, own = sorted(used - set(self._shares.shares)), self.sharding.own_part
        with bookkeeping():
            sums = [self._pending(number) for number in numbers]
            found = rounded(sums, count, ranks, lambda at, grad: own(numbers[at], grad))
            grads = dict(zip(numbers, found, strict=True))
            for number in sorted(self._shares.shares):
                grads[number] = own(
                    number, self._shares.rounded(number, self._pending(number), count)
                )
            return {at: x.to_sparse(1) if at in sparse - dense else x for at, x in grads.items()}
