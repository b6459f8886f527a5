"""Edges grouped by target: the form of a graph that ops and samplers read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.memory import transfer_tensor
from pyg_sage_ext.ops.dispatch import register_custom_op

_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


@dataclass(frozen=True)
class CSR:
    """Target `t` has the sources `col[ptr[t]:ptr[t + 1]]`. Its indices have been validated.

    `weight` `[num_edges]` and `attr` `[num_edges, edge_dim]` are in the order of `col`. With
    `divide_by_degree`, a mean divides by the number of edges instead of by their total weight.
    A padded batch may have `degree_bounds`: at most `degree_bounds[d]` targets have more than `d`
    edges, and only padding has more than `len(degree_bounds)`. An LSTM then reads no degree.
    """

    ptr: Tensor
    col: Tensor
    num_src: int
    weight: Tensor | None = None
    attr: Tensor | None = None
    divide_by_degree: bool = False
    degree_bounds: tuple[int, ...] = ()

    @staticmethod
    def from_edges(
        source: Tensor,
        target: Tensor,
        size: tuple[int, int],
        weight: Tensor | None = None,
        attr: Tensor | None = None,
        validate: bool = True,
    ) -> CSR:
        """Validate edges and sort them stably by target. `size` is (sources, targets)."""
        with_perm = weight is not None or attr is not None
        ptr, col, perm = coo_to_csr(source, target, *size, with_perm, validate)
        return CSR(ptr, col, size[0], take_rows(weight, perm), take_rows(attr, perm))

    @property
    def num_dst(self) -> int:
        return self.ptr.size(0) - 1

    @property
    def degree(self) -> Tensor:
        return self.ptr.diff()

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, Tensor))

    def get_targets(self) -> Tensor:
        """Return each edge's target, `[num_edges]`."""
        return torch.repeat_interleave(self.degree, output_size=self.col.size(0))

    def get_pairs(self) -> Tensor:
        """Return each edge's (target, source), `[2, num_edges]`."""
        return torch.stack([self.get_targets(), self.col.long()])

    def transpose(self) -> CSR:
        """Return the reversed edges, without their data."""
        return CSR.from_edges(
            self.get_targets(), self.col, (self.num_dst, self.num_src), validate=False
        )

    def filter_edges(self, is_kept: Tensor) -> CSR:
        """Return the edges in the mask `is_kept`, `[num_edges]`."""
        return self.take_edges(build_ptr(is_kept)[self.ptr], is_kept.nonzero()[:, 0])

    def take_edges(self, ptr: Tensor, positions: Tensor | slice) -> CSR:
        """Return the edges at `positions`, grouped by `ptr`."""
        weight, attr = take_rows(self.weight, positions), take_rows(self.attr, positions)
        options = self.divide_by_degree, self.degree_bounds
        return CSR(ptr, self.col[positions], self.num_src, weight, attr, *options)

    def select_targets(self, targets: Tensor | slice) -> CSR:
        """Return the edges into `targets`, which are renumbered from zero. A slice is a view."""
        if isinstance(targets, Tensor):
            return self.take_edges(*concat_ranges(self.ptr[targets], self.ptr[targets + 1]))
        ptr = self.ptr[targets.start : targets.stop + 1]
        start, stop = int(ptr[0]), int(ptr[-1])
        return self.take_edges(ptr - start, slice(start, stop))

    def with_sources(self, col: Tensor, num_src: int) -> CSR:
        """Return the same edges with their sources renumbered."""
        options = self.divide_by_degree, self.degree_bounds
        return CSR(self.ptr, col, num_src, self.weight, self.attr, *options)

    def with_edge_sources(self) -> CSR:
        """Make each edge its own source, to reduce a tensor that has a row for each edge."""
        count = self.col.size(0)
        return self.with_sources(torch.arange(count, device=self.col.device), count)

    def add_self_loops(self, dst_index: Tensor | None = None) -> CSR:
        """Give each target `t` a last edge from the source `dst_index[t]`, or by default `t`."""
        nodes = torch.arange(self.num_dst + 1, device=self.ptr.device)
        ptr, count = self.ptr + nodes, len(self.col)
        loop_sources = nodes[:-1] if dst_index is None else dst_index
        col = torch.cat([self.col, loop_sources.to(self.col.dtype)])
        positions = torch.arange(len(col), device=ptr.device)
        positions -= torch.repeat_interleave(ptr.diff(), output_size=len(col))
        positions[ptr[1:] - 1] = count + nodes[:-1]
        weight, attr = pad_for_loops(self.weight, self.attr, self.num_dst)
        bounds = self.degree_bounds and (self.num_dst, *self.degree_bounds)
        appended = CSR(ptr, col, self.num_src, weight, attr, degree_bounds=bounds)
        return appended.take_edges(ptr, positions)

    def drop_edge_data(self) -> CSR:
        return CSR(self.ptr, self.col, self.num_src)

    def to(self, device: torch.device | str) -> CSR:
        return move_tensor_fields(self, device)


