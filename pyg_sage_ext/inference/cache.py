"""Each layer's inputs and messages on a mutable graph, recomputed only where they are stale."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.dynamic_csr import GrowableTensor, get_spare_rows
from pyg_sage_ext.graph.indexed import NodeType, get_end_types
from pyg_sage_ext.graph.mutable import MutableGraph
from pyg_sage_ext.graph.mutable_nodes import CHUNK_NODES, MutableNodes
from pyg_sage_ext.nn.layer import FeatureDict, LayerStack, select_outputs
from pyg_sage_ext.ops.features import FeatureView
from pyg_sage_ext.ops.linear import materialize_messages
from pyg_sage_ext.ops.memory import concat_chunk_dicts
from pyg_sage_ext.sampling.batch import Block

Head = Callable[[FeatureDict], Tensor]


class _NodeCache:
    """Tensors with a row for each of `nodes`, which `compute` returns for any of them."""

    def __init__(self, nodes: MutableNodes, compute: Callable[[Tensor], dict[Any, Tensor]]) -> None:
        count, self._compute = nodes.num_nodes, compute
        storages = concat_chunk_dicts(
            map(compute, nodes.iter_chunks()), count, get_spare_rows(count)
        )
        self.tensors = {key: GrowableTensor(storage, count) for key, storage in storages.items()}
        self.is_current = GrowableTensor(torch.ones(count, dtype=torch.bool, device=nodes.device))

    def refresh_rows(self, nodes: Tensor | None) -> None:
        """Recompute the stale ones of `nodes`, or of all."""
        is_current = self.is_current.rows
        stale = (~is_current).nonzero()[:, 0] if nodes is None else nodes[~is_current[nodes]]
        for chunk in stale.unique().split(CHUNK_NODES) if len(stale) else ():
            for key, rows in self._compute(chunk).items():
                self.tensors[key].rows[chunk.to(rows.device)] = rows
            is_current[chunk] = True

    def mark_stale(self, nodes: Tensor) -> None:
        self.is_current.rows[nodes] = False


class ActivationCache:
    """What each layer of `stack` reads for all nodes of `graph`, and the searched outputs."""

    def __init__(self, stack: LayerStack, graph: MutableGraph) -> None:
        self._stack, self._graph = stack, graph
        # For each layer and then for the outputs, the caches by node type and head.
        self._caches: list[dict[tuple[NodeType, Head | None], _NodeCache]] = []
        for index in range(len(stack.layers)):
            compute = functools.partial(self._compute_inputs, index)
            self._caches.append(
                {
                    (key, None): _NodeCache(nodes, functools.partial(compute, key))
                    for key, nodes in graph.nodes.items()
                }
            )
        self._caches.append({})

    def compute_outputs(self, head: Head, node_type: NodeType, nodes: Tensor) -> Tensor:
        """Return `head` of the last layer's outputs for `nodes`, on the CPU."""
        last, chunks = len(self._stack.layers) - 1, nodes.split(CHUNK_NODES)
        outputs = (
            select_outputs(self._run_layer(last, node_type, chunk), node_type) for chunk in chunks
        )
        return torch.cat([head(chunk).cpu() for chunk in outputs])

    def get_all_outputs(self, head: Head, node_type: NodeType) -> Tensor:
        """Return `compute_outputs` for every row. From the first call on, they are cached too."""
        caches, key = self._caches[-1], (node_type, head)
        if key not in caches:
            compute = functools.partial(self.compute_outputs, head, node_type)
            caches[key] = _NodeCache(
                self._graph.nodes[node_type], lambda rows: {None: compute(rows)}
            )
        caches[key].refresh_rows(None)
        return caches[key].tensors[None].rows

    def append_nodes(self, node_type: NodeType, count: int, undo: ExitStack) -> None:
        for caches in self._caches:
            for cache in (cache for key, cache in caches.items() if key[0] == node_type):
                for tensor in *cache.tensors.values(), cache.is_current:
                    tensor.append_zeros(count, undo)

    def invalidate_nodes(
        self,
        changed: Mapping[NodeType, Tensor],
        targets: list[tuple[NodeType, Tensor]],
        undo: ExitStack,
    ) -> None:
        """Mark what depends on the features of `changed`, or on the edges into `targets`."""
        graph = self._graph
        changed = _merge_rows([*changed.items(), *targets * graph.get_nodes(None).is_structural])
        for index, caches in enumerate(self._caches):
            if index > 0 and caches:
                changed = _merge_rows([*changed.items(), *targets, *graph.find_reached(changed)])
            for (node_type, _), cache in caches.items():
                if node_type in changed:
                    undo.callback(cache.mark_stale, changed[node_type])
                    cache.mark_stale(changed[node_type])

    def _prepare_inputs(self, node_type: NodeType, rows: Tensor) -> FeatureDict:
        nodes = self._graph.nodes[node_type]
        keys = nodes.keys.rows[rows] if self._graph.has_known_ids else None
        return self._stack.prepare_inputs(node_type, FeatureView(nodes.get_features(rows)), keys)

    def _compute_inputs(self, index: int, node_type: NodeType, nodes: Tensor) -> FeatureDict:
        """Return a layer's messages by route and, unless they are the features, its inputs."""
        if index:
            inputs = self._run_layer(index - 1, node_type, nodes)
        else:
            inputs = self._prepare_inputs(node_type, nodes)
        messages = self._stack.layers[index].compute_messages(inputs)
        return {key: materialize_messages(m) for key, m in messages.items()} | (
            inputs if index else {}
        )

    def _run_layer(self, index: int, node_type: NodeType, nodes: Tensor) -> FeatureDict:
        layer, graph, caches = self._stack.layers[index], self._graph, self._caches[index]
        edges = {key: graph.select_targets(key, nodes) for key in layer.list_incoming(node_type)}
        required = [(get_end_types(key)[0], csr.col) for key, csr in edges.items()]
        messages: dict[int, Tensor] = {}
        for src_type, cache in ((key[0], cache) for key, cache in caches.items()):
            if rows := [rows for key, rows in [(node_type, nodes), *required] if key == src_type]:
                cache.refresh_rows(torch.cat(rows).long())
            messages |= {key: t.rows for key, t in cache.tensors.items() if isinstance(key, int)}
        stored = caches[node_type, None].tensors
        inputs = {key: t.rows[nodes] for key, t in stored.items() if not isinstance(key, int)}
        keys = {key: type_nodes.keys.rows for key, type_nodes in graph.nodes.items()}
        block = Block(edges, {node_type: nodes}, keys)
        return layer(inputs or self._prepare_inputs(node_type, nodes), block, messages)


def _merge_rows(groups: Iterable[tuple[NodeType, Tensor]]) -> dict[NodeType, Tensor]:
    """Return the distinct rows of each node type."""
    by_type = defaultdict(list)
    for node_type, rows in groups:
        by_type[node_type].append(rows)
    return {node_type: torch.cat(parts).unique() for node_type, parts in by_type.items()}
