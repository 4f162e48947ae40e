"""All of a batch's tallies: the parameters', and those of transformed tensors."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from reprosum.torch._batch import bins, cells
from reprosum.torch._batch.pieces import Piece, Product, Terms
from reprosum.torch._batch.places import Place, Transformed
from reprosum.torch._batch.plain import plain
from reprosum.torch._batch.ranks import Ranks
from reprosum.torch._batch.rounding import rounded
from reprosum.torch._batch.sharding import Sharding
from reprosum.torch._batch.spread import Spread
from reprosum.torch._batch.tally import Budget, Tally
from reprosum.torch._batch.transforms import Identity, Transform
from reprosum.torch._gradients import gradient_dtype
from reprosum.torch._ops.common import WIDE
from reprosum.torch._sharded.presence import local

Gather = Callable[[str, Any], list[Any]]


@dataclasses.dataclass
class _Account:
    tally: Tally
    transform: Transform | None  # None on a rank that never computed it


def _products(values: Tensor, factors: Tensor, where: Tensor) -> list[Piece]:
    return [Terms(where, values, factors)]


class Ledger:
    def __init__(self, parameters: list[Tensor], names: list[str], sharding: Sharding) -> None:
        self.parameters, self.names, self.sharding = parameters, names, sharding
        self.holds_a_part = False  # whose sums FSDP's ranks have yet to share out
        self._spread = Spread(sharding.ranks)
        self.is_depositing = False  # whether the running backward pass would write to .grad
        self.sparse: set[int] = set()  # tables that were asked for sparse gradients...
        self._dense: set[int] = set()  # ...which a product overrules
        # Under FSDP whole bins would be too large, so the ranks share out their sums instead.
        count = sum(local(x).numel() for x in parameters if x.requires_grad)
        self._budget = Budget(count, may_fold=not sharding.fsdp)
        self._tallies: dict[int, Tally] = {}
        self._accounts: dict[Identity, _Account] = {}
        self._of_this_part: dict[Any, Transform] = {}
        self._uses: set[frozenset[Identity]] = set()  # what was transformed within one part

    def names_in(self, place: Place) -> str:
        numbers = [x.parameters if isinstance(x, Transformed) else [x] for x, _ in place]
        return self._named({number for each in numbers for number in each})

    def _named(self, numbers: Iterable[int]) -> str:
        return " and ".join(self.names[number] for number in sorted(numbers))

    def _tally(self, number: int) -> Tally:
        if number not in self._tallies:
            x = self.parameters[number]
            self._tallies[number] = Tally(
                self.sharding.shape_of(number, x), gradient_dtype(x), x.device
            )
        return self._tallies[number]

    def _account(self, identity: Identity, transform: Transform | None = None) -> _Account:
        if identity not in self._accounts:
            device = self.parameters[identity.parameters[0]].device
            tally = Tally(identity.shape, identity.dtype, device)
            self._accounts[identity] = _Account(tally, transform)
        return self._accounts[identity]

    def _transform(self, source: Transformed) -> Transform:
        edge = source.edge.node, source.edge.output_nr
        if edge not in self._of_this_part:
            if complexes := [x for x in source.parameters if self.parameters[x].is_complex()]:
                raise NotImplementedError(
                    f"global_batch() has no exact sum for {self._named(complexes)}, which is "
                    "complex; hold its real and imaginary parts instead"
                )
            self.is_depositing = False  # its probes are backward passes too
            self._of_this_part[edge] = Transform(source)
            self.is_depositing = True
        return self._of_this_part[edge]

    def deposit(self, place: Place, pieces: Callable[[Tensor], Iterable[Piece]]) -> None:
        """`pieces` turns the cells of a weight's elements into their terms."""
        for source, where in place:
            if isinstance(source, int):
                if source in self.sharding.slabs:
                    with plain():
                        where = self.sharding.slabs[source].own_cells(
                            where, self._tally(source).device
                        )
                self.deposit_own(source, where, pieces)
            elif where.numel():
                transform = self._transform(source)
                with plain():
                    tally = self._account(transform.identity, transform).tally
                    self._add(tally, pieces(transform.folded(where)))

    def deposit_own(
        self, number: int, where: Tensor, pieces: Callable[[Tensor], Iterable[Piece]]
    ) -> None:
        """The cells are those of this rank's part of a parameter."""
        with plain():
            tally = self._tally(number)
            found = list(pieces(where)) if where.numel() and tally.totals.cells else []
            self._dense |= {number for piece in found if isinstance(piece, Product)}
            self._add(tally, found)

    def _add(self, tally: Tally, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if all(x.numel() for x in piece.tensors()):
                self._budget.add(tally, piece.to(tally.device))

    def end_part(self) -> None:
        self._uses.add(frozenset(x.identity for x in self._of_this_part.values()))
        self._of_this_part = {}
        self.holds_a_part = bool(self.sharding.fsdp) and self.sharding.ranks.size > 1
        if not self.sharding.fsdp:
            self._join_corners(lambda _, own: [own])

    def spread_out(self) -> None:
        """Sharing out is slow, so it waits until some rank holds more than its share would take."""
        own = set(self._tallies), self._budget.is_exceeded()
        numbers, are_full = zip(
            *self.sharding.ranks.gather("the sums to share out", own), strict=True
        )
        for number in sorted(set().union(*numbers)) if any(are_full) else ():
            self._spread.take(number, self._tally(number))
        self.holds_a_part = False

    def _join_corners(self, gather: Gather) -> list[Identity]:
        """Add each tally to that of the largest tensor of which it is a corner. Return the rest."""
        known = [*dict.fromkeys(x for own in gather("transforms", [*self._accounts]) for x in own)]
        pairs = [(a, b) for a in known for b in known if a.could_be_a_corner_of(b)]
        if not pairs:
            return known
        held = {key: x.transform for key, x in self._accounts.items() if x.transform is not None}
        proved = []
        for a, b in pairs:
            with self.sharding.unsharded(a.parameters):
                proved += [(a, b)] if b in held and held[b].digest(a.shape) == a.digest else []
        proved = [pair for own in gather("corners", proved) for pair in own]
        largest = dict(sorted(proved, key=lambda pair: (pair[1].shape, pair[1].digest)))
        for small, large in largest.items():
            if small in self._accounts:
                tally = self._accounts.pop(small).tally
                with plain():
                    tally.fold()
                    corner = cells.whole(large.shape)[tuple(map(slice, small.shape))]
                    bins.merge_at(self._account(large).tally.totals, corner, tally.totals)
                self._budget.tallies.pop(tally, None)
        self._uses = {frozenset(largest.get(x, x) for x in use) for use in self._uses}
        return [identity for identity in known if identity not in largest]

    def _require_alike_parts(self, known: list[Identity], uses: list[Any], ranks: Ranks) -> None:
        for numbers in dict.fromkeys(identity.parameters for identity in known):
            kin = {identity for identity in known if identity.parameters == numbers}
            if not any(kin <= use for use in uses):
                message = (
                    f"the parts transformed {self._named(numbers)} in different ways before any "
                    "sample met the result, so the gradient would depend on the split. The "
                    "transformation may use a part's size, or state that each forward pass changes"
                )
                ranks.fail(NotImplementedError(message))

    def _send_back(self, count: int, ranks: Ranks) -> None:
        """A transform's gradient joins each parameter's sum as one more term, times the count."""
        known = self._join_corners(ranks.gather)
        if not known:
            return
        held = {key for key, account in self._accounts.items() if account.transform is not None}
        said = ranks.gather("the parts' transforms", (held, self._uses))
        self._require_alike_parts(known, [use for _, uses in said for use in uses], ranks)
        with plain():
            grads = rounded([self._account(identity).tally for identity in known], count, ranks)
        for identity in known:
            grad, transform = grads.pop(0), self._accounts.pop(identity).transform
            owner = next(rank for rank, (theirs, _) in enumerate(said) if identity in theirs)
            with self.sharding.unsharded(identity.parameters):
                found = transform.send_back(grad) if transform and owner == ranks.rank else ()
            for number, each in zip(identity.parameters, found, strict=False):
                if each is not None:
                    with plain():
                        times = torch.full((), count, dtype=WIDE, device=each.device)
                        terms = functools.partial(_products, each.to_dense(), times)
                    self.deposit(((number, cells.whole(each.shape)),), terms)

    def gradients(self, count: int, ranks: Ranks) -> dict[int, Tensor]:
        """Return the gradient of each parameter that some rank used."""
        self._send_back(count, ranks)
        said = ranks.gather("the parameters", (set(self._tallies), self.sparse, self._dense))
        used, sparse, dense = (set().union(*each) for each in zip(*said, strict=True))
        numbers, own = sorted(used - set(self._spread.shares)), self.sharding.own_part
        with plain():
            tallies = [self._tally(number) for number in numbers]
            found = rounded(tallies, count, ranks, lambda at, grad: own(numbers[at], grad))
            grads = dict(zip(numbers, found, strict=True))
            for number in sorted(self._spread.shares):
                grads[number] = own(
                    number, self._spread.rounded(number, self._tally(number), count)
                )
            return {at: x.to_sparse(1) if at in sparse - dense else x for at, x in grads.items()}
