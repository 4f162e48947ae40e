"""The number of losses is the default count only where it does not follow the split."""

import math

from torch import Tensor

from reprosum._libraries.torch import compat
from reprosum.torch._batch.origins import Node
from reprosum.torch._host.bookkeeping import bookkeeping
from reprosum.torch._host.dispatch_keys import untraced
from reprosum.torch._ops.keys import Batch

_BY_CLASS = "NllLossBackward0", "NllLoss2DBackward0"
_MASKS = {
    "MulBackward0": ("self", "other"),
    "MaskedFillBackward0": ("mask",),
    "WhereBackward0": ("condition",),
}


def _same_size_nodes(losses: Tensor) -> tuple[list[Node], bool]:
    """Return the last steps that made the losses, and whether any had a larger operand."""
    found: list[Node] = [losses.grad_fn] if losses.grad_fn else []
    is_reduced = False
    for node in found:
        for child, result in node.next_functions if not hasattr(node, "use") else ():
            size = 0 if child is None else _size(child, result)
            if size == losses.numel() and child not in found:
                found.append(child)
            is_reduced |= size > losses.numel()
    return found, is_reduced


def _size(node: Node, result: int) -> int:
    return math.prod(node._input_metadata[result].shape)


def _saved(node: Node, name: str) -> Tensor | None:
    """Return a tensor that a node saved, or None if reading it might rerun a checkpoint."""
    return None if compat.packed_by(node, name).unpack_hook else compat.saved_by(node, name)


def _has_padding(node: Node, is_ragged: bool) -> bool:
    with bookkeeping(), untraced():
        if node.name() in _BY_CLASS and (labels := _saved(node, "target")) is not None:
            unsigned = compat.saved_by(node, "ignore_index")
            ignored = (unsigned + 2**63) % 2**64 - 2**63
            return bool((labels == ignored).any())
        saved = [_saved(node, name) for name in _MASKS.get(node.name(), ()) if is_ragged]
        masks = [x for x in saved if x is not None and x.ndim and not x.requires_grad]
        return any(((x == 0) | (x == 1)).all() and x.any() != x.all() for x in masks)


def default_count(losses: Tensor, batch: Batch | None) -> int:
    """Return the number of losses, or raise if that would follow the split."""
    if batch is not None and losses.numel() == len(batch.ids):
        return losses.numel()
    nodes, is_reduced = _same_size_nodes(losses)
    if losses.ndim == 0 and is_reduced:
        raise ValueError(
            "losses is one number, reduced from several, so its weight would follow the size of "
            'the part. Give the losses unreduced, as reduction="none" does, or pass count=1 if '
            "the part is a single sample"
        )
    if any(_has_padding(node, batch is not None and batch.is_ragged) for node in nodes):
        raise ValueError(
            "losses holds zeros for padding or ignored labels, so their number would follow the "
            "split. Pass the number of real ones as count, such as (labels != -100).sum()"
        )
    return losses.numel()
