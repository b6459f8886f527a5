"""The description of a graph that is printed before training."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch_geometric.data import Data

from pyg_sage_ext.graph.graph import Graph, TypedGraph, count_nodes, get_data
from pyg_sage_ext.graph.schema import join_names
from pyg_sage_ext.graph.splits import read_masks
from pyg_sage_ext.graph.subgraph import CHUNK_EDGES, iter_target_chunks
from pyg_sage_ext.ops.csr import CSR


def format_summary(
    node_count: int,
    edge_count: int,
    is_directed: bool,
    *,
    split_sizes: Sequence[int],
    y: NDArray | None,
    class_names: Sequence[str] | None,
    features: str,
    excluded_columns: Mapping[str, str],
) -> str:
    """Return a few lines of text. `excluded_columns` gives the reason for each unused column."""
    direction = "directed" if is_directed else "undirected"
    lines = [f"{node_count:,} nodes, {edge_count:,} {direction} edges"]
    if y is not None:
        counts = np.bincount(y[y >= 0].astype(np.int64)) if y.ndim == 1 else (y > 0).sum(0)
        names = class_names or range(len(counts))
        classes = [f"{name} ({count:,})" for name, count in zip(names, counts, strict=False)]
        lines.append(
            f"{len(classes)} {'classes' if y.ndim == 1 else 'labels'}: {join_names(classes)}"
        )
        lines.append("split: {:,} train, {:,} val, {:,} test".format(*split_sizes))
    return "\n".join([*lines, features, *format_excluded(excluded_columns)])


def format_excluded(reasons: Mapping[str, str]) -> list[str]:
    """Return a line for each of the `reasons` for which columns were left out."""
    return [
        f"left out: {join_names([name for name in reasons if reasons[name] == reason])} ({reason})"
        for reason in dict.fromkeys(reasons.values())
    ]


def summarize_graph(graph: Data | Graph | TypedGraph) -> str:
    """Return `format_summary` for a graph that was not read from tables just now."""
    if isinstance(graph, TypedGraph):
        return summarize_typed_graph(graph)
    data, source = get_data(graph), graph if isinstance(graph, Graph) else None
    schema, node_count = source and source.schema, count_nodes(data)
    is_directed = (
        bool(schema.options["directed"])
        if schema
        else "edge_index" not in data or data.is_directed()
    )
    index = source.index if source else None
    edge_count = data.num_edges if index is None else len(index.col)
    if not is_directed:  # A self-loop is stored once, and any other edge in both directions.
        edge_count = (edge_count + _count_self_loops(data, index)) // 2
    return format_summary(
        node_count,
        edge_count,
        is_directed,
        split_sizes=[int(mask.sum()) for mask in read_masks(data, node_count, False).values()],
        y=None if data.y is None else data.y.numpy(),
        class_names=source.class_names if source else None,
        features=repr(schema) if schema else f"{data.num_features:,} features",
        excluded_columns={},
    )


def _count_self_loops(data: Data, index: CSR | None) -> int:
    if index is None:
        return int((data.edge_index[0] == data.edge_index[1]).sum())
    count = 0
    for chunk in iter_target_chunks(index.ptr, CHUNK_EDGES, index.num_dst):
        edges = index.select_targets(chunk)
        count += int((edges.get_targets() + chunk.start == edges.col).sum())
    return count


def summarize_typed_graph(graph: TypedGraph) -> str:
    """Return the number of nodes and edges of each type, and the features."""
    nodes = ", ".join(f"{len(ids):,} {name}" for name, ids in graph.node_ids.items())
    edges = ", ".join(f"{s.num_edges:,} {'-'.join(key)}" for key, s in graph.data.edge_items())
    return f"nodes: {nodes}\nedges: {edges}\n{graph.schema or ''}".rstrip()
