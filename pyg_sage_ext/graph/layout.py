"""One range of indices for the nodes of all types, so that a walk can cross between types."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from pyg_sage_ext.graph.indexed import EdgeType, IndexedGraph, NodeType, Relation, get_end_types
from pyg_sage_ext.graph.links import match_pairs
from pyg_sage_ext.graph.subgraph import extract_subgraph
from pyg_sage_ext.ops.csr import CSR


class NodeLayout:
    """Numbers the nodes of one type after those of another, in the order of their names."""

    def __init__(self, graph: IndexedGraph) -> None:
        self.ranges: dict[NodeType, tuple[int, int]] = {}
        self.num_nodes = 0
        for node_type in sorted(graph.node_counts, key=str):
            start, self.num_nodes = self.num_nodes, self.num_nodes + graph.node_counts[node_type]
            self.ranges[node_type] = start, self.num_nodes

    def merge_edges(self, graph: IndexedGraph) -> CSR:
        """Return the edges of all types."""
        if not graph.is_typed:
            return graph.csr
        target, source = torch.cat([self._list_pairs(graph, key) for key in graph.relations], 1)
        return CSR.from_edges(source, target, (self.num_nodes, self.num_nodes))

    def remove_edges(self, graph: IndexedGraph, pairs: Tensor) -> IndexedGraph:
        """Return `graph` without any edge between the two nodes of one of `pairs` `[2, n]`."""
        if not graph.is_typed:
            return graph.with_edges(extract_subgraph(graph.csr, None, pairs))
        relations = {}
        for edge_type, relation in graph.relations.items():
            is_removed = match_pairs(self._list_pairs(graph, edge_type), pairs, self.num_nodes)
            relations[edge_type] = Relation(relation.csr.filter_edges(~is_removed))
        return replace(graph, relations=relations)

    def split_nodes(self, nodes: Tensor) -> dict[NodeType, Tensor]:
        """Return the rows of `nodes` in each type."""
        if len(self.ranges) == 1:
            return dict.fromkeys(self.ranges, nodes)
        return {key: nodes[(nodes >= a) & (nodes < b)] - a for key, (a, b) in self.ranges.items()}

    def split_pairs(self, pairs: Tensor, edge_types: Iterable[EdgeType]) -> dict[EdgeType, Tensor]:
        """Return the (source, target) rows of those `pairs` that each edge type could hold."""
        if len(self.ranges) == 1:
            return dict.fromkeys(edge_types, pairs)
        by_type = {}
        for edge_type in edge_types:
            start, stop = pairs.new_tensor(
                [self.ranges[end] for end in get_end_types(edge_type)]
            ).split(1, 1)
            by_type[edge_type] = (pairs - start)[:, ((pairs >= start) & (pairs < stop)).all(0)]
        return by_type

    def _list_pairs(self, graph: IndexedGraph, edge_type: EdgeType) -> Tensor:
        pairs = graph.relations[edge_type].csr.get_pairs()
        return pairs + pairs.new_tensor(
            [[self.ranges[end][0]] for end in get_end_types(edge_type)[::-1]]
        )
