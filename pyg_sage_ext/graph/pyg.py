"""`from_pyg`: the one route from PyG's containers to an `IndexedGraph`."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.graph_store import EdgeLayout
from torch_geometric.index import ptr2index

from pyg_sage_ext.graph.graph import Graph, count_nodes, unwrap_data
from pyg_sage_ext.graph.indexed import EdgeType, IndexedGraph, NodeType, Relation, get_end_types
from pyg_sage_ext.graph.structure import compute_structural_features
from pyg_sage_ext.graph.validation import validate_edge_data, validate_features
from pyg_sage_ext.ops.coo import COO, get_adjacency, to_coo
from pyg_sage_ext.ops.csr import CSR, check_edge_bounds, coo_to_csr, take_rows
from pyg_sage_ext.ops.features import FeatureView

# Node counts, then node attributes and edge attributes, each by type.
_Stores = tuple[dict[NodeType, int], dict[NodeType, Any], dict[EdgeType, Any]]


def from_pyg(
    graph: Any,
    dtype: torch.dtype | None = None,
    *,
    time_attr: str | None = None,
    weight_attr: str | None = None,
) -> IndexedGraph:
    """Validate and index a `Data`, `HeteroData`, `Graph` or `(FeatureStore, GraphStore)` pair.

    With a `dtype`, in which they must be finite, the result has views of the features, and the edge
    weights and attributes. Without one it has the structure alone, with each edge's original index.
    `time_attr` and `weight_attr` name the attributes that sampling follows.
    """
    if isinstance(graph, IndexedGraph):
        return graph
    data = unwrap_data(graph)
    read_stores = _read_remote_stores if isinstance(data, tuple) else _read_data_stores
    node_counts, node_stores, edge_stores = read_stores(data, time_attr, weight_attr)
    x_dict, node_keys = {}, {}
    for node_type, store in node_stores.items() if dtype is not None else ():
        if store.get("x") is not None:
            x_dict[node_type] = validate_features(store["x"], dtype or torch.float32)
            node_counts[node_type] = x_dict[node_type].shape[0]
        if 0 < len(store.get("node_key", ())) <= node_counts[node_type]:
            node_keys[node_type] = store["node_key"]

    node_time = {key: store[time_attr] for key, store in node_stores.items() if time_attr in store}
    has_edge_time = any(time_attr in store for store in edge_stores.values())
    if time_attr is not None and bool(node_time) == has_edge_time:
        location = "both nodes and edges" if has_edge_time else "neither nodes nor edges"
        raise ValueError(f"`time_attr={time_attr!r}` is an attribute of {location}")
    if weight_attr is not None and not any(weight_attr in store for store in edge_stores.values()):
        raise ValueError(f"`weight_attr={weight_attr!r}` is not an attribute of any edges")
    for node_type, time in node_time.items():
        _check_times(time, node_counts[node_type], "node")

    relations = {}
    for edge_type, store in edge_stores.items():
        splits = store.get("edge_split"), store.get("edge_split_weight")
        if isinstance(graph, Graph) and graph.index is not None:
            relations[edge_type] = Relation(graph.index, split=splits[0], split_weight=splits[1])
            continue
        src_type, dst_type = get_end_types(edge_type)
        size = node_counts[src_type], node_counts[dst_type]
        edges = _read_edges(store, size, dtype is not None)
        time = store.get(time_attr)
        if src_type in node_time:
            check_edge_bounds(edges.source, edges.target, *edges.size)
            time = node_time[src_type].to(edges.source.device)[edges.source.long()]
        weight = store.get(weight_attr)
        relations[edge_type] = _build_relation(edges, time, weight, splits, dtype is None)
    if dtype is not None and None in node_stores and None not in x_dict:
        x_dict[None] = FeatureView(compute_structural_features(relations[None].csr.degree))
    for node_type in node_counts.keys() - x_dict.keys() if dtype is not None else ():
        # A type without features has one constant, and is told apart by id embeddings.
        device = next((relation.csr.ptr.device for relation in relations.values()), None)
        x_dict[node_type] = FeatureView(torch.zeros(node_counts[node_type], 1, device=device))
    return IndexedGraph(node_counts, relations, x_dict, node_keys, node_time, graph)


def sort_relation_by_time(store: Any, size: tuple[int, int], edge_mask: Tensor | slice) -> Relation:
    """Return the edges of `store` in `edge_mask`, ordered by `time`. `size` is as in `CSR`."""
    _check_times(store["time"], store["edge_index"].size(1), "edge")
    weight, attr = (
        take_rows(validate_edge_data(store.get(name), name), edge_mask)
        for name in ("edge_weight", "edge_attr")
    )
    edges = to_coo(store["edge_index"][:, edge_mask], None, size, weight, attr, False)
    return _build_relation(edges, store["time"][edge_mask], None, (None, None), False)


def _read_edges(store: Any, size: tuple[int, int], with_edge_data: bool) -> COO:
    if with_edge_data:
        if (adjacency := get_adjacency(store)) is None:
            raise ValueError("The graph has no `edge_index`")
        weight, attr = (validate_edge_data(store.get(n), n) for n in ("edge_weight", "edge_attr"))
        return to_coo(adjacency, None, size, weight, attr, False)
    adjacency = store.get("edge_index", store.get("adj_t"))
    if "edge_index" not in store and (isinstance(adjacency, Tensor) or "adj" in store):
        raise ValueError("PyG's batches need `edge_index`, or `adj_t` as a `SparseTensor`")
    adjacency = torch.empty(2, 0, dtype=torch.long) if adjacency is None else adjacency
    return to_coo(adjacency, size, size, None, None, False)


def _build_relation(
    edges: COO, time: Tensor | None, weight: Tensor | None, splits: tuple[Any, Any], keep_perm: bool
) -> Relation:
    source, target, times, time_keys = edges.source, edges.target, None, None
    if time is None:
        needs_perm = keep_perm or any(v is not None for v in (edges.weight, edges.attr, splits[0]))
        ptr, col, perm = coo_to_csr(source, target, *edges.size, needs_perm)
    else:
        _check_times(time, len(source), "edge")
        times, rank = time.to(source.device).unique(return_inverse=True)
        order = rank.argsort(stable=True)
        ptr, col, perm = coo_to_csr(source[order], target[order], *edges.size, True)
        perm = order[perm]
        time_keys = target[perm].long() * len(times) + rank[perm]
    if weight is not None:
        if weight.shape != source.shape or not (weight.isfinite() & (weight >= 0)).all():
            raise ValueError("`weight_attr` must name one finite, non-negative value per edge")
        weight = weight.detach().to(source.device, torch.float64)[perm]
    if splits[0] is not None and len(splits[0]) != len(source):
        raise ValueError(f"`edge_split` has {len(splits[0])} values for {len(source)} edges")
    # An adjacency's values become edge weights, as they are in every sampled batch.
    csr = CSR(ptr, col, edges.size[0], take_rows(edges.weight, perm), take_rows(edges.attr, perm))
    split, split_weight = (take_rows(values, perm) for values in splits)
    return Relation(csr, perm if keep_perm else None, weight, times, time_keys, split, split_weight)


def _check_times(time: Tensor, count: int, owner: str) -> None:
    if time.shape != (count,) or time.isnan().any():
        raise ValueError(f"`time_attr` must name one time for each {owner}, and none may be NaN")


def _read_data_stores(data: Data | HeteroData, *names: str | None) -> _Stores:
    if isinstance(data, HeteroData):
        node_stores = {key: dict(store) for key, store in data.node_items()}
        node_counts = {key: count_nodes(store) for key, store in data.node_items()}
        if missing := {t for src, _, dst in data.edge_types for t in (src, dst)} - set(node_counts):
            raise ValueError(f"The node type {min(missing)!r} needs `x` or `num_nodes`")
        return node_counts, node_stores, {key: dict(store) for key, store in data.edge_items()}
    node_store, edge_store = dict(data._store), dict(data._store)
    for name in set(names) & set(node_store):
        del (node_store if data.is_edge_attr(name) else edge_store)[name]
    return {None: count_nodes(data)}, {None: node_store}, {None: edge_store}


def _read_remote_stores(data: tuple[Any, Any], *names: str | None) -> _Stores:
    feature_store, graph_store = data
    node_counts: dict[NodeType, int] = defaultdict(int)
    node_stores: dict[NodeType, Any] = defaultdict(dict)
    edge_stores: dict[EdgeType, Any] = defaultdict(dict)
    # Edge indices count in the layout that PyG's sampler prefers, which comes last.
    order = [EdgeLayout.CSR, EdgeLayout.COO, EdgeLayout.CSC]
    for attr in sorted(graph_store.get_all_edge_attrs(), key=lambda attr: order.index(attr.layout)):
        row, col = graph_store.get_edge_index(attr)
        row = ptr2index(row) if attr.layout == EdgeLayout.CSR else row
        col = ptr2index(col) if attr.layout == EdgeLayout.CSC else col
        edge_stores[attr.edge_type]["edge_index"] = torch.stack([row, col])
        size = attr.size or [int(index.max()) + 1 if index.numel() else 0 for index in (row, col)]
        for node_type, count in zip(get_end_types(attr.edge_type), size, strict=True):
            node_counts[node_type] = max(node_counts[node_type], count)
    for attr in feature_store.get_all_tensor_attrs():
        group, name = attr.group_name, attr.attr_name
        # In a homogeneous store, PyG takes `x` and `time` to be on nodes, and others on edges.
        is_node_attr = isinstance(group, str) or (group is None and name in ("x", "time"))
        if is_node_attr:
            count = feature_store.get_tensor_size(group, name, None)[0]
            node_counts[group] = max(node_counts[group], count)
        if name in names:
            values = torch.as_tensor(feature_store.get_tensor(group, name, None))
            (node_stores if is_node_attr else edge_stores)[group][name] = values
    return dict(node_counts), node_stores, edge_stores
