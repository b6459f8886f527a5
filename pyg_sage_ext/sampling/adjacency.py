"""Batches of graphs whose `adj_t` is a torch sparse tensor, which PyG's loaders cannot slice."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_VALUE_ATTRIBUTE = "edge_adj_value"


@dataclass(frozen=True)
class AdjacencyTransform:
    """Build each batch's `adj_t` from its edges, then apply the user's `transform`.

    `formats` maps an edge type (`None` without types) to the layout of its `adj_t`, and to whether
    the graph also had an `edge_index`.
    """

    formats: dict[Any, tuple[torch.layout, bool]]
    transform: Callable[[Any], Any] | None

    def __call__(self, batch: Any) -> Any:
        for store in batch.edge_stores:
            if store._key not in self.formats:
                continue
            layout, has_edge_index = self.formats[store._key]
            values = store.pop(_VALUE_ATTRIBUTE)
            shape = *store.size()[::-1], *values.shape[1:]
            entries = store.edge_index.flip(0)
            adj_t = torch.sparse_coo_tensor(entries, values, shape, check_invariants=False)
            store.adj_t = adj_t.coalesce().to_sparse(layout=layout)
            if not has_edge_index:
                del store.edge_index
        return batch if self.transform is None else self.transform(batch)


def unpack_adjacency(data: Any, transform: Any) -> tuple[Any, Any]:
    """Return `data` with each torch sparse `adj_t` as edges, and a transform that restores it."""
    if not any(map(_has_torch_adjacency, getattr(data, "edge_stores", ()))):
        return data, transform
    data, formats = copy.copy(data), {}
    for store in filter(_has_torch_adjacency, data.edge_stores):
        formats[store._key] = store.adj_t.layout, "edge_index" in store
        adj_t = store.adj_t.to_sparse_coo().coalesce()
        if store._key is None and data.num_nodes != len(adj_t):
            raise ValueError(f"`adj_t` has {len(adj_t)} rows for {data.num_nodes} nodes")
        if store._key is None and "x" not in store:
            data.num_nodes = len(adj_t)
        del store.adj_t
        if "edge_index" not in store:
            store.edge_index = adj_t.indices().flip(0)
        store[_VALUE_ATTRIBUTE] = _get_edge_values(adj_t, store.edge_index)
    return data, AdjacencyTransform(formats, transform)


def _has_torch_adjacency(store: Any) -> bool:
    return isinstance(store.get("adj_t"), Tensor)


def _get_edge_values(adj_t: Tensor, edge_index: Tensor) -> Tensor:
    """Return each edge's entry in the coalesced `adj_t`. Parallel edges share theirs equally."""
    (target, source), width = adj_t.indices(), adj_t.size(1)
    keys = edge_index[1].long() * width + edge_index[0]
    keys, inverse, counts = keys.unique(return_inverse=True, return_counts=True)
    if not torch.equal(keys, target * width + source):
        raise ValueError("`adj_t` and `edge_index` hold different edges: delete one of them")
    values = adj_t.values()
    return (values / counts.view(-1, *[1] * (values.dim() - 1)))[inverse]
