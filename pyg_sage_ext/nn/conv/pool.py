"""The pooling aggregator."""

from typing import Literal, Unpack

from torch import Tensor

from pyg_sage_ext.arguments import check_choice
from pyg_sage_ext.nn.conv.base import ConvKwargs, SAGELayer
from pyg_sage_ext.nn.conv.fused import NodeKeys
from pyg_sage_ext.nn.conv.lazy import LazyLinear
from pyg_sage_ext.ops.coo import COO
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.features import Features
from pyg_sage_ext.ops.linear import Messages, apply_linear
from pyg_sage_ext.ops.mean import average_neighbors, compute_mean_scale
from pyg_sage_ext.ops.scatter import reduce_messages
from pyg_sage_ext.ops.segment_max import compute_neighbor_max


class PoolSAGEConv(SAGELayer):
    r"""GraphSAGE's pooling aggregator, and a drop-in for `SAGEConv(aggr="max", project=True)`.

    .. math::
        x'_i = W_l \max_{j \in N(i)} \operatorname{ReLU}(W_p x_j + b_p) + b + W_r x_i

    `edge_weight` scales each term before the maximum. Where terms tie, the fused path gives the
    whole gradient to the first. Besides those of `MeanSAGEConv`, the arguments are:

    Args:
        aggr_channels: The pooling network's width; `None` means the input's.
        project: Apply the pooling network. Without it the raw features are pooled.
        reduce: "max", or "mean" for the paper's mean-pooling variant.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        *,
        aggr_channels: int | None = None,
        project: bool = True,
        reduce: Literal["max", "mean"] = "max",
        **kwargs: Unpack[ConvKwargs],
    ) -> None:
        check_choice("reduce", reduce, ("max", "mean"))
        if aggr_channels is not None and not project:
            raise ValueError("`aggr_channels` is the pooling network's width: pass `project=True`")
        lin = LazyLinear(bias=True) if project else None
        super().__init__(in_channels, out_channels, reduce, lin, aggr_channels, **kwargs)
        self.project = project

    def aggregate_fused(
        self, messages: Messages, x_dst: Features | None, csr: CSR, node_keys: NodeKeys
    ) -> Tensor:
        scale = compute_mean_scale(csr, self.lin_l.weight.dtype) if self.aggr == "mean" else None
        if csr.attr is not None or (csr.weight is not None and scale is None):
            messages = self.compute_edge_messages(messages, csr)
            csr = csr.with_edge_sources().drop_edge_data()
        if scale is None:
            return apply_linear(compute_neighbor_max(messages, csr), self.lin_l.weight)
        return apply_linear(average_neighbors(messages, csr, scale), self.lin_l.weight)

    def project_sources(self, x: Tensor) -> Tensor:
        return x if self.lin is None else self.lin(x).relu()

    def aggregate_messages(
        self, messages: Tensor, edges: COO, x_dst: Tensor | None, node_keys: NodeKeys
    ) -> Tensor:
        if self.aggr == "mean":
            return edges.average_messages(messages)
        return reduce_messages(messages, edges.target, edges.size[1], "max")
