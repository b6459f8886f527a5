"""The base of the data modules: which part of the graph each stage sees, and its seeds."""

import copy
import dataclasses
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import lightning
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.arguments import check_positive
from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.formulas import Seed
from pyg_sage_ext.graph.direction import is_symmetric
from pyg_sage_ext.graph.graph import Graph, TypedGraph
from pyg_sage_ext.graph.indexed import IndexedGraph, NodeType
from pyg_sage_ext.graph.pyg import from_pyg
from pyg_sage_ext.graph.splits import read_masks, restrict_to_split
from pyg_sage_ext.graph.typed import get_label_store, index_typed_graph
from pyg_sage_ext.ops.csr import CSR, move_tensors
from pyg_sage_ext.ops.memory import compute_checksum
from pyg_sage_ext.ops.random import derive_seed, generate_seed, subsample_nodes
from pyg_sage_ext.sampling.batch import MiniBatch
from pyg_sage_ext.sampling.batch_loader import MiniBatchLoader, RepeatedBatchLoader, SeedBatch
from pyg_sage_ext.sampling.neighbor import SamplingConfig
from pyg_sage_ext.sampling.replayed_loader import ReplayedBatchLoader
from pyg_sage_ext.sampling.sizes import EXACT, Sizes
from pyg_sage_ext.training.feature_format import choose_feature_format
from pyg_sage_ext.training.placement import GraphPlacement
from pyg_sage_ext.training.replay import can_replay_steps, has_lstm

# Exact inference shares work between nodes, so its batches are large.
_INFERENCE_BATCH_SIZE = 1 << 20

SeedBuilder = Callable[[Tensor, int], SeedBatch]


