"""Tensors and edges that change without being rebuilt.

Each mutator takes an `ExitStack`, on which it registers how to revert the change.
"""

from collections import defaultdict
from contextlib import ExitStack

import torch
from torch import Tensor

from pyg_sage_ext.ops.csr import CSR, build_ptr, concat_ranges
from pyg_sage_ext.ops.memory import concat_chunks

_MIN_SPARE_ROWS = 1024


def get_spare_rows(row_count: int) -> int:
    """Return the spare capacity for `row_count` rows, which makes appending amortised O(1)."""
    return row_count + _MIN_SPARE_ROWS


class GrowableTensor:
    """A tensor with spare capacity, which commits no memory until it is written."""

    def __init__(self, rows: Tensor, row_count: int | None = None) -> None:
        """Copy `rows`, or adopt them as the storage of their first `row_count`."""
        self._row_count = len(rows) if row_count is None else row_count
        if row_count is None:
            rows = concat_chunks([rows], len(rows), get_spare_rows(len(rows)))
        self._storage = rows

    @property
    def rows(self) -> Tensor:
        return self._storage[: self._row_count]

    def append(self, rows: Tensor, undo: ExitStack) -> None:
        start, stop = self._row_count, self._row_count + len(rows)
        if stop > len(self._storage):
            self._storage = concat_chunks([self.rows], start, 2 * stop - start)
        self._storage[start:stop] = rows
        undo.callback(setattr, self, "_row_count", start)
        self._row_count = stop

    def append_zeros(self, count: int, undo: ExitStack) -> None:
        self.append(self._storage.new_zeros(count, *self._storage.shape[1:]), undo)

    def assign_rows(self, index: Tensor, values: Tensor | bool, undo: ExitStack) -> None:
        previous = self.rows[index]
        undo.callback(lambda: self.rows.index_put_((index,), previous))
        self.rows[index] = values


class DynamicCSR:
    """A fixed `CSR`, the edges that were added to it, and a mask of those that were removed.

    An edge's id is its position in the `CSR`, or after that, in the order of addition.
    `edge_data` holds further tensors with a row for each edge of the `CSR`.
    """

    def __init__(self, csr: CSR, edge_data: dict[str, Tensor | None]) -> None:
        columns = {"col": csr.col, "weight": csr.weight, "attr": csr.attr, **edge_data}
        self.columns = {name: values for name, values in columns.items() if values is not None}
        self._ptr, self._base_count = csr.ptr, len(csr.col)
        self._added = {name: GrowableTensor(values[:0]) for name, values in self.columns.items()}
        self._added_targets = GrowableTensor(csr.ptr[:0])
        self._is_removed = GrowableTensor(torch.zeros_like(csr.col, dtype=torch.bool))
        self._has_removals = False

        edge_ids = torch.arange(self._base_count, device=csr.ptr.device)
        self._ids_by_source = CSR.from_edges(edge_ids, csr.col, (len(edge_ids), csr.num_src))
        self._added_by_source: dict[int, set[int]] = defaultdict(set)
        self._added_by_target: dict[int, set[int]] = defaultdict(set)

    @property
    def has_additions(self) -> bool:
        return len(self._added_targets.rows) > 0

    def add_edges(self, target: Tensor, columns: dict[str, Tensor], undo: ExitStack) -> None:
        """Add edges, given their rows of each of `self.columns`."""
        start = len(self._is_removed.rows)
        for name, values in self._added.items():
            values.append(columns[name], undo)
        self._added_targets.append(target, undo)
        self._is_removed.append_zeros(len(target), undo)
        edge_ids = torch.arange(start, start + len(target), device=target.device)
        undo.callback(self._index_added_edges, edge_ids, False)
        self._index_added_edges(edge_ids, True)

    def remove_edges(self, edge_ids: Tensor, undo: ExitStack) -> None:
        self._has_removals = True
        self._is_removed.assign_rows(edge_ids, True, undo)
        added_ids = edge_ids[edge_ids >= self._base_count]
        undo.callback(self._index_added_edges, added_ids, True)
        self._index_added_edges(added_ids, False)

    def find_incoming(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return (offsets, edge ids) of the edges into each of `targets`, oldest first."""
        return self._find_edges(targets, self._ptr, None, self._added_by_target)

    def find_outgoing(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        """Return (offsets, edge ids) of the edges out of each of `sources`."""
        index = self._ids_by_source
        return self._find_edges(sources, index.ptr, index.col, self._added_by_source)

    def get_targets(self, edge_ids: Tensor) -> Tensor:
        targets = torch.searchsorted(self._ptr, edge_ids, right=True) - 1
        is_added = edge_ids >= self._base_count
        targets[is_added] = self._added_targets.rows[edge_ids[is_added] - self._base_count]
        return targets

    def get_column(self, name: str, edge_ids: Tensor) -> Tensor:
        base, added = self.columns[name], self._added[name].rows
        if len(added) == 0:
            return base[edge_ids]
        if len(base) == 0:
            return added[edge_ids]
        is_added = edge_ids >= self._base_count
        values = base[edge_ids.clamp(max=self._base_count - 1)]
        values[is_added] = added[edge_ids[is_added] - self._base_count]
        return values

    def select_targets(self, targets: Tensor, num_nodes: int) -> CSR:
        """Return all edges into `targets`, which are numbered from zero."""
        ptr, edge_ids = self.find_incoming(targets)
        names = [name for name in ("col", "weight", "attr") if name in self.columns]
        columns = {name: self.get_column(name, edge_ids) for name in names}
        return CSR(ptr, columns["col"], num_nodes, columns.get("weight"), columns.get("attr"))

    def _find_edges(
        self, nodes: Tensor, ptr: Tensor, ids: Tensor | None, added: dict[int, set[int]]
    ) -> tuple[Tensor, Tensor]:
        last = len(ptr) - 1
        start, stop = ptr[nodes.clamp(max=last)], ptr[(nodes + 1).clamp(max=last)]
        offsets, edge_ids = concat_ranges(start, stop)
        edge_ids = edge_ids if ids is None else ids[edge_ids].long()
        if self._has_removals:
            is_kept = ~self._is_removed.rows[edge_ids]
            offsets, edge_ids = build_ptr(is_kept)[offsets], edge_ids[is_kept]
        pairs = [
            (edge_id, index)
            for index, node in enumerate(nodes.tolist() if added else ())
            for edge_id in sorted(added.get(node, ()))
        ]
        if not pairs:
            return offsets, edge_ids
        added_ids, indices = nodes.new_tensor(pairs).t()
        indices = torch.cat([torch.repeat_interleave(offsets.diff()), indices])
        size = len(self._is_removed.rows), len(nodes)
        grouped = CSR.from_edges(torch.cat([edge_ids, added_ids]), indices, size)
        return grouped.ptr, grouped.col.long()

    def _index_added_edges(self, edge_ids: Tensor, is_present: bool) -> None:
        update = set.add if is_present else set.discard
        rows = edge_ids - self._base_count
        sources, targets = self._added["col"].rows[rows], self._added_targets.rows[rows]
        for index, nodes in (self._added_by_source, sources), (self._added_by_target, targets):
            for edge_id, node in zip(edge_ids.tolist(), nodes.tolist(), strict=True):
                update(index[node], edge_id)