def move_tensor_fields[Record](record: Record, device: torch.device | str) -> Record:
    """Return a copy of the dataclass `record` with the tensors of its fields on `device`."""
    return replace(record, **move_tensors(vars(record), device))  # type: ignore[type-var]


def move_tensors(value: Any, device: torch.device | str) -> Any:
    """Move a tensor, an object with a `to` method, or dicts and tuples of those to `device`."""
    if isinstance(value, Tensor):
        return transfer_tensor(value, device)
    if isinstance(value, dict):
        return {key: move_tensors(item, device) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(move_tensors(item, device) for item in value)
    return value.to(device) if hasattr(value, "to") else value


def pad_for_loops(
    weight: Tensor | None, attr: Tensor | None, count: int
) -> tuple[Tensor | None, Tensor | None]:
    """Append the data of `count` self-loops: a weight of one, and attributes of zero."""
    if weight is not None:
        weight = torch.cat([weight, weight.new_ones(count, *weight.shape[1:])])
    if attr is not None:
        attr = torch.cat([attr, attr.new_zeros(count, *attr.shape[1:])])
    return weight, attr


def take_rows(values: Tensor | None, index: Tensor | slice) -> Tensor | None:
    return None if values is None else values[index]


def check_index(index: Tensor, size: int, name: str) -> None:
    """Raise unless `index` holds integers in `[0, size)`. Kernels check no bounds themselves."""
    if index.dtype not in _INDEX_DTYPES:
        raise ValueError(f"{name} must hold integers, not {index.dtype}")
    if index.numel() > 0:
        low, high = map(int, torch.aminmax(index))
        if low < 0 or high >= size:
            found = f"the negative index {low}" if low < 0 else f"the index {high}"
            raise IndexError(f"Found {found} in {name}, which is out of range for {size} nodes")


def check_edge_index(edge_index: object, name: str = "edge_index") -> None:
    """Raise unless `edge_index` is an integer tensor of shape `[2, num_edges]`."""
    if not isinstance(edge_index, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(edge_index).__name__}")
    if edge_index.dim() != 2 or edge_index.size(0) != 2:
        raise ValueError(f"{name} must have shape [2, num_edges], not {list(edge_index.shape)}")
    if edge_index.dtype not in _INDEX_DTYPES:
        raise ValueError(f"{name} must hold integers, not {edge_index.dtype}")


def check_edge_bounds(source: Tensor, target: Tensor, num_src: int, num_dst: int) -> None:
    """Raise unless every edge joins two nodes that exist."""
    check_index(source, num_src, "edge_index's sources")
    check_index(target, num_dst, "edge_index's targets")


def build_ptr(counts: Tensor) -> Tensor:
    """Return the offsets `[len(counts) + 1]` of consecutive segments with the sizes `counts`."""
    ptr = counts.new_zeros(counts.size(0) + 1, dtype=torch.long)
    torch.cumsum(counts, 0, out=ptr[1:])
    return ptr


def concat_ranges(start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenate the ranges `[start[i], stop[i])`. Return their offsets and their values."""
    counts = stop - start
    ptr = build_ptr(counts)
    total = int(ptr[-1])
    shift = torch.repeat_interleave(start - ptr[:-1], counts, output_size=total)
    return ptr, shift.add_(torch.arange(total, device=ptr.device))


def _get_index_dtype(count: int) -> torch.dtype:
    """Return int32 where it holds indices below `count`, which halves the memory traffic."""
    return torch.int32 if count < 2**31 else torch.int64


def _create_fake_csr(
    source: Tensor,
    target: Tensor,
    num_src: int,
    num_dst: int,
    with_perm: bool,
    validate: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    ptr = source.new_empty(num_dst + 1, dtype=torch.long)
    col = source.new_empty(source.size(0), dtype=_get_index_dtype(num_src))
    return ptr, col, ptr.new_empty(source.size(0) if with_perm else 0)


@register_custom_op(_create_fake_csr)
def coo_to_csr(
    source: Tensor,
    target: Tensor,
    num_src: int,
    num_dst: int,
    with_perm: bool,
    validate: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Validate edges and sort them stably by target. Return `ptr`, `col` and the permutation."""
    try:
        dtype = _get_index_dtype(num_src)
        return get_backend(source).sort_edges(
            source, target, (num_src, num_dst), dtype, with_perm, validate
        )
    except IndexError:
        check_edge_bounds(source, target, num_src, num_dst)  # Names the invalid index.
        raise
