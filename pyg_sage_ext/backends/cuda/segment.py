"""The sum and the maximum of each target's sources, without atomics and so deterministic.

A program reduces one target. So that a hub does not delay it, a first pass reduces each chunk
of edges that lies within one target, and the second reads one partial result in place of the chunk.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sage_ext.backends import reference
from pyg_sage_ext.backends.cuda import runtime
from pyg_sage_ext.backends.cuda.runtime import find_upper_bound, get_column_blocks
from pyg_sage_ext.backends.rows import RowSelection

CHUNK_EDGES = 256
_TILE_EDGES = 8


def spmm_forward(
    out: Tensor,
    x: RowSelection,
    ptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
) -> None:
    if torch.float64 in (out.dtype, x.matrix.dtype):
        return reference.spmm_forward(out, x, ptr, col, weight, scale)
    # A further column holds a chunk's total weight.
    partial = out.new_empty(len(col) // CHUNK_EDGES + 1, out.size(1) + 1)
    factors = (None if v is None else v.contiguous() for v in (weight, scale, x.scale, x.offset))
    _launch_passes(_spmm_kernel, x.matrix, ptr, col, *factors, partial, out)


def segment_max_forward(
    x: Tensor, ptr: Tensor, col: Tensor, relu: bool, with_argmax: bool
) -> tuple[Tensor, Tensor]:
    if x.dtype == torch.float64:
        return reference.segment_max_forward(x, ptr, col, relu, with_argmax)
    out = x.new_empty(len(ptr) - 1, x.size(1))
    argmax = col.new_empty(len(out) * with_argmax, x.size(1))
    partial = col.new_empty(len(col) // CHUNK_EDGES + 1, x.size(1))
    _launch_passes(
        _segment_max_kernel, x, ptr, col, partial, out, argmax if with_argmax else None, RELU=relu
    )
    return out, argmax


def _launch_passes(
    kernel: Any, x: Tensor, ptr: Tensor, col: Tensor, *args: Any, **constants: Any
) -> None:
    block_count, width = get_column_blocks(x.size(1))
    arguments = x.contiguous(), ptr.contiguous(), col.contiguous(), len(ptr), x.size(1), *args
    constants |= {"CHUNK": CHUNK_EDGES, "TILE": _TILE_EDGES, "WIDTH": width, "num_warps": 1}
    for is_partial, count in (True, len(col) // CHUNK_EDGES), (False, len(ptr) - 1):
        runtime.launch_kernel(
            kernel, (count, block_count), *arguments, IS_PARTIAL=is_partial, **constants
        )


@triton.jit
def _split_edges(
    ptr: tl.tensor, ptr_size: tl.tensor, CHUNK: tl.constexpr, IS_PARTIAL: tl.constexpr
) -> Any:
    """Return the row, and the start of its edges, the bounds of its whole chunks, and the stop."""
    row = tl.program_id(0).to(tl.int64)
    if IS_PARTIAL:
        start = row * CHUNK
        target_stop = tl.load(ptr + find_upper_bound(ptr, ptr_size, start))
        stop = tl.where(target_stop >= start + CHUNK, start + CHUNK, start)
        first, last = stop, stop
    else:
        start, stop = tl.load(ptr + row), tl.load(ptr + row + 1)
        first = tl.minimum((start + CHUNK - 1) // CHUNK * CHUNK, stop)
        last = tl.maximum(stop // CHUNK * CHUNK, first)
    return row, start, first, last, stop


@triton.jit
def _sum_rows(
    sums: tl.tensor,
    totals: tl.tensor,
    x: tl.tensor,
    col: tl.tensor,
    weight: tl.tensor,
    channels: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    TILE: tl.constexpr,
) -> Any:
    while start < stop:
        edges = start + tl.arange(0, TILE)
        sources = tl.load(col + edges, edges < stop, 0).to(tl.int64)
        is_inside = (edges < stop)[:, None] & (columns < channels)[None, :]
        rows = tl.load(x + sources[:, None] * channels + columns[None, :], is_inside, 0.0).to(
            tl.float32
        )
        factors = (edges < stop).to(tl.float32)
        if weight is not None:
            factors = tl.load(weight + edges, edges < stop, 0.0).to(tl.float32)
        sums, totals, start = sums + factors[:, None] * rows, totals + factors, start + TILE
    return sums, totals


@triton.jit
def _spmm_kernel(
    x: tl.tensor,
    ptr: tl.tensor,
    col: tl.tensor,
    ptr_size: tl.tensor,
    channels: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    column_scale: tl.tensor,
    offset: tl.tensor,
    partial: tl.tensor,
    out: tl.tensor,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_PARTIAL: tl.constexpr,
) -> None:
    row, start, first, last, stop = _split_edges(ptr, ptr_size, CHUNK, IS_PARTIAL)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    sums, totals = tl.zeros((TILE, WIDTH), tl.float32), tl.zeros((TILE,), tl.float32)
    sums, totals = _sum_rows(sums, totals, x, col, weight, channels, columns, start, first, TILE)
    while first < last:
        chunks = first // CHUNK + tl.arange(0, TILE)
        rows, is_chunk = partial + chunks * (channels + 1), chunks < last // CHUNK
        sums += tl.load(
            rows[:, None] + columns[None, :], is_chunk[:, None] & (columns < channels)[None, :], 0.0
        )
        totals += tl.load(rows + channels, is_chunk, 0.0)
        first += TILE * CHUNK
    sums, totals = _sum_rows(sums, totals, x, col, weight, channels, columns, last, stop, TILE)
    result, total = tl.sum(sums, 0), tl.sum(totals, 0)
    if IS_PARTIAL:
        tl.store(partial + row * (channels + 1) + columns, result, columns < channels)
        tl.store(partial + row * (channels + 1) + channels, total)
    else:
        if offset is not None:
            result *= tl.load(column_scale + columns, columns < channels).to(tl.float32)
            result += total * tl.load(offset + columns, columns < channels).to(tl.float32)
        if scale is not None:
            result *= tl.load(scale + row).to(tl.float32)
        tl.store(out + row * channels + columns, result, columns < channels)


@triton.jit
def _update_max(
    best: tl.tensor,
    best_source: tl.tensor,
    x: tl.tensor,
    sources: tl.tensor,
    channels: tl.tensor,
    columns: tl.tensor,
    TILE: tl.constexpr,
) -> Any:
    """Take the first greater value among the rows `sources`, of which -1 is none."""
    is_inside = (sources >= 0) & (columns < channels)[None, :]
    values = tl.load(x + sources * channels + columns[None, :], is_inside, float("-inf")).to(
        tl.float32
    )
    # Integers in the order of the floats, with NaN last.
    bits = (values + 0.0).to(tl.int32, bitcast=True)
    keys = tl.where(values != values, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
    largest, slots = tl.max(keys, 0), tl.arange(0, TILE)[:, None]
    slot = tl.min(tl.where(keys == largest[None, :], slots, TILE), 0)
    source = tl.sum(tl.where(slots == slot[None, :], sources, 0), 0)
    is_greater = (largest > best) | (best_source < 0)
    return tl.where(is_greater, largest, best), tl.where(is_greater, source, best_source)


@triton.jit
def _scan_edges(
    best: tl.tensor,
    source: tl.tensor,
    x: tl.tensor,
    col: tl.tensor,
    channels: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    TILE: tl.constexpr,
) -> Any:
    while start < stop:
        edges = start + tl.arange(0, TILE)
        sources = tl.load(col + edges, edges < stop, -1).to(tl.int64)[:, None]
        best, source = _update_max(best, source, x, sources, channels, columns, TILE)
        start += TILE
    return best, source


@triton.jit
def _segment_max_kernel(
    x: tl.tensor,
    ptr: tl.tensor,
    col: tl.tensor,
    ptr_size: tl.tensor,
    channels: tl.tensor,
    partial: tl.tensor,
    out: tl.tensor,
    argmax: tl.tensor,
    RELU: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_PARTIAL: tl.constexpr,
) -> None:
    row, start, first, last, stop = _split_edges(ptr, ptr_size, CHUNK, IS_PARTIAL)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    best, source = tl.zeros((WIDTH,), tl.int32), tl.full((WIDTH,), -1, tl.int64)
    best, source = _scan_edges(best, source, x, col, channels, columns, start, first, TILE)
    while first < last:
        chunks = (first // CHUNK + tl.arange(0, TILE))[:, None]
        is_inside = (chunks < last // CHUNK) & (columns < channels)[None, :]
        sources = tl.load(partial + chunks * channels + columns[None, :], is_inside, -1).to(
            tl.int64
        )
        best, source = _update_max(best, source, x, sources, channels, columns, TILE)
        first += TILE * CHUNK
    best, source = _scan_edges(best, source, x, col, channels, columns, last, stop, TILE)
    if IS_PARTIAL:
        tl.store(partial + row * channels + columns, source, columns < channels)
    else:
        if RELU:
            source = tl.where(best > 0, source, -1)
        values = tl.load(x + source * channels + columns, (source >= 0) & (columns < channels), 0.0)
        tl.store(out + row * channels + columns, values, columns < channels)
        if argmax is not None:
            tl.store(argmax + row * channels + columns, source, columns < channels)
