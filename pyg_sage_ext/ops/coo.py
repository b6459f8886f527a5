"""Conversion of every adjacency format that `SAGEConv` takes to one edge list."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

from pyg_sage_ext.ops.csr import CSR, check_edge_index, pad_for_loops
from pyg_sage_ext.ops.mean import divide_or_zero
from pyg_sage_ext.ops.scatter import expand_trailing_dims, reduce_messages

Size = tuple[int | None, int | None] | None


@dataclass(frozen=True)
class COO:
    """Edges in the caller's order, with `CSR`'s optional fields. `size` is (sources, targets)."""

    source: Tensor
    target: Tensor
    size: tuple[int, int]
    weight: Tensor | None
    attr: Tensor | None
    divide_by_degree: bool = False

    def to_csr(self) -> CSR:
        csr = CSR.from_edges(self.source, self.target, self.size, self.weight, self.attr)
        return replace(csr, divide_by_degree=True) if self.divide_by_degree else csr

    def add_self_loops(self) -> COO:
        """Append a self-loop to each node, with a weight of one and attributes of zero."""
        nodes = torch.arange(self.size[1], device=self.source.device)
        weight, attr = pad_for_loops(self.weight, self.attr, self.size[1])
        source, target = torch.cat([self.source, nodes]), torch.cat([self.target, nodes])
        return COO(source, target, self.size, weight, attr)

    def average_messages(self, messages: Tensor, x_dst: Tensor | None = None) -> Tensor:
        """Return each target's mean of the weighted `messages`, and of `x_dst` with weight one."""
        sums = reduce_messages(messages, self.target, self.size[1], "sum")
        weight = self.weight
        if weight is None or self.divide_by_degree:
            weight = torch.ones_like(self.target, dtype=sums.dtype)
        total = reduce_messages(weight.to(sums.dtype), self.target, self.size[1], "sum")
        if x_dst is not None:
            sums, total = sums + x_dst, total + 1
        return divide_or_zero(sums, expand_trailing_dims(total, sums))


def get_adjacency(data: Any) -> Any:
    """Return the `edge_index` or `adj_t` of a `Data` or a dict, whichever has the edge weights."""
    has_edge_data = "edge_weight" in data or "edge_attr" in data
    if "adj_t" not in data or (has_edge_data and "edge_index" in data):
        return data.get("edge_index")
    return data["adj_t"]


def to_coo(
    adjacency: Any,
    size: Size,
    row_counts: tuple[int, int | None],
    weight: Tensor | None,
    attr: Tensor | None,
    reverse: bool,
) -> COO:
    """Validate the shapes of an `edge_index` or sparse adjacency, and return its edges.

    `row_counts` are those of the source and target features. `reverse` is
    `flow="target_to_source"`.
    """
    if isinstance(size, Tensor):
        raise TypeError("The third argument is `size`: pass `edge_weight=` or `edge_attr=` by name")
    divide_by_degree = False
    if isinstance(adjacency, CSR):
        source, target = adjacency.col, adjacency.get_targets()
        size = adjacency.num_src, adjacency.num_dst
        weight, attr = adjacency.weight, adjacency.attr
        divide_by_degree = adjacency.divide_by_degree
    elif isinstance(adjacency, SparseTensor) or _is_torch_sparse(adjacency):
        if reverse:
            raise ValueError("A sparse adjacency cannot flow 'target_to_source': transpose it")
        size = adjacency.size(1), adjacency.size(0)
        target, source, values = _get_entries(adjacency)
        if values is not None:
            if weight is not None:
                raise ValueError("The adjacency has values, so `edge_weight` must be None")
            weight, divide_by_degree = values, True
    else:
        check_edge_index(adjacency)
        if isinstance(adjacency, EdgeIndex):
            size, adjacency = size or adjacency.sparse_size(), adjacency.as_tensor()
        source, target = adjacency[int(reverse)], adjacency[1 - int(reverse)]
        size = (size[1], size[0]) if reverse and size is not None else size

    size = size or (None, None)
    for expected, count, role in zip(size, row_counts, ("source", "target"), strict=True):
        if expected is not None and count is not None and expected != count:
            raise ValueError(f"The graph has {expected} {role} nodes, but `x` has {count} rows")
    num_dst = size[1] if row_counts[1] is None else row_counts[1]

    if weight is not None and weight.dim() == 2 and weight.size(1) == 1:
        weight = weight[:, 0]
    if weight is not None and (weight.dim() != 1 or weight.size(0) != source.size(0)):
        raise ValueError(f"`edge_weight` has shape {list(weight.shape)} for {source.size(0)} edges")
    if attr is not None and attr.dim() == 1:
        attr = attr[:, None]
    if attr is not None and (attr.dim() != 2 or attr.size(0) != source.size(0)):
        raise ValueError(f"`edge_attr` has shape {list(attr.shape)} for {source.size(0)} edges")
    if weight is not None and not weight.is_floating_point():
        weight = weight.float()
    num_dst = row_counts[0] if num_dst is None else num_dst
    return COO(source, target, (row_counts[0], num_dst), weight, attr, divide_by_degree)


def _is_torch_sparse(adjacency: Any) -> bool:
    return isinstance(adjacency, Tensor) and adjacency.layout != torch.strided


def _get_entries(adjacency: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return rows, columns and values. As in `SAGEConv`, a `SparseTensor`'s values are ignored."""
    if isinstance(adjacency, SparseTensor):
        row, column, _ = adjacency.coo()
        return row, column, None
    entries = adjacency.to_sparse_coo()
    if entries.is_coalesced() or adjacency.layout == torch.sparse_coo or entries.requires_grad:
        entries = entries.coalesce()
        (row, column), values = entries.indices(), entries.values()
    else:  # A compressed layout may repeat an entry, and then it counts twice.
        (row, column), values = entries._indices(), entries._values()
    if values.dim() != 1:
        raise ValueError("An adjacency must hold one value per edge: pass vectors as `edge_attr`")
    return row, column, values if values.requires_grad or (values != 1).any() else None
