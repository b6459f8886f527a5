"""The nodes of one type in a `MutableGraph`: their features, keys, ids and labels."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.dynamic_csr import GrowableTensor
from pyg_sage_ext.graph.graph import unwrap_data
from pyg_sage_ext.graph.ids import (
    REMOVED_ID,
    KnownIds,
    hash_ids,
    lookup_rows,
    normalize_id,
    parse_integer_ids,
    select_nodes,
)
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.graph.splits import SPLITS
from pyg_sage_ext.graph.structure import compute_structural_features
from pyg_sage_ext.graph.validation import validate_features
from pyg_sage_ext.ops.features import FeatureView
from pyg_sage_ext.ops.memory import concat_chunks

CHUNK_NODES = 1 << 13


class MutableNodes:
    """A copy of the seed type of `graph`. A removed node keeps an empty row, so none is renumbered.

    The `read_` methods validate input and change nothing. The mutators take what they return.
    """

    def __init__(self, graph: IndexedGraph, dtype: torch.dtype) -> None:
        self.device, self.schema = graph.device, graph.schema
        self.is_structural, source = graph.is_structural, graph.source_graph
        self.has_features = graph.has_features(node_type := graph.seed_type)
        self._dtype, self.base_count = dtype, graph.num_nodes
        data = unwrap_data(graph.source)
        store = data if node_type is None else data[node_type]
        names = ("y", *(f"{split}_mask" for split in SPLITS))
        labels = {name: store.get(name) for name in names}
        self.labels = {name: y.clone() for name, y in labels.items() if isinstance(y, Tensor)}

        all_nodes = torch.arange(graph.num_nodes, device=self.device)
        self.keys = GrowableTensor(graph.get_node_keys(all_nodes, node_type))
        self.degrees = GrowableTensor(all_nodes * 0 if graph.is_typed else graph.csr.degree)

        # Added and updated features lie in `edited_x`, at the row that `_slots` gives, less one.
        self.base_x = graph.x
        if isinstance(graph.x.matrix, Tensor):
            chunks = (chunk.clone() for chunk in graph.x.matrix.split(CHUNK_NODES))
            self.base_x = FeatureView(concat_chunks(chunks, graph.num_nodes))
        self.edited_x = GrowableTensor(graph.x[:0].to_dense().double())
        self._slots = GrowableTensor(torch.zeros_like(all_nodes))

        self.has_ids = source is not None
        self.node_ids = ids = [] if source is None else list(source.node_ids)
        self.rows_by_id = KnownIds((normalize_id(id_), row) for row, id_ in enumerate(ids) if id_)
        self._integer_ids = GrowableTensor(parse_integer_ids(ids))
        self.removed_rows = {row for row, node_id in enumerate(ids) if node_id == REMOVED_ID}

    @property
    def num_nodes(self) -> int:
        return len(self._slots.rows)

    @property
    def integer_ids(self) -> Tensor:
        return self._integer_ids.rows

    def get_node_indices(self, ids: Iterable[str]) -> Tensor:
        return lookup_rows(self.rows_by_id, ids)

    def iter_chunks(self) -> Iterator[Tensor]:
        """Yield all rows in order, in at least one chunk."""
        yield from torch.arange(self.num_nodes, device=self.device).split(CHUNK_NODES)

    def find_removed(self) -> Tensor | None:
        """Return a mask of the removed rows, if there are any."""
        if not self.removed_rows:
            return None
        mask = torch.zeros(self.num_nodes, dtype=torch.bool)
        return mask.index_fill_(0, torch.tensor(list(self.removed_rows)), True)

    def get_features(self, nodes: Tensor) -> Tensor:
        """Return `[len(nodes), channels]`, in float64 if any of them was edited."""
        if self.is_structural:
            return compute_structural_features(self.degrees.rows[nodes])
        slots = self._slots.rows[nodes]
        is_base = slots == 0
        x = self.base_x[nodes[is_base]].to_dense()
        if len(x) == len(nodes):
            return x
        out = self.edited_x.rows[slots - 1]
        out[is_base] = x.double()
        return out

    # Validation.

    def read_nodes(self, nodes: Any) -> Tensor:
        index = select_nodes(nodes, self.num_nodes, self if self.has_ids else None)
        self.check_not_removed(index, "`nodes`")
        return index.to(self.device)

    def read_features(self, x: Any) -> Tensor:
        if isinstance(x, int | np.integer) and not self.has_features:
            x = torch.zeros(int(x), self.base_x.shape[1])
        x, channels = validate_features(x, self._dtype).to_dense(), self.base_x.shape[1]
        if x.size(1) != channels:
            raise ValueError(f"The graph has {channels} features, but `x` has {x.size(1)}")
        return x.to(self.device)

    def read_new_ids(self, ids: Sequence[str] | None, count: int) -> list[str]:
        if ids is None:
            ids = [str(row) for row in range(self.num_nodes, self.num_nodes + count)]
        elif self.schema is None:
            raise ValueError("`ids` needs a live graph that was attached to a `Graph` from tables")
        if isinstance(ids, str) or not all(isinstance(node_id, str) and node_id for node_id in ids):
            raise ValueError(f"`ids` must be a list of non-empty strings, got {ids!r:.60}")
        distinct = set(map(normalize_id, ids))
        used = sorted(name for name in distinct if name in self.rows_by_id)[:5]
        if used or not len(distinct) == len(ids) == count:
            cause = f": the graph has {used} already" if used else ""
            raise ValueError(
                f"`ids` must give each of the {count} new nodes an id not yet in use{cause}"
            )
        return [str(node_id) for node_id in ids]

    def check_not_removed(self, index: Tensor, name: str) -> None:
        removed = self.removed_rows and self.removed_rows.intersection(index.flatten().tolist())
        if removed:
            raise ValueError(f"{name} refers to node {min(removed)}, which has been removed")

    # Mutators.

    def add_nodes(self, x: Tensor, ids: list[str], undo: ExitStack) -> Tensor:
        """Append nodes, and return their rows."""
        nodes = torch.arange(self.num_nodes, self.num_nodes + len(x), device=self.device)
        keys = nodes if self.schema is None else hash_ids(ids, not self.schema.has_exact_text)
        self.keys.append(keys, undo)
        self.degrees.append_zeros(len(x), undo)
        self._slots.append_zeros(len(x), undo)
        self.set_features(nodes, x, undo)
        if self.has_ids:
            undo.callback(self.node_ids.__delitem__, slice(len(self.node_ids), None))
            self.node_ids.extend([REMOVED_ID] * len(ids))
            self._integer_ids.append(parse_integer_ids(ids), undo)
            self._set_ids(nodes, ids, undo)
        return nodes

    def set_features(self, nodes: Tensor, x: Tensor, undo: ExitStack) -> None:
        unedited, start = nodes[self._slots.rows[nodes] == 0], len(self.edited_x.rows)
        self.edited_x.append_zeros(len(unedited), undo)
        slots = torch.arange(start + 1, start + 1 + len(unedited), device=self.device)
        self._slots.assign_rows(unedited, slots, undo)
        self.edited_x.assign_rows(self._slots.rows[nodes] - 1, x.double(), undo)

    def erase_nodes(self, nodes: Tensor, undo: ExitStack) -> None:
        """Erase the features and ids of distinct `nodes`."""
        self.set_features(nodes, self.edited_x.rows.new_zeros(1), undo)
        undo.callback(self.removed_rows.difference_update, nodes.tolist())
        self.removed_rows.update(nodes.tolist())
        if self.has_ids:
            self._set_ids(nodes, [REMOVED_ID] * len(nodes), undo)

    def update_degrees(self, targets: Tensor, change: int, undo: ExitStack) -> None:
        targets, counts = targets.unique(return_counts=True)
        self.degrees.assign_rows(targets, self.degrees.rows[targets] + change * counts, undo)

    def _set_ids(self, nodes: Tensor, ids: list[str], undo: ExitStack) -> None:
        def assign_ids(ids: list[str]) -> None:
            for row, node_id in zip(rows, ids, strict=True):
                self.rows_by_id.pop(normalize_id(self.node_ids[row]), None)
                self.node_ids[row] = node_id
                if node_id != REMOVED_ID:
                    self.rows_by_id[normalize_id(node_id)] = row

        rows = nodes.tolist()
        undo.callback(assign_ids, [self.node_ids[row] for row in rows])
        assign_ids(ids)
