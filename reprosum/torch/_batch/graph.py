"""Checks a graph before backward() runs it: no sum over samples may be rounded on the way."""

from collections.abc import Callable
from typing import Any

from reprosum._libraries.torch import compat
from reprosum.torch._batch.origins import Node
from reprosum.torch._batch.state import State

_BROADCASTS = {
    f"{name}Backward{number}"
    for name in ("Add", "Sub", "Mul", "Div", "Expand", "Repeat", "Where", "Addcmul", "Lerp")
    for number in (0, 1)
}
# The edges of these nodes along which a layer's weights come.
_WEIGHT_EDGES = {
    "ConvolutionBackward0": (1, 2),
    "EmbeddingBackward0": (0,),
    "AddmmBackward0": (0, 2),
    "MmBackward0": (1,),
    "ReprosumMatmulBackward": (1, 2),
    "GeneratedBackwardFor_reprosum_matmul_defaultBackward": (1, 2),
    **{f"Native{kind}NormBackward0": (1, 2) for kind in ("Layer", "Group", "Batch")},
}

Follows = Callable[[Node, int, Node, int], bool]  # (node, edge, child, the child's result)
Parents = dict[Node, Node]  # each node of a graph, and the one that led to it


def _walk(roots: list[Node], follows: Follows | None = None) -> Parents:
    """Return each node that can be reached from the roots."""
    parents, waiting = dict.fromkeys(roots), list(roots)
    while waiting:
        node = waiting.pop()
        for at, (child, result) in enumerate(node.next_functions):
            is_new = child is not None and child not in parents
            if is_new and (follows is None or follows(node, at, child, result)):
                parents[child] = node
                waiting.append(child)
    return parents


def _culprit(state: State, node: Node, parents: Parents) -> tuple[str, str]:
    """Return the op that used a parameter on samples undetached, and why that matters."""
    path = [node]
    while parents[path[-1]] is not None:
        path.append(parents[path[-1]])
    for each in path[1:]:
        if each.name().startswith("Vmapped"):
            return "vmap", "a transform of torch.func that it cannot see into"
        if hasattr(each, "_forward_cls"):
            return each._forward_cls.__name__, "an autograd function that it cannot see into"
        if each._sequence_nr() in state.provenance.mixing_ops:
            return state.provenance.mixing_ops[each._sequence_nr()], ""
    why = "which ran outside the block, or under a transform of torch.func"
    return path[min(1, len(path) - 1)].name(), why


def require_no_leak(state: State, roots: list[Node]) -> Parents:
    """Refuse a graph that reaches a parameter other than by a use of ours. Return its nodes."""
    parents = _walk(roots)
    for node in parents:
        if isinstance(node, compat.LeafNode) and id(node.variable) in state.origins.numbers:
            name = state.gradients.names[state.origins.numbers[id(node.variable)]]
            if writer := state.provenance.writer_of(node.variable):
                raise NotImplementedError(
                    f"in global_batch(), {writer} changed {name} in place according to one part's "
                    "samples, as an embedding's max_norm does, so it would follow the split"
                )
            raise state.refusal(name, *_culprit(state, node, parents))
    return parents


def _shape(node: Node, result: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[result].shape)


def require_exact(state: State, graph: Parents, samples: int | None) -> None:
    """Refuse a use whose other operand was taken for a sample's tensor, but serves them all.

    A tensor from outside the model counts as a sample's. The mistake shows when the result can
    reach the loss only by being repeated for the whole batch.
    """

    def is_not_repeated(node: Any, _: int, child: Any, result: int) -> bool:
        if node.name() not in _BROADCASTS:
            return True
        whole, part = _shape(node, 0), _shape(child, result)
        if whole[:1] in ((), (1,)) or (len(part) == len(whole) and part[0] != 1):
            return True
        return samples == 1 or (samples != whole[0] and samples in part)  # the batch is not first

    def is_not_a_weight(node: Any, at: int, child: Any, result: int) -> bool:
        is_weight = at in _WEIGHT_EDGES.get(node.name(), ())
        is_batched = "atmul" in node.name() and len(_shape(child, result)) > 2
        return (is_batched or not is_weight) and is_not_repeated(node, at, child, result)

    roots = [node for node, parent in graph.items() if parent is None]
    nodes = [x for x in graph if hasattr(x, "use") and x.use.is_first]
    masked = [x for x in nodes if x.use.keeps_shape]
    for uses, follows in (nodes, is_not_repeated), (masked, is_not_a_weight):
        reached = _walk(roots, follows) if uses else {}
        for node in uses:
            if node not in reached:
                why = (
                    "whose other operand is random or comes from outside the model, and whose "
                    "result serves the whole batch. If that operand is the same for all samples, "
                    "make it a buffer or expand it to the batch"
                )
                raise state.refusal(node.use.names(), node.use.op, why)
