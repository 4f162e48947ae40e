"""Checks that a part's samples do not depend on each other.

Two gradients are sent back, each from the losses of other samples. Where a parameter meets the
samples, every element belongs to one sample, so no element may get both.

We call the graph's nodes ourselves. Autograd's engine would also run the user's hooks, FSDP's
collectives and each checkpoint's forward pass, any of which may change something.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from reprosum._libraries.torch import compat
from reprosum.torch._batch.graph import Parents
from reprosum.torch._batch.origins import Node
from reprosum.torch._batch.state import State
from reprosum.torch._batch.uses import WeightUse
from reprosum.torch._host.bookkeeping import bookkeeping, tensors_in
from reprosum.torch._host.dispatch_keys import untraced
from reprosum.torch._host.dtensors import is_sharded
from reprosum.torch._ops.keys import Batch

# A check takes about a backward pass, so each kind of graph has one in this many parts.
EVERY = 100

# These couple the samples, but exactly.
_BATCH_NORMS = "NativeBatchNormBackward0", "AcrossRanksBackward", "ChannelMeansBackward"
_LAYERS = "reprosum.matmul", "aten.mm", "aten.addmm", "aten.convolution"
_GRAPH_OPS = "Scatter", "scatter", "IndexAdd", "Sparse", "_Update", "_Gather"

# By a model's first parameter, how many parts have had each kind of graph.
_seen: Any = WeakIdKeyDictionary()

# For each result of a node, both gradients; or only one, while the losses are still one number.
Probes = dict[int, list[Tensor]]


class FollowsTheSplit(NotImplementedError):
    """Another split of the batch would give other bits."""


def _can_call(node: Node) -> bool:
    function = getattr(node, "_forward_cls", None)
    if function is not None and "reprosum" not in f"{function.__module__} {function.__name__}":
        return False
    for name in compat.saved_names(node.__class__):
        held = compat.packed_by(node, name)
        for saved in held if isinstance(held, tuple) else [held]:
            if saved is not None and saved.unpack_hook is not None:
                return False
        for x in tensors_in(node.saved_tensors if function else compat.saved_by(node, name)):
            # FSDP frees its weights between the passes.
            if is_sharded(x) or (x.layout is torch.strided and not x.untyped_storage().size()):
                return False
    return "BatchNorm" not in node.name()


def _sent_back(node: Node, grads: list[Tensor | None]) -> list[Tensor | None]:
    """Return a gradient for each edge, or none if this node cannot be passed."""
    if hasattr(node, "use") or node.name() in _BATCH_NORMS:
        return grads[:1]
    with contextlib.suppress(RuntimeError):  # the real pass will say what is wrong
        if _can_call(node):
            if not hasattr(node, "_forward_cls"):
                return list(out) if isinstance(out := node(*grads), tuple) else [out]
            out = node.apply(*grads)
            out = out if isinstance(out, tuple) else (out,)
            # It returns one for every argument, but only the tensors have edges.
            wanted = (x for x, needs in zip(out, node.needs_input_grad, strict=False) if needs)
            return [child and next(wanted) for child, _ in node.next_functions]
    return []


def _in_order(graph: Parents) -> list[Node]:
    """Return the nodes, each before its children."""
    children = {node: [x for x, _ in node.next_functions if x is not None] for node in graph}
    parents = collections.Counter(x for each in children.values() for x in each)
    order = [node for node in graph if not parents[node]]
    for node in order:
        for child in children[node]:
            parents[child] -= 1
            if not parents[child]:
                order.append(child)
    return order


def _two_probes(grad: Tensor, is_live: Tensor, count: int, has_rows: bool = False) -> list[Tensor]:
    """Return two gradients, each of which is zero outside its own samples.

    has_rows says that the first axis is the samples'. In any layout, the first and the last element
    are of different samples if any are.
    """
    ours, theirs = torch.zeros(2, *grad.shape, dtype=torch.bool, device=grad.device)
    if has_rows or (len(grad) == count and count not in grad.shape[1:]):
        ours[count // 2] = True
        theirs = ~ours
    elif len(live := is_live.reshape(-1).nonzero()) > 1:
        ours.view(-1)[live[-1]] = theirs.view(-1)[live[0]] = True
        if not grad.numel() % count and live[-1] >= grad.numel() // count:
            theirs.view(count, -1)[0] = True  # most likely, all of the first sample's
    uneven = torch.linspace(1, 2, grad.numel(), device=grad.device).view(grad.shape)
    return [(grad * uneven * mask).to(grad.dtype) for mask in (ours, theirs)]


def _is_one_samples(is_reached: Tensor, count: int, batch: Batch | None) -> bool:
    """Say whether some reading of the axes puts all these elements in one sample."""
    axes = [at for at, size in enumerate(is_reached.shape) if size == count]
    if not axes and is_reached.ndim and not len(is_reached) % count:
        is_reached, axes = is_reached.reshape(count, -1), [0]
    reached = is_reached.nonzero().cpu().numpy()
    rows = [x for x in (batch.rows if batch else ()) if (len(x),) == is_reached.shape[:1]]
    owners = [*(reached[:, at] for at in axes), *(x[reached[:, 0]] for x in rows)]
    return any(x.min() == x.max() for x in owners)


def _pass_on(node: Node, given: Probes, waiting: dict[Node, Probes], count: int) -> None:
    results = range(len(node._input_metadata))
    sent = []
    for side in range(max(map(len, given.values()))):
        own = {at: grads[side] for at, grads in given.items() if side < len(grads)}
        sent.append(_sent_back(node, [own.get(at) for at in results]))
    for (child, result), *grads in zip(node.next_functions, *sent, strict=False):
        if child is None or any(x is None or is_sharded(x) for x in grads):
            continue
        form = child._input_metadata[result]
        grads = [x.to_dense().sum_to_size(form.shape).to(form.dtype) for x in grads]
        if len(grads) == 1 and grads[0].numel() > 1:
            grads = _two_probes(grads[0], grads[0] != 0, count)
        held = waiting[child].setdefault(result, grads)
        if held is not grads:
            waiting[child][result] = [a + b for a, b in zip(held, grads, strict=False)]


def _shared_elements(
    roots: list[Tensor], are_rows: bool, graph: Parents, count: int, stops_at_layers: bool
) -> Iterator[tuple[WeightUse, Tensor]]:
    """Yield each use where both probes reach an element, with what the first of them reaches."""
    order, below = _in_order(graph), dict[Any, Any]()
    for node in reversed(order):
        nearest = (below[x] for x, _ in node.next_functions if below.get(x))
        below[node] = getattr(node, "use", None) or next(nearest, None)
    waiting: dict[Node, Probes] = collections.defaultdict(dict)
    for x in roots:
        ones = torch.ones_like(x)
        start = [ones] if x.numel() == 1 else _two_probes(ones, x != 0, count, are_rows)
        waiting[x.grad_fn][x.output_nr] = start
    for node in order:
        if not ((given := waiting.pop(node, None)) and below[node]):
            continue
        is_use = hasattr(node, "use")
        # A node that we cannot pass stands for the uses behind it.
        for grads in given.values() if is_use or not _can_call(node) else ():
            ours, *theirs = (x.abs() > 0 for x in grads)  # 0 * inf reaches nothing
            if theirs and (ours & theirs[0]).any():
                yield below[node], ours
        if not (stops_at_layers and is_use and node.use.op in _LAYERS):
            _pass_on(node, given, waiting, count)


def _is_due(state: State, kinds: frozenset[str]) -> bool:
    seen = _seen.setdefault(state.gradients.parameters[0], collections.Counter())
    seen[kinds] += 1
    return bool((seen[kinds] - 1) % EVERY == 0)


def check(state: State, roots: list[Tensor], are_rows: bool, graph: Parents) -> None:
    """Raise if a part's samples depend on each other. Only some parts are checked.

    The roots are losses, or else they have one row for each sample.
    Without samples(), a row of the losses may be a token or a node of one sample. Those meet inside
    the model, so only what follows its last layers is checked then.
    """
    batch, roots = state.samples_of_this_part(), [x for x in roots if x.numel()]
    if not roots or any(map(is_sharded, roots)):
        return
    count = len(batch.ids) if batch else len(roots[0]) if roots[0].ndim else 1
    kinds = frozenset(node.name() for node in graph)
    is_unclear = batch is None and any(op in kind for kind in kinds for op in _GRAPH_OPS)
    if count < 2 or is_unclear or not _is_due(state, kinds):
        return
    with bookkeeping(), untraced():
        found = [
            (use, not are_rows and _is_one_samples(reached, count, batch))
            for use, reached in _shared_elements(roots, are_rows, graph, count, batch is None)
        ]
    # If both probes stay within one sample, we have misread whose losses they are.
    if found and not any(is_misread for _, is_misread in found):
        del _seen[state.gradients.parameters[0]]
        advice = "" if batch else ". If this part is a single sample, say so with samples()"
        place = (
            "in backward_jointly()'s losses, not its encode"
            if are_rows
            else "in backward_jointly()"
        )
        raise FollowsTheSplit(
            "in global_batch(), the samples depend on each other: the losses of two of them send "
            f"gradients to the same result of {found[0][0].op} with {found[0][0].names()}, so "
            "another split would give other weights. A contrastive loss, a balancing loss and "
            f"statistics over the batch all do that; those belong {place}{advice}"
        )
