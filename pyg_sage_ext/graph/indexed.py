"""The validated, indexed graph that samplers, training and inference read."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import Graph, TypedGraph, get_data, unwrap_data
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.graph.structure import compute_structural_features
from pyg_sage_ext.ops.csr import CSR, move_tensor_fields, move_tensors
from pyg_sage_ext.ops.features import FeatureView

# A homogeneous graph is the case of one node type and one edge type, both `None`.
NodeType = str | None
EdgeType = tuple[str, str, str] | None


def get_end_types(edge_type: EdgeType) -> tuple[NodeType, NodeType]:
    """Return the node types of the sources and of the targets."""
    return (None, None) if edge_type is None else (edge_type[0], edge_type[2])


@dataclass(frozen=True)
class Relation:
    """The edges of one type, sorted by target and then by time. Tensors are in that order.

    Attributes:
        perm: Each edge's index in the user's edge list.
        sampling_weight: Each edge's relative probability of being sampled, in float64.
        times: The distinct times, ascending.
        time_keys: An ascending key for each edge: `target * len(times) + index of its time`.
        split, split_weight: `edge_split` and `edge_split_weight`, as `Graph` describes them.
    """

    csr: CSR
    perm: Tensor | None = None
    sampling_weight: Tensor | None = None
    times: Tensor | None = None
    time_keys: Tensor | None = None
    split: Tensor | None = None
    split_weight: Tensor | None = None

    def find_ranges(self, nodes: Tensor, time: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the (start, stop) positions of each node's edges that are no later than `time`."""
        start = self.csr.ptr.index_select(0, nodes)
        if time is None or self.times is None or self.time_keys is None:
            return start, self.csr.ptr[1:].index_select(0, nodes)
        rank = torch.searchsorted(self.times, time, right=True)
        return start, torch.searchsorted(self.time_keys, nodes * len(self.times) + rank)

    def to(self, device: torch.device | str) -> Relation:
        return move_tensor_fields(self, device)


@dataclass(frozen=True, eq=False)
class IndexedGraph:
    """Features by node type and a CSR by edge type. `from_pyg` builds it.

    Attributes:
        node_keys: The values by which an LSTM orders nodes. A node without one has its row.
        seed_type: The node type that has the labels, or whose outputs a query asks for.
        links: For link prediction, each source node's distinct targets, as a CSR's row, by time.
        link_time: The time of each of `links`, if they have one.
        has_known_ids: False if a model has found that its id embeddings are for another graph.
        source: The `Data` or `Graph` that holds the labels, masks and ids.
    """

    node_counts: dict[NodeType, int]
    relations: dict[EdgeType, Relation]
    x_dict: dict[NodeType, FeatureView] = field(default_factory=dict)
    node_keys: dict[NodeType, Tensor] = field(default_factory=dict)
    node_time: dict[NodeType, Tensor] = field(default_factory=dict)
    source: Any = field(default=None, repr=False)
    seed_type: NodeType = None
    links: CSR | None = None
    link_time: Tensor | None = None
    has_known_ids: bool = True

    @property
    def num_nodes(self) -> int:
        """The number of nodes of `seed_type`, whose features are `x`."""
        return self.node_counts[self.seed_type]

    @property
    def is_typed(self) -> bool:
        return None not in self.node_counts

    @property
    def csr(self) -> CSR:
        """The edges of a homogeneous graph."""
        return self.relations[None].csr

    @property
    def x(self) -> FeatureView:
        return self.x_dict[self.seed_type]

    @property
    def device(self) -> torch.device:
        return next((r.csr.ptr.device for r in self.relations.values()), torch.device("cpu"))

    @property
    def source_graph(self) -> Graph | None:
        """What holds the ids of the nodes of `seed_type`."""
        if isinstance(self.source, TypedGraph):
            return self.source.nodes[str(self.seed_type)]
        return self.source if isinstance(self.source, Graph) else None

    def has_features(self, node_type: NodeType) -> bool:
        """Whether the user gave features for `node_type`."""
        return (
            not self.is_structural
            if node_type is None
            else "x" in unwrap_data(self.source)[node_type]
        )

    @property
    def schema(self) -> Schema | None:
        return self.source.schema if isinstance(self.source, Graph | TypedGraph) else None

    @property
    def is_structural(self) -> bool:
        """Whether the features are those of `compute_structural_features`."""
        if self.schema is not None:
            return self.schema.is_structural
        return self.source is not None and not self.is_typed and get_data(self.source).x is None

    def count_bytes(self) -> tuple[int, int]:
        """Return the size of the features, and that of the edges."""
        fields = (
            value for relation in self.relations.values() for value in vars(relation).values()
        )
        edge_bytes = sum(value.nbytes for value in fields if value is not None)
        return sum(x.nbytes for x in self.x_dict.values()), edge_bytes

    def list_edges(self) -> list[CSR]:
        return [relation.csr for relation in self.relations.values()]

    def count_incident_edges(self, node_type: NodeType) -> Tensor:
        """Return how many edges start or end at each node of `node_type`."""
        counts = torch.zeros(self.node_counts[node_type], dtype=torch.long, device=self.device)
        for edge_type, relation in self.relations.items():
            src_type, dst_type = get_end_types(edge_type)
            counts += relation.csr.degree if dst_type == node_type else 0
            counts += (
                relation.csr.col.bincount(minlength=len(counts)) if src_type == node_type else 0
            )
        return counts

    def get_node_keys(self, nodes: Tensor, node_type: NodeType = None) -> Tensor:
        keys = self.node_keys.get(node_type)
        if keys is None:
            return nodes
        found = keys.index_select(0, nodes.to(keys.device).clamp(max=len(keys) - 1))
        return torch.where(nodes < len(keys), found.to(nodes.device), nodes)

    def with_edges(self, csr: CSR) -> IndexedGraph:
        """Return a homogeneous graph with other edges. Structural features follow them."""
        x = FeatureView(compute_structural_features(csr.degree)) if self.is_structural else self.x
        return replace(self, relations={None: Relation(csr)}, x_dict={None: x})

    def to(self, device: torch.device | str) -> IndexedGraph:
        names = "relations", "x_dict", "node_keys", "links", "link_time"
        return replace(self, **move_tensors({name: getattr(self, name) for name in names}, device))
