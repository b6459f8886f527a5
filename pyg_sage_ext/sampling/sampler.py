"""Neighbour sampling behind PyG's sampler interface."""

import dataclasses
import functools
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import (
    BaseSampler,
    EdgeSamplerInput,
    HeteroSamplerOutput,
    NegativeSampling,
    NodeSamplerInput,
    NumNeighbors,
    SamplerOutput,
)
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from pyg_sage_ext.arguments import check_choice
from pyg_sage_ext.graph.indexed import EdgeType, get_end_types
from pyg_sage_ext.graph.pyg import from_pyg
from pyg_sage_ext.ops.csr import check_index
from pyg_sage_ext.ops.random import derive_seed, generate_seed
from pyg_sage_ext.sampling.neighbor import SamplingConfig, sample_subgraph

type Output = SamplerOutput | HeteroSamplerOutput


class NeighborSampler(BaseSampler):
    """PyG's `NeighborSampler`, with the same arguments and outputs, and no compiled extra.

    A sample is a function of its `seed`, which comes from torch's generator unless it is given.
    A graph on a GPU is sampled there. `is_sorted` and `share_memory` cannot change a sample:
    indexing takes linear time in any order, and workers inherit the index.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        subgraph_type: SubgraphType | str = "directional",
        replace: bool = False,
        disjoint: bool = False,
        temporal_strategy: Literal["uniform", "last"] = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        share_memory: bool = False,
        directed: bool = True,
        sample_direction: Literal["forward"] = "forward",
    ) -> None:
        if sample_direction != "forward":
            raise ValueError(
                f"`sample_direction={sample_direction!r}` is not supported: to follow outgoing "
                "edges, sample from a graph with `edge_index.flip(0)`"
            )
        check_choice("temporal_strategy", temporal_strategy, ("uniform", "last"))
        if temporal_strategy == "last" and time_attr is None:
            raise ValueError("`temporal_strategy='last'` needs `time_attr`")
        self.graph = from_pyg(data, time_attr=time_attr, weight_attr=weight_attr)
        self.subgraph_type = SubgraphType(subgraph_type if directed else "induced")
        self.replace = replace
        self.disjoint = disjoint or time_attr is not None
        self.temporal_strategy = temporal_strategy
        self.num_neighbors = num_neighbors

    @property
    def is_hetero(self) -> bool:
        return None not in self.graph.node_counts

    @property
    def num_neighbors(self) -> NumNeighbors:
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, value: Any) -> None:
        self._num_neighbors = value if isinstance(value, NumNeighbors) else NumNeighbors(value)
        self._build_config()  # Validates the fan-out before the first batch.

    @property
    def edge_permutation(self) -> Any:
        return self._unwrap_homogeneous({key: r.perm for key, r in self.graph.relations.items()})

    def sample_from_nodes(self, inputs: NodeSamplerInput, seed: int | None = None) -> Output:
        seed = generate_seed() if seed is None else seed
        out = node_sample(inputs, functools.partial(self._sample_subgraph, seed))
        return self._apply_subgraph_type(out)

    def sample_from_edges(
        self,
        inputs: EdgeSamplerInput,
        neg_sampling: NegativeSampling | None = None,
        seed: int | None = None,
        exclude_seed_edges: bool = False,
    ) -> Output:
        seed = generate_seed() if seed is None else seed
        if neg_sampling is not None:
            neg_sampling = _SeededNegativeSampling(neg_sampling, derive_seed(seed, -1))
        node_time = self._unwrap_homogeneous({k: t.cpu() for k, t in self.graph.node_time.items()})
        num_nodes = self._unwrap_homogeneous(self.graph.node_counts)
        excluded = self._list_seed_edges(inputs) if exclude_seed_edges else None
        sample = functools.partial(self._sample_subgraph, seed, excluded=excluded)
        out = edge_sample(inputs, sample, num_nodes, self.disjoint, node_time, neg_sampling)
        return self._apply_subgraph_type(out)

    def _list_seed_edges(self, inputs: EdgeSamplerInput) -> dict[EdgeType, Tensor]:
        """Return the (source, target) pairs `[2, n]` to exclude from each edge type."""
        pairs = torch.stack([inputs.row, inputs.col]).to(self.graph.device, torch.long)
        reverse_ends, excluded = get_end_types(inputs.input_type)[::-1], dict[EdgeType, Tensor]()
        for edge_type in self.graph.relations:
            parts = [pairs] * (edge_type == inputs.input_type)
            parts += [pairs.flip(0)] * (get_end_types(edge_type) == reverse_ends)
            excluded |= {edge_type: torch.cat(parts, 1)} if parts else {}
        return excluded

    def _build_config(self) -> SamplingConfig:
        if self.is_hetero:
            fanouts = self.num_neighbors.get_values(list(self.graph.relations))
        elif isinstance(self.num_neighbors.values, dict):
            raise ValueError("`num_neighbors` is given by edge type, but the graph has no types")
        else:
            fanouts = {None: self.num_neighbors.values}
        latest = self.temporal_strategy == "last"
        induced = self.subgraph_type == SubgraphType.induced
        return SamplingConfig(fanouts, self.replace, self.disjoint, latest, induced)

    def _sample_subgraph(
        self, seed: int, seeds: Any, time: Any = None, excluded: Any = None
    ) -> Output:
        if not self.is_hetero:
            seeds, time = {None: seeds}, None if time is None else {None: time}
        for node_type, nodes in seeds.items():
            check_choice("input type", node_type, self.graph.node_counts)
            check_index(nodes, self.graph.node_counts[node_type], "the input nodes")
        config = dataclasses.replace(self._build_config(), excluded_edges=excluded or {})
        subgraph = sample_subgraph(self.graph, config, seeds, seed, time)
        values: dict[str, Any] = {
            "node": subgraph.nodes,
            "row": {edge_type: csr.col for edge_type, csr in subgraph.edges.items()},
            "col": {edge_type: csr.get_targets() for edge_type, csr in subgraph.edges.items()},
            "edge": subgraph.positions,
            "batch": subgraph.seed_indices,
        }
        if not config.induced:
            for name, offsets in ("nodes", subgraph.node_offsets), ("edges", subgraph.edge_offsets):
                values[f"num_sampled_{name}"] = {k: np.diff(v).tolist() for k, v in offsets.items()}
        if self.is_hetero:
            return HeteroSamplerOutput(**values)
        return SamplerOutput(**{name: value[None] for name, value in values.items() if value})

    def _apply_subgraph_type(self, out: Output) -> Output:
        return out.to_bidirectional() if self.subgraph_type == SubgraphType.bidirectional else out

    def _unwrap_homogeneous(self, by_type: dict[Any, Any]) -> Any:
        return by_type if self.is_hetero else by_type.get(None)


class _SeededNegativeSampling(NegativeSampling):
    """Negatives that depend on the batch's seed instead of on the worker's generator."""

    def __init__(self, config: NegativeSampling, seed: int) -> None:
        super().__init__(config.mode, config.amount, config.src_weight, config.dst_weight)
        self.generator = torch.Generator().manual_seed(seed)

    def sample(self, num_samples: int, endpoint: str, num_nodes: int) -> Tensor:
        weight = self.src_weight if endpoint == "src" else self.dst_weight
        if weight is None:
            return torch.randint(num_nodes, (num_samples,), generator=self.generator)
        if len(weight) != num_nodes:
            raise ValueError(f"`{endpoint}_weight` has {len(weight)} values for {num_nodes} nodes")
        return torch.multinomial(weight.cpu(), num_samples, True, generator=self.generator)
