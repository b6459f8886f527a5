"""The fused path, which every layer shares, and the test of when it may be taken."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import _has_any_global_hook
from torch_geometric.nn import Aggregation, Linear, MessagePassing

from pyg_sage_ext.nn.conv.lazy import LazyWeights, is_lazy
from pyg_sage_ext.nn.hooks import count_hooks
from pyg_sage_ext.ops.coo import COO, Size, to_coo
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.dispatch import get_compute_dtype, is_transformed
from pyg_sage_ext.ops.features import Features, FeatureView, split_targets
from pyg_sage_ext.ops.linear import DeferredLinear, Messages, apply_linear, materialize_messages
from pyg_sage_ext.ops.normalize import l2_normalize

NodeKeys = tuple[Tensor | None, Tensor | None]

_MESSAGE_METHODS = ("propagate", "message", "aggregate", "message_and_aggregate", "update")


class FusedMessagePassing(MessagePassing):
    """The fused path of a `MessagePassing` layer that has `SAGEConv`'s submodules.

    Attributes:
        self_loops: Count each node among its own neighbours, unless the call is bipartite.
        root_scale: A factor on the root term.
    """

    self_loops: bool = False
    root_scale: float = 1.0
    aggr_channels: int | None = None
    edge_dim: int | None = None
    _overrides_message_path = False

    # Subclasses define these.
    normalize: bool
    lin: Any
    lin_l: Any
    lin_r: Any
    lin_edge: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # The fused path would bypass a message method that a user's subclass overrides.
        modules = {getattr(cls, name).__module__.split(".")[0] for name in _MESSAGE_METHODS}
        cls._overrides_message_path = not modules <= {"pyg_sage_ext", "torch_geometric"}

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Generate no `propagate`, which would make a subclass ignore explainers' masks."""

    def init_weights(self, in_channels: int) -> None:
        """Materialise the weights whose shapes depend on the sources' `in_channels`."""

    def get_source_weight(self) -> Tensor:
        """Return the first weight that is applied to the sources' features."""
        return (self.lin or self.lin_l).weight

    def get_target_weight(self) -> Tensor | None:
        """Return the weight that is applied to the targets' features, if there is one."""
        return None if self.lin_r is None else self.lin_r.weight

    def can_fuse(self, x: Features) -> bool:
        """Whether no hook, explainer, override or transform needs the messages or submodules."""
        if not self.fuse or self._explain or self._overrides_message_path:
            return False
        return not (
            len(x.shape) != 2
            or is_transformed()
            or _has_any_global_hook()
            or self._propagate_forward_pre_hooks
            or self._propagate_forward_hooks
            or self._message_forward_pre_hooks
            or self._message_forward_hooks
            or self._aggregate_forward_pre_hooks
            or self._aggregate_forward_hooks
            or self._message_and_aggregate_forward_pre_hooks
            or self._message_and_aggregate_forward_hooks
            or True in [_is_intercepted(module) for module in self._modules.values()]
        )

    def read_inputs(
        self,
        x: Any,
        edge_index: Any,
        size: Size,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        n_id: Tensor | NodeKeys | None = None,
    ) -> tuple[Features, Features | None, COO | CSR, NodeKeys]:
        """Validate a call. Return source features, target features, edges and node ids."""
        reverse = self.flow == "target_to_source" and not isinstance(edge_index, CSR)
        x_src, x_dst = split_src_dst(x, reverse)
        x_src, x_dst = _read_features(x_src), None if x_dst is None else _read_features(x_dst)
        node_keys = split_src_dst(n_id, reverse)
        edges = edge_index
        if not isinstance(edges, CSR):
            dim = self.node_dim if len(x_src.shape) > 2 else 0
            rows = x_src.shape[dim], None if x_dst is None else x_dst.shape[dim]
            edges = to_coo(edge_index, size, rows, edge_weight, edge_attr, reverse)
            for index, count in zip(node_keys, edges.size, strict=True):
                if index is not None and index.size(0) != count:
                    raise ValueError(f"`n_id` has {index.size(0)} ids for {count} nodes")
            if self.self_loops and not isinstance(x, (tuple, list)):
                edges = edges.add_self_loops()
        self.validate_inputs(x_src, x_dst, edges.attr)
        return x_src, x_dst, edges, node_keys

    def run_fused(
        self, x_src: Features, x_dst: Features | None, edges: COO | CSR, node_keys: NodeKeys
    ) -> Tensor:
        """Return the layer's output `[num_dst, out_channels]` for what `read_inputs` returned."""
        csr = edges if isinstance(edges, CSR) else edges.to_csr()
        if x_src is x_dst:
            x_src, x_dst = split_targets(x_src, None)
        out = self.forward_fused(self.compute_messages(x_src), x_dst, csr, node_keys)
        # Only the encoder passes a `CSR`, and it has no use for autocast's lower precision.
        return out if csr is edges else out.to(get_compute_dtype(self.lin_l.weight))

    def compute_messages(self, x: Features) -> Messages:
        """Return one message per source node, shape `[num_src, channels]`. It may be deferred."""
        lin = self.lin
        return x if lin is None else DeferredLinear(x, lin.weight, lin.bias, relu=True)

    def aggregate_fused(
        self, messages: Messages, x_dst: Features | None, csr: CSR, node_keys: NodeKeys
    ) -> Tensor:
        """Return `lin_l.weight` times each target's aggregate: a new `[num_dst, out_channels]`."""
        raise NotImplementedError

    def forward_fused(
        self, messages: Messages, x_dst: Features | None, csr: CSR, node_keys: NodeKeys
    ) -> Tensor:
        """Return the output `[num_dst, out_channels]`, given the result of `compute_messages`."""
        out, bias = self.aggregate_fused(messages, x_dst, csr, node_keys), self.lin_l.bias
        if self.lin_r is not None and x_dst is not None:
            weight = self.lin_r.weight
            weight = weight if self.root_scale == 1 else weight * self.root_scale
            out = apply_linear(x_dst, weight, bias, addend=out)
        elif bias is not None:
            out = out + bias.to(out.dtype)
        return l2_normalize(out) if self.normalize else out

    def compute_edge_messages(
        self, messages: Messages, csr: CSR, projection: Tensor | None = None
    ) -> Tensor:
        """Return `[num_edges, channels]`, for aggregators that do not commute with edge data.

        `projection` is a matrix by which `messages` have been multiplied already.
        """
        out = materialize_messages(messages).index_select(0, csr.col)
        if csr.attr is not None and self.lin_edge is not None:
            weight = self.lin_edge.weight
            attr = csr.attr.to(weight.dtype)
            weight = weight if projection is None else projection @ weight
            out = apply_linear(attr, weight, addend=out)
        return out if csr.weight is None else out * csr.weight[:, None].to(out.dtype)

    def _init_lazy_weights(self, x_src: Features, x_dst: Features | None) -> None:
        """Materialise lazy weights. PyG's `Linear` does so when it is called."""
        if is_lazy(self.get_source_weight()):
            self.init_weights(x_src.shape[-1])
        target = None if x_dst is None else x_dst.shape[-1]
        for lin, width in (self.lin_l, self.aggr_channels or x_src.shape[-1]), (self.lin_r, target):
            if lin is not None and width is not None and is_lazy(lin.weight):
                lin(torch.empty(0, width, dtype=lin.weight.dtype, device=lin.weight.device))

    def validate_inputs(self, x_src: Features, x_dst: Features | None, attr: Tensor | None) -> None:
        """Raise unless the widths and dtypes of the inputs match the layer's."""
        self._init_lazy_weights(x_src, x_dst)
        _check_features(x_src, self.get_source_weight(), "source")
        if x_dst is not None and (weight := self.get_target_weight()) is not None:
            _check_features(x_dst, weight, "target")
        width = None if attr is None else attr.size(1)
        if width != self.edge_dim:
            given = "no `edge_attr`" if width is None else f"`edge_attr` of width {width}"
            raise ValueError(f"The layer has `edge_dim={self.edge_dim}`, but got {given}")


