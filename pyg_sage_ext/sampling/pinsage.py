"""PinSAGE's sampler, behind PyG's sampler interface."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from torch_geometric.data import HeteroData

from pyg_sage_ext.arguments import check_choice, check_positive
from pyg_sage_ext.graph.graph import count_nodes, unwrap_data
from pyg_sage_ext.graph.indexed import IndexedGraph, Relation
from pyg_sage_ext.graph.visits import VisitCounter, get_visit_type
from pyg_sage_ext.ops.csr import CSR, check_edge_index
from pyg_sage_ext.sampling.neighbor import SamplingConfig
from pyg_sage_ext.sampling.sampler import NeighborSampler


class PinSAGESampler(NeighborSampler):
    """Samples the items that short random walks from each item visit most (Ying et al. 2018).

    A walk goes from an item to a user and on to an item, `walk_length` times. An item is not its
    own neighbour. Build PyG's `NodeLoader` or `LinkLoader` on the sampler's `data`.

    Args:
        data: A `HeteroData`.
        edge_type: The links from users to items. The walks start at its targets.
        num_neighbors: The neighbours of an item in each hop, or for one hop, an integer.
        num_walks, walk_length: The walks from each item, and the items that each visits.

    Attributes:
        data: A shallow copy of `data`, with the further edge type `visit_type`.
        visit_type: `(item, "visited_from", item)`. In a batch, its `edge_weight` holds the visit
            counts, for `PoolSAGEConv(reduce="mean")`.
    """

    def __init__(
        self,
        data: HeteroData,
        edge_type: tuple[str, str, str],
        num_neighbors: int | Sequence[int],
        num_walks: int = 50,
        walk_length: int = 2,
    ) -> None:
        if not isinstance(data := unwrap_data(data), HeteroData):
            raise TypeError(f"`data` must be a `HeteroData`, got {type(data).__name__}")
        check_choice("edge_type", edge_type, data.edge_types)
        check_edge_index(edge_index := data[edge_type].get("edge_index"))
        size = count_nodes(data[edge_type[0]]), count_nodes(data[edge_type[2]])
        users = CSR.from_edges(edge_index[0], edge_index[1], size)
        self._counter = VisitCounter(
            Relation(users), Relation(users.transpose()), num_walks, walk_length
        )
        self.visit_type, placeholder = (
            get_visit_type(edge_type[2]),
            self._counter.build_placeholder(),
        )

        # PyG's loaders read a sampled edge's attributes at its position, here its visit count.
        self.data = copy.copy(data)
        self.data[self.visit_type].edge_weight = placeholder.csr.weight
        self.data[self.visit_type].edge_index = edge_index.new_zeros(2, self._counter.max_count + 1)
        fanouts = list(num_neighbors) if isinstance(num_neighbors, Sequence) else [num_neighbors]
        check_positive(num_neighbors=min(fanouts, default=0))
        graph = IndexedGraph({edge_type[2]: size[1]}, {self.visit_type: placeholder})
        super().__init__(graph, fanouts)

    def _build_config(self) -> SamplingConfig:
        return replace(super()._build_config(), visit_counters={self.visit_type: self._counter})
