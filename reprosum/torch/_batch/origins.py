"""Where a weight's elements come from. A weight is a shared tensor that needs a gradient.

Copies, views and selections only move terms, so their results keep the cells of their sources.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Arguments, Op, Options
from reprosum.torch._exact import cells
from reprosum.torch._host.bookkeeping import bookkeeping, bookkeeping_on, tensors_in
from reprosum.torch._ops.common import DOUBLE
from reprosum.torch._sharded.presence import whole

Node = Any  # of autograd's graph, whose own type lacks most of the attributes

RESHAPES = {"view", "_unsafe_view", "_reshape_alias"}
COPIES = {"clone", "_to_copy", "alias"}
VIEWS = {
    *("t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "diagonal", "unfold"),
    *("select", "slice", "unbind", "split", "split_with_sizes"),
    *("unsafe_split", "unsafe_split_with_sizes"),
}
SELECTIONS = {"embedding", "index", "index_select", "gather", "take", "masked_select"}
REARRANGEMENTS = {
    *("cat", "stack", "repeat", "flip", "roll", "rot90", "tril", "triu", "diag_embed"),
    *("block_diag", "where", "masked_fill", "constant_pad_nd", "pixel_shuffle", "pixel_unshuffle"),
    *(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2, 3)),
}
MOVES = RESHAPES | COPIES | VIEWS | SELECTIONS | REARRANGEMENTS


@dataclasses.dataclass(eq=False)
class Transformed:
    """The result of arithmetic on parameters alone."""

    edge: GradientEdge
    values: Tensor  # a copy, since samples may be written into the tensor
    parameters: tuple[int, ...]
    leaves: list[Tensor]  # under FSDP these are the parameters' gathered copies


# Each source is a parameter's number or a transformed tensor, with the cells that it fills.
Origin = tuple[tuple[int | Transformed, Tensor], ...]


def leaves_behind(root: Node) -> list[Tensor]:
    seen, waiting, leaves = {root}, [root], []
    while waiting:
        node = waiting.pop()
        leaves += [node.variable] if isinstance(node, compat.LeafNode) else []
        fresh = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= fresh
        waiting += fresh
    return leaves


def _selector(
    op: Op, name: str, arguments: Arguments, options: Options
) -> Callable[[Tensor], Tensor]:
    if name == "embedding":
        return lambda x: x[arguments[1].long()]
    return lambda x: op(x, *arguments[1:], **options)


def _rearranged(op: Op, name: str, arguments: Arguments, source: Tensor, where: Tensor) -> Tensor:
    """Run the op on cell numbers. They count from 1, so that its zeros stand for no cell."""

    def numbered(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [numbered(each) for each in x]
        if x is source:
            return cells.listed(where, source.device).to(DOUBLE) - cells.NOWHERE
        is_values = isinstance(x, Tensor) and (x.is_floating_point() or name in ("cat", "stack"))
        return torch.zeros(x.shape, dtype=DOUBLE, device=x.device) if is_values else x

    given = numbered(arguments)
    if name in ("masked_fill", "constant_pad_nd") and not tensors_in(given[2:]):
        given[2:] = [0]
    out: Tensor = op(*given).long() + cells.NOWHERE
    return out


class Origins:
    """Finds each weight's origin, and keeps it on the weight's node."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        self._token = object()  # a node may outlive its block

    def _number(self, leaf: Tensor) -> int:
        return self.numbers.get(id(leaf), -1)

    def of(self, x: Tensor) -> Origin | None:
        """Return a weight's origin, unless it has to do with a leaf that is not of this batch."""
        node: Node = x.grad_fn
        if node is not None and (self._token, x.output_nr) in node.metadata:
            origin: Origin = node.metadata[self._token, x.output_nr]
            return origin
        leaves = sorted([x] if node is None else leaves_behind(node), key=self._number)
        numbers = tuple(map(self._number, leaves))
        if not numbers or min(numbers) < 0 or x.is_complex() or x.layout is not torch.strided:
            return None
        source: int | Transformed = numbers[0]
        if node is not None:
            values = whole(x)
            # On torch 2.11 a bare Python node would not keep its graph alive.
            with bookkeeping_on(x):
                edge = get_gradient_edge(x)
            with bookkeeping():
                source = Transformed(edge, values.clone(), numbers, leaves)
        with bookkeeping():
            return ((source, cells.whole(x.shape)),)

    def keep(self, outs: list[Tensor], origins: list[Origin]) -> None:
        for out, origin in zip(outs, origins, strict=True):
            node: Node = out.grad_fn
            if node is not None and out.is_floating_point() and out.layout is torch.strided:
                node.metadata[self._token, out.output_nr] = origin


def moved(
    op: Op,
    arguments: Arguments,
    options: Options,
    weights: dict[Tensor, Origin],
    outs: list[Tensor],
) -> list[Origin]:
    """Return the origin of each of a move's results."""
    name, device = op.overloadpacket.__name__, outs[0].device
    if name in SELECTIONS | REARRANGEMENTS:
        arguments = compat.tree_map_only(
            Tensor, lambda x: x if x in weights else whole(x), arguments
        )

    def follow(weight: Tensor, where: Tensor) -> list[Tensor]:
        if name in COPIES:
            return [where]
        if name in RESHAPES:
            return [cells.reshaped(where, outs[0].shape, device)]
        if name in VIEWS:
            return tensors_in(op(where, *arguments[1:], **options))
        if name in REARRANGEMENTS:
            return [_rearranged(op, name, arguments, weight, where)]
        picked = cells.selected(where, _selector(op, name, arguments, options), device)
        if name == "embedding" and len(arguments) > 2 and arguments[2] >= 0:
            picked[arguments[1] == arguments[2]] = cells.NOWHERE
        return [picked]

    with bookkeeping():
        found = [
            [(source, each) for each in follow(weight, where)]
            for weight, origin in weights.items()
            for source, where in origin
        ]
    return list(zip(*found, strict=True))
