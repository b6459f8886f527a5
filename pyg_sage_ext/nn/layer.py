"""`EncoderLayer`: one hop of an encoder, as training and inference both run it."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from pyg_sage_ext.graph.indexed import EdgeType, IndexedGraph, NodeType, get_end_types
from pyg_sage_ext.nn.conv.fused import FusedMessagePassing, NodeKeys
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.features import Features, split_targets, to_dense
from pyg_sage_ext.ops.linear import Messages
from pyg_sage_ext.sampling.batch import Block, MiniBatch

# Features by node type, and those of each shortcut by its name, or if typed, by its `SkipKey`.
FeatureDict = dict[Any, Any]


# The key of the scaled features, which the shortcuts read in the first layer.
FEATURES = "__features__"


class SkipKey(NamedTuple):
    """The key of a typed shortcut's values, which have a row for each node of `node_type`."""

    name: Any
    node_type: NodeType


class Route(NamedTuple):
    """A module, its edges, and the keys in a `FeatureDict` that it reads and adds to."""

    conv: Any
    edge_type: EdgeType
    src_key: Any
    dst_key: Any
    out_key: Any


def get_node_type(key: Any, node_types: Container[NodeType]) -> NodeType:
    """Return the one of `node_types` whose nodes are the rows of the values under `key`."""
    return key.node_type if isinstance(key, SkipKey) else key if key in node_types else None


def select_outputs(outputs: FeatureDict, node_type: NodeType) -> FeatureDict:
    """Return the outputs of `node_type` under the keys that those of a homogeneous graph have."""
    if node_type is None:
        return outputs
    skips = (key for key in outputs if isinstance(key, SkipKey) and key.node_type == node_type)
    return {None: outputs[node_type]} | {key.name: outputs[key] for key in skips}


class EncoderLayer(Module):
    """A conv for each edge type, their sum for each target node type, and an activation.

    The activation takes that sum and the targets' inputs, which a residual connection adds.
    `skips` are the routes of the shortcuts, which bypass the activation. The module of each is a
    conv, or a function of the targets alone.
    """

    def __init__(
        self,
        convs: Mapping[EdgeType, Module],
        activation: Callable[[Tensor, Features], Tensor],
        skips: Iterable[Route] = (),
    ) -> None:
        super().__init__()
        self.activation, self.routes = activation, list[Route]()
        for edge_type, conv in convs.items():
            src_type, dst_type = get_end_types(edge_type)
            self.routes.append(Route(conv, edge_type, src_type, dst_type, dst_type))
        self.node_types = {route.out_key for route in self.routes}
        self.routes += skips
        self._modules.update({str(index): route.conv for index, route in enumerate(self.routes)})

    def list_incoming(self, node_type: NodeType) -> list[EdgeType]:
        """Return the edge types that the layer aggregates into `node_type`."""
        routes = (route for route in self.routes if isinstance(route.conv, FusedMessagePassing))
        edge_types = dict.fromkeys(route.edge_type for route in routes)
        return [key for key in edge_types if get_end_types(key)[1] == node_type]

    def compute_messages(self, x_dict: FeatureDict) -> dict[int, Messages]:
        """Return the messages `[num_src, channels]` of each conv that reads `x_dict`, for reuse."""
        return {
            index: route.conv.compute_messages(x_dict[route.src_key])
            for index, route in enumerate(self.routes)
            if isinstance(route.conv, FusedMessagePassing) and route.src_key in x_dict
        }

    def forward(
        self, x_dict: FeatureDict, block: Block, messages: Mapping[int, Messages] | None = None
    ) -> FeatureDict:
        """Return the outputs of the targets of `block`.

        `x_dict` has a row for each source, or with the `messages` of all sources, for each target.
        """
        x_src, x_dst = dict(x_dict), dict(x_dict)
        for key, x in x_dict.items() if messages is None else ():
            count = block.dst_index[get_node_type(key, block.dst_index)]
            x_src[key], x_dst[key] = split_targets(x, int(count))
        out: FeatureDict = {}
        for index, (conv, edge_type, src_key, dst_key, out_key) in enumerate(self.routes):
            if dst_key not in x_dst:  # Layer-wise inference passes one node type at a time.
                continue
            if not isinstance(conv, FusedMessagePassing):
                h = to_dense(conv(x_dst[dst_key]))
            elif messages is None:
                csr, keys = _get_conv_inputs(conv, block, edge_type)
                h = conv((x_src[src_key], x_dst[dst_key]), csr, n_id=keys)
            else:
                csr, keys = _get_conv_inputs(conv, block, edge_type)
                h = conv.forward_fused(messages[index], x_dst[dst_key], csr, keys)
            out[out_key] = out[out_key] + h if out_key in out else h
        return {
            key: self.activation(h, x_dst[key]) if key in self.node_types else h
            for key, h in out.items()
        }


def _get_conv_inputs(
    conv: FusedMessagePassing, block: Block, edge_type: EdgeType
) -> tuple[CSR, NodeKeys]:
    """Return the edges that `conv` aggregates, and the keys of their sources and targets."""
    (src_type, dst_type), csr = get_end_types(edge_type), block.edges[edge_type]
    dst_index, dst_keys = block.dst_index[dst_type], block.node_keys[dst_type]
    index = dst_index if isinstance(dst_index, Tensor) else None
    if conv.edge_dim is None and csr.attr is not None:
        csr = replace(csr, attr=None)
    if conv.self_loops and src_type == dst_type:
        csr = csr.add_self_loops(index)
    return csr, (block.node_keys[src_type], dst_keys if index is None else dst_keys[index])


class LayerStack(NamedTuple):
    """A model's layers, and the function from features and node keys to the first one's inputs."""

    prepare_inputs: Callable[[NodeType, Features, Tensor | None], FeatureDict]
    layers: list[EncoderLayer]
    scale_features: Callable[[Features], Features] = lambda x: x

    def run_batch(self, batch: MiniBatch) -> FeatureDict:
        """Return the last layer's outputs for the seeds. Any further outer hops are ignored."""
        hops, x_dict = len(batch.blocks), batch.x_dict
        if (unused_hops := hops - len(self.layers)) < 0:
            raise ValueError(f"`num_neighbors` has {hops} hops for {len(self.layers)} layers")
        if unused_hops:
            counts = batch.blocks[unused_hops - 1].dst_index
            x_dict = {key: x[: counts[key]] for key, x in x_dict.items()}
        h_dict: FeatureDict = {}
        for node_type, x in x_dict.items():
            keys = batch.blocks[0].node_keys[node_type]
            h_dict |= self.prepare_inputs(
                node_type, x, None if keys is None else keys[: x.shape[0]]
            )
        for layer, block in zip(self.layers, batch.blocks[unused_hops:], strict=True):
            h_dict = layer(h_dict, block)
        return h_dict

    def validate_graph(self, graph: IndexedGraph, device: torch.device) -> None:
        """Raise unless the features and edge attributes of `graph` match the first layer."""
        if graph.is_typed:  # The model has checked its types and widths.
            return
        conv, x = (
            self.layers[0].routes[0].conv,
            self.prepare_inputs(None, graph.x[:0].to(device), None)[None],
        )
        conv.validate_inputs(x, x, None if conv.edge_dim is None else graph.csr.attr)
