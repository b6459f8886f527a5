"""The edges of one type as the user gave them, with all their attributes, and the edits since."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.splits import SPLITS
from pyg_sage_ext.ops.coo import COO


class EdgeJournal:
    """Keeps what a model does not read, such as ratings and times, so that saving loses nothing."""

    def __init__(self, store: Any) -> None:
        count = store.edge_index.size(1)
        columns = {
            k: v for k, v in store.items() if isinstance(v, Tensor) and v.shape[:1] == (count,)
        }
        columns["edge_index"] = store.edge_index.t().long()
        self._base = {
            name: values.detach().to("cpu", copy=True) for name, values in columns.items()
        }
        if "time" in columns:
            self._base["time"] = widen_times(self._base["time"])
        # The columns of added edges, or the (source, target) pairs that were removed.
        self._edits: list[dict[str, Tensor] | Tensor] = []

    def record_addition(self, edges: COO, time: Tensor, undo: ExitStack) -> None:
        """An attribute that is not given is zero, or as a weight, one."""
        count = len(edges.source)
        columns = {
            name: base.new_full((count, *base.shape[1:]), name == "edge_weight")
            for name, base in self._base.items()
        }
        given: dict[str, Any] = {
            "edge_index": torch.stack([edges.source, edges.target], 1),
            "time": time,
        }
        given |= {"edge_split": torch.full((count,), SPLITS.index("test"))}
        for name, values in (
            given | {"edge_weight": edges.weight, "edge_attr": edges.attr}
        ).items():
            if values is not None and name in columns:
                columns[name].copy_(values.view_as(columns[name]))
        self._edits.append(columns)
        undo.callback(self._edits.pop)

    def record_removal(self, edges: COO, undo: ExitStack) -> None:
        self._edits.append(torch.stack([edges.source, edges.target], 1).cpu())
        undo.callback(self._edits.pop)

    def build_store(self, is_removed: Sequence[Tensor | None]) -> dict[str, Tensor]:
        """Return the edited edges, without those of the removed sources and targets."""
        parts = [self._base, *(edit for edit in self._edits if isinstance(edit, dict))]
        columns = {name: torch.cat([part[name] for part in parts]) for name in self._base}
        source, target = columns["edge_index"].t()
        # For each removed pair, how many edges there were at its last removal.
        count, counts = len(self._base["edge_index"]), dict[int, int]()
        for edit in self._edits:
            if isinstance(edit, dict):
                count += len(edit["edge_index"])
            else:
                counts |= dict.fromkeys((edit[:, 0] << 32 | edit[:, 1]).tolist(), count)
        keys = source << 32 | target
        is_kept = ~torch.isin(keys, keys.new_tensor(list(counts)))
        positions = (~is_kept).nonzero()[:, 0]
        is_kept[positions] = positions >= keys.new_tensor(
            [counts[key] for key in keys[positions].tolist()]
        )
        for rows, mask in zip((source, target), is_removed, strict=True):
            is_kept &= True if mask is None else ~mask[rows]
        columns = {name: values[is_kept] for name, values in columns.items()}
        return columns | {"edge_index": columns["edge_index"].t()}


def widen_times(times: Tensor) -> Tensor:
    """Return `times` in 64 bits, in which a later one can be told from the latest."""
    return times.double() if times.is_floating_point() else times.long()
