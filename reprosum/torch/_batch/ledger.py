"""All of a batch's tallies: the parameters', and those of transformed tensors."""

import dataclasses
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
from reprosum.torch._batch.tally import Budget, Tally
from reprosum.torch._batch.transforms import Identity, Transform
from reprosum.torch._gradients import gradient_dtype
from reprosum.torch._ops.common import WIDE

Gather = Callable[[str, Any], list[Any]]


@dataclasses.dataclass
class _Account:
    tally: Tally
    transform: Transform | None  # None on a rank that never computed it


class Ledger:
    def __init__(self, parameters: list[Tensor], names: list[str]) -> None:
        self.parameters, self.names = parameters, names
        self.is_depositing = False  # whether the running backward pass would write to .grad
        self.sparse: set[int] = set()  # tables that were asked for sparse gradients...
        self._dense: set[int] = set()  # ...which a product overrules
        self._budget = Budget(sum(x.numel() for x in parameters if x.requires_grad))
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
            self._tallies[number] = Tally(x.shape, gradient_dtype(x), x.device)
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
            self._of_this_part[edge] = Transform(source, self.parameters)
            self.is_depositing = True
        return self._of_this_part[edge]

    def deposit(self, place: Place, pieces: Callable[[Tensor], Iterable[Piece]]) -> None:
        """`pieces` turns the cells of a weight's elements into their terms."""
        for source, where in place:
            if isinstance(source, int):
                tally = self._tally(source)
            elif where.numel():
                transform = self._transform(source)
                tally = self._account(transform.identity, transform).tally
                with plain():
                    where = transform.folded(where)
            with plain():
                for piece in pieces(where) if where.numel() else ():
                    if isinstance(piece, Product) and isinstance(source, int):
                        self._dense.add(source)
                    if all(x.numel() for x in piece.tensors()):
                        self._budget.add(tally, piece.to(tally.device))

    def end_part(self) -> None:
        self._uses.add(frozenset(x.identity for x in self._of_this_part.values()))
        self._of_this_part = {}
        self._join_corners(lambda _, own: [own])

    def _join_corners(self, gather: Gather) -> list[Identity]:
        """Add each tally to that of the largest tensor of which it is a corner. Return the rest."""
        known = [*dict.fromkeys(x for own in gather("transforms", [*self._accounts]) for x in own)]
        pairs = [(a, b) for a in known for b in known if a.could_be_a_corner_of(b)]
        if not pairs:
            return known
        held = {key: x.transform for key, x in self._accounts.items() if x.transform is not None}
        proved = [(a, b) for a, b in pairs if b in held and held[b].digest(a.shape) == a.digest]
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
            if transform is None or owner != ranks.rank:
                continue
            for number, found in zip(identity.parameters, transform.send_back(grad), strict=True):
                if found is not None:
                    with plain():
                        times = found.new_full((), count, dtype=WIDE, layout=torch.strided)
                        terms = Terms(cells.whole(found.shape), found.to_dense(), times)
                        self._budget.add(self._tally(number), terms)

    def gradients(self, count: int, ranks: Ranks) -> dict[int, Tensor]:
        """Return the gradient of each parameter that some rank used."""
        self._send_back(count, ranks)
        said = ranks.gather("the parameters", (set(self._tallies), self.sparse, self._dense))
        used, sparse, dense = (set().union(*each) for each in zip(*said, strict=True))
        with plain():
            grads = rounded([self._tally(number) for number in sorted(used)], count, ranks)
            return {
                number: grad.to_sparse(1) if number in sparse - dense else grad
                for number, grad in zip(sorted(used), grads, strict=True)
            }
