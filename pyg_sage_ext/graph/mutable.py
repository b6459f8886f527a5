"""A graph whose nodes, edges and features can be edited. It is independent of any model."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.arguments import check_choice
from pyg_sage_ext.graph.dynamic_csr import DynamicCSR
from pyg_sage_ext.graph.graph import unwrap_data
from pyg_sage_ext.graph.indexed import EdgeType, IndexedGraph, NodeType, get_end_types
from pyg_sage_ext.graph.journal import EdgeJournal, widen_times
from pyg_sage_ext.graph.links import is_bipartite, keep_recent_links, list_history_types, sort_links
from pyg_sage_ext.graph.mutable_nodes import MutableNodes
from pyg_sage_ext.graph.splits import SPLITS
from pyg_sage_ext.graph.typed import REVERSE_PREFIX, get_reverse_type
from pyg_sage_ext.graph.validation import validate_edge_data
from pyg_sage_ext.ops.coo import COO, to_coo
from pyg_sage_ext.ops.csr import CSR, check_edge_bounds, check_edge_index


class MutableGraph:
    """A private copy of `graph`, whose `links`, if it has any, are of `link_type`.

    The `read_` methods validate input and change nothing. The mutators take what they return.
    """

    def __init__(self, graph: IndexedGraph, dtype: torch.dtype, link_type: EdgeType) -> None:
        self.device, self.schema, self.seed_type = graph.device, graph.schema, graph.seed_type
        self.is_typed, self.has_known_ids = graph.is_typed, graph.has_known_ids
        self.class_names = getattr(graph.source, "class_names", None)
        self.titles = {
            key: list(texts) for key, texts in getattr(graph.source, "titles", {}).items()
        }
        self.nodes = {
            key: MutableNodes(replace(graph, seed_type=key), dtype) for key in graph.node_counts
        }
        self.link_type = link_type
        histories: Any = (
            list_history_types(link_type, True) if is_bipartite(link_type) else [False] * 2
        )
        self._history_type, self._recent_type = histories
        stores = dict(unwrap_data(graph.source).edge_items()) if graph.is_typed else {}
        self.journals: dict[Any, EdgeJournal] = {
            key: EdgeJournal(store) for key, store in stores.items()
        }
        latest = (
            store.time.max().item() for store in stores.values() if len(store.get("time", ()))
        )
        self._latest_time = max(latest, default=0)
        times = None if graph.link_time is None else widen_times(graph.link_time)
        self.edges: dict[EdgeType, DynamicCSR] = {}
        for edge_type, relation in graph.relations.items():
            columns = {"edge_split": relation.split, "edge_split_weight": relation.split_weight}
            columns["time"] = times if edge_type == self._history_type else None
            if edge_type != self._recent_type:  # Those are the end of each history.
                self.edges[edge_type] = DynamicCSR(relation.csr, columns)

    def get_nodes(self, node_type: NodeType) -> MutableNodes:
        """Return the nodes of `node_type`, by default those of the seed type."""
        node_type = self.seed_type if node_type is None else node_type
        check_choice("node_type", node_type, self.nodes)
        return self.nodes[node_type]

    def select_targets(self, edge_type: EdgeType, targets: Tensor) -> CSR:
        """Return all edges of `edge_type` into `targets`, which are numbered from zero."""
        if edge_type == self._recent_type:
            return keep_recent_links(self.select_targets(self._history_type, targets))
        num_src = self.nodes[get_end_types(edge_type)[0]].num_nodes
        edges = self.edges[edge_type]
        csr = edges.select_targets(targets, num_src)
        if edge_type != self._history_type or not edges.has_additions:
            return csr
        # An added link may be a repeat, or not the latest.
        _, edge_ids = edges.find_incoming(targets)
        time = edges.get_column("time", edge_ids) if "time" in edges.columns else None
        return sort_links(csr.get_pairs(), time, (num_src, len(targets)))[0]

    def select_links(self, sources: Tensor) -> CSR:
        """Return the targets that each of `sources` is linked to, as `IndexedGraph.links` does."""
        if is_bipartite(self.link_type):
            return self.select_targets(self._history_type, sources)
        edges, count = self.edges[self.link_type], self.get_nodes(None).num_nodes
        ptr, edge_ids = edges.find_outgoing(sources)
        return CSR(ptr, edges.get_targets(edge_ids), count)

    def find_reached(self, changed: Mapping[NodeType, Tensor]) -> list[tuple[NodeType, Tensor]]:
        """Return the targets of the edges out of the `changed` nodes, with their type."""
        reached = []
        for edge_type, edges in self.edges.items():
            src_type, dst_type = get_end_types(edge_type)
            if src_type in changed and len(changed[src_type]):
                reached.append(
                    (dst_type, edges.get_targets(edges.find_outgoing(changed[src_type])[1]))
                )
        return reached

    def find_edges(
        self, edge_type: EdgeType, source: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the ids of all edges from `source` to `target`, and a mask of the pairs found."""
        edges, targets = self.edges[edge_type], target.unique()
        ptr, edge_ids = edges.find_incoming(targets)
        sources = edges.get_column("col", edge_ids)
        stored, listed = (
            targets.repeat_interleave(ptr.diff()) << 32 | sources,
            target << 32 | source,
        )
        return edge_ids[torch.isin(stored, listed)], torch.isin(listed, stored)

    # Validation.

    def read_by_type(self, values: Any, name: str) -> dict[Any, Any]:
        """Return the argument `name` by type. It is a dict exactly if the graph is typed."""
        if values is not None and isinstance(values, Mapping) != self.is_typed:
            types = [
                *self.nodes,
                *(key for key in self.journals if not key[1].startswith(REVERSE_PREFIX)),
            ]
            expected = f"a dict by type, among {types}," if self.is_typed else "a single value"
            raise TypeError(
                f"`{name}` must be {expected} for this graph, got {type(values).__name__}"
            )
        return dict(values or {}) if self.is_typed else {None: values}

    def read_edges(
        self, edge_index: Any, weight: Any, attr: Any, new_counts: Mapping[NodeType, int]
    ) -> dict[EdgeType, COO]:
        """Return the edges by stored type. A reverse type that is not given follows its own."""
        given, edges = self.read_by_type(edge_index, "edge_index"), {}
        weights, attrs = (
            self.read_by_type(weight, "edge_weight"),
            self.read_by_type(attr, "edge_attr"),
        )
        known = {*self.edges, *self.journals}
        for extra in {*weights, *attrs} - set(given):
            raise ValueError(
                f"`edge_weight` or `edge_attr` has {extra!r}, but `edge_index` does not"
            )
        for edge_type, index in given.items():
            reverse = edge_type and len(edge_type) == 3 and get_reverse_type(edge_type)
            if edge_type not in known and reverse not in known:
                raise ValueError(
                    f"The graph has no edge type {edge_type!r}, only {[*self.journals]}"
                )
            check_edge_index(index)
            index = index.as_tensor() if hasattr(index, "as_tensor") else index
            ends = get_end_types(edge_type)
            size = [self.nodes[end].num_nodes + new_counts.get(end, 0) for end in ends]
            check_edge_bounds(index[0], index[1], *size)
            for end, rows in zip(ends, index, strict=True):
                self.nodes[end].check_not_removed(rows, "`edge_index`")
            weight = validate_edge_data(weights.get(edge_type), "edge_weight")
            attr = validate_edge_data(attrs.get(edge_type), "edge_attr")
            coo = to_coo(
                index.to(self.device, torch.long), None, (size[0], size[1]), weight, attr, False
            )
            if edge_type in known:
                edges[edge_type] = coo
            if reverse in known and reverse not in given:
                edges[reverse] = replace(coo, source=coo.target, target=coo.source)
        return edges

    def read_new_edges(
        self, edge_index: Any, weight: Any, attr: Any, time: Any, new_counts: Mapping[NodeType, int]
    ) -> dict[EdgeType, tuple[COO, Tensor]]:
        """Return `read_edges` with their times, which by default follow the latest one."""
        if time is not None and not self.is_typed:
            raise ValueError("`time` is kept only in a typed graph")
        times, edges = self.read_by_type(time, "time"), {}
        for edge_type, coo in self.read_edges(edge_index, weight, attr, new_counts).items():
            is_checked = (
                edge_type in self.edges and edge_type != self._history_type and len(coo.source)
            )
            for name, given in (("weight", coo.weight), ("attr", coo.attr)) if is_checked else ():
                stored = self.edges[edge_type].columns.get(name)
                shapes = [
                    None if values is None else values.shape[1:] for values in (given, stored)
                ]
                if shapes[0] != shapes[1]:
                    raise ValueError(
                        f"New edges need `edge_{name}` of the same shape as the graph's"
                    )
            time = times.get(edge_type, edge_type and times.get(get_reverse_type(edge_type)))
            if time is None:
                time = torch.arange(1, len(coo.source) + 1) + math.ceil(self._latest_time)
            elif (
                not isinstance(time, Tensor)
                or time.shape != coo.source.shape
                or not time.isfinite().all()
            ):
                raise ValueError(
                    f"`time` must be a tensor of one finite value for each of {edge_type}"
                )
            edges[edge_type] = coo, time
        return edges

    # Mutators. Those of edges return the targets whose edges have changed, with their type.

    def add_edges(
        self, edge_type: EdgeType, edges: COO, time: Tensor, undo: ExitStack
    ) -> tuple[NodeType, Tensor]:
        count, dst_type = len(edges.source), get_end_types(edge_type)[1]
        if count and edge_type in self.journals:
            self.journals[edge_type].record_addition(edges, time, undo)
            undo.callback(setattr, self, "_latest_time", self._latest_time)
            self._latest_time = max(self._latest_time, time.max().item())
        if count == 0 or edge_type not in self.edges:
            return dst_type, edges.target[:0]
        columns: dict[str, Any] = {
            "col": edges.source,
            "weight": edges.weight,
            "attr": edges.attr,
            "time": time,
        }
        # A new edge is later than any that training or validation could see.
        columns["edge_split"] = torch.full_like(edges.source, SPLITS.index("test"))
        columns["edge_split_weight"] = torch.zeros(count, 2)
        self.edges[edge_type].add_edges(edges.target, columns, undo)
        self.nodes[dst_type].update_degrees(edges.target, 1, undo)
        return dst_type, edges.target

    def remove_pairs(
        self, edge_type: EdgeType, edges: COO, undo: ExitStack
    ) -> tuple[NodeType, Tensor]:
        """Remove every edge that `edges` lists. Where the model reads the type, each must exist."""
        if edge_type in self.journals:
            self.journals[edge_type].record_removal(edges, undo)
        if edge_type not in self.edges:
            return get_end_types(edge_type)[1], edges.target[:0]
        edge_ids, is_found = self.find_edges(edge_type, edges.source, edges.target)
        if not is_found.all():
            source, target = (int(end[~is_found][0]) for end in (edges.source, edges.target))
            name = "edge" if edge_type is None else f"edge of type {edge_type}"
            raise ValueError(f"The graph has no {name} from node {source} to node {target}")
        return self._remove_edges(edge_type, edge_ids, undo)

    def _remove_edges(
        self, edge_type: EdgeType, edge_ids: Tensor, undo: ExitStack
    ) -> tuple[NodeType, Tensor]:
        """Remove the edges with these distinct ids."""
        targets, dst_type = self.edges[edge_type].get_targets(edge_ids), get_end_types(edge_type)[1]
        self.edges[edge_type].remove_edges(edge_ids, undo)
        self.nodes[dst_type].update_degrees(targets, -1, undo)
        return dst_type, targets

    def remove_nodes(
        self, node_type: NodeType, nodes: Tensor, undo: ExitStack
    ) -> list[tuple[NodeType, Tensor]]:
        """Erase the edges, features and ids of distinct `nodes`."""
        targets = []
        for edge_type, edges in self.edges.items():
            lookups = zip(
                get_end_types(edge_type), (edges.find_outgoing, edges.find_incoming), strict=True
            )
            if edge_ids := [find(nodes)[1] for end, find in lookups if end == node_type]:
                targets.append(self._remove_edges(edge_type, torch.cat(edge_ids).unique(), undo))
        self.nodes[node_type].erase_nodes(nodes, undo)
        return targets
