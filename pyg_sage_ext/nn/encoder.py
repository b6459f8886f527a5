"""The GraphSAGE encoder: the paper's Algorithm 1."""

import functools
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data

from pyg_sage_ext.arguments import check_choice, check_positive, check_rates
from pyg_sage_ext.graph.indexed import NodeType
from pyg_sage_ext.nn.batch_norm import apply_masked_batch_norm
from pyg_sage_ext.nn.conv.base import SAGELayer
from pyg_sage_ext.nn.conv.gcn import GCNSAGEConv
from pyg_sage_ext.nn.conv.lstm import LSTMSAGEConv
from pyg_sage_ext.nn.conv.mean import MeanSAGEConv
from pyg_sage_ext.nn.conv.pool import PoolSAGEConv
from pyg_sage_ext.nn.dropout import ColumnDropout, FastDropout
from pyg_sage_ext.nn.hooks import has_hooks
from pyg_sage_ext.nn.ids import IdEmbedding
from pyg_sage_ext.nn.layer import FEATURES, EncoderLayer, FeatureDict, LayerStack
from pyg_sage_ext.nn.residual import activate_residual
from pyg_sage_ext.nn.scaler import FeatureScaler
from pyg_sage_ext.nn.skip import PropagatedLinear, RootLinear, ShortcutMixer, list_skip_routes
from pyg_sage_ext.ops.features import (
    Features,
    FeatureView,
    convert_features,
    to_dense,
)
from pyg_sage_ext.ops.normalize import apply_relu_normalize, l2_normalize
from pyg_sage_ext.sampling.batch import MiniBatch

# Each aggregator's conv class, and the paper's width for its inner network if it has one.
AGGREGATORS: dict[str, tuple[type[SAGELayer], int | None]] = {
    "mean": (MeanSAGEConv, None),
    "pool": (PoolSAGEConv, 512),
    "lstm": (LSTMSAGEConv, 128),
    "gcn": (GCNSAGEConv, None),
}


