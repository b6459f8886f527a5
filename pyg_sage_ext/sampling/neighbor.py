"""Neighbour sampling: a subgraph grows from its seeds, hop by hop, on any typed graph."""

import itertools
import operator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.formulas import Seed
from pyg_sage_ext.backends.memory import transfer_tensor
from pyg_sage_ext.graph.indexed import EdgeType, IndexedGraph, NodeType, get_end_types
from pyg_sage_ext.graph.visits import VisitCounter
from pyg_sage_ext.ops.csr import CSR, build_ptr
from pyg_sage_ext.ops.random import derive_seed
from pyg_sage_ext.sampling.sizes import EXACT, Sizes

# A batch needs about 50 bytes per edge, before any features.
MAX_EDGES = 100_000_000
# Layer-neighbour sampling reads all neighbours, so beyond this many they are drawn independently.
_MAX_KEYED_DEGREE = 1 << 13
# Its ranking is quadratic in the fan-out.
_MAX_KEYED_FANOUT = 256


@dataclass(frozen=True)
class SamplingConfig:
    """`latest` takes the most recent edges, and `induced` all edges among the sampled nodes.

    With `layer_sampling`, the nodes of one hop prefer the same sources (Balin and Catalyurek 2023).
    `excluded_edges` are (source, target) pairs `[2, n]`, which are dropped where they are drawn.
    Their targets are seeds.
    `seed_ranges` replace the (start, stop) positions of the seeds' edges. No edge is later than
    `max_time`. The neighbours in an edge type of `visit_counters` come from random walks.
    """

    fanouts: dict[EdgeType, list[int]]
    replace: bool = False
    disjoint: bool = False
    latest: bool = False
    induced: bool = False
    layer_sampling: bool = False
    excluded_edges: dict[EdgeType, Tensor] = field(default_factory=dict)
    seed_ranges: dict[EdgeType, tuple[Tensor, Tensor]] = field(default_factory=dict)
    max_time: Tensor | None = None
    visit_counters: dict[EdgeType, VisitCounter] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for fanouts in self.fanouts.values():
            if any(fanout != int(fanout) or fanout < -1 for fanout in fanouts):
                raise ValueError(f"`num_neighbors` must hold counts, or -1 for all, got {fanouts}")
            if self.replace:
                counts = itertools.accumulate(map(int, fanouts), operator.mul, initial=1)
                description = f"With replacement, a fan-out of {fanouts}"
                _check_edge_count(max(map(abs, counts)), description)


class SampledSubgraph(NamedTuple):
    """Nodes come seeds first, then in order of discovery. Edges come by hop, then by target.

    Attributes:
        nodes: Each sampled node's row in the graph.
        edges: The edges, in local indices. Their targets are the nodes that were expanded.
        positions: Each edge's position in the graph's CSR.
        node_offsets: Where the seeds start and stop, then where each hop's new nodes stop.
        edge_offsets: 0, then where each hop's edges stop.
        seed_indices: In a disjoint subgraph, the seed that each node belongs to.
    """

    nodes: dict[NodeType, Tensor]
    edges: dict[EdgeType, CSR]
    positions: dict[EdgeType, Tensor]
    node_offsets: dict[NodeType, list[int]]
    edge_offsets: dict[EdgeType, list[int]]
    seed_indices: dict[NodeType, Tensor] | None


def sample_neighbors(
    start: Tensor,
    stop: Tensor,
    fanout: int,
    replace: bool,
    seed: Seed,
    weight: Tensor | None = None,
    col: Tensor | None = None,
    sizes: Sizes = EXACT,
) -> tuple[Tensor, Tensor]:
    """Sample `fanout` positions from each range `[start, stop)`. Return (offsets, positions).

    A `fanout` of -1 takes all, as does one beyond the range without replacement. A position of zero
    `weight` is never sampled. Given the sources `col`, uniform samples without replacement overlap
    as far as they can.
    """
    counts = stop - start
    if fanout >= 0:
        counts = (counts > 0) * fanout if replace else counts.clamp_(max=fanout)
    ptr, total = sizes.build_ptr(counts)
    _check_edge_count(total, f"A hop from {len(start):,} nodes with a fan-out of {fanout}")
    if fanout < 0 or total == 0:
        return sizes.concat_ranges(start, start + counts)
    backend = get_backend(start)
    if weight is not None:
        return backend.sample_weighted(start, stop, weight, fanout, replace, seed)
    positions = ptr.new_zeros(total)
    if col is not None and not replace and fanout <= _MAX_KEYED_FANOUT:
        is_hub = stop - start > _MAX_KEYED_DEGREE
        backend.sample_by_key(positions, start, torch.where(is_hub, start, stop), ptr, col, seed)
        stop = torch.where(is_hub, stop, start)
    backend.sample_uniform(positions, start, stop, ptr, replace, seed, fanout)
    return ptr, positions


