"""Learned embeddings of the nodes that training saw."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.arguments import check_positive
from pyg_sage_ext.graph.indexed import IndexedGraph, NodeType, get_end_types
from pyg_sage_ext.graph.links import RECENT_PREFIX
from pyg_sage_ext.graph.visits import VISIT_EDGES
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.random import subsample_nodes

_UNUSED_KEY = 2**63 - 1
_CHECKED_NODES = 1000
# Adam moves each weight by about `lr` a step. This factor halves the steps that training needs.
_GAIN = 8.0


class IdEmbedding(torch.nn.Module):
    """Maps node keys `[num_nodes]` to `[num_nodes, channels]`, which is zero for an unknown key.

    A key is a hash of the node's id, or on a `Data`, its row. Training drops whole embeddings at
    the rate `dropout`, so that the encoder learns to describe a new node by its neighbours.

    Attributes:
        keys: The known keys, ascending.
        neighbor_keys: For each, the key of one neighbour in training, to recognise the graph by.
    """

    keys: Tensor
    neighbor_keys: Tensor

    def __init__(self, num_ids: int, channels: int, dropout: float) -> None:
        super().__init__()
        check_positive(num_ids=num_ids, id_channels=channels)
        self.dropout = dropout
        self.weight = torch.nn.Parameter(torch.empty(num_ids, channels))
        self.register_buffer("keys", torch.full((num_ids,), _UNUSED_KEY))
        self.register_buffer("neighbor_keys", torch.full((num_ids,), _UNUSED_KEY))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.weight, std=0.02)

    def fit(self, graph: IndexedGraph, nodes: Tensor, node_type: NodeType = None) -> None:
        """Assign the embeddings to the first of `nodes`, which are rows of `graph`."""
        nodes = nodes[: len(self.keys)]
        keys, order = graph.get_node_keys(nodes, node_type).sort()
        self.keys[: len(keys)] = keys
        for csr, src_type in _list_incoming(graph, node_type)[:1]:
            has_neighbor = csr.degree[nodes[order]] > 0
            neighbors = csr.col[csr.ptr[nodes[order][has_neighbor] + 1] - 1].long()
            neighbor_keys = graph.get_node_keys(neighbors, src_type).to(self.keys.device)
            self.neighbor_keys[has_neighbor.nonzero()[:, 0]] = neighbor_keys

    def is_same_graph(self, graph: IndexedGraph, node_type: NodeType = None) -> bool:
        """Whether `graph` has most of the stored edges, among those whose ends it has."""
        if not (incoming := _list_incoming(graph, node_type)):
            return True
        csr, src_type = incoming[0]
        src_keys, keys = (
            graph.get_node_keys(torch.arange(graph.node_counts[end], device=graph.device), end)
            for end in (src_type, node_type)
        )
        rows, is_known = self.find_rows(keys.to(self.keys.device))
        expected = self.neighbor_keys[rows].to(keys.device)
        # A node without edges is no evidence, at either end.
        is_present = torch.isin(expected, src_keys[csr.col.bincount(minlength=len(src_keys)) > 0])
        is_candidate = is_known.to(keys.device) & (csr.degree > 0)
        is_checkable = is_candidate & is_present
        if src_type != node_type and 2 * is_checkable.sum() < is_candidate.sum():
            return True  # The other type's nodes are mostly new ones, such as a few new users.
        nodes = subsample_nodes(is_checkable.nonzero()[:, 0], _CHECKED_NODES)
        edges = csr.drop_edge_data().select_targets(nodes)
        targets = edges.get_targets()
        return 2 * len(targets[src_keys[edges.col] == expected[nodes][targets]].unique()) >= len(
            nodes
        )

    def forward(self, keys: Tensor) -> Tensor:
        rows, is_known = self.find_rows(keys)
        scale = F.dropout(is_known.to(self.weight.dtype), self.dropout, self.training)
        return F.embedding(rows, self.weight) * (_GAIN * scale)[:, None]

    def find_rows(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.searchsorted(self.keys, keys.contiguous()).clamp(max=len(self.keys) - 1)
        return rows, self.keys[rows] == keys


def _list_incoming(graph: IndexedGraph, node_type: NodeType) -> list[tuple[CSR, NodeType]]:
    """Return the edges into `node_type` with their sources' type, in the order of their names."""
    edge_types = sorted((t for t in graph.relations if get_end_types(t)[1] == node_type), key=str)
    edge_types = [key for key in edge_types if key is None or key[1] != VISIT_EDGES]
    if not edge_types and graph.links is not None:  # Items receive no messages, but send some.
        outgoing = (t for t in graph.relations if t and t[0] == node_type)
        first = sorted(t for t in outgoing if not t[1].startswith(RECENT_PREFIX))[:1]
        return [(graph.relations[t].csr.transpose(), t[2]) for t in first]
    return [(graph.relations[t].csr, get_end_types(t)[0]) for t in edge_types]
