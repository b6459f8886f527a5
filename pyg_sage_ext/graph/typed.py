"""What a `HeteroData` needs before an encoder can read it: reverse edges, and a labelled type."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch_geometric.data import HeteroData

from pyg_sage_ext.graph.graph import get_data, unwrap_data, with_data
from pyg_sage_ext.graph.indexed import EdgeType, IndexedGraph, NodeType
from pyg_sage_ext.graph.pyg import from_pyg
from pyg_sage_ext.ops.csr import check_edge_index

REVERSE_PREFIX = "rev_"


def get_reverse_type(edge_type: Any) -> tuple[str, str, str]:
    """Return the reverse of `edge_type` by `ToUndirected`'s naming, which this also undoes."""
    src, name, dst = edge_type
    is_prefixed = name.startswith(REVERSE_PREFIX)
    return dst, name.removeprefix(REVERSE_PREFIX) if is_prefixed else REVERSE_PREFIX + name, src


def add_reverse_edges(data: HeteroData, required: Iterable[EdgeType] | None = None) -> HeteroData:
    """Return a shallow copy of `data` in which messages can pass both ways between node types.

    An edge type gets a reverse, named as by `ToUndirected`, unless it has one under any name;
    or given the `required` edge types of a model, if they include it.
    """
    data, edge_types = copy.copy(data), data.edge_types
    required = None if required is None else set(required)
    for edge_type in edge_types:
        check_edge_index(data[edge_type].get("edge_index"), f"`edge_index` of {edge_type}")
    for src, name, dst in edge_types:
        reverse, store = (dst, REVERSE_PREFIX + name, src), data[src, name, dst]
        if required is None:
            is_needed = not any(is_reverse(data, (src, name, dst), other) for other in edge_types)
        else:
            is_needed = reverse in required
        if is_needed and reverse not in data.edge_types:
            data[reverse].edge_index = store.edge_index.flip(0)
            for attribute in "edge_weight", "edge_split", "time":
                data[reverse][attribute] = store.get(attribute)
    return data


def is_reverse(data: HeteroData, edge_type: Any, other: Any) -> bool:
    """Whether `other` is the reverse of `edge_type`, by its name or by their shared edges."""
    if edge_type[::2] != other[::-2]:
        return False
    if REVERSE_PREFIX + edge_type[1] == other[1] or REVERSE_PREFIX + other[1] == edge_type[1]:
        return True
    (src, dst), (other_src, other_dst) = (data[key].edge_index.long() for key in (edge_type, other))
    is_shared = torch.isin(other_dst << 32 | other_src, src << 32 | dst)
    return 2 * int(is_shared.sum()) > max(min(len(src), len(other_src)), len(src) / 4)


def index_typed_graph(
    graph: Any, dtype: torch.dtype, seed_type: NodeType, required: Iterable[EdgeType] | None = None
) -> IndexedGraph:
    """Return a `HeteroData` or a `TypedGraph` indexed, after `add_reverse_edges`."""
    data = add_reverse_edges(unwrap_data(graph), required)
    return replace(from_pyg(with_data(graph, data), dtype), seed_type=seed_type)


def get_label_store(graph: Any) -> tuple[NodeType, Any]:
    """Return the node type that has the labels and masks, and the store that holds them.

    Without any, it is the first type that has features, or else the first.
    """
    if not isinstance(data := unwrap_data(graph), HeteroData):
        return None, get_data(graph)
    if not data.node_types:
        raise ValueError("The graph has no node type: give each one `x` or `num_nodes`")
    for names in {"y"}, {"train_mask", "val_mask", "test_mask"}, {"x"}:
        node_types = [key for key, store in data.node_items() if names & set(store.keys())]
        if len(node_types) > 1 and "x" not in names:
            raise ValueError(f"Exactly one node type may have labels or masks, got {node_types}")
        if node_types:
            break
    node_type = (node_types or data.node_types)[0]
    return node_type, data[node_type]
