"""The mean aggregator."""

from typing import Unpack

from torch import Tensor

from pyg_sage_ext.nn.conv.base import ConvKwargs, SAGELayer
from pyg_sage_ext.nn.conv.fused import NodeKeys
from pyg_sage_ext.ops.coo import COO
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.features import Features
from pyg_sage_ext.ops.linear import DeferredLinear, Messages
from pyg_sage_ext.ops.mean import average_neighbors


class MeanSAGEConv(SAGELayer):
    r"""GraphSAGE's mean aggregator, and a drop-in for `SAGEConv(aggr="mean")`.

    .. math::
        x'_i = W_l \operatorname{mean}_{j \in N(i)} x_j + b + W_r x_i

    `edge_weight` makes it a weighted mean. Shapes: `[*, num_nodes, in_channels]`, or a pair of
    those for sources and targets, to `[*, num_targets, out_channels]`.

    Args:
        in_channels: The input's width, or (sources', targets'). -1 infers it from the first input.
        out_channels: The output's width.
        normalize: Scale each output row to unit length. Off by default.
        root_weight: Add the node's own term, :math:`W_r x_i`.
        bias: Add :math:`b`.
        edge_dim: The width of `edge_attr`, whose projection is added to each :math:`x_j`.
        flow, node_dim: As in `MessagePassing`.
    """

    def __init__(
        self, in_channels: int | tuple[int, int], out_channels: int, **kwargs: Unpack[ConvKwargs]
    ) -> None:
        super().__init__(in_channels, out_channels, "mean", None, None, **kwargs)

    def compute_messages(self, x: Features) -> Messages:
        return DeferredLinear(x, self.lin_l.weight)

    def aggregate_fused(
        self, messages: Messages, x_dst: Features | None, csr: CSR, node_keys: NodeKeys
    ) -> Tensor:
        return self._compute_projected_mean(messages, csr, None)

    def _compute_projected_mean(self, messages: Messages, csr: CSR, scale: Tensor | None) -> Tensor:
        out = average_neighbors(messages, csr, scale)
        if csr.attr is None or self.lin_edge is None:
            return out
        weight = self.lin_l.weight @ self.lin_edge.weight
        attr = DeferredLinear(csr.attr.to(self.lin_edge.weight.dtype), weight)
        return out + average_neighbors(attr, csr.with_edge_sources(), scale)

    def aggregate_messages(
        self, messages: Tensor, edges: COO, x_dst: Tensor | None, node_keys: NodeKeys
    ) -> Tensor:
        return edges.average_messages(messages)
