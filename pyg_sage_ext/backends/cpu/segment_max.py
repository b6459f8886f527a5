"""The segment maximum and its gradients."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.backends.cpu.allocator import allocate_tensor
from pyg_sage_ext.backends.cpu.codegen import CACHE_LINE_FLOATS, HAS_AVX512
from pyg_sage_ext.backends.cpu.compilation import compile_allocating_kernel, compile_kernel
from pyg_sage_ext.backends.cpu.intrinsics import (
    MAX_SUM_COLUMNS,
    accumulate_rows,
    prefetch_row,
    widen_float,
)
from pyg_sage_ext.backends.cpu.runtime import (
    allocate_aligned,
    get_thread_count,
    get_thread_range,
    parallel_for,
)

# A panel of the sources of one block of targets should stay near the L1 cache while every channel
# reads it.
_BLOCK_SOURCES = 128
# LLVM compiles a store of "new value or old" to a masked store, and AVX2's is microcoded on AMD.
# Adding 0.0 to the old value prevents that. Adding -0.0 is optimised away.
_MASKED_STORE_GUARD = np.float32(-0.0 if HAS_AVX512 else 0.0)


def segment_max_forward(
    x: Tensor, ptr: Tensor, col: Tensor, relu: bool, with_argmax: bool
) -> tuple[Tensor, Tensor]:
    num_dst, channels = len(ptr) - 1, x.size(1)
    out = allocate_tensor((num_dst, channels), x.dtype, x.device)
    argmax = allocate_tensor((num_dst * with_argmax, channels), col.dtype, x.device)
    thread_count = get_thread_count(len(col) * channels)
    arguments = x.contiguous(), ptr, col, relu, out, argmax
    parallel_for(_segment_max_forward_kernel, thread_count, *arguments)
    return out, argmax


def segment_max_backward(grad: Tensor, argmax: Tensor, num_src: int) -> Tensor:
    out = allocate_tensor((num_src, grad.size(1)), grad.dtype, grad.device).zero_()
    thread_count = get_thread_count(8 * grad.numel())
    parallel_for(_segment_max_backward_kernel, thread_count, grad.contiguous(), argmax, out)
    return out


def compute_pool_weight_grad(
    grad: Tensor, argmax: Tensor, x: Tensor, index: Tensor, degree: int
) -> tuple[Tensor, Tensor]:
    channels, width = grad.size(1), x.size(1)
    thread_count, panel_count = get_thread_count(grad.numel() * width), width // MAX_SUM_COLUMNS + 1
    sums = grad.new_zeros(thread_count, panel_count, channels, MAX_SUM_COLUMNS)
    block_size = min(max(_BLOCK_SOURCES // degree, 8), 32)
    parallel_for(
        _pool_weight_grad_kernel,
        thread_count,
        grad.contiguous(),
        argmax,
        x,
        index,
        block_size,
        sums,
    )
    grads = sums.sum(0).transpose(0, 1).flatten(1)
    return grads[:, :width].contiguous(), grads[:, width].clone()


@compile_kernel
def _segment_max_forward_kernel(
    thread: int,
    thread_count: int,
    x: NDArray,
    ptr: NDArray,
    col: NDArray,
    relu: bool,
    out: NDArray,
    argmax: NDArray,
) -> None:
    first, last = get_thread_range(thread, thread_count, len(out))
    for target in range(first, last):
        best = out[target]
        best[:] = 0 if relu or ptr[target] == ptr[target + 1] else -np.inf
        if len(argmax):
            best_source = argmax[target]
            best_source[:] = -1
        for edge in range(ptr[target], ptr[target + 1]):
            prefetch_row(x, col[min(edge + 8, len(col) - 1)])
            source = col[edge]
            row = x[source]
            if len(argmax):
                for c in range(len(row)):
                    value, current, current_source = row[c], best[c], best_source[c]
                    is_greater = (value > current) | (value != value)  # NaN propagates.
                    best[c] = value if is_greater else current + _MASKED_STORE_GUARD
                    best_source[c] = source if is_greater else current_source
            else:
                for c in range(len(row)):
                    value, current = row[c], best[c]
                    is_greater = (value > current) | (value != value)
                    best[c] = value if is_greater else current + _MASKED_STORE_GUARD


@compile_kernel
def _segment_max_backward_kernel(
    thread: int, thread_count: int, grad: NDArray, argmax: NDArray, out: NDArray
) -> None:
    # Each thread writes whole cache lines of every row.
    first, last = get_thread_range(thread, thread_count, -(-grad.shape[1] // CACHE_LINE_FLOATS))
    columns, zero = slice(CACHE_LINE_FLOATS * first, CACHE_LINE_FLOATS * last), grad.dtype.type(0)
    sums = out[:, columns]
    for target in range(len(grad) if len(out) else 0):
        grad_row, sources = grad[target, columns], argmax[target, columns]
        for c in range(len(sources)):  # Without a branch, which could not be predicted.
            is_used = sources[c] >= 0
            sums[np.uint64(sources[c] * is_used), c] += grad_row[c] if is_used else zero


@compile_allocating_kernel
def _pool_weight_grad_kernel(
    thread: int,
    thread_count: int,
    grad: NDArray,
    argmax: NDArray,
    x: NDArray,
    index: NDArray,
    block_size: int,
    out: NDArray,
) -> None:
    """`out[c] += grad[t, c] * x[index[argmax[t, c]]]`, with a last column of ones for the bias.

    The sources of `block_size` targets are copied into aligned panels, after a row of zeros.
    """
    (first, last), channels = get_thread_range(thread, thread_count, len(grad)), grad.shape[1]
    panel_count, capacity = out.shape[1], 0
    panels = np.empty((0, 0, 0), np.float32)
    rows, factors = (
        np.empty((channels, block_size), np.int64),
        np.empty((channels, block_size), np.float32),
    )
    slots, sources = (
        np.full(len(index) + 1, -1, np.int32),
        np.empty(block_size * channels + 1, np.int64),
    )
    slots[0] = 0  # For the argmax -1.
    for start in range(first, last, block_size):
        size, count = min(block_size, last - start), 1
        for t in range(size):
            best_sources, grad_row = argmax[start + t], grad[start + t]
            for c in range(channels):
                key = np.uint64(best_sources[c] + 1)
                if slots[key] < 0:
                    prefetch_row(x, index[best_sources[c]])
                    slots[key], sources[count] = count, best_sources[c]
                    count += 1
                rows[c, t], factors[c, t] = slots[key], grad_row[c]
        if count > capacity:
            capacity = 2 * count
            panels = allocate_aligned(panel_count * capacity, MAX_SUM_COLUMNS).reshape(
                panel_count, capacity, MAX_SUM_COLUMNS
            )
        for slot in range(1, count):
            slots[sources[slot] + 1] = -1
            for panel in range(panel_count):
                row = x[
                    index[sources[slot]], panel * MAX_SUM_COLUMNS : (panel + 1) * MAX_SUM_COLUMNS
                ]
                for c in range(len(row)):
                    panels[panel, slot, c] = widen_float(row[c])
            panels[-1, slot, x.shape[1] % MAX_SUM_COLUMNS] = 1
        for panel in range(panel_count):
            width = min(x.shape[1] + 1 - panel * MAX_SUM_COLUMNS, MAX_SUM_COLUMNS)
            accumulate_rows(out[thread, panel, :, :width], panels[panel], rows[:, :size], factors)
