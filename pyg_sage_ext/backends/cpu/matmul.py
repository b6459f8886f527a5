"""Matrix products that gather and scale their rows on the way into the cache.

Both append a column of ones to the rows, which makes the bias one more row of the weight.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.backends import reference
from pyg_sage_ext.backends.cpu.allocator import allocate_tensor
from pyg_sage_ext.backends.cpu.codegen import CACHE_LINE_FLOATS, HAS_AVX512
from pyg_sage_ext.backends.cpu.compilation import compile_allocating_kernel, compile_kernel
from pyg_sage_ext.backends.cpu.intrinsics import (
    TILE_HEIGHT,
    TILE_WIDTH,
    multiply_tile,
    prefetch_row,
    widen_float,
)
from pyg_sage_ext.backends.cpu.runtime import (
    TUNING,
    allocate_aligned,
    compute_dot,
    get_thread_count,
    get_thread_range,
    parallel_for,
)
from pyg_sage_ext.backends.rows import RowSelection

# The rows that are gathered at a time. A panel of this height stays in the L1 cache.
_BLOCK_ROWS = (16 if HAS_AVX512 else 32) * TILE_HEIGHT


def multiply_rows(
    out: Tensor,
    x: RowSelection,
    right: Tensor,
    bias: Tensor | None,
    accumulate: bool,
    tile_rows: int,
) -> None:
    is_plain = x.index is None and x.scale is None and bias is None and not accumulate
    if (
        is_plain
        and len(out) == 1
        and out.dtype == x.matrix.dtype == right.dtype == torch.float32
        and right.t().is_contiguous()
    ):
        # One query against many keys is bound by memory, and MKL takes three times as long on AMD.
        return parallel_for(
            _dot_rows_kernel,
            get_thread_count(right.numel()),
            right.t(),
            x.matrix[0].contiguous(),
            out[0],
        )
    if not (_is_supported(x, out, right) and out.is_contiguous()):
        return reference.multiply_rows(out, x, right, bias, accumulate, tile_rows)
    panels = right.new_empty(-(-right.size(1) // TILE_WIDTH), len(right) + 1, TILE_WIDTH)
    biases = right.new_zeros(right.size(1)) if bias is None else bias.float()
    parallel_for(
        _pack_panels_kernel, get_thread_count(4 * right.numel()), right, biases.contiguous(), panels
    )
    thread_count = get_thread_count(len(out) * right.numel() // 16)
    parallel_for(_multiply_kernel, thread_count, *_get_operands(x), panels, out, accumulate)


def accumulate_linear_grad(sums: Tensor, x: RowSelection, grad: Tensor, tile_rows: int) -> None:
    if not _is_supported(x, grad, sums):
        return reference.accumulate_linear_grad(sums, x, grad, tile_rows)
    thread_count = get_thread_count(len(grad) * sums.numel() // 16)
    # The first thread adds to `sums`, and each other one to a buffer of its own.
    others = allocate_tensor((thread_count - 1, *sums.shape), sums.dtype, sums.device)
    parallel_for(
        _weight_grad_kernel, thread_count, *_get_operands(x), grad.contiguous(), sums, others
    )
    for other in others:
        sums += other


def _is_supported(x: RowSelection, rows: Tensor, weight: Tensor) -> bool:
    """`rows` is `[num_rows, out_channels]`, and `weight` is the weight or its gradient."""
    return (
        len(rows) >= TUNING.min_gemm_rows
        and x.matrix.size(1) * rows.size(1) <= TUNING.max_gemm_weight_size
        and rows.dtype == weight.dtype == torch.float32
        and x.matrix.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and all(t.numel() for t in (x.matrix, rows, weight))
        and x.matrix.is_contiguous()
    )


def _get_operands(x: RowSelection) -> tuple[Tensor, Any, Any]:
    """Return the matrix, the index, and the scale above the offset."""
    index = np.arange(len(x.matrix)) if x.index is None else x.index.long().contiguous()
    if x.scale is None or x.offset is None:
        return x.matrix, index, np.eye(2, 1, dtype=np.float32).repeat(x.matrix.size(1), 1)
    return x.matrix, index, torch.stack([x.scale, x.offset]).float()


@compile_kernel
def _dot_rows_kernel(
    thread: int, thread_count: int, matrix: NDArray, vector: NDArray, out: NDArray
) -> None:
    for i in range(*get_thread_range(thread, thread_count, len(matrix))):
        out[i] = compute_dot(matrix[i], vector)


@compile_kernel
def _pack_panels_kernel(
    thread: int, thread_count: int, right: NDArray, bias: NDArray, panels: NDArray
) -> None:
    """Copy `right`, above `bias`, into panels of `TILE_WIDTH` columns, padded with zeros."""
    for index in range(*get_thread_range(thread, thread_count, len(panels))):
        panel, columns = panels[index], slice(index * TILE_WIDTH, (index + 1) * TILE_WIDTH)
        block, biases = right[:, columns], bias[columns]
        panel[:, len(biases) :] = 0
        for j in range(len(biases)):
            panel[-1, j] = biases[j]
        for i in range(len(block)):
            for j in range(len(biases)):
                panel[i, j] = block[i, j]


@compile_allocating_kernel
def _multiply_kernel(
    thread: int,
    thread_count: int,
    x: NDArray,
    index: NDArray,
    affine: NDArray,
    panels: NDArray,
    out: NDArray,
    accumulate: bool,
) -> None:
    block, (first, last) = _allocate_block(x), get_thread_range(thread, thread_count, len(out))
    for start in range(first, last, _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, last)
        _gather_block(block, x, index[start:stop], affine)
        next_rows = index[stop:last][:_BLOCK_ROWS]
        _multiply_panels(
            block[:, : panels.shape[1]], panels, out[start:stop], accumulate, x, next_rows, x[:0]
        )


@compile_allocating_kernel
def _weight_grad_kernel(
    thread: int,
    thread_count: int,
    x: NDArray,
    index: NDArray,
    affine: NDArray,
    grad: NDArray,
    sums: NDArray,
    others: NDArray,
) -> None:
    block, (first, last) = _allocate_block(x), get_thread_range(thread, thread_count, len(grad))
    count, out = -(-grad.shape[1] // TILE_WIDTH), others[thread - 1] if thread else sums
    panels = allocate_aligned(count * _BLOCK_ROWS, TILE_WIDTH).reshape(
        count, _BLOCK_ROWS, TILE_WIDTH
    )
    if thread:
        out[:] = 0
    for start in range(first, last, _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, last)
        _gather_block(block, x, index[start:stop], affine)
        _pack_rows(panels, grad[start:stop])
        next_rows = index[stop:last][:_BLOCK_ROWS]
        _multiply_panels(block[: stop - start].T, panels, out, True, x, next_rows, grad[stop:])


@compile_kernel
def _multiply_panels(
    a: NDArray,
    panels: NDArray,
    out: NDArray,
    accumulate: bool,
    x: NDArray,
    next_rows: NDArray,
    next_grad: NDArray,
) -> None:
    """`out = a @ panels`. Between its tiles, it prefetches the next block's rows."""
    prefetched, done, tile_count = 0, 0, len(panels) * -(-len(out) // TILE_HEIGHT)
    for index in range(len(panels)):
        panel, j = panels[index], index * TILE_WIDTH
        for i in range(0, len(out), TILE_HEIGHT):
            done += 1
            while prefetched * tile_count < done * len(next_rows):
                prefetch_row(x, next_rows[prefetched])
                if len(next_grad):
                    prefetch_row(next_grad, prefetched)
                prefetched += 1
            multiply_tile(
                a[i : i + TILE_HEIGHT],
                panel,
                out[i : i + TILE_HEIGHT, j : j + TILE_WIDTH],
                accumulate,
            )


@compile_allocating_kernel
def _allocate_block(x: NDArray) -> NDArray:
    # Rows are an odd number of cache lines apart, so that a column uses every set of the cache.
    line_count = (x.shape[1] + TILE_HEIGHT) // CACHE_LINE_FLOATS + 1 | 1
    return allocate_aligned(_BLOCK_ROWS, line_count * CACHE_LINE_FLOATS)


@compile_kernel
def _gather_block(block: NDArray, x: NDArray, index: NDArray, affine: NDArray) -> None:
    for i in range(len(index)):
        row = x[index[i]]
        for c in range(len(row)):
            block[i, c] = widen_float(row[c]) * affine[0, c] + affine[1, c]
        block[i, len(row)] = 1


@compile_kernel
def _pack_rows(panels: NDArray, rows: NDArray) -> None:
    for i in range(len(rows)):
        for panel in range(len(panels)):
            row = rows[i, panel * TILE_WIDTH : (panel + 1) * TILE_WIDTH]
            for c in range(len(row)):
                panels[panel, i, c] = row[c]
