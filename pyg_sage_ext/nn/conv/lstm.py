"""The LSTM aggregator."""

from __future__ import annotations

from typing import Unpack

import torch
from torch import Tensor
from torch_geometric.nn import Aggregation

from pyg_sage_ext.arguments import check_positive
from pyg_sage_ext.nn.conv.base import ConvKwargs, SAGELayer
from pyg_sage_ext.nn.conv.fused import NodeKeys
from pyg_sage_ext.nn.conv.lazy import LazyWeights
from pyg_sage_ext.ops.coo import COO
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.dispatch import is_exporting
from pyg_sage_ext.ops.features import Features
from pyg_sage_ext.ops.linear import DeferredLinear, Messages, apply_linear, materialize_messages
from pyg_sage_ext.ops.lstm import pack_sequences, run_neighbor_lstm, shuffle_neighbors


class LSTMSAGEConv(SAGELayer):
    r"""GraphSAGE's LSTM aggregator. It loads the weights of `SAGEConv(aggr="lstm")`.

    .. math::
        x'_i = W_l \operatorname{LSTM}([x_j : j \in \pi(N(i))]) + b + W_r x_i

    In training, :math:`\pi` is a fresh uniform order for each node on each call. In `eval()` it
    is a fixed hash of (target, source), by row numbers or by the call's `n_id`. `edge_weight`
    scales each input. Besides those of `MeanSAGEConv`, the arguments are:

    Args:
        aggr_channels: The width of the LSTM's state; `None` means the input's.
        permute: Reorder the neighbours. Without it they are read in the order of the edges.
        max_neighbors: Only this many, the last in the order, are read: the steps are sequential.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        *,
        aggr_channels: int | None = None,
        permute: bool = True,
        max_neighbors: int = 10_000,
        **kwargs: Unpack[ConvKwargs],
    ) -> None:
        check_positive(max_neighbors=max_neighbors)
        aggregation = _LSTMAggregation()
        super().__init__(in_channels, out_channels, aggregation, None, aggr_channels, **kwargs)
        self.aggr, self.permute, self.max_neighbors = "lstm", permute, max_neighbors

    @property
    def lstm(self) -> LSTMWeights:
        return self.aggr_module.lstm

    def init_weights(self, in_channels: int) -> None:
        width = self.aggr_channels or in_channels
        gates = 4 * width
        biases = dict.fromkeys(["bias_ih_l0", "bias_hh_l0"], (gates,))
        self.lstm.init_weights(
            weight_ih_l0=(gates, in_channels), weight_hh_l0=(gates, width), **biases
        )
        super().init_weights(in_channels)

    def get_source_weight(self) -> Tensor:
        return self.lstm.weight_ih_l0

    def compute_messages(self, x: Features) -> Messages:
        return DeferredLinear(x, self.lstm.weight_ih_l0, self.lstm.sum_biases())

    def aggregate_fused(
        self, messages: Messages, x_dst: Features | None, csr: CSR, node_keys: NodeKeys
    ) -> Tensor:
        lstm = self.lstm
        csr = shuffle_neighbors(csr, self.training, node_keys) if self.permute else csr
        if csr.weight is not None or csr.attr is not None:
            gates = materialize_messages(messages)
            bias = lstm.sum_biases().to(gates.dtype)
            messages = self.compute_edge_messages(gates - bias, csr, lstm.weight_ih_l0) + bias
            csr = csr.with_edge_sources()
        state = run_neighbor_lstm(messages, lstm.weight_hh_l0, csr, self.max_neighbors)
        return apply_linear(state, self.lin_l.weight)

    def aggregate_messages(
        self, messages: Tensor, edges: COO, x_dst: Tensor | None, node_keys: NodeKeys
    ) -> Tensor:
        if is_exporting():
            raise NotImplementedError("LSTMSAGEConv cannot be exported: its steps follow the graph")
        # Each edge carries its id, to find its message after the shuffle.
        edge_ids = torch.arange(messages.size(0), device=messages.device)
        csr = CSR.from_edges(edges.source, edges.target, edges.size, attr=edge_ids)
        csr = shuffle_neighbors(csr, self.training, node_keys) if self.permute else csr
        assert csr.attr is not None
        out = messages.new_zeros(edges.size[1], *messages.shape[1:-1], self.lstm.get_fan_in())
        groups = pack_sequences(csr.ptr, csr.attr, self.max_neighbors, len(edge_ids), len(out))
        for targets, sources, step_sizes in groups:
            inputs = messages[sources].split(step_sizes)
            out = out.index_copy(0, targets, self.lstm(inputs).to(out.dtype))
        return out


class LSTMWeights(LazyWeights):
    """The parameters of a one-layer `torch.nn.LSTM`, under the same names."""

    weight_ih_l0: Tensor
    weight_hh_l0: Tensor
    bias_ih_l0: Tensor
    bias_hh_l0: Tensor

    def __init__(self) -> None:
        super().__init__("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")

    def get_fan_in(self) -> int:
        return self.weight_hh_l0.size(1)

    def sum_biases(self) -> Tensor:
        return self.bias_ih_l0 + self.bias_hh_l0

    def forward(self, steps: tuple[Tensor, ...]) -> Tensor:
        """Return the last states of packed sequences, in plain torch. `steps` shrink in length."""
        hidden = cell = steps[0].new_zeros(*steps[0].shape[:-1], self.get_fan_in())
        finished = []
        for x in steps:
            finished.append(hidden[len(x) :])
            gates = x @ self.weight_ih_l0.t() + hidden[: len(x)] @ self.weight_hh_l0.t()
            gates = gates + self.sum_biases()
            input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, -1)
            cell = forget_gate.sigmoid() * cell[: len(x)] + input_gate.sigmoid() * cell_gate.tanh()
            hidden = output_gate.sigmoid() * cell.tanh()
        return torch.cat([hidden, *reversed(finished)])


class _LSTMAggregation(Aggregation):
    """Holds the weights where `SAGEConv` has them: at `aggr_module.lstm`."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = LSTMWeights()

    def reset_parameters(self) -> None:
        self.lstm.reset_parameters()
