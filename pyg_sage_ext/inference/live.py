"""A graph that is edited in a service, and recomputes only what an edit reaches."""

import functools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.direction import is_symmetric_coo, warn_asymmetric_edges
from pyg_sage_ext.graph.ids import REMOVED_ID
from pyg_sage_ext.graph.indexed import EdgeType, IndexedGraph, NodeType, get_end_types
from pyg_sage_ext.graph.links import is_bipartite
from pyg_sage_ext.graph.mutable import MutableGraph
from pyg_sage_ext.inference.cache import ActivationCache, Head
from pyg_sage_ext.inference.links import (
    HISTORY_KEY,
    check_query,
    compute_mean_features,
    rank_targets,
    score_pairs,
)
from pyg_sage_ext.inference.model import InferenceModel
from pyg_sage_ext.inference.top_k import find_nearest
from pyg_sage_ext.ops.coo import COO
from pyg_sage_ext.ops.csr import check_edge_index

# A fork waits for the calls in progress, so that the child copies no half-applied edit.
_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()
_FORK_LOCKS = ExitStack()


def _acquire_all_locks() -> None:
    for lock in list(_LOCKS):
        _FORK_LOCKS.enter_context(lock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all_locks, after_in_parent=_FORK_LOCKS.close)
    os.register_at_fork(after_in_child=_FORK_LOCKS.close)


