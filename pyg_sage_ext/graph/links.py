"""The graph that a link predictor reads: the links to predict, and the edges that carry messages.

Where the links join two node types, such as users and items, messages only pass from items to
users. So a user's links affect no other node, and a new user needs no training.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from pyg_sage_ext.backends.formulas import hash_counter
from pyg_sage_ext.graph.graph import Graph, get_data, unwrap_data, with_data
from pyg_sage_ext.graph.indexed import EdgeType, IndexedGraph, NodeType, Relation, get_end_types
from pyg_sage_ext.graph.pyg import from_pyg
from pyg_sage_ext.graph.typed import REVERSE_PREFIX, add_reverse_edges, is_reverse
from pyg_sage_ext.graph.visits import VisitCounter, get_visit_type
from pyg_sage_ext.ops.csr import CSR, check_edge_bounds, check_edge_index, concat_ranges, coo_to_csr

RECENT_PREFIX = "recent_"
# The length of the second, shorter history that a user has if the links have times.
RECENT_COUNT = 5


def choose_edge_type(graph: Any, edge_type: Sequence[str] | None) -> EdgeType:
    """Return the type of the links: `edge_type`, or else the only one that is not a reverse."""
    data = unwrap_data(graph)
    if not isinstance(data, HeteroData):
        get_data(data)
        if edge_type is not None:
            raise ValueError(f"`edge_type={edge_type!r}` was given, but the graph has no types")
        return None
    candidates = [key for key in data.edge_types if not key[1].startswith(REVERSE_PREFIX)]
    if edge_type is None and len(candidates) == 2 and is_reverse(data, *candidates):
        candidates = candidates[:1]
    if edge_type is None and len(candidates) != 1:
        raise ValueError(f"Pass `edge_type` to name the links to predict, among {candidates}")
    key: Any = candidates[0] if edge_type is None else tuple(edge_type)
    if key not in data.edge_types:
        raise ValueError(f"The graph has no edge type {key}, only {data.edge_types}")
    return key


def is_bipartite(edge_type: EdgeType) -> bool:
    return edge_type is not None and edge_type[0] != edge_type[2]


def list_history_types(edge_type: Any, has_time: bool) -> list[EdgeType]:
    """Return the edge types from items to users: all links, and with times, the latest ones."""
    src, name, dst = edge_type
    return [(dst, prefix + name, src) for prefix in (REVERSE_PREFIX, RECENT_PREFIX)[: 1 + has_time]]


def index_link_graph(
    graph: Any,
    edge_type: EdgeType,
    dtype: torch.dtype,
    use_time: bool | None = None,
    required: Sequence[EdgeType] | None = None,
) -> IndexedGraph:
    """Return `graph` with its `links` and their `link_time`.

    `use_time` and the `required` edge types are a trained model's; otherwise the graph decides.
    """
    data = unwrap_data(graph)
    store = data if edge_type is None else data[edge_type]
    is_stored = isinstance(graph, Graph) and graph.index is not None
    check_edge_index(
        edge_index := graph.index.get_pairs().flip(0) if is_stored else store.get("edge_index")
    )
    time = store.get("time") if use_time is not False else None
    if edge_type is None and time is not None and len(time) != edge_index.size(1):
        time = None  # It belongs to the nodes.
    if use_time and time is None and edge_index.size(1):
        raise ValueError("The model was trained with the edges' `time`, but this graph has none")
    if time is not None and (time.shape != edge_index.shape[1:] or time.isnan().any()):
        raise ValueError("`time` must have one value for each link, and none may be NaN")

    src_type, dst_type = get_end_types(edge_type)
    if edge_type is not None:
        graph = with_data(graph, add_reverse_edges(data, required))
        data = copy.copy(unwrap_data(graph))
        # The reverse of the links would reveal them, and so would any message from a user.
        dropped = [
            key
            for key in data.edge_types
            if (key[0] == src_type and is_bipartite(edge_type))
            or (
                key != edge_type
                and key not in (required or ())
                and is_reverse(data, edge_type, key)
            )
        ]
        for key in {*dropped, *list_history_types(edge_type, True)} & set(data.edge_types):
            del data[key]
    indexed = from_pyg(with_data(graph, data), dtype)
    size = indexed.node_counts[dst_type], indexed.node_counts[src_type]
    links, time = sort_links(edge_index, time, size)
    if use_time and time is None:
        time = links.ptr[:0]
    return replace_links(
        replace(indexed, source=graph, seed_type=src_type, link_time=time), edge_type, links
    )


def replace_links(graph: IndexedGraph, edge_type: EdgeType, links: CSR) -> IndexedGraph:
    """Return `graph` with these `links`, and if they join two types, the histories that follow."""
    relations = dict(graph.relations)
    if is_bipartite(edge_type):
        histories = map(Relation, (links, keep_recent_links(links)))
        edge_types = list_history_types(edge_type, graph.link_time is not None)
        relations |= zip(edge_types, histories, strict=False)
    return replace(graph, relations=relations, links=links)


def keep_recent_links(links: CSR) -> CSR:
    start = torch.maximum(links.ptr[:-1], links.ptr[1:] - RECENT_COUNT)
    return links.take_edges(*concat_ranges(start, links.ptr[1:]))


def add_visit_edges(
    graph: IndexedGraph, item_type: NodeType, count: int, num_walks: int, walk_length: int
) -> IndexedGraph:
    """Return `graph` with an edge to each item from the `count` that its walks visit most."""
    assert graph.links is not None
    counter = VisitCounter(
        Relation(graph.links.transpose()), Relation(graph.links), num_walks, walk_length
    )
    visited = counter.find_neighbors(
        torch.arange(graph.links.num_src, device=graph.device), count, 0
    )
    return replace(
        graph, relations=graph.relations | {get_visit_type(item_type): Relation(visited)}
    )


def match_pairs(pairs: Tensor, others: Tensor, num_nodes: int) -> Tensor:
    """Return which of `pairs` `[2, n]` are among `others`, in either direction."""
    keys = (others * num_nodes + others.flip(0)).flatten()
    return torch.isin(pairs[0] * num_nodes + pairs[1], keys)


def sort_links(
    edge_index: Tensor, time: Tensor | None, size: tuple[int, int]
) -> tuple[CSR, Tensor | None]:
    """Keep the first of each repeated link, and sort each row by time."""
    check_edge_bounds(edge_index[0], edge_index[1], size[1], size[0])
    keys, inverse = (edge_index[0].long() * size[0] + edge_index[1]).unique(return_inverse=True)
    source, target = keys // max(size[0], 1), keys % max(size[0], 1)
    if time is None:
        return CSR.from_edges(target, source, size), None
    time = time.new_empty(len(keys)).scatter_reduce_(0, inverse, time, "amin", include_self=False)
    # Not by row number, which may follow an item's age. The hash is of the item alone, so that
    # a user's result does not depend on their own row.
    order = hash_counter(0, target).argsort(stable=True)
    order = order[time[order].argsort(stable=True)]
    ptr, col, perm = coo_to_csr(target[order], source[order], *size, True)
    return CSR(ptr, col, size[0]), time[order[perm]]
