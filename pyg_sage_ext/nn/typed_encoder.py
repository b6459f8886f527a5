"""The GraphSAGE encoder for a graph with several node and edge types."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from pyg_sage_ext.arguments import check_choice, check_positive, check_rates
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.graph.visits import VISIT_EDGES
from pyg_sage_ext.nn.conv.pool import PoolSAGEConv
from pyg_sage_ext.nn.dropout import FastDropout
from pyg_sage_ext.nn.encoder import AGGREGATORS
from pyg_sage_ext.nn.ids import IdEmbedding
from pyg_sage_ext.nn.layer import EncoderLayer, FeatureDict, LayerStack, Route, select_outputs
from pyg_sage_ext.nn.residual import activate_residual
from pyg_sage_ext.nn.scaler import FeatureScaler
from pyg_sage_ext.nn.skip import TRAINED_WEIGHT, RootLinear
from pyg_sage_ext.nn.typed_skip import TypedSmoothing
from pyg_sage_ext.ops.features import Features, convert_features, to_dense
from pyg_sage_ext.ops.normalize import l2_normalize
from pyg_sage_ext.sampling.batch import MiniBatch


class TypedGraphSAGE(Module):
    r"""An input layer for each node type, then residual layers with a conv for each edge type.

    .. math::
        h'_i = \operatorname{LayerNorm}(h_i + \operatorname{ReLU}(\sum_r \mathrm{conv}_r(h)_i))

    A layer has only the convs that can affect those types, and passes the other types through.
    Outputs have unit length. The remaining arguments are those of `GraphSAGE`.

    Args:
        in_channels: The number of features of each node type.
        edge_types: The edge types along which messages pass.
        node_type: The type whose outputs training reads.
        other_types: Further such types.
        input_dropout: The rate at which single feature values are dropped.
        smooth_channels: Further channels of the embedding, for a fixed projection of the smoothed
            features. All types are then among `other_types`.
        num_ids: For some node types, how many nodes get a learned id embedding.
    """

    normalize = True
    edge_inputs = ("edge_weight",)

    def __init__(
        self,
        in_channels: Mapping[str, int],
        edge_types: Sequence[Sequence[str]],
        node_type: str,
        hidden_channels: int = 64,
        num_layers: int = 2,
        aggregator: str = "mean",
        aggr_channels: int | None = None,
        dropout: float = 0.0,
        *,
        scaling: Literal["auto", "standard"] | None = None,
        other_types: Sequence[str] = (),
        input_dropout: float = 0.0,
        smooth_channels: int = 0,
        num_ids: Mapping[str, int] | None = None,
        id_channels: int = 64,
        id_dropout: float = 0.2,
    ) -> None:
        super().__init__()
        check_choice("aggregator", aggregator, AGGREGATORS)
        check_choice("node_type", node_type, in_channels)
        check_positive(hidden_channels=hidden_channels, num_layers=num_layers)
        check_rates(dropout=dropout, input_dropout=input_dropout, id_dropout=id_dropout)
        self.in_channels, self.node_type, self.num_layers = dict(in_channels), node_type, num_layers
        self.edge_types = [(src, name, dst) for src, name, dst in edge_types]
        self.out_channels = hidden_channels + smooth_channels
        self.smooth = TypedSmoothing(self, smooth_channels) if smooth_channels else None
        self.dropout = FastDropout(dropout)

        # From the last layer backwards: the edge types into the node types that the next one reads.
        self._layer_edge_types: list[list[tuple[str, str, str]]] = []
        required = {node_type, *(in_channels if smooth_channels else other_types)}
        for _ in range(num_layers):
            self._layer_edge_types.insert(0, [t for t in self.edge_types if t[2] in required])
            required |= {t[0] for t in self._layer_edge_types[0]}
        if not any(key[2] == node_type for key in self.edge_types):
            raise ValueError(f"No edge type in {self.edge_types} points to {node_type!r}")
        conv_class: Any
        conv_class, inner_width = AGGREGATORS[aggregator]
        kwargs = {} if inner_width is None else {"aggr_channels": aggr_channels}

        def build_conv(edge_type: tuple[str, str, str]) -> Module:
            if edge_type[1] == VISIT_EDGES:  # PinSAGE's importance pooling.
                return PoolSAGEConv(hidden_channels, hidden_channels, reduce="mean")
            return conv_class(hidden_channels, hidden_channels, **kwargs)

        self.convs: Any = ModuleList(
            ModuleList(map(build_conv, types)) for types in self._layer_edge_types
        )
        self.layer_norms = ModuleList(torch.nn.LayerNorm(hidden_channels) for _ in self.convs)

        self.inputs = ModuleList()
        for name, channels in self.in_channels.items():
            id_count = (num_ids or {}).get(name, 0)
            ids = IdEmbedding(id_count, id_channels, id_dropout) if id_count else None
            scaler = FeatureScaler(channels, scaling == "auto") if scaling else None
            module = _InputLayer(channels, hidden_channels, scaler, ids, input_dropout)
            self.inputs.append(module.requires_grad_(name in required))

    @property
    def skips(self) -> dict[str, Module]:
        return {} if self.smooth is None else {"smooth": self.smooth}

    @property
    def input_layers(self) -> dict[str, Any]:
        """Each node type's input layer, which has its `scaler` and `ids`."""
        return dict(zip(self.in_channels, self.inputs, strict=True))

    def check_types(self, graph: IndexedGraph) -> None:
        """Raise unless `graph` has the encoder's node types, widths and edge types alone."""
        for kind, given, expected in (
            ("node", set(graph.node_counts), set(self.in_channels)),
            ("edge", set(graph.relations), set(self.edge_types)),
        ):
            for missing in sorted(expected - given, key=str)[:1]:
                raise ValueError(
                    f"The model needs the {kind} type {missing!r}, even if it is empty"
                )
            for extra in sorted(given - expected, key=str)[:1]:
                raise ValueError(
                    f"The model was trained without the {kind} type {extra!r}: delete it"
                )
        for name, channels in self.in_channels.items():
            if (width := graph.x_dict[name].shape[1]) != channels:
                raise ValueError(
                    f"The model takes {channels} features of {name!r}, but `x` has {width}"
                )

    def build_stack(self, skips: Mapping[str, Any]) -> LayerStack:
        layers = []
        for index, edge_types in enumerate(self._layer_edge_types):
            convs: Any = dict(zip(edge_types, self.convs[index], strict=True))
            unchanged = self.in_channels.keys() - {dst for _, _, dst in edge_types}
            routes = [
                Route(torch.nn.Identity(), None, name, name, name) for name in sorted(unchanged)
            ]
            for skip in skips.values():
                routes += skip.list_routes(self.num_layers - 1 - index)
            layers.append(EncoderLayer(convs, functools.partial(self._activate, index), routes))

        def prepare_inputs(node_type: Any, x: Features, keys: Tensor | None) -> FeatureDict:
            layer = self.input_layers[node_type]
            inputs = {node_type: activate_residual(layer(x, keys), None, self.dropout, layer.norm)}
            for skip in skips.values():
                inputs |= skip.project_inputs(
                    node_type, layer.scale_features(x), layer.find_id_rows(keys)
                )
            return inputs

        return LayerStack(prepare_inputs, layers)

    def run_batch(self, batch: Any, skips: Mapping[str, Module]) -> FeatureDict:
        """Return the seeds' outputs, as `GraphSAGE.run_batch` does."""
        if not isinstance(batch, MiniBatch):
            raise TypeError(
                f"A typed model trains on our data modules, not on {type(batch).__name__}"
            )
        outputs = self.build_stack(skips).run_batch(batch)
        return outputs | select_outputs(outputs, self.node_type)

    def concat_outputs(self, outputs: FeatureDict) -> Tensor:
        z = l2_normalize(outputs[None])
        if self.smooth is None:
            return z
        return l2_normalize(torch.cat([TRAINED_WEIGHT * z, l2_normalize(outputs["smooth"])], 1))

    def _activate(self, index: int, h: Tensor, inputs: Features) -> Tensor:
        return activate_residual(h, to_dense(inputs), self.dropout, self.layer_norms[index])


