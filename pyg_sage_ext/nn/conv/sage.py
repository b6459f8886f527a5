"""PyG's `SAGEConv`, on the fused path."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from pyg_sage_ext.nn.conv.fused import FusedMessagePassing, NodeKeys
from pyg_sage_ext.ops.coo import Size
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.features import Features
from pyg_sage_ext.ops.linear import DeferredLinear, Messages, apply_linear, materialize_messages
from pyg_sage_ext.ops.mean import average_neighbors
from pyg_sage_ext.ops.segment_max import compute_neighbor_max

_LINEAR_AGGREGATIONS = pyg.MeanAggregation, pyg.SumAggregation
_FUSED_AGGREGATIONS = *_LINEAR_AGGREGATIONS, pyg.MaxAggregation, pyg.MinAggregation


class SAGEConv(FusedMessagePassing, pyg.SAGEConv):
    r"""`torch_geometric.nn.SAGEConv`, with the same arguments, parameters and results.

    .. math::
        x'_i = W_l \operatorname{aggr}_{j \in N(i)} x_j + b + W_r x_i

    Mean, sum, max and min are fused. Every other `aggr` runs PyG's own code. Shapes:
    `[*, num_nodes, in_channels]`, or a (source, target) pair, to `[*, num_dst, out_channels]`.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        aggr: str | list[str] | pyg.Aggregation | None = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            in_channels, out_channels, aggr, normalize, root_weight, project, bias, **kwargs
        )
        # PyG leaves these undefined where it does not use them.
        for name in ("lin", "lin_r", "lin_edge"):
            if not hasattr(self, name):
                setattr(self, name, None)

    def forward(self, x: Any, edge_index: Any, size: Size = None) -> Tensor:
        x_src = x if isinstance(x, Tensor) else x[0]
        # With a reversed flow, PyG applies `lin` and `lin_r` to the opposite ends of a pair.
        is_consistent = self.flow == "source_to_target" or (x_src is x and not self.project)
        if type(self.aggr_module) in _FUSED_AGGREGATIONS and is_consistent and self.can_fuse(x_src):
            return self.run_fused(*self.read_inputs(x, edge_index, size))
        return super().forward(x, edge_index, size)

    def aggregate_fused(
        self, messages: Messages, x_dst: Features | None, csr: CSR, node_keys: NodeKeys
    ) -> Tensor:
        aggregation, weight = type(self.aggr_module), self.lin_l.weight
        if aggregation in _LINEAR_AGGREGATIONS:
            scale = weight.new_ones(csr.num_dst) if aggregation is pyg.SumAggregation else None
            if isinstance(messages, DeferredLinear):
                return apply_linear(average_neighbors(messages, csr, scale), weight)
            return average_neighbors(DeferredLinear(messages, weight), csr, scale)
        if csr.weight is not None:
            messages, csr = self.compute_edge_messages(messages, csr), csr.with_edge_sources()
        if aggregation is pyg.MinAggregation:
            return apply_linear(-compute_neighbor_max(-materialize_messages(messages), csr), weight)
        return apply_linear(compute_neighbor_max(messages, csr), weight)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        """Give TorchScript PyG's layer, with the same parameters."""
        stock = pyg.SAGEConv.__new__(pyg.SAGEConv)
        with torch.device("meta"):
            stock.__init__(1, 1)  # Installs the scriptable `propagate` on PyG's class.
        vars(stock).update({name: vars(self)[name] for name in vars(stock).keys() & vars(self)})
        if not self.root_weight:
            stock.lin_r = torch.nn.Identity()
        return stock
