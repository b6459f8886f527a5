"""The inference methods of a trained model, and its checks of the graphs that it is given."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.arguments import check_choice
from pyg_sage_ext.backends.memory import get_free_bytes, stage_on_host
from pyg_sage_ext.graph.direction import is_symmetric, warn_asymmetric_edges
from pyg_sage_ext.graph.graph import Graph, TypedGraph, get_data
from pyg_sage_ext.graph.ids import REMOVED_ID, select_nodes
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.graph.pyg import from_pyg
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.inference.top_k import find_nearest
from pyg_sage_ext.nn.layer import FeatureDict, LayerStack
from pyg_sage_ext.ops.memory import concat_chunks
from pyg_sage_ext.ops.normalize import l2_normalize
from pyg_sage_ext.sampling.batch import MiniBatch

type AnyGraph = Data | HeteroData | Graph | TypedGraph | IndexedGraph
_MODE_LOCK = threading.Lock()


class InferenceModel(Module):
    """A subclass supplies the layers and the heads.

    Attributes:
        schema: How columns become features, if the model was trained on a `Graph`.
        training_inputs: Whether training had `x`, `edge_weight`, `edge_attr` and `symmetric` edges.
    """

    # The type of the links that the model scores.
    edge_type: Any = None

    def __init__(self) -> None:
        super().__init__()
        self.schema: Schema | None = None
        self.training_inputs: dict[str, Any] = {}
        self._eval_caller_count, self._saved_modes = 0, dict[Module, bool]()

    def build_stack(self) -> LayerStack:
        """Return the layers, with every shortcut that a head reads."""
        raise NotImplementedError

    def infer_outputs(
        self, graph: IndexedGraph, nodes: Tensor | None, distributed: bool
    ) -> Iterator[FeatureDict]:
        """Yield the inputs of the heads for `nodes`, or for all, in order and in chunks."""
        raise NotImplementedError

    def compute_embeddings(self, outputs: FeatureDict) -> Tensor:
        raise NotImplementedError

    def compute_directions(self, outputs: FeatureDict) -> Tensor:
        """Return the embeddings at unit length."""
        return l2_normalize(self.compute_embeddings(outputs))

    def compute_probabilities(self, outputs: FeatureDict) -> Tensor:
        raise TypeError("`predict` needs a supervised model: use `embed`")

    def compute_queries(self, outputs: FeatureDict) -> Tensor:
        """Return the sources' vectors, whose dot products with `compute_keys` score links."""
        raise TypeError("Scoring links needs a model from `fit_links`")

    def compute_keys(self, outputs: FeatureDict) -> Tensor:
        return self.compute_queries(outputs)

    def embed(self, data: AnyGraph, nodes: Any = None, node_type: str | None = None) -> Tensor:
        """Return exact embeddings `[len(nodes), out_channels]`, in evaluation mode, on the CPU.

        `nodes` may be row indices, a mask or, for a `Graph`, text ids. The default is all nodes.
        In a typed graph they are of `node_type`, by default the one that has the labels.
        """
        return self._run_inference(
            self._select_type(data, node_type), nodes, self.compute_embeddings
        )

    def find_similar(
        self, data: AnyGraph, nodes: Any, k: int = 10, node_type: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the cosines `[len(nodes), k]` of the nearest other nodes, and their rows.

        The nearest comes first. The search is exact, and holds only the queries' embeddings in
        memory. `nodes` is as in `embed`. A graph with fewer than `k` other nodes gives fewer
        columns.
        """
        graph, index = self._read_query(self._select_type(data, node_type), nodes)

        rows = torch.arange(graph.num_nodes) if index is None else index
        queries = self._run_inference(graph, index, self.compute_directions)
        candidates = self._iter_chunks(graph, None, self.compute_directions)
        return find_nearest(queries, rows, candidates, k, graph.num_nodes, find_removed(graph))

    def stream(
        self,
        data: AnyGraph,
        nodes: Any = None,
        *,
        return_probabilities: bool = False,
        distributed: bool = False,
    ) -> Iterator[Tensor]:
        """Yield the rows of `embed`, or of `predict`, in order and in chunks of bounded size.

        With `distributed`, the ranks of the process group share the work. Each must exhaust it.
        """
        head = self.compute_probabilities if return_probabilities else self.compute_embeddings
        return self._iter_chunks(*self._read_query(data, nodes), head, distributed)

    def index(self, data: AnyGraph) -> IndexedGraph:
        """Return the graph validated and indexed, to do that once for many calls of `embed`."""
        graph = data if isinstance(data, IndexedGraph) else self.read_graph(data)
        self.check_graph(graph)
        # An `IndexedGraph` was checked when it was built, or is one split's part of a graph.
        if graph is not data and self.expects_symmetry and not is_symmetric(graph.csr):
            warn_asymmetric_edges("this graph")
        return self._move_graph(graph if graph is data else self.check_ids(graph))

    def read_graph(self, data: Any) -> IndexedGraph:
        get_data(data)
        return from_pyg(data, next(self.parameters()).dtype)

    def check_ids(self, graph: IndexedGraph) -> IndexedGraph:
        """Return `graph`, marked if the model's id embeddings do not apply to it."""
        return graph

    @property
    def expects_symmetry(self) -> bool:
        is_undirected = self.schema is not None and not self.schema.options["directed"]
        return self.training_inputs.get("symmetric", is_undirected)

    def check_edge_data(self, edge_data: Mapping[str, bool]) -> None:
        """Raise if training had an input of which `edge_data` says that it is absent."""
        is_weighted = self.schema is not None and bool(self.schema.options["weight"])
        for name, is_given in edge_data.items():
            is_required = self.training_inputs.get(name, is_weighted and name == "edge_weight")
            if is_required and not is_given:
                raise ValueError(f"The model was trained with `{name}`, but this graph has none")

    def check_graph(self, graph: IndexedGraph) -> None:
        """Raise unless `graph` has the inputs and the schema that training had."""
        self.check_edge_data(find_edge_data(graph))
        if self.training_inputs.get("x") and graph.is_structural and graph.schema is None:
            raise ValueError("The model was trained with features `x`, but this graph has none")
        if self.schema is not None and graph.schema is not None and graph.schema != self.schema:
            raise ValueError(
                "The graph's schema differs from the model's, so its features are encoded "
                "differently. Read or prepare it with `schema=model.schema`."
            )

    @contextmanager
    def enter_eval_mode(self) -> Iterator[None]:
        """Stay in evaluation mode until the last thread that is in this context has left it."""
        with _MODE_LOCK:
            if self._eval_caller_count == 0:
                self._saved_modes = {module: module.training for module in self.modules()}
                self.eval()
            self._eval_caller_count += 1
        try:
            yield
        finally:
            with _MODE_LOCK:
                self._eval_caller_count -= 1
                if self._eval_caller_count == 0:
                    for module, training in self._saved_modes.items():
                        module.training = training

    def _select_type(self, data: AnyGraph, node_type: str | None) -> AnyGraph:
        if node_type is None:
            return data
        graph = self.index(data)
        check_choice("node_type", node_type, graph.node_counts)
        return replace(graph, seed_type=node_type)

    def _move_graph(self, graph: IndexedGraph) -> IndexedGraph:
        """Return `graph` on the model's device if it fits there with its activations."""
        device = next(self.parameters()).device
        if graph.device == device:
            return graph.to(device)
        # A node holds about two float32 values for each output channel of a layer's matrices.
        routes = [layer.routes for layer in self.build_stack().layers]
        width = max(
            sum(
                len(weight)
                for route in layer
                for weight in route.conv.parameters()
                if weight.dim() == 2
            )
            for layer in routes
        )
        required = sum(graph.count_bytes()) + 8 * width * sum(graph.node_counts.values())
        return graph.to(device if required < 0.7 * get_free_bytes(device) else "cpu")

    def _read_query(self, data: Any, nodes: Any) -> tuple[IndexedGraph, Tensor | None]:
        graph = self.index(data)
        if nodes is None:
            return graph, None
        return graph, select_nodes(nodes, graph.num_nodes, graph.source_graph).to(graph.device)

    def _iter_chunks(
        self,
        graph: IndexedGraph,
        nodes: Tensor | None,
        head: Callable[[FeatureDict], Tensor],
        distributed: bool = False,
        to_host: Callable[[Tensor], Tensor] = Tensor.cpu,
    ) -> Iterator[Tensor]:
        chunks = map(head, self.infer_outputs(graph, nodes, distributed))
        while True:
            with torch.no_grad(), self.enter_eval_mode():
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield to_host(chunk)

    def _run_inference(
        self, data: Any, nodes: Any, head: Callable[[FeatureDict], Tensor]
    ) -> Tensor:
        graph, index = self._read_query(data, nodes)
        row_count = graph.num_nodes if index is None else len(index)

        def to_host(chunk: Tensor) -> Tensor:
            # An only chunk is the result, which must not hold pinned memory.
            return chunk.cpu() if len(chunk) == row_count else stage_on_host(chunk)

        return concat_chunks(self._iter_chunks(graph, index, head, to_host=to_host), row_count)


def find_removed(graph: IndexedGraph) -> Tensor | None:
    """Return a mask of the nodes of the seed type that a live graph removed, if there are any."""
    if (source := graph.source_graph) is None or REMOVED_ID not in source.node_ids:
        return None
    return torch.tensor([node_id == REMOVED_ID for node_id in source.node_ids])


def find_edge_data(edges: IndexedGraph | MiniBatch | Mapping[str, Any]) -> dict[str, bool]:
    """Return whether a graph, a `MiniBatch` or a PyG batch has `edge_weight` and `edge_attr`."""
    if isinstance(edges, IndexedGraph | MiniBatch):
        csrs = (
            edges.list_edges()
            if isinstance(edges, IndexedGraph)
            else edges.blocks[0].edges.values()
        )
        return {
            f"edge_{name}": any(getattr(csr, name) is not None for csr in csrs)
            for name in ("weight", "attr")
        }
    adj_t = edges.get("adj_t")
    has_values = isinstance(adj_t, Tensor) and adj_t.layout != torch.strided
    has_weight = has_values or edges.get("edge_weight") is not None
    return {"edge_weight": has_weight, "edge_attr": edges.get("edge_attr") is not None}
