"""The paper's convolutional aggregator."""

from typing import Unpack

from torch import Tensor

from pyg_sage_ext.nn.conv.base import ConvKwargs
from pyg_sage_ext.nn.conv.fused import NodeKeys, split_src_dst
from pyg_sage_ext.nn.conv.mean import MeanSAGEConv
from pyg_sage_ext.ops.coo import COO
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.features import Features, to_dense
from pyg_sage_ext.ops.linear import DeferredLinear, Messages, apply_linear, materialize_messages
from pyg_sage_ext.ops.mean import average_neighbors, compute_mean_scale, should_average_first


class GCNSAGEConv(MeanSAGEConv):
    r"""GraphSAGE-GCN: one mean over the node and its neighbours, with no root weight.

    .. math::
        x'_i = W_l \operatorname{mean}_{j \in N(i) \cup \{i\}} x_j + b

    The node itself has weight one, besides any self-loop. With `(x, None)` it is left out.
    The arguments are those of `MeanSAGEConv` without `root_weight`, and sources and targets
    must be equally wide.
    """

    def __init__(
        self, in_channels: int | tuple[int, int], out_channels: int, **kwargs: Unpack[ConvKwargs]
    ) -> None:
        if kwargs.pop("root_weight", False):
            raise ValueError("GCNSAGEConv has no root weight: use MeanSAGEConv")
        source, target = split_src_dst(in_channels, False)
        if min(source, target) > 0 and source != target:
            raise ValueError(f"`in_channels` must be equal for both ends, got {in_channels}")
        kwargs["root_weight"] = False
        super().__init__(in_channels, out_channels, **kwargs)

    def get_target_weight(self) -> Tensor:
        return self.lin_l.weight

    def aggregate_fused(
        self, messages: Messages, x_dst: Features | None, csr: CSR, node_keys: NodeKeys
    ) -> Tensor:
        if x_dst is None:
            return self._compute_projected_mean(messages, csr, None)
        if self.root_scale != 1:
            x_dst = to_dense(x_dst) * self.root_scale
        scale = compute_mean_scale(csr, self.lin_l.weight.dtype, extra_terms=1)
        can_reorder = should_average_first(messages, csr.num_dst, csr.col.size(0))
        if can_reorder and csr.attr is None and isinstance(messages, DeferredLinear):
            mean = average_neighbors(messages.x, csr, scale)
            mean = mean.addcmul(to_dense(x_dst), scale[:, None])
            return apply_linear(mean.to(x_dst.dtype), messages.weight)
        root = materialize_messages(self.compute_messages(x_dst))
        mean = self._compute_projected_mean(messages, csr, scale)
        return mean.addcmul(root, scale[:, None]).to(root.dtype)

    def aggregate_messages(
        self, messages: Tensor, edges: COO, x_dst: Tensor | None, node_keys: NodeKeys
    ) -> Tensor:
        root = x_dst if x_dst is None or self.root_scale == 1 else x_dst * self.root_scale
        return edges.average_messages(messages, root)
