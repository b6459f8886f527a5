"""Subgraphs in which nodes keep their indices."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.ops.csr import CSR, build_ptr

# Edges are filtered this many at a time, so that a graph on disk needs no memory for each edge.
CHUNK_EDGES = 1 << 22


def iter_target_chunks(ptr: Tensor, max_edges: int, max_targets: int) -> Iterator[slice]:
    """Yield ranges of targets within both limits. A target with more edges is a range by itself."""
    start, num_nodes = 0, ptr.size(0) - 1
    while start < num_nodes:
        limit = int(torch.searchsorted(ptr, ptr[start] + max_edges, right=True)) - 1
        stop = min(max(limit, start + 1), start + max_targets)
        yield slice(start, stop)
        start = stop


def extract_subgraph(
    csr: CSR,
    visible: Tensor | tuple[Tensor | None, ...] | None,
    excluded_pairs: Tensor | None = None,
    edge_mask: Tensor | None = None,
) -> CSR:
    """Return the edges in `edge_mask` among `visible` nodes, less those of `excluded_pairs`.

    `visible` is one mask, or those of the sources and of the targets.
    `excluded_pairs` is `[2, n]`, and excludes both directions.
    """
    masks = visible if isinstance(visible, tuple) else (visible, visible)
    if excluded_pairs is None and edge_mask is None and all(m is None or m.all() for m in masks):
        return csr
    num_nodes = csr.num_dst
    if excluded_pairs is not None:
        excluded_keys = (excluded_pairs * num_nodes + excluded_pairs.flip(0)).flatten()
        is_endpoint = csr.ptr.new_zeros(num_nodes, dtype=torch.bool)
        is_endpoint[excluded_pairs.flatten()] = True

    # `empty_like` commits memory only for the pages that are written.
    columns = {name: getattr(csr, name) for name in ("col", "weight", "attr")}
    outputs = {name: torch.empty_like(v) for name, v in columns.items() if v is not None}
    degree, total = csr.ptr.new_zeros(num_nodes), 0
    for chunk in iter_target_chunks(csr.ptr, CHUNK_EDGES, num_nodes):
        edges = csr.select_targets(chunk)
        target = edges.get_targets().add_(chunk.start)
        is_kept = torch.ones_like(target, dtype=torch.bool)
        for mask, index in zip(masks, (edges.col, target), strict=True):
            if mask is not None:
                is_kept &= mask.index_select(0, index)
        if edge_mask is not None:
            is_kept &= edge_mask[csr.ptr[chunk.start] : csr.ptr[chunk.stop]]
        if excluded_pairs is not None:
            candidates = is_endpoint.index_select(0, target).nonzero()[:, 0]
            keys = target[candidates] * num_nodes + edges.col[candidates]
            is_kept[candidates] &= ~torch.isin(keys, excluded_keys)
        positions = is_kept.nonzero()[:, 0]
        degree[chunk] = torch.searchsorted(positions, edges.ptr).diff()
        for name, values in outputs.items():
            values[total : total + positions.size(0)] = getattr(edges, name)[positions]
        total += positions.size(0)
    edge_data: dict[str, Any] = {name: values[:total] for name, values in outputs.items()}
    return CSR(build_ptr(degree), num_src=csr.num_src, **edge_data)
