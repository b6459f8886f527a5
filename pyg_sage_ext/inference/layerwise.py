"""Exact inference, one layer at a time, in chunks of targets of bounded size."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.memory import transfer_tensor
from pyg_sage_ext.graph.indexed import EdgeType, IndexedGraph, NodeType, get_end_types
from pyg_sage_ext.graph.subgraph import iter_target_chunks
from pyg_sage_ext.inference.runner import ChunkRunner
from pyg_sage_ext.nn.conv.fused import FusedMessagePassing
from pyg_sage_ext.nn.layer import (
    EncoderLayer,
    FeatureDict,
    LayerStack,
    get_node_type,
    select_outputs,
)
from pyg_sage_ext.ops.csr import CSR, build_ptr, move_tensors
from pyg_sage_ext.ops.features import Features, FeatureView, to_dense
from pyg_sage_ext.ops.linear import DeferredLinear, Messages, materialize_messages
from pyg_sage_ext.ops.mean import should_average_first
from pyg_sage_ext.ops.memory import concat_chunk_dicts
from pyg_sage_ext.sampling.batch import Block

CHUNK_TARGETS = 1 << 13
CHUNK_EDGES = 1 << 21

# Rows by node type. `None` is all of a type's rows.
Selection = dict[NodeType, Tensor | None]


@torch.no_grad()
def infer_layerwise(
    stack: LayerStack, graph: IndexedGraph, nodes: Tensor | None, runner: ChunkRunner
) -> Iterator[FeatureDict]:
    """Yield the last layer's outputs for `nodes` of the seed type, or for all, in ordered chunks.

    Each earlier layer runs only on the nodes that the next one reads.
    """
    stack.validate_graph(graph, runner.device)
    required: list[Selection] = [{graph.seed_type: nodes}]
    for layer in reversed(stack.layers):
        required.insert(0, _find_sources(layer, graph, required[0]))
    x_dict: FeatureDict = {}
    for node_type, rows in required[0].items():
        x_dict |= _prepare_inputs(stack, graph, node_type, rows, runner)
    for layer, (sources, targets) in zip(stack.layers, pairwise(required), strict=True):
        messages, outputs = (
            _compute_messages(layer, x_dict, graph, targets, runner),
            dict[Any, Tensor](),
        )
        for node_type, rows in targets.items():
            chunks = _run_layer(layer, x_dict, messages, graph, sources, node_type, rows, runner)
            if layer is stack.layers[-1]:
                yield from (
                    select_outputs(move_tensors(chunk, runner.device), node_type)
                    for chunk in chunks
                )
            else:
                outputs |= concat_chunk_dicts(chunks, len(_list_rows(graph, node_type, rows)))
        x_dict = {key: FeatureView(x) for key, x in outputs.items()}
        del messages


def _list_rows(graph: IndexedGraph, node_type: NodeType, rows: Tensor | None) -> Tensor:
    return torch.arange(graph.node_counts[node_type], device=graph.device) if rows is None else rows


def _list_incoming(
    layer: EncoderLayer, graph: IndexedGraph, node_type: NodeType
) -> dict[EdgeType, CSR]:
    """Return the edges that `layer` aggregates into `node_type`."""
    return {key: graph.relations[key].csr for key in layer.list_incoming(node_type)}


def _prepare_inputs(
    stack: LayerStack,
    graph: IndexedGraph,
    node_type: NodeType,
    rows: Tensor | None,
    runner: ChunkRunner,
) -> FeatureDict:
    """Return the first layer's inputs. Those that are not views are computed in chunks."""
    x = graph.x_dict[node_type] if rows is None else graph.x_dict[node_type][rows]
    nodes = _list_rows(graph, node_type, rows)

    def prepare_chunk(chunk: slice) -> FeatureDict:
        keys = graph.get_node_keys(nodes[chunk], node_type) if graph.has_known_ids else None
        return stack.prepare_inputs(node_type, *move_tensors((x[chunk], keys), runner.device))

    def compute_chunk(chunk: slice) -> FeatureDict:
        return {key: to_dense(h) for key, h in prepare_chunk(chunk).items() if key not in views}

    views = {key for key, h in prepare_chunk(slice(0, 0)).items() if isinstance(h, FeatureView)}
    if runner.is_offloading:
        views = set()
    elif node_type in views:
        return prepare_chunk(slice(0, len(nodes)))
    x_dict = runner.concat_rows(compute_chunk, len(nodes), CHUNK_TARGETS)
    return {key: FeatureView(h) for key, h in x_dict.items()} | {
        key: stack.scale_features(x) for key in views
    }


