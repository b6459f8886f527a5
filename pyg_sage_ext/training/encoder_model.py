"""How a model runs its encoder, be it plain, typed or a user's, and which graphs that accepts."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.graph.graph import unwrap_data
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.graph.typed import index_typed_graph
from pyg_sage_ext.inference.layerwise import infer_layerwise
from pyg_sage_ext.inference.model import InferenceModel, find_edge_data
from pyg_sage_ext.inference.runner import ChunkRunner
from pyg_sage_ext.nn.layer import FeatureDict, LayerStack
from pyg_sage_ext.nn.typed_encoder import TypedGraphSAGE
from pyg_sage_ext.sampling.batch import MiniBatch
from pyg_sage_ext.training.external_encoder import ExternalEncoder


class UnrelatedGraphWarning(UserWarning):
    """The model's id embeddings belong to another graph, and are not used."""


class EncoderModel(InferenceModel):
    """An `InferenceModel` whose layers are `encoder`, behind `external` if it is a user's."""

    encoder: Any
    external: ExternalEncoder | None
    dtype: Any  # Lightning's property.
    # The number of hops that training sampled.
    _num_hops: int

    @property
    def backbone(self) -> Any:
        """The `GraphSAGE`, or the adapter that gives a user's encoder its interface."""
        return self.external or self.encoder

    @property
    def skips(self) -> dict[str, Module]:
        """The shortcuts that the heads read, by name."""
        return self.backbone.skips

    @property
    def is_typed(self) -> bool:
        return isinstance(self.encoder, TypedGraphSAGE)

    def forward(
        self,
        x: Tensor | Data | MiniBatch | None,
        edge_index: Any = None,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        n_id: Tensor | None = None,
    ) -> Tensor:
        """Return every node's logits, or without classes, its embedding.

        Given a sampled batch alone, return the embeddings of its seeds. `x` is `None` for a graph
        without features.
        """
        if self.is_typed and not isinstance(x, MiniBatch):
            raise TypeError("Call `embed` or `predict` with the `HeteroData` for a typed model")
        if x is None and edge_index is not None:
            graph = self.index(
                Data(
                    edge_index=edge_index,
                    edge_weight=edge_weight,
                    edge_attr=edge_attr,
                    node_key=n_id,
                    num_nodes=None if n_id is None else len(n_id),
                )
            )
            x = graph.x.to_dense().to(self.dtype)
            # No key is the lowest integer, so with it every node is new.
            n_id = n_id if graph.has_known_ids else torch.full((len(x),), -(2**63), device=x.device)
        if not isinstance(x, Tensor):
            z = self.compute_embeddings(self.run_batch(x, self.backbone.skips))
            if isinstance(x, MiniBatch) and x.seed_masks:
                return z[:-1]  # The sampler has appended a padding node to the seeds.
            return z
        if edge_index is None:
            raise ValueError("`edge_index` is required with a tensor `x`")
        inputs = {"edge_weight": edge_weight, "edge_attr": edge_attr, "n_id": n_id}
        self.check_edge_data(find_edge_data(inputs | {"adj_t": edge_index}))
        z = self.encoder(x, edge_index, **{k: v for k, v in inputs.items() if v is not None})
        return self._apply_head(z, x, edge_index, edge_weight)

    def run_batch(self, batch: Data | MiniBatch, skips: Mapping[str, Module]) -> FeatureDict:
        """Return the outputs of the encoder and of `skips` for the seeds of `batch`."""
        self.check_edge_data(find_edge_data(batch))
        return self.backbone.run_batch(batch, skips)

    def compute_embeddings(self, outputs: FeatureDict) -> Tensor:
        return self.backbone.concat_outputs(outputs)

    def build_stack(self) -> LayerStack:
        return self.encoder.build_stack(self.skips)

    def infer_outputs(
        self, graph: IndexedGraph, nodes: Tensor | None, distributed: bool
    ) -> Iterator[FeatureDict]:
        if self.external is not None:
            return self.external.infer_outputs(graph, nodes, self._num_hops)
        runner = ChunkRunner(next(self.parameters()).device, graph.device, distributed)
        return infer_layerwise(self.build_stack(), graph, nodes, runner)

    def read_graph(self, data: Any) -> IndexedGraph:
        if not (self.is_typed and isinstance(unwrap_data(data), HeteroData)):
            return super().read_graph(data)
        dtype = next(self.parameters()).dtype
        return index_typed_graph(data, dtype, self.encoder.node_type, self.encoder.edge_types)

    def check_graph(self, graph: IndexedGraph) -> None:
        if graph.is_typed != self.is_typed:
            expected = "a `HeteroData`" if self.is_typed else "a graph with one node type"
            raise TypeError(f"The model was built for {expected}")
        if self.is_typed:
            self.encoder.check_types(graph)
        super().check_graph(graph)
        if self.training_inputs.get("float64") and getattr(self.backbone, "scaler", None):
            self.encoder.scaler.check_resolution(graph.x.dtype)

    def check_ids(self, graph: IndexedGraph) -> IndexedGraph:
        layers = self.encoder.input_layers if self.is_typed else {None: self.backbone}
        embeddings = {
            key: ids for key, layer in layers.items() if (ids := getattr(layer, "ids", None))
        }
        if all(ids.is_same_graph(graph, node_type) for node_type, ids in embeddings.items()):
            return graph
        message = (
            "This graph shares ids or row numbers with the training graph, but not their edges. "
        )
        warnings.warn(
            message + "Its nodes are all treated as new.", UnrelatedGraphWarning, stacklevel=4
        )
        return replace(graph, has_known_ids=False)

    def _apply_head(
        self, z: Tensor, x: Tensor, edge_index: Any, edge_weight: Tensor | None
    ) -> Tensor:
        return z

    def _move_graph(self, graph: IndexedGraph) -> IndexedGraph:
        return graph if self.external else super()._move_graph(graph)  # The adapter moves batches.