def split_src_dst(value: Any, reverse: bool) -> tuple[Any, Any]:
    """Return the (source, target) values of a single value or a pair."""
    if not isinstance(value, (tuple, list)):
        return value, value
    return (value[1], value[0]) if reverse else (value[0], value[1])


def _read_features(x: Any) -> Features:
    if isinstance(x, FeatureView):
        return x
    if not isinstance(x, Tensor) or x.dim() < 2:
        description = f"shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"`x` must be a tensor of shape [num_nodes, channels], got {description}")
    return x if x.layout == torch.strided else FeatureView.from_tensor(x)


def _check_features(x: Features, weight: Tensor, role: str) -> None:
    if x.shape[-1] != (channels := weight.size(1)):
        raise ValueError(f"The layer takes {channels} {role} channels, but `x` has {x.shape[-1]}")
    if x.dtype == weight.dtype:
        return
    if not x.dtype.is_floating_point or get_compute_dtype(weight) == weight.dtype:  # No autocast.
        raise ValueError(f"`x` has dtype {x.dtype}, but the layer's weights have {weight.dtype}")


def _is_intercepted(module: Any) -> bool:
    """Whether calling a submodule does more than apply its weights: pruning, adapters, hooks."""
    if module is None:
        return False
    is_plain = type(module) is Linear or isinstance(module, (LazyWeights, Aggregation))
    # A lazy `Linear` that was never called still holds the hook that initialises it.
    lazy_hook_count = "_hook" in module.__dict__
    return not is_plain or "forward" in module.__dict__ or count_hooks(module) > lazy_hook_count