def _compute_messages(
    layer: EncoderLayer,
    x_dict: FeatureDict,
    graph: IndexedGraph,
    targets: Selection,
    runner: ChunkRunner,
) -> dict[int, Messages]:
    messages = {}
    for index, route in enumerate(layer.routes):
        dst_type = get_end_types(route.edge_type)[1]
        if isinstance(route.conv, FusedMessagePassing) and dst_type in targets:
            degree = _get_degree(graph.relations[route.edge_type].csr, targets[dst_type])
            size = len(degree), int(degree.sum())
            messages[index] = _compute_conv_messages(
                route.conv, x_dict[route.src_key], size, runner
            )
    return messages


def _run_layer(
    layer: EncoderLayer,
    x_dict: FeatureDict,
    messages: dict[int, Messages],
    graph: IndexedGraph,
    sources: Selection,
    node_type: NodeType,
    targets: Tensor | None,
    runner: ChunkRunner,
) -> Iterator[FeatureDict]:
    """Yield the outputs of `targets`. `x_dict` has a row for each of `sources`."""
    keys, local_indices = {}, {}
    for key, rows in sources.items():
        keys[key] = graph.get_node_keys(_list_rows(graph, key, rows), key)
        if rows is not None:
            local_indices[key] = rows.new_empty(graph.node_counts[key], dtype=torch.int32)
            local_indices[key][rows] = torch.arange(len(rows), device=rows.device).int()
    x_dict = {key: x for key, x in x_dict.items() if get_node_type(key, sources) == node_type}
    incoming, all_nodes = (
        _list_incoming(layer, graph, node_type),
        _list_rows(graph, node_type, None),
    )

    def compute_chunk(chunk: Tensor | slice) -> FeatureDict:
        edges = {edge_type: csr.select_targets(chunk) for edge_type, csr in incoming.items()}
        for edge_type, csr in edges.items():
            if (src_type := get_end_types(edge_type)[0]) in local_indices:
                col = local_indices[src_type].index_select(0, csr.col)
                edges[edge_type] = csr.with_sources(col, len(keys[src_type]))
        index, dst_index = chunk, all_nodes[chunk]
        if node_type in local_indices:
            index = dst_index = local_indices[node_type][chunk].long()
        x_dst = {key: x[index] for key, x in x_dict.items()}
        block = Block(edges, {node_type: dst_index}, keys)
        if runner.is_offloading:
            return layer(*_transfer_chunk(layer, x_dst, block, messages, runner.device))
        return layer(x_dst, block, messages)

    max_edges = CHUNK_EDGES // (8 if runner.is_offloading else 1)
    return runner.map_chunks(
        compute_chunk, _split_targets([*incoming.values()], targets, len(all_nodes), max_edges)
    )