def sample_subgraph(
    graph: IndexedGraph,
    config: SamplingConfig,
    seeds: dict[NodeType, Tensor],
    seed: Seed,
    seed_time: dict[NodeType, Tensor] | None = None,
    sizes: Sizes = EXACT,
) -> SampledSubgraph:
    """Sample around the valid rows `seeds`. The result is a function of the random `seed`.

    With padded `sizes`, the nodes of each hop end with padding, whose id is the number of nodes.
    The last of them is the target of that hop's padding edges, and no real node reads it.
    """
    state = _SamplerState(graph, config, seeds, seed_time, sizes)
    node_offsets = {node_type: [0, len(ids)] for node_type, ids in state.ids.items()}
    hops: dict[EdgeType, list[tuple[Tensor, ...]]] = {key: [] for key in graph.relations}
    for hop in range(max(map(len, config.fanouts.values()), default=0)):
        for index, edge_type in enumerate(graph.relations):
            frontier = slice(*node_offsets[get_end_types(edge_type)[1]][hop : hop + 2])
            fanout, hop_seed = int(config.fanouts[edge_type][hop]), derive_seed(seed, hop, index)
            hops[edge_type].append(state.expand_frontier(edge_type, frontier, fanout, hop_seed))
        for node_type, ids in state.ids.items():
            node_offsets[node_type].append(len(ids))

    edges, positions, edge_offsets = {}, {}, {}
    for edge_type, samples in hops.items():
        samples = [state.find_induced_edges(edge_type)] if config.induced else samples
        edge_offsets[edge_type] = [0, *itertools.accumulate(len(sample[1]) for sample in samples)]
        columns = zip(*samples, strict=True) if samples else [[state.empty]] * 3
        degree, col, positions[edge_type] = map(torch.cat, columns)
        edges[edge_type] = CSR(build_ptr(degree), col, len(state.ids[get_end_types(edge_type)[0]]))
    nodes = {node_type: state.get_nodes(node_type) for node_type in state.ids}
    seed_indices = {key: state.get_seed_indices(key) for key in nodes} if config.disjoint else None
    return SampledSubgraph(nodes, edges, positions, node_offsets, edge_offsets, seed_indices)


