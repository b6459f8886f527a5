"""The batches of node classification."""

import functools
from typing import Any

from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.backends.formulas import Seed
from pyg_sage_ext.graph.direction import warn_if_seeds_lack_inputs
from pyg_sage_ext.graph.graph import Graph, TypedGraph
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.graph.labels import is_labelled, read_labels
from pyg_sage_ext.graph.splits import read_masks
from pyg_sage_ext.ops.memory import compute_checksum
from pyg_sage_ext.ops.random import subsample_nodes
from pyg_sage_ext.sampling.batch_loader import SeedBatch
from pyg_sage_ext.training.data import GraphDataModule


class NodeDataModule(GraphDataModule):
    """Labelled nodes, for `SupervisedSAGE`. A batch's `y` holds its seeds' labels.

    Validation samples with the training fan-out, the same way each time. Testing is exact.
    Besides those of `GraphDataModule`, it takes `max_val_nodes`, to validate on a fixed sample.
    """

    def __init__(
        self,
        data: Data | HeteroData | Graph | TypedGraph,
        *args: Any,
        max_val_nodes: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data, *args, **kwargs)
        masks = read_masks(self.data, self.graph.num_nodes, exclusive=True)
        self.y = read_labels(self.data, self.graph.num_nodes)
        has_label = is_labelled(self.y)
        self.nodes = {split: (mask & has_label).nonzero()[:, 0] for split, mask in masks.items()}
        self.nodes["val"] = subsample_nodes(self.nodes["val"], max_val_nodes or len(self.y))
        self.seeds = self.nodes["train"]
        if len(self.seeds) == 0:
            raise ValueError("The training set is empty: no node in `train_mask` has a label")
        if self.y.dim() == 2 and (self.y[self.seeds] > 1).any():
            raise ValueError("A two-dimensional `y` must hold 0 and 1, or -1 or NaN for unknown")
        if not self.graph.is_typed:
            warn_if_seeds_lack_inputs(self.seeds, [self.train_graph.csr], [self.train_graph.csr])

    @functools.cached_property
    def val_graph(self) -> IndexedGraph:
        return self._restrict_graph("val", self.visible | self.masks["val"])

    def val_dataloader(self) -> Any:
        nodes, batch_size = self.nodes["val"], max(self.batch_size, 2048)
        batch_size = (
            max(batch_size, len(nodes)) if self._is_constant(len(self.seeds)) else batch_size
        )
        graph = self.val_graph if len(nodes) else self.graph
        return self._build_eval_loader(graph, nodes, batch_size, self._build_node_seeds)

    def test_dataloader(self) -> Any:
        return self._build_inference_loader(self.nodes["test"])

    def compute_fingerprint(self) -> dict[str, Any]:
        schema, val_nodes = self.graph.schema, self.nodes["val"]
        return super().compute_fingerprint() | {
            "labels": [compute_checksum(self.y[self.seeds]), schema and schema.class_names],
            "validation labels": compute_checksum(val_nodes, self.y[val_nodes]),
        }

    def _is_constant(self, seed_count: int) -> bool:
        return seed_count <= self.batch_size and set(self.num_neighbors) == {-1}

    def _get_seed_state(self, graph: IndexedGraph) -> dict[str, Any] | None:
        return {"y": self.y}

    def _build_node_seeds(self, nodes: Tensor, seed: Seed) -> SeedBatch:
        return SeedBatch(nodes, seed, {"y": self.y[nodes]})