class LiveGraph:
    """A graph that can be edited. Its results always equal the model's on the edited graph.

    It holds its own copy of the graph, and each layer's inputs and messages. An edit marks those
    that it reaches as stale, and they are recomputed when a result needs them. A call that fails
    changes nothing. `nodes` arguments take row indices, a mask or, on a `Graph`, ids.

    In a typed graph, `node_type` defaults to that of `model.embed`, and the other arguments of an
    edit are dicts by type. An edit of an edge type applies to its `rev_` type too.

    Attributes:
        lock: Held by every call. Hold it to make several calls one step, such as reading
            `num_nodes` and then adding nodes.
    """

    @torch.inference_mode(False)
    def __init__(self, model: InferenceModel, graph: IndexedGraph) -> None:
        self.lock = threading.RLock()
        _LOCKS.add(self.lock)
        self._model, self._expects_symmetry = model, model.expects_symmetry
        self._graph = MutableGraph(graph, next(model.parameters()).dtype, model.edge_type)
        self._thread_state = threading.local()
        self._weights: list[Tensor] = []
        with self._enter_inference_mode():
            model.build_stack().validate_graph(graph, graph.device)
            self._rebuild_stale_cache()

    @property
    def num_nodes(self) -> int:
        """The number of rows, which is also the row of the next node that is added."""
        return self.node_counts[self._graph.seed_type]

    @property
    def node_counts(self) -> dict[Any, int]:
        """`num_nodes` of each node type."""
        with self.lock:
            self._thread_state.counts = {k: v.num_nodes for k, v in self._graph.nodes.items()}
            return dict(self._thread_state.counts)

    def embed(self, nodes: Any = None, node_type: str | None = None) -> Tensor:
        """Return the embeddings `[len(nodes), out_channels]`; by default, of every row."""
        return self._compute_outputs(self._model.compute_embeddings, nodes, node_type)

    def predict(self, nodes: Any = None) -> Tensor:
        """Return the probabilities `[len(nodes), num_classes]`; by default, of every row."""
        return self._compute_outputs(self._model.compute_probabilities, nodes)

    def find_similar(
        self, nodes: Any, k: int = 10, node_type: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the cosines and rows of the nearest other nodes, as `model.find_similar` does."""
        with self._start_query():
            node_type, index = self._read_rows(nodes, node_type)
            z = self._cache.get_all_outputs(self._model.compute_directions, node_type)
            is_removed = self._graph.nodes[node_type].find_removed()
            return find_nearest(z[index.cpu()], index, [z], k, len(z), is_removed)

    def recommend(
        self,
        nodes: Any = None,
        k: int = 10,
        candidates: Any = None,
        exclude_seen: bool = True,
        *,
        history: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the scores and rows of the best targets, as `model.recommend` does."""
        model, graph = self._model, self._graph
        src_type, dst_type = get_end_types(model.edge_type)
        check_query(model.edge_type, nodes, k, history)
        with self._start_query(), ExitStack() as undo:
            keys = self._cache.get_all_outputs(model.compute_keys, dst_type or graph.seed_type)
            targets = (
                None if candidates is None else self._read_rows(candidates, dst_type)[1].unique()
            )
            if history is None:
                sources = self._read_rows(nodes, src_type)[1]
            else:  # The user exists until `undo` closes.
                users, items = graph.nodes[src_type], self._read_rows(history, dst_type)[1]
                x = compute_mean_features(users.get_features, users.num_nodes, graph.device)
                sources = items.new_tensor([users.num_nodes])
                links = {model.edge_type: torch.stack([sources.expand_as(items), items])}
                edges = graph.read_new_edges(links, None, None, None, {src_type: 1})
                self._insert({src_type: x}, {src_type: [REMOVED_ID]}, edges, undo)
                users.keys.assign_rows(sources, torch.full_like(sources, HISTORY_KEY), undo)
            queries = self._cache.compute_outputs(model.compute_queries, src_type, sources)
            seen = graph.select_links(sources) if exclude_seen else None
            query_rows = None if is_bipartite(model.edge_type) else sources
            chunks, is_removed = (
                [keys if targets is None else keys[targets.cpu()]],
                graph.nodes[dst_type].find_removed(),
            )
            return rank_targets(
                queries, chunks, k, len(keys), targets, seen, query_rows, is_removed
            )

    def score_links(self, edge_label_index: Tensor) -> Tensor:
        """Return the score of each (source row, target row), as `model.score_links` does."""
        check_edge_index(edge_label_index, "edge_label_index")
        ends = zip(
            (self._model.compute_queries, self._model.compute_keys),
            get_end_types(self._model.edge_type),
            strict=True,
        )
        with self.lock:
            return score_pairs(
                edge_label_index,
                *(
                    functools.partial(self._compute_outputs, head, node_type=key)
                    for head, key in ends
                ),
            )

    def add(
        self,
        x: Any,
        edge_index: Any,
        *,
        edge_weight: Any = None,
        edge_attr: Any = None,
        time: Any = None,
        ids: Any = None,
    ) -> Any:
        """Add nodes with the features `x`, and edges. Return the new nodes' embeddings.

        The nodes take the next rows. Edges may join any nodes and are taken as given, so list both
        directions of an undirected one. On a `Graph`, `ids` names the new nodes; by default their
        row indices do. `edge_index` may be a function of the new rows, which is thread-safe.
        For nodes without features, `x` is their number. In a typed graph, edges without a `time`
        are later than all others, in the order listed.
        """
        graph = self._graph
        with self._start_edit() as undo:
            x_dict = {
                key: graph.get_nodes(key).read_features(v)
                for key, v in graph.read_by_type(x, "x").items()
            }
            counts = {key: len(rows) for key, rows in x_dict.items()}
            if callable(edge_index):
                rows = {key: torch.arange(n) + self.node_counts[key] for key, n in counts.items()}
                edge_index = edge_index(rows if graph.is_typed else rows[None])
            edges = graph.read_new_edges(edge_index, edge_weight, edge_attr, time, counts)
            ids = graph.read_by_type(ids, "ids")
            ids = {
                key: graph.get_nodes(key).read_new_ids(ids.get(key), counts.get(key, 0))
                for key in {*counts, *ids}
            }
            pairs = {key: coo for key, (coo, _) in edges.items()}
            self._check_rows_are_current(pairs, counts)
            if self._expects_symmetry:
                _check_symmetry(pairs[None].source, pairs[None].target)
            head, added = self._model.compute_embeddings, self._insert(x_dict, ids, edges, undo)
            z = {key: self._cache.compute_outputs(head, key, nodes) for key, nodes in added.items()}
            self._thread_state.counts = {}
            return z if graph.is_typed else z[None]

    def remove_edges(self, edge_index: Any) -> None:
        """Remove every edge from `edge_index[0]` to `edge_index[1]`. Each must exist."""
        with self._start_edit() as undo:
            edges, targets = self._graph.read_edges(edge_index, None, None, {}), []
            for edge_type, coo in edges.items():
                targets.append(self._graph.remove_pairs(edge_type, coo, undo))
            if self._expects_symmetry:  # A pair that is listed twice is removed once.
                pairs = torch.stack([edges[None].source, edges[None].target])
                _check_symmetry(*pairs.unique(dim=1))
            self._cache.invalidate_nodes({}, targets, undo)

    def remove_nodes(self, nodes: Any, node_type: str | None = None) -> None:
        """Remove nodes with their edges, features and ids. All other nodes keep their rows.

        A removed row is never reused, and naming it is an error. In results for every row, it
        is a node with no edges and features of zero.
        """
        with self._start_edit() as undo:
            index = self._graph.get_nodes(node_type).read_nodes(nodes).unique()
            key = node_type or self._graph.seed_type
            self._cache.invalidate_nodes(
                {key: index}, self._graph.remove_nodes(key, index, undo), undo
            )

    def update_features(self, nodes: Any, x: Tensor, node_type: str | None = None) -> None:
        """Replace the features of distinct `nodes` with `x` of shape `[len(nodes), channels]`."""
        if not (stored := self._graph.get_nodes(node_type)).has_features:
            cause = (
                "The graph's features are its degrees"
                if stored.is_structural
                else "These nodes have no features"
            )
            raise ValueError(f"{cause}, so they cannot be updated")
        with self._start_edit() as undo:
            index, x = stored.read_nodes(nodes), stored.read_features(x)
            if not len(x) == len(index) == len(index.unique()):
                raise ValueError(
                    f"`x` has {len(x)} rows, but `nodes` names {len(index.unique())} distinct "
                    f"nodes in {len(index)} entries"
                )
            stored.set_features(index, x, undo)
            self._cache.invalidate_nodes({node_type or self._graph.seed_type: index}, [], undo)

    def get_node_indices(self, ids: Sequence[str], node_type: str | None = None) -> Tensor:
        """Return the row of each id."""
        with self.lock:
            return self._graph.get_nodes(node_type).get_node_indices(ids)

    def _read_rows(self, nodes: Any, node_type: NodeType) -> tuple[NodeType, Tensor]:
        """Return `node_type` or its default, and the rows of `nodes` or of all."""
        stored = self._graph.get_nodes(node_type)
        rows = torch.cat([*stored.iter_chunks()]) if nodes is None else stored.read_nodes(nodes)
        return node_type or self._graph.seed_type, rows

    def _compute_outputs(self, head: Head, nodes: Any, node_type: NodeType = None) -> Tensor:
        with self._start_query():
            return self._cache.compute_outputs(head, *self._read_rows(nodes, node_type))

    def _insert(
        self,
        x_dict: dict[NodeType, Tensor],
        ids: Any,
        edges: dict[EdgeType, tuple[COO, Tensor]],
        undo: ExitStack,
    ) -> dict[NodeType, Tensor]:
        """Add validated nodes and edges, and return the new rows."""
        added = {
            key: self._graph.nodes[key].add_nodes(x, ids[key], undo) for key, x in x_dict.items()
        }
        targets = [
            self._graph.add_edges(key, coo, time, undo) for key, (coo, time) in edges.items()
        ]
        for node_type, nodes in added.items():
            self._cache.append_nodes(node_type, len(nodes), undo)
        self._cache.invalidate_nodes({}, targets, undo)
        return added

    @contextmanager
    def _start_query(self) -> Iterator[None]:
        with self._enter_inference_mode():
            self._rebuild_stale_cache()
            yield

    @contextmanager
    def _enter_inference_mode(self) -> Iterator[None]:
        """The cache outlives the caller's autograd and autocast modes, so neither may shape it."""
        no_autocast = torch.autocast(self._graph.device.type, enabled=False)
        eval_mode = self._model.enter_eval_mode()
        with self.lock, torch.inference_mode(False), torch.no_grad(), no_autocast, eval_mode:
            yield

    @contextmanager
    def _start_edit(self) -> Iterator[ExitStack]:
        """Yield the stack that reverts the edit, should it raise."""
        with self._start_query(), ExitStack() as undo:
            yield undo
            undo.pop_all()

    def _rebuild_stale_cache(self) -> None:
        weights = [*self._model.parameters(), *self._model.buffers()]
        if len(weights) != len(self._weights) or not all(map(torch.equal, weights, self._weights)):
            self._cache = ActivationCache(self._model.build_stack(), self._graph)
            self._weights = [weight.clone() for weight in weights]

    def _check_rows_are_current(
        self, edges: dict[EdgeType, COO], new_counts: dict[NodeType, int]
    ) -> None:
        """Refuse edges that were numbered from a `num_nodes` that another thread has outdated."""
        for node_type, observed in getattr(self._thread_state, "counts", {}).items():
            if observed == self._graph.nodes[node_type].num_nodes:
                continue
            ends = (
                zip(get_end_types(key), (coo.source, coo.target), strict=True)
                for key, coo in edges.items()
            )
            last_rows = [
                int(rows.max())
                for pair in ends
                for end, rows in pair
                if end == node_type and len(rows)
            ]
            if observed <= max(last_rows, default=-1) < observed + new_counts.get(node_type, 0):
                raise ValueError(
                    f"`num_nodes` was {observed} when this thread read it, but another thread has "
                    f"added nodes since. Read it and call `add` inside `with live.lock:`."
                )


def _check_symmetry(source: Tensor, target: Tensor) -> None:
    if not is_symmetric_coo(source, target):
        warn_asymmetric_edges("`edge_index`")