class _InputLayer(Module):
    """Maps one node type's scaled features and id embeddings to `[num_nodes, out_channels]`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        scaler: FeatureScaler | None,
        ids: IdEmbedding | None,
        dropout: float,
    ) -> None:
        super().__init__()
        self.scaler, self.ids, self.dropout = scaler, ids, FastDropout(dropout)
        self.lin, self.norm = (
            RootLinear(in_channels, out_channels),
            torch.nn.LayerNorm(out_channels),
        )
        self.id_lin = (
            None if ids is None else torch.nn.Linear(ids.weight.size(1), out_channels, bias=False)
        )

    def scale_features(self, x: Features) -> Features:
        return convert_features(x if self.scaler is None else self.scaler(x), self.lin.weight.dtype)

    def find_id_rows(self, keys: Tensor | None) -> Tensor | None:
        """Return each node's row in the id embeddings, or -1."""
        if self.ids is None or keys is None:
            return None
        rows, is_known = self.ids.find_rows(keys)
        return rows.where(is_known, -1)

    def forward(self, x: Features, keys: Tensor | None) -> Tensor:
        x = self.scale_features(x)
        h = self.lin(self.dropout(to_dense(x)) if self.training and self.dropout.p else x)
        if self.ids is None or self.id_lin is None or keys is None:
            return h
        return h + self.id_lin(self.ids(keys))
