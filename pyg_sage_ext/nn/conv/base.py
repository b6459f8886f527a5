"""The base class of the four layers: their parameters, and PyG's message path."""

from typing import Any, TypedDict

import torch
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.typing import OptTensor

from pyg_sage_ext.arguments import check_positive
from pyg_sage_ext.nn.conv.fused import FusedMessagePassing, NodeKeys, split_src_dst
from pyg_sage_ext.nn.conv.lazy import LazyLinear
from pyg_sage_ext.ops.coo import COO, Size, to_coo
from pyg_sage_ext.ops.csr import CSR, check_edge_bounds
from pyg_sage_ext.ops.dispatch import is_eager
from pyg_sage_ext.ops.features import Features, to_dense
from pyg_sage_ext.ops.normalize import l2_normalize


class ConvKwargs(TypedDict, total=False):
    """The keyword arguments of every layer; `MeanSAGEConv` describes them."""

    normalize: bool
    root_weight: bool
    bias: bool
    edge_dim: int | None
    flow: str
    node_dim: int


class SAGELayer(FusedMessagePassing):
    """`lin_l(aggregate(messages)) + lin_r(x)`, where a message is `w * (h_j + lin_edge(e))`.

    A subclass implements its aggregator twice, and the tests compare the two:

    - fused: `compute_messages` for each source, then `aggregate_fused` for each target;
    - as PyG messages: `project_sources`, which gives `h`, then `aggregate_messages`.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        aggr: Any,
        lin: LazyLinear | None,
        aggr_channels: int | None,
        *,
        normalize: bool = False,
        root_weight: bool = True,
        bias: bool = True,
        edge_dim: int | None = None,
        flow: str = "source_to_target",
        node_dim: int = -2,
    ) -> None:
        super().__init__(aggr, flow=flow, node_dim=node_dim)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.normalize, self.root_weight, self.edge_dim = normalize, root_weight, edge_dim
        self.aggr_channels, self.fuse = aggr_channels, True
        check_positive(out_channels=out_channels, aggr_channels=aggr_channels, edge_dim=edge_dim)
        source, target = split_src_dst(in_channels, False)
        # In `SAGEConv`'s order, on which an optimiser's saved state relies.
        self.lin = lin
        self.lin_l = Linear(aggr_channels or source, out_channels, bias=bias)
        self.lin_r = Linear(target, out_channels, bias=False) if root_weight else None
        self.lin_edge = None if edge_dim is None else LazyLinear(bias=False)
        if source > 0:
            self.init_weights(source)

    def init_weights(self, in_channels: int) -> None:
        """Materialise the weights whose shapes depend on the sources' `in_channels`."""
        if self.lin is not None:
            width = self.aggr_channels or in_channels
            self.lin.init_weights(weight=(width, in_channels), bias=(width,))
            in_channels = width
        if self.lin_edge is not None and self.edge_dim is not None:
            self.lin_edge.init_weights(weight=(in_channels, self.edge_dim))

    def reset_parameters(self) -> None:
        for module in self.children():
            module.reset_parameters()

    def forward(
        self,
        x: Features | tuple[Features | None, Features | None],
        edge_index: Any,
        size: Size = None,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        n_id: Tensor | NodeKeys | None = None,
    ) -> Tensor:
        """`SAGEConv`'s call. `n_id` identifies the nodes, for the LSTM's order in `eval()`.

        Pass the last three by name. They are positional only because ONNX's tracer passes them so.
        """
        inputs = self.read_inputs(x, edge_index, size, edge_weight, edge_attr, n_id)
        x_src, x_dst, edges, node_keys = inputs
        if self.can_fuse(x_src):
            return self.run_fused(*inputs)
        if isinstance(edges, CSR):
            edges = to_coo(edges, None, (edges.num_src, edges.num_dst), None, None, False)
        x_dst = None if x_dst is None else to_dense(x_dst)
        return self._propagate_messages(to_dense(x_src), x_dst, edges, node_keys)

    # The message path.

    def project_sources(self, x: Tensor) -> Tensor:
        """Return `h`, the per-source part of the messages, `[*, num_src, channels]`."""
        return x

    # PyG inspects these signatures, and cannot read `X | None`.
    def message(self, x_j: Tensor, edge_weight: OptTensor, edge_attr: OptTensor) -> Tensor:
        x_j = _move_dim(x_j, self.node_dim, -2)
        if edge_attr is not None and self.lin_edge is not None:
            x_j = x_j + self.lin_edge(edge_attr.to(self.lin_edge.weight.dtype))
        if edge_weight is not None:
            x_j = x_j * edge_weight[:, None].to(x_j.dtype)
        return _move_dim(x_j, -2, self.node_dim)

    def explain_message(self, inputs: Tensor, dim_size: int) -> Tensor:
        # PyG expects self-loops to be replaced. The encoder only appends its own.
        mask = self._edge_mask
        if mask is not None and inputs.size(self.node_dim) == mask.size(0) + dim_size:
            self._loop_mask = torch.ones_like(mask, dtype=torch.bool)
        return super().explain_message(inputs, dim_size)

    def aggregate(
        self,
        inputs: Tensor,
        index: Tensor,
        dim_size: int,
        edges: COO,
        x_dst: OptTensor,
        node_keys: Any,
    ) -> Tensor:
        # `index` and `dim_size` repeat `edges`, for hooks that expect PyG's arguments.
        x_dst = None if x_dst is None else _move_dim(x_dst, self.node_dim, 0)
        out = self.aggregate_messages(_move_dim(inputs, self.node_dim, 0), edges, x_dst, node_keys)
        return _move_dim(out, 0, self.node_dim).to(inputs.dtype)

    def aggregate_messages(
        self, messages: Tensor, edges: COO, x_dst: Tensor | None, node_keys: NodeKeys
    ) -> Tensor:
        """Reduce `messages` `[num_edges, *, channels]` to `[num_dst, *, channels]`."""
        raise NotImplementedError

    def _propagate_messages(
        self, x_src: Tensor, x_dst: Tensor | None, edges: COO, node_keys: NodeKeys
    ) -> Tensor:
        if is_eager(edges.source):
            check_edge_bounds(edges.source, edges.target, *edges.size)
        step = -1 if self.flow == "target_to_source" else 1
        out = self.propagate(
            torch.stack([edges.source, edges.target][::step]).long(),
            size=edges.size[::step],
            x=(self.project_sources(x_src), x_dst)[::step],
            edge_weight=edges.weight,
            edge_attr=edges.attr,
            edges=edges,
            x_dst=x_dst,
            node_keys=node_keys,
        )
        out = self.lin_l(out)
        if self.lin_r is not None and x_dst is not None:
            out = out + self.lin_r(x_dst if self.root_scale == 1 else x_dst * self.root_scale)
        return l2_normalize(out) if self.normalize else out

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels})"


def _move_dim(x: Tensor, source: int, destination: int) -> Tensor:
    # The older ONNX exporter mistranslates negative dimensions here.
    return x.movedim(source % x.dim(), destination % x.dim())
