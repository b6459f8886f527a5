"""The batches of unsupervised training."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.arguments import check_positive
from pyg_sage_ext.backends.formulas import Seed
from pyg_sage_ext.graph.graph import Graph, TypedGraph
from pyg_sage_ext.graph.indexed import IndexedGraph, NodeType
from pyg_sage_ext.graph.layout import NodeLayout
from pyg_sage_ext.ops.memory import compute_checksum
from pyg_sage_ext.ops.random import derive_seed, generate_random_bits
from pyg_sage_ext.sampling.batch_loader import SeedBatch
from pyg_sage_ext.sampling.sizes import EXACT, Sizes
from pyg_sage_ext.sampling.walks import (
    build_negative_distribution,
    sample_negatives,
    sample_walk_positives,
)
from pyg_sage_ext.training.data import GraphDataModule


class WalkDataModule(GraphDataModule):
    """Pairs from random walks, sampled in each step, for `UnsupervisedSAGE`. It reads no label.

    An epoch starts one walk from each visible node that has a neighbour. A batch's seeds are
    distinct, and its `pairs` index them; in a typed graph, where walks follow every edge type, in
    the order of the types' names. Besides those of `GraphDataModule`, the arguments are:

    Args:
        walk_length: A node's positive is one of the next this many nodes of its walk.
        num_negatives: The paper's Q. A batch's pairs share them.
        num_val_edges: At most this many edges, and a twentieth of all, are held out of walks and
            messages. Validation ranks each among 100 negatives.
        hide_pairs: In each step, no message passes between a node and its positive.
    """

    def __init__(
        self,
        data: Data | HeteroData | Graph | TypedGraph,
        *args: Any,
        walk_length: int = 5,
        num_negatives: int = 20,
        num_val_edges: int = 1000,
        hide_pairs: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(data, *args, **kwargs)
        check_positive(walk_length=walk_length, num_negatives=num_negatives)
        self.walk_length, self.num_negatives = walk_length, num_negatives
        self.hide_pairs = hide_pairs
        self._layout = NodeLayout(self.graph)
        csr = self._layout.merge_edges(self.train_graph)
        count = min(num_val_edges, math.ceil(len(csr.col) / 40)) if len(csr.col) > 4 else 0
        positions = (generate_random_bits(0, count, csr.ptr.device) % max(len(csr.col), 1)).unique()
        targets = torch.searchsorted(csr.ptr, positions, right=True) - 1
        edges = torch.stack([targets, csr.col[positions]])
        self.val_edges = edges[:, edges[0] != edges[1]]
        self.train_graph = self._layout.remove_edges(self.train_graph, self.val_edges)
        self._walk_edges = self._layout.merge_edges(self.train_graph)
        self.seeds = self._walk_edges.degree.nonzero()[:, 0]
        if len(self.seeds) == 0:
            raise ValueError("The training set is empty: no edge joins two training nodes")
        self._cumulative = build_negative_distribution(self._walk_edges)

    def val_dataloader(self) -> Any:
        negatives = sample_negatives(self._cumulative, 100, 0)

        def build_seeds(edges: Tensor, seed: int) -> SeedBatch:
            return self._build_pair_seeds(edges[:, 0], edges[:, 1], negatives, seed, EXACT)

        return self._build_eval_loader(self.train_graph, self.val_edges.t(), 1024, build_seeds)

    def compute_fingerprint(self) -> dict[str, Any]:
        return super().compute_fingerprint() | {
            "walk_length": self.walk_length,
            "num_negatives": self.num_negatives,
            "hide_pairs": self.hide_pairs,
            "validation edges": compute_checksum(self.val_edges),
        }

    def _get_seed_state(self, graph: IndexedGraph) -> dict[str, Any] | None:
        # The seeds of a typed graph are split by type, which has no padded form.
        return (
            None if graph.is_typed else {"_walk_edges": graph.csr, "_cumulative": self._cumulative}
        )

    def _build_train_seeds(self, nodes: Tensor, seed: Seed, sizes: Sizes = EXACT) -> SeedBatch:
        positives = sample_walk_positives(
            self._walk_edges, nodes, self.walk_length, derive_seed(seed, 0)
        )
        negatives = sample_negatives(self._cumulative, self.num_negatives, derive_seed(seed, 1))
        seeds = self._build_pair_seeds(nodes, positives, negatives, derive_seed(seed, 2), sizes)
        if not self.hide_pairs:
            return seeds
        pairs = torch.stack([torch.cat([nodes, positives]), torch.cat([positives, nodes])])
        excluded = self._layout.split_pairs(pairs, self.graph.relations)
        return replace(seeds, sampling={"excluded_edges": excluded})

    def _build_pair_seeds(
        self, anchor: Tensor, positive: Tensor, negatives: Tensor, seed: Seed, sizes: Sizes
    ) -> SeedBatch:
        nodes, index = sizes.find_unique(
            torch.cat([anchor, positive, negatives]), self._layout.num_nodes
        )
        pairs = index.split([len(anchor), len(positive), len(negatives)])
        return SeedBatch(self._layout.split_nodes(nodes), seed, {"pairs": pairs})

    def _list_seeds(self, node_type: NodeType) -> Tensor:
        return self._layout.split_nodes(self.seeds)[node_type]
