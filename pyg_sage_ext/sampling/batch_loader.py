"""The loader of `MiniBatch`es behind the data modules."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.formulas import Seed
from pyg_sage_ext.graph.indexed import IndexedGraph, NodeType
from pyg_sage_ext.ops.csr import move_tensors
from pyg_sage_ext.ops.features import FeatureView
from pyg_sage_ext.sampling.batch import MiniBatch
from pyg_sage_ext.sampling.neighbor import SampledSubgraph, SamplingConfig, sample_subgraph
from pyg_sage_ext.sampling.sizes import EXACT, Sizes

# Forked workers share the index's pages. Others get a copy, and import torch again in each epoch.
_START_METHOD = "fork" if sys.platform == "linux" else None


@dataclass(frozen=True)
class SeedBatch:
    """The rows to sample around, the random seed, and attributes to set on the `MiniBatch`.

    `sampling` replaces fields of the loader's `SamplingConfig`.
    """

    nodes: Tensor | dict[NodeType, Tensor]
    seed: Seed
    attributes: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)

    def sample_subgraph(
        self, graph: IndexedGraph, config: SamplingConfig, sizes: Sizes = EXACT
    ) -> SampledSubgraph:
        nodes = self.nodes if isinstance(self.nodes, dict) else {graph.seed_type: self.nodes}
        config = replace(config, **move_tensors(self.sampling, graph.device))
        return sample_subgraph(graph, config, nodes, self.seed, sizes=sizes)

    def build_batch(
        self, graph: IndexedGraph, subgraph: SampledSubgraph, is_padded: bool = False
    ) -> MiniBatch:
        batch = MiniBatch.from_subgraph(graph, subgraph, is_padded)
        vars(batch).update(self.attributes)
        return batch


@dataclass(frozen=True)
class _SubgraphDataset(Dataset[Any]):
    """The sampling that a worker process does. Its graph has no features or edge data."""

    graph: IndexedGraph
    config: SamplingConfig

    def __getitem__(self, seeds: SeedBatch) -> Any:
        return seeds, seeds.sample_subgraph(self.graph, self.config)


class MiniBatchLoader:
    """Each iteration yields a `MiniBatch` for each of the `count` results of `iter_seeds()`.

    It is not a `DataLoader`, so Lightning does not rebuild it with a `DistributedSampler`, which
    would count some nodes twice.
    """

    def __init__(
        self,
        graph: IndexedGraph,
        config: SamplingConfig,
        iter_seeds: Callable[[], Iterable[SeedBatch]],
        count: int,
        num_workers: int = 0,
    ) -> None:
        if (
            num_workers
            and not get_backend(torch.empty(0, device=graph.device)).TUNING.supports_workers
        ):
            raise ValueError(f"`num_workers` must be 0 for a graph on {graph.device}")
        self.graph, self.iter_seeds = graph, iter_seeds
        self.count, self.num_workers = count, num_workers
        relations = {
            key: replace(r, csr=r.csr.drop_edge_data()) for key, r in graph.relations.items()
        }
        structure = IndexedGraph(graph.node_counts, relations, seed_type=graph.seed_type)
        self._dataset = _SubgraphDataset(structure, config)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[MiniBatch]:
        samples: Iterable[Any] = map(self._dataset.__getitem__, self.iter_seeds())
        if self.num_workers:
            samples = DataLoader(
                self._dataset,
                batch_size=None,
                sampler=self.iter_seeds(),
                num_workers=self.num_workers,
                multiprocessing_context=_START_METHOD,
                collate_fn=tuple,
                generator=torch.Generator(),  # Otherwise it would advance the global generator.
            )
        for seeds, subgraph in samples:
            yield seeds.build_batch(self.graph, subgraph)


class RepeatedBatchLoader:
    """Yields the one batch of `loader` `count` times. It is sampled and gathered only once."""

    def __init__(self, loader: MiniBatchLoader, count: int, is_replayed: bool = False) -> None:
        self.graph, self.batch, self.count = loader.graph, next(iter(loader)), count
        for node_type, features in self.batch.x_dict.items():
            x = FeatureView.from_tensor(features)
            self.batch.x_dict[node_type] = replace(x, matrix=x.gather_rows(), index=None)
        if is_replayed:
            self.batch = self.batch.to(loader.graph.device)
            self.batch.captures = {}

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[MiniBatch]:
        return (self.batch.copy_containers() for _ in range(self.count))