class GraphDataModule(lightning.LightningDataModule):
    """What the data modules share. Their batches are `MiniBatch`es.

    Args:
        data: A `Data` or `Graph` with optional `train_mask`, `val_mask` and `test_mask`. Nodes in
            no mask are unlabelled context, visible in training. A `HeteroData` has its labels and
            masks on one node type.
        num_neighbors: The fan-out, nearest hop first; -1 takes all.
        batch_size: Seeds, or pairs, in a step on each rank.
        inductive: Hide validation and test nodes from training, and test nodes from validation.
        replace: Sample neighbours with replacement.
        layer_sampling: In training, let the nodes of a hop prefer the same neighbours. Each sample
            stays uniform, but a batch has fewer distinct nodes. The default is on, except on
            a GPU without the Triton kernels.
        num_workers: Processes that sample. The batches do not depend on their number.
        steps_per_epoch: Truncate an epoch, or repeat the seeds to fill it. By default, one pass.
    """

    seeds: Tensor

    def __init__(
        self,
        data: Data | HeteroData | Graph | TypedGraph,
        num_neighbors: Sequence[int] = (10, 25),
        batch_size: int = 512,
        *,
        inductive: bool = True,
        replace: bool = False,
        layer_sampling: bool | None = None,
        num_workers: int = 0,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        check_positive(batch_size=batch_size, steps_per_epoch=steps_per_epoch)
        self.num_neighbors, self.batch_size = list(num_neighbors), batch_size
        self.inductive = inductive
        self.num_workers, self.steps_per_epoch = num_workers, steps_per_epoch
        self.replace, self.layer_sampling = replace, layer_sampling
        SamplingConfig({None: self.num_neighbors}, replace)  # Validates them.
        self._placement: GraphPlacement | None = None
        self._index_graph(data)

    def _index_graph(self, data: Any) -> None:
        """Set `graph`, the `masks`, and what training may see: `visible` and `train_graph`."""
        inductive, (seed_type, self.data) = self.inductive, get_label_store(data)
        dtype = torch.get_default_dtype()
        graph = (
            from_pyg(data, dtype)
            if seed_type is None
            else index_typed_graph(data, dtype, seed_type)
        )
        self.masks = read_masks(self.data, graph.num_nodes, exclusive=inductive)
        self.visible = ~((self.masks["val"] | self.masks["test"]) & inductive)
        self.graph = choose_feature_format(graph, self.visible.nonzero()[:, 0])
        self.train_graph = self._restrict_graph("train", self.visible)
        self.is_symmetric = not graph.is_typed and is_symmetric(self.train_graph.csr)

    @property
    def sampling(self) -> SamplingConfig:
        return SamplingConfig(dict.fromkeys(self.graph.relations, self.num_neighbors), self.replace)

    def train_dataloader(self) -> MiniBatchLoader | RepeatedBatchLoader | ReplayedBatchLoader:
        rank, world_size = self._get_rank_and_world_size()
        # Every rank takes equally many steps, so that none waits for a missing gradient.
        length = math.ceil(len(self.seeds) / world_size)
        index = torch.arange(length, device=self.seeds.device) * world_size + rank
        shard = self.seeds[index % len(self.seeds)]
        steps = self.steps_per_epoch or math.ceil(length / self.batch_size)

        graph = self._move_graph(self.train_graph)
        is_replayed = can_replay_steps(self, graph, self.num_neighbors)
        if self._is_constant(length):
            seeds = self._build_train_seeds(shard, 0)
            loader = MiniBatchLoader(graph, self.sampling, lambda: [seeds], 1)
            return RepeatedBatchLoader(loader, steps, is_replayed)

        tuning = get_backend(torch.empty(0, device=graph.device)).TUNING
        use_layers = (
            tuning.prefers_layer_sampling if self.layer_sampling is None else self.layer_sampling
        )
        sampling = dataclasses.replace(self.sampling, layer_sampling=use_layers)
        if is_replayed and (state := self._get_seed_state(graph)) is not None:
            iter_steps = functools.partial(self._iter_steps, shard.to(graph.device), steps, rank)
            moved = copy.copy(self)
            vars(moved).update(move_tensors(state, graph.device))
            assert self.trainer is not None
            with_bounds = has_lstm(self.trainer.lightning_module)
            sample_batch = functools.partial(moved._sample_padded, graph, sampling, with_bounds)
            return ReplayedBatchLoader(graph, sample_batch, iter_steps, steps)

        def iter_seeds() -> Iterator[SeedBatch]:
            return itertools.starmap(self._build_train_seeds, self._iter_steps(shard, steps, rank))

        return MiniBatchLoader(graph, sampling, iter_seeds, steps, self.num_workers)

    def predict_dataloader(self) -> Any:
        """Return every node, once over all ranks."""
        nodes = torch.arange(self.graph.num_nodes, device=self.graph.device)
        return self._build_inference_loader(nodes)

    def teardown(self, stage: str) -> None:
        self._placement = None

    def list_trained_nodes(self, node_type: NodeType = None) -> Tensor:
        """Return the seeds and the nodes with an edge in training, those with most edges first."""
        counts = self.train_graph.count_incident_edges(node_type)
        counts[self._list_seeds(node_type)] += 1
        return counts.argsort(descending=True, stable=True)[: int(counts.count_nonzero())]

    def sample_calibration_batch(self, count: int) -> MiniBatch:
        """Return a fixed batch of up to `count` training seeds, the same on every rank."""
        return self.sample_batch(subsample_nodes(self.seeds, count))

    def sample_batch(self, nodes: Tensor) -> MiniBatch:
        """Return a fixed batch around `nodes` in the training graph."""
        seeds = self._build_node_seeds(nodes, 0)
        return next(iter(MiniBatchLoader(self.train_graph, self.sampling, lambda: [seeds], 1)))

    def compute_fingerprint(self) -> dict[str, Any]:
        """Return checksums and options that change whenever the data that a run reads does."""
        csrs, train_graph, matrices = self.graph.list_edges(), self.train_graph, list[Any]()
        train_csrs = train_graph.list_edges()
        for _, x in sorted(self.graph.x_dict.items(), key=lambda item: str(item[0])):
            matrix = x.matrix
            matrices += (
                [matrix.ptr, matrix.col, matrix.weight] if isinstance(matrix, CSR) else [matrix]
            )
        sample = (
            train_graph.x[subsample_nodes(self._list_seeds(self.graph.seed_type), 1000)]
            .to_dense()
            .float()
        )
        return {
            "edges or split": [
                compute_checksum(*(csr.ptr for csr in train_csrs)),
                compute_checksum(self.seeds),
            ],
            "features": compute_checksum(sample),
            "x": compute_checksum(*matrices),
            "edge_index": compute_checksum(
                *(t for csr in csrs for t in (csr.ptr, csr.col)), *(csr.col for csr in train_csrs)
            ),
            "edge_weight": compute_checksum(*(csr.weight for csr in csrs + train_csrs)),
            "edge_attr": compute_checksum(*(csr.attr for csr in csrs)),
            "masks": compute_checksum(*self.masks.values()),
            "inductive": self.inductive,
        }

    def _list_seeds(self, node_type: NodeType) -> Tensor:
        return self.seeds if node_type == self.graph.seed_type else self.seeds[:0]

    def _is_constant(self, seed_count: int) -> bool:
        """Whether every training step has the same batch."""
        return False

    def _restrict_graph(self, split: str, visible: Tensor) -> IndexedGraph:
        return restrict_to_split(self.graph, split, visible) if self.inductive else self.graph

    def _iter_steps(self, shard: Tensor, count: int, rank: int) -> Iterator[tuple[Tensor, int]]:
        """Yield the rows and the random seed of each of an epoch's `count` steps."""
        seed, pending = derive_seed(generate_seed(), rank), deque[Tensor]()
        for step in range(count):
            if not pending:
                generator = torch.Generator().manual_seed(derive_seed(seed, step, 0))
                order = torch.randperm(len(shard), generator=generator)
                order = order[: (count - step) * self.batch_size].to(shard.device)
                pending.extend(shard[order].split(self.batch_size))
            yield pending.popleft(), derive_seed(seed, step, 1)

    def _sample_padded(
        self,
        graph: IndexedGraph,
        config: SamplingConfig,
        with_bounds: bool,
        nodes: Tensor,
        seed: Tensor,
        sizes: Sizes,
    ) -> MiniBatch:
        seeds = self._build_train_seeds(nodes, seed, sizes)
        batch = seeds.build_batch(graph, seeds.sample_subgraph(graph, config, sizes), True)
        if with_bounds:
            batch.bound_degrees(sizes, self.num_neighbors)
        return batch

    def _get_seed_state(self, graph: IndexedGraph) -> dict[str, Any] | None:
        """Return the attributes that `_build_train_seeds` reads, or `None` if it cannot pad."""
        return None

    def _build_train_seeds(self, nodes: Tensor, seed: Seed, sizes: Sizes = EXACT) -> SeedBatch:
        return self._build_node_seeds(nodes, seed)

    def _build_node_seeds(self, nodes: Tensor, seed: Seed) -> SeedBatch:
        return SeedBatch(nodes, seed)

    def _move_graph(self, graph: IndexedGraph) -> IndexedGraph:
        """Return `graph` on the trainer's device, as far as it fits."""
        if self.trainer is None:
            return graph
        self._placement = self._placement or GraphPlacement(self.trainer.strategy.root_device)
        # Workers, and PinSAGE's walks, read the edges on the host.
        return self._placement.move_graph(
            graph, not (self.num_workers or self.sampling.visit_counters)
        )

    def _get_rank_and_world_size(self) -> tuple[int, int]:
        trainer = self.trainer
        return (0, 1) if trainer is None else (trainer.global_rank, trainer.world_size)

    def _build_eval_loader(
        self,
        graph: IndexedGraph,
        items: Tensor,
        batch_size: int,
        build_seeds: SeedBuilder,
        hops: Any = None,
    ) -> Any:
        """Return each of `items` once over all ranks, in equally many batches that may be empty."""
        rank, world_size = self._get_rank_and_world_size()
        count = math.ceil(len(items) / (batch_size * world_size))
        if count == 0:
            return []
        chunks = items.tensor_split(count * world_size)
        seeds = [build_seeds(chunks[i], i) for i in range(rank, len(chunks), world_size)]
        sampling = (
            self.sampling if hops is None else SamplingConfig(dict.fromkeys(graph.relations, hops))
        )
        graph = self._move_graph(graph) if hops is None else graph
        loader = MiniBatchLoader(graph, sampling, lambda: seeds, count)
        return RepeatedBatchLoader(loader, 1) if count == 1 and hops is None else loader

    def _build_inference_loader(self, nodes: Tensor) -> Any:
        """Return batches without blocks, which carry the whole graph for exact inference."""

        def build_seeds(chunk: Tensor, seed: int) -> SeedBatch:
            attributes = self._build_node_seeds(chunk, seed).attributes
            return SeedBatch(chunk, seed, attributes | {"graph": self.graph})

        return self._build_eval_loader(self.graph, nodes, _INFERENCE_BATCH_SIZE, build_seeds, [])
