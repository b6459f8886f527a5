"""The shortcuts: fixed linear maps of the features that bypass the trained layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from pyg_sage_ext.nn.conv.gcn import GCNSAGEConv
from pyg_sage_ext.nn.layer import FEATURES, Route
from pyg_sage_ext.ops.features import Features
from pyg_sage_ext.ops.linear import apply_linear
from pyg_sage_ext.ops.normalize import l2_normalize

# The trained part's length in an embedding, where the smoothed features have 1. On validation nodes
# of five graphs, a longer one gained no few-shot accuracy, and lost link recall.
TRAINED_WEIGHT = 0.6


class PropagatedLinear(torch.nn.ModuleList):
    """A fixed linear map of the features, averaged over each node and its neighbours in each layer.

    It is GCN layers without activations, all but the first the identity. The map is fitted before
    training, so it adds nothing to a training step.
    """

    def __init__(self, in_channels: int, out_channels: int, num_layers: int) -> None:
        widths = [in_channels] + [out_channels] * (num_layers - 1)
        convs = [GCNSAGEConv(width, out_channels) for width in widths]
        super().__init__(convs)
        self.requires_grad_(False)
        for conv in convs[1:]:
            torch.nn.init.eye_(conv.lin_l.weight)
            torch.nn.init.zeros_(conv.lin_l.bias)

    @property
    def linear(self) -> Any:
        """The linear map."""
        return self[0].lin_l

    def propagate_features(self, x: Any, edge_index: Any, edge_weight: Tensor | None) -> Tensor:
        """Return `[num_nodes, out_channels]` for a whole graph."""
        for conv in self:
            x = conv(x, edge_index, edge_weight=edge_weight)
        return x


class RootLinear(torch.nn.Linear):
    """A linear map of each node's own features, which may be a `FeatureView`."""

    def forward(self, x: Features) -> Tensor:
        return apply_linear(x, self.weight, self.bias)


class ShortcutMixer(torch.nn.Module):
    """Joins the trained, smoothed and own parts of an embedding, each at a fitted length.

    The smoothed part is scaled to unit length before it is centred too. Otherwise the leading
    component of counts, such as words, would be each node's total.
    """

    center: Tensor
    weights: Tensor

    def __init__(self, smooth_channels: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(smooth_channels))
        self.register_buffer("weights", torch.ones(3))

    def normalize_smooth(self, smooth: Tensor) -> Tensor:
        return l2_normalize(l2_normalize(smooth) - self.center)

    def forward(self, trained: Tensor, smooth: Tensor, own: Tensor) -> Tensor:
        parts = l2_normalize(trained), self.normalize_smooth(smooth), l2_normalize(own)
        return torch.cat([part * self.weights[index] for index, part in enumerate(parts)], -1)


def list_skip_routes(skips: Mapping[str, Module], index: int) -> list[Route]:
    """Return the route of each shortcut in the layer `index`."""
    routes = []
    for name, skip in skips.items():
        module = torch.nn.Identity() if index else skip
        module = skip[index] if isinstance(skip, PropagatedLinear) else module
        key = name if index else FEATURES
        routes.append(Route(module, None, key, key, name))
    return routes