class GraphSAGE(torch.nn.Module):
    """Layers joined by ReLU, each scaled to unit length. The last has no ReLU.

    Non-negative unit vectors could not be pushed apart, so the authors' code leaves it off too.
    The keyword-only arguments are off by default; `fit` sets them.

    Args:
        in_channels: The number of features.
        hidden_channels: The width of all layers but the last.
        num_layers: The number of layers, and so of hops.
        out_channels: The embedding's width; `None` means `hidden_channels`.
        aggregator: "mean", "pool", "lstm" or "gcn".
        aggr_channels: The pooling network's or LSTM's width. "paper" is 512 and 128.
        dropout: The rate between layers.
        normalize: Scale each layer's output to unit length.
        edge_dim: The width of `edge_attr`.
        scaling: Hold a `FeatureScaler`: "auto" keeps indicator columns, "standard" does not.
        input_dropout: The rate at which whole feature columns are dropped from a step.
        self_loops: Count each node among its own neighbours.
        root_scale: A factor on the root term. Below one it favours the neighbourhood.
        batch_norm: Standardise the last layer's output before scaling it to unit length.
        shortcut_channels: How many of the embedding's last channels carry the smoothed features,
            and how many the node's own, each through a fixed projection.
        mix_shortcuts: Give those two and the trained channels a fitted length each.
        residual: Follow each layer, the last too, with ReLU, dropout, the addition of its input
            and layer normalisation. Only the output is then scaled to unit length.
        input_layer: Map each node's features to `hidden_channels` before the first hop.
        num_ids: How many nodes get a learned id embedding, which is joined to their features.
        id_channels, id_dropout: Its width, and the rate at which whole embeddings are dropped.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int = 256,
        num_layers: int = 2,
        out_channels: int | None = None,
        aggregator: str = "mean",
        aggr_channels: int | Literal["paper"] | None = "paper",
        dropout: float = 0.0,
        normalize: bool = True,
        *,
        edge_dim: int | None = None,
        scaling: Literal["auto", "standard"] | None = None,
        input_dropout: float = 0.0,
        self_loops: bool = False,
        root_scale: float = 1.0,
        batch_norm: bool = False,
        shortcut_channels: tuple[int, int] | None = None,
        mix_shortcuts: bool = False,
        residual: bool = False,
        input_layer: bool = False,
        num_ids: int = 0,
        id_channels: int = 64,
        id_dropout: float = 0.7,
    ) -> None:
        super().__init__()
        check_choice("aggregator", aggregator, AGGREGATORS)
        check_choice("scaling", scaling, ("auto", "standard", None))
        check_positive(num_layers=num_layers)
        check_rates(dropout=dropout, input_dropout=input_dropout, id_dropout=id_dropout)
        # These cannot be initialised lazily.
        if scaling or shortcut_channels or input_layer or num_ids:
            check_positive(in_channels=in_channels)
        self.in_channels, self.num_layers, self.edge_dim = in_channels, num_layers, edge_dim
        self.out_channels = hidden_channels if out_channels is None else out_channels
        self.normalize = normalize
        # As submodules, these follow `eval()` after `to_hetero` has traced the encoder.
        dropout_class = FastDropout if residual else torch.nn.Dropout
        self.dropout = dropout_class(dropout) if dropout else None
        self.input_dropout = ColumnDropout(input_dropout) if input_dropout else None

        conv_class: Any
        conv_class, paper_width = AGGREGATORS[aggregator]
        kwargs: dict[str, Any] = {"edge_dim": edge_dim}
        if paper_width is not None:
            kwargs["aggr_channels"] = paper_width if aggr_channels == "paper" else aggr_channels
        elif aggr_channels not in ("paper", None):
            raise ValueError(f"`aggr_channels` needs an inner network, which {aggregator} lacks")

        smooth, root = shortcut_channels or (0, 0)
        input_width = in_channels + (id_channels if num_ids else 0)
        widths = [hidden_channels if input_layer else input_width]
        widths += [*[hidden_channels] * (num_layers - 1), self.out_channels]
        widths[-1] -= smooth + root
        if shortcut_channels and min(smooth, root, widths[-1]) < 1:
            raise ValueError(
                f"`shortcut_channels` must be positive and sum to less than {self.out_channels}"
            )
        self.convs: Any = torch.nn.ModuleList(conv_class(*w, **kwargs) for w in pairwise(widths))
        conv: Any
        for conv in self.convs:
            conv.self_loops, conv.root_scale = self_loops and aggregator != "gcn", root_scale
        self.scaler = FeatureScaler(in_channels, scaling == "auto") if scaling else None
        self.norm = torch.nn.BatchNorm1d(widths[-1], affine=False) if batch_norm else None
        self.smooth = PropagatedLinear(in_channels, smooth, num_layers) if smooth else None
        self.own = RootLinear(in_channels, root).requires_grad_(False) if root else None
        self.mixer = ShortcutMixer(smooth) if mix_shortcuts and smooth else None
        if self.mixer is not None and batch_norm:
            # The gradient of a bias before batch norm is noise, which Adam would amplify.
            conv.lin_l.bias.requires_grad_(False)
        self.ids = IdEmbedding(num_ids, id_channels, id_dropout) if num_ids else None
        self.input_lin = RootLinear(input_width, hidden_channels) if input_layer else None
        # One for the input layer, and then one for each hop. A width of zero marks no input layer.
        self._widths = [widths[0] * input_layer, *widths[1:]]
        self.layer_norms = None
        if residual:
            norms = (torch.nn.LayerNorm(w) if w else torch.nn.Identity() for w in self._widths)
            self.layer_norms = torch.nn.ModuleList(norms)

    def reset_parameters(self) -> None:
        """Reset the trained weights. The scaler and the shortcuts keep their fitted values."""
        for module in (*self.convs, self.norm, self.ids, self.input_lin, *(self.layer_norms or ())):
            if module is not None and not isinstance(module, torch.nn.Identity):
                module.reset_parameters()

    def forward(
        self,
        x: Tensor,
        edge_index: Any,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        n_id: Tensor | None = None,
    ) -> Tensor:
        """Return `[num_nodes, out_channels]`. `n_id` identifies nodes, for the LSTM's order
        and the id embeddings. Without it, the latter take each node's row.
        """
        # Explainers, `to_hetero` and export need the convs to be called on the caller's edges.
        if isinstance(edge_attr, Tensor) and self.edge_dim is None:
            raise ValueError("`edge_attr` needs an encoder that was built with `edge_dim`")
        if self.ids is not None and n_id is None:
            n_id = torch.arange(x.shape[0], device=x.device)
        inputs = self.scale_features(x)
        h = self._embed_inputs(inputs, n_id)
        edge_attr = None if self.edge_dim is None else edge_attr
        for index, conv in enumerate(self.convs):
            out = conv(h, edge_index, edge_weight=edge_weight, edge_attr=edge_attr, n_id=n_id)
            h = self._activate(index + 1, out, h)
        outputs: FeatureDict = {None: h}
        if self.smooth is not None and self.own is not None:
            outputs["smooth"] = self.smooth.propagate_features(inputs, edge_index, edge_weight)
            outputs["root"] = self.own(inputs)
        return self.concat_outputs(outputs)

    def encode_batch(self, batch: Data | MiniBatch) -> Tensor:
        """Return `[num_seeds, out_channels]`. Each layer computes only what the next one reads."""
        return self.concat_outputs(self.run_batch(batch, self.skips))

    @property
    def skips(self) -> dict[str, Any]:
        """The shortcuts that `concat_outputs` needs, by name."""
        return {} if self.smooth is None else {"smooth": self.smooth, "root": self.own}

    @property
    def edge_inputs(self) -> list[str]:
        """The names of the edge data that the encoder uses."""
        return ["edge_weight"] if self.edge_dim is None else ["edge_weight", "edge_attr"]

    def build_stack(self, skips: Mapping[str, Module], mask: Tensor | None = None) -> LayerStack:
        """Return the layers with these `skips`. They share the encoder's submodules.

        `mask` marks the outputs that are not padding.
        """
        layers = []
        for index, conv in enumerate(self.convs):
            activation = functools.partial(self._activate, index + 1, mask=mask)
            layers.append(EncoderLayer({None: conv}, activation, list_skip_routes(skips, index)))

        def prepare_inputs(node_type: NodeType, x: Features, keys: Tensor | None) -> FeatureDict:
            x = self.scale_features(x)
            return {node_type: self._embed_inputs(x, keys)} | ({FEATURES: x} if skips else {})

        return LayerStack(prepare_inputs, layers, self.scale_features)

    def run_batch(self, batch: Data | MiniBatch, skips: Mapping[str, Module]) -> FeatureDict:
        """Return the seeds' outputs from the last layer, and from each of `skips`."""
        if not isinstance(batch, MiniBatch):
            batch = MiniBatch.from_data(batch, self.num_layers, self.edge_dim is not None)
        return self.build_stack(skips, batch.seed_masks.get(None)).run_batch(batch)

    def scale_features(self, x: Features) -> Features:
        """Return `x` scaled, in the weights' dtype, after dropout."""
        if isinstance(x, Tensor) and x.layout != torch.strided:
            x = FeatureView.from_tensor(x)
        x = x if self.scaler is None else self.scaler(x)
        if isinstance(x, FeatureView):  # `to_hetero` cannot trace a read of the weight.
            x = convert_features(x, self.convs[0].lin_l.weight.dtype)
        return x if self.input_dropout is None else self.input_dropout(x)

    def concat_outputs(self, outputs: FeatureDict) -> Tensor:
        """Return the embeddings, given the outputs of the last layer and of `skips`."""
        if self.own is None:
            return outputs[None]
        parts = outputs[None], outputs["smooth"], outputs["root"]
        z = torch.cat(parts, -1) if self.mixer is None else self.mixer(*parts)
        return l2_normalize(z) if self.normalize else z

    def _embed_inputs(self, x: Features, keys: Tensor | None) -> Features:
        """Return the first hop's input. Without `keys`, every node is new."""
        if self.ids is not None and keys is None:
            x = F.pad(to_dense(x), (0, self.ids.weight.size(1)))
        elif self.ids is not None:
            x = torch.cat([to_dense(x), self.ids(keys)], -1)
        if self.input_lin is None:
            return x
        if isinstance(x, FeatureView) and self.ids is None and x.shape[1] != self.in_channels:
            raise ValueError(
                f"The model takes {self.in_channels} features, but `x` has {x.shape[1]}"
            )
        return self._activate(0, self.input_lin(x), x)

    def _activate(
        self, layer: int, h: Tensor, inputs: Features, mask: Tensor | None = None
    ) -> Tensor:
        """Return the output of `layer`, given its sum `h`. The input layer is 0."""
        is_last = layer == self.num_layers
        if self.layer_norms is not None:
            has_residual = layer > 0 and self._widths[layer - 1] == self._widths[layer]
            residual = to_dense(inputs) if has_residual else None
            h = activate_residual(h, residual, self.dropout, self.layer_norms[layer])
            return self._normalize_output(h, mask) if is_last else h
        if is_last:
            return self._normalize_output(h, mask)
        if self.normalize:
            h = apply_relu_normalize(h, layer > 0 and self._can_overwrite())
        else:
            h = h.relu()
        return h if self.dropout is None else self.dropout(h)

    def _normalize_output(self, h: Tensor, mask: Tensor | None) -> Tensor:
        if self.norm is not None:
            is_masked = mask is not None and self.norm.training
            h = apply_masked_batch_norm(self.norm, h, mask) if is_masked else self.norm(h)
        return l2_normalize(h, self._can_overwrite()) if self.normalize else h

    def _can_overwrite(self) -> bool:
        """Whether no hook can hold a reference to a conv's output."""
        return all([conv.fuse and not has_hooks(conv) for conv in self.convs])  # noqa: C419
