"""PyTorch Geometric's batches, in which the samples' nodes and edges are concatenated."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate


def _class(name: str) -> Any:
    """Return one of PyG's classes, or no class if nobody has imported it."""
    return getattr(sys.modules.get("torch_geometric.data"), name, ())


def is_graph(x: Any) -> bool:
    return isinstance(x, (_class("Data"), _class("HeteroData")))


def collate(samples: list[Any]) -> Any:
    """Collate as torch does, and graphs as PyG does."""
    first = samples[0]
    if is_graph(first):
        return _class("Batch").from_data_list(samples)
    if type(first) in (tuple, list) and any(map(is_graph, first)):
        return [collate(list(each)) for each in zip(*samples, strict=True)]
    return default_collate(samples)


def _of_edges(edges: Any, sources: Tensor, can_loop: bool) -> list[Tensor]:
    """A layer may add a loop to each node, having removed the old ones or not."""
    if not isinstance(edges, Tensor) or edges.layout is not torch.strided:
        return []
    owners = sources[edges[0]]
    if not can_loop:
        return [owners]
    return [owners, *(torch.cat([x, sources]) for x in (owners, owners[edges[0] != edges[1]]))]


def rows_of(part: Any) -> list[Tensor]:
    """Return samples()'s `rows` for the batches of graphs in a part."""
    if isinstance(part, dict | tuple | list):
        held = part.values() if isinstance(part, dict) else part
        return [x for each in held for x in rows_of(each)]
    if not isinstance(part, _class("Batch")):
        return []
    found = [store.batch for store in part.node_stores if "batch" in store]
    if not hasattr(type(part), "edge_types"):
        return found + (_of_edges(part.edge_index, found[0], True) if found else [])
    for (source, _, target), store in part.edge_items():
        found += _of_edges(store.get("edge_index"), part[source].batch, source == target)
    return found
