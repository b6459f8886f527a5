"""The adapter that gives a user's PyG model the interface of `GraphSAGE`."""

import inspect
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing

from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.nn.encoder import GraphSAGE
from pyg_sage_ext.nn.layer import FeatureDict
from pyg_sage_ext.ops.coo import get_adjacency
from pyg_sage_ext.sampling.batch import MiniBatch, count_seeds
from pyg_sage_ext.sampling.batch_loader import MiniBatchLoader, SeedBatch
from pyg_sage_ext.sampling.neighbor import SamplingConfig

# A graph with up to this many edges is one batch, which is exact for a model of any depth.
_MAX_SINGLE_BATCH_EDGES = 1 << 21


class ExternalEncoder:
    """Calls `model(x, edge_index)` on PyG batches, with the further inputs that it names."""

    def __init__(self, model: Module, in_channels: int, edge_dim: int | None) -> None:
        if any(getattr(module, "cached", False) for module in model.modules()):
            raise ValueError("A layer with `cached=True` would reuse the first batch's graph")
        self.model, self.skips = model, dict[str, Module]()
        self._parameters = set(inspect.signature(model.forward).parameters)
        self.edge_inputs = sorted({"edge_weight", "edge_attr"} & self._parameters)

        # A call on two nodes gives the output width, and materialises lazy layers, as DDP needs.
        like, edge_index = next(model.parameters()), torch.tensor([[0, 1], [1, 0]])
        batch = Data(like.new_zeros(2, in_channels), edge_index, edge_weight=like.new_ones(2))
        batch.edge_attr = None if edge_dim is None else like.new_zeros(2, edge_dim)
        with torch.no_grad():
            self.out_channels = self.run_batch(batch.to(like.device), {})[None].size(1)

    def run_batch(self, batch: Data | MiniBatch, skips: Mapping[str, Module]) -> FeatureDict:
        """Return the seeds' outputs, as `GraphSAGE.run_batch` does."""
        data = batch.to_pyg() if isinstance(batch, MiniBatch) else batch
        inputs = {name: data[name] for name in self.edge_inputs if name in data}
        if "n_id" in self._parameters and "n_id" in data:
            has_keys = isinstance(self.model, GraphSAGE) and "node_key" in data
            inputs["n_id"] = data.node_key if has_keys else data.n_id
        x = data.x.to(next(self.model.parameters()).dtype)
        return {None: self.model(x, get_adjacency(data), **inputs)[: count_seeds(data)]}

    def concat_outputs(self, outputs: FeatureDict) -> Tensor:
        return outputs[None]

    def infer_outputs(
        self, graph: IndexedGraph, nodes: Tensor | None, num_hops: int
    ) -> Iterator[FeatureDict]:
        """Yield the exact outputs of `nodes`, or of all, from batches of whole neighbourhoods."""
        all_nodes = torch.arange(graph.num_nodes, device=graph.device)
        nodes = all_nodes if nodes is None else nodes
        rows: Tensor | slice
        if len(graph.csr.col) <= _MAX_SINGLE_BATCH_EDGES:
            seeds, num_hops, rows = [SeedBatch(all_nodes, 0)], 1, nodes
        else:
            seeds, rows = [SeedBatch(chunk, 0) for chunk in nodes.split(256)], slice(None)
            # PyG's multi-hop layers count their hops in `K`. One more hop gives exact degrees.
            layers = [layer for layer in self.model.modules() if isinstance(layer, MessagePassing)]
            num_hops = 1 + max(num_hops, sum(getattr(layer, "K", 1) for layer in layers))
        config = SamplingConfig({None: [-1] * num_hops})
        device = next(self.model.parameters()).device
        for batch in MiniBatchLoader(graph, config, lambda: seeds, len(seeds)):
            yield {None: self.run_batch(batch.to(device), {})[None][rows]}