class _SamplerState:
    """The nodes found so far. In a disjoint subgraph, an id is `seed index * stride + node`."""

    def __init__(
        self,
        graph: IndexedGraph,
        config: SamplingConfig,
        seeds: dict[NodeType, Tensor],
        seed_time: dict[NodeType, Tensor] | None,
        sizes: Sizes,
    ) -> None:
        self.graph, self.config, self.sizes, device = graph, config, sizes, graph.device
        self.stride = max([1, *graph.node_counts.values()])
        self.empty = torch.empty(0, dtype=torch.long, device=device)
        self.ids = dict.fromkeys(graph.node_counts, self.empty)
        self.num_seeds = 0
        for node_type, nodes in seeds.items():
            self.ids[node_type] = transfer_tensor(nodes, device).long()
            if sizes.is_padded:
                padding = graph.node_counts[node_type]
                self.ids[node_type] = F.pad(self.ids[node_type], (0, 1), value=padding)
            if config.disjoint:
                seed_index = torch.arange(len(nodes), device=device) + self.num_seeds
                self.ids[node_type] = seed_index * self.stride + self.ids[node_type]
            self.num_seeds += len(nodes)

        if (
            seed_time is None
            and config.max_time is None
            and any(r.times is not None for r in graph.relations.values())
        ):
            if not all(node_type in graph.node_time for node_type in seeds):
                raise ValueError("The input nodes have no time attribute: pass `input_time`")
            seed_time = {key: graph.node_time[key].to(device)[self.get_nodes(key)] for key in seeds}
        self.time = seed_time and torch.cat([seed_time[key].to(device) for key in seeds])

    def get_nodes(self, node_type: NodeType) -> Tensor:
        return self.ids[node_type] % self.stride if self.config.disjoint else self.ids[node_type]

    def get_seed_indices(self, node_type: NodeType) -> Tensor:
        return self.ids[node_type] // self.stride

    def expand_frontier(
        self, edge_type: EdgeType, frontier: slice, fanout: int, seed: Seed
    ) -> tuple[Tensor, ...]:
        """Sample edges into `frontier`, and add their sources. Return (degree, col, positions)."""
        config, sizes, (src_type, dst_type) = self.config, self.sizes, get_end_types(edge_type)
        seed_indices = self.get_seed_indices(dst_type)[frontier] if config.disjoint else None
        targets, num_ids = self.get_nodes(dst_type)[frontier], self.graph.node_counts[src_type]
        if (counter := config.visit_counters.get(edge_type)) is not None:
            visited = counter.find_neighbors(targets, fanout, int(seed))
            assert visited.weight is not None
            ptr, found, positions = visited.ptr, visited.col, visited.weight.long()
        else:
            relation = self.graph.relations[edge_type]
            if not (fanout and len(targets) and len(relation.csr.col)):
                return torch.zeros_like(targets), self.empty, self.empty
            start, stop = self._find_ranges(edge_type, frontier, seed_indices)
            if config.latest and relation.times is not None and fanout >= 0:
                start = torch.maximum(start, stop - fanout)
            col = relation.csr.col if config.layer_sampling else None
            ptr, positions = sample_neighbors(
                start, stop, fanout, config.replace, seed, relation.sampling_weight, col, sizes
            )
            found = relation.csr.col.index_select(0, positions)
        pairs = config.excluded_edges.get(edge_type)
        if pairs is not None and pairs.numel() and (config.disjoint or not frontier.start):
            excluded = (pairs[1] * self.stride + pairs[0]).sort().values
            keys = targets[sizes.list_owners(ptr, len(found))] * self.stride + found
            is_kept = excluded[torch.searchsorted(excluded[:-1], keys)] != keys
            kept = sizes.find_true(is_kept)
            ptr, positions, found = build_ptr(is_kept)[ptr], positions[kept], found[kept]
        if seed_indices is not None:
            owners = seed_indices[sizes.list_owners(ptr, len(found))]
            found, num_ids = owners * self.stride + found, self.num_seeds * self.stride
        if sizes.is_padded:
            found = found.where(torch.arange(len(found), device=ptr.device) < ptr[-1], num_ids)
            ptr = F.pad(ptr[:-1].clamp(max=len(found)), (0, 1), value=len(found))
        self.ids[src_type], col = sizes.relabel_nodes(self.ids[src_type], found, num_ids)
        return ptr.diff(), col, positions

    def _find_ranges(
        self, edge_type: EdgeType, frontier: slice, seed_indices: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the (start, stop) positions of the edges that `frontier` may sample."""
        relation = self.graph.relations[edge_type]
        if edge_type in self.config.seed_ranges and frontier.start == 0:
            padding = 0, int(self.sizes.is_padded)
            start, stop = self.config.seed_ranges[edge_type]
            return F.pad(start, padding), F.pad(stop, padding)
        time = self.time[seed_indices] if isinstance(self.time, Tensor) else self.config.max_time
        targets = self.get_nodes(get_end_types(edge_type)[1])[frontier]
        if not self.sizes.is_padded:
            return relation.find_ranges(targets, time)
        start, stop = relation.find_ranges(targets.clamp(max=relation.csr.num_dst - 1), time)
        return start, stop.where(targets < relation.csr.num_dst, start)

    def find_induced_edges(self, edge_type: EdgeType) -> tuple[Tensor, ...]:
        """Return all edges among the nodes found, as `expand_frontier` does."""
        src_type = get_end_types(edge_type)[0]
        known = self.ids[src_type]
        degree, col, positions = self.expand_frontier(edge_type, slice(None), -1, 0)
        self.ids[src_type] = known
        is_inside = col < len(known)
        return build_ptr(is_inside)[build_ptr(degree)].diff(), col[is_inside], positions[is_inside]


def _check_edge_count(count: int, description: str) -> None:
    if count > MAX_EDGES:
        raise ValueError(
            f"{description} would sample {count:,} edges, and the limit is {MAX_EDGES:,} per hop. "
            "Lower `num_neighbors` or `batch_size`."
        )