def _transfer_chunk(
    layer: EncoderLayer,
    x_dst: FeatureDict,
    block: Block,
    messages: dict[int, Any],
    device: torch.device,
) -> tuple[FeatureDict, Block, dict[int, Messages]]:
    """Return the arguments of `layer` on `device`, with only the sources that `block` reads."""
    ((dst_type, targets),) = block.dst_index.items()
    assert isinstance(targets, Tensor)
    ids, columns = defaultdict(lambda: targets[:0], {dst_type: targets}), {}
    for edge_type, csr in block.edges.items():
        key = get_end_types(edge_type)[0]
        ids[key], columns[edge_type] = get_backend(targets).relabel_nodes(
            ids[key], csr.col, csr.num_src
        )
    sources = {edge_type: ids[get_end_types(edge_type)[0]] for edge_type in block.edges}
    edges = {
        key: csr.with_sources(columns[key], len(sources[key])) for key, csr in block.edges.items()
    }
    keys = {key: block.node_keys[key][rows] for key, rows in ids.items()}
    edges, keys, x_dst = move_tensors((edges, keys, x_dst), device)
    rows: dict[int, Messages] = {
        index: transfer_tensor(values, device, sources[edge_type])
        for index, values in messages.items()
        if (edge_type := layer.routes[index].edge_type) in sources
    }
    return x_dst, Block(edges, {dst_type: torch.arange(len(targets), device=device)}, keys), rows


def _compute_conv_messages(
    conv: FusedMessagePassing, x: Features, size: tuple[int, int], runner: ChunkRunner
) -> Messages:
    """Compute each message once, unless projecting means is cheaper. `size` is (targets, edges)."""
    if not runner.is_offloading:
        messages = conv.compute_messages(x)
        if not isinstance(messages, DeferredLinear):
            return to_dense(messages)
        if should_average_first(messages, *size):
            return messages

    def compute_chunk(chunk: slice) -> FeatureDict:
        return {None: materialize_messages(conv.compute_messages(x[chunk].to(runner.device)))}

    return runner.concat_rows(compute_chunk, x.shape[0], 4 * CHUNK_TARGETS)[None]


def _get_degree(csr: CSR, targets: Tensor | None) -> Tensor:
    return csr.degree if targets is None else csr.ptr[targets + 1] - csr.ptr[targets]


def _split_targets(
    edges: list[CSR], targets: Tensor | None, num_nodes: int, max_edges: int
) -> list[Tensor | slice]:
    """Return `targets`, or all `num_nodes`, in chunks with a bounded number of `edges`."""
    ptr = torch.zeros((num_nodes if targets is None else len(targets)) + 1, dtype=torch.long)
    for csr in edges:
        ptr = ptr.to(csr.ptr.device) + build_ptr(_get_degree(csr, targets))
    # With edge data, a layer may materialise a message for each edge.
    is_plain = all(csr.weight is None and csr.attr is None for csr in edges)
    factor = get_backend(ptr).TUNING.chunk_factor
    max_edges = factor * max_edges if is_plain else max_edges // 16
    chunks = list(iter_target_chunks(ptr.cpu(), max_edges, factor * CHUNK_TARGETS)) or [slice(0, 0)]
    return [chunk if targets is None else targets[chunk] for chunk in chunks]


def _find_sources(layer: EncoderLayer, graph: IndexedGraph, targets: Selection) -> Selection:
    """Return `targets` and their neighbours, or `None` where that is most of a node type."""
    is_reached: dict[NodeType, Tensor] = {}

    def mark_nodes(node_type: NodeType, index: Tensor | slice) -> None:
        if node_type not in is_reached:
            is_reached[node_type] = torch.zeros(
                graph.node_counts[node_type], dtype=torch.bool, device=graph.device
            )
        is_reached[node_type][index] = True

    for node_type, rows in targets.items():
        mark_nodes(node_type, slice(None) if rows is None else rows)
        for edge_type, csr in _list_incoming(layer, graph, node_type).items():
            src_type = get_end_types(edge_type)[0]
            if rows is None:
                mark_nodes(src_type, slice(None))
            for chunk in (
                () if rows is None else _split_targets([csr], rows, csr.num_dst, CHUNK_EDGES)
            ):
                mark_nodes(src_type, csr.drop_edge_data().select_targets(chunk).col.long())
    return {
        node_type: None if mask.sum() > 0.9 * len(mask) else mask.nonzero()[:, 0]
        for node_type, mask in is_reached.items()
    }
