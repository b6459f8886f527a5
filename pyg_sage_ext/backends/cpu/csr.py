"""Kernels over the edges of a CSR matrix: construction, degrees and a checksum."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.backends.cpu.allocator import allocate_tensor
from pyg_sage_ext.backends.cpu.compilation import compile_kernel
from pyg_sage_ext.backends.cpu.intrinsics import prefetch_item
from pyg_sage_ext.backends.cpu.runtime import (
    as_array,
    get_thread_count,
    get_thread_range,
    hash_counter_kernel,
    parallel_for,
)


def sort_edges(
    source: Tensor,
    target: Tensor,
    size: tuple[int, int],
    dtype: torch.dtype,
    with_perm: bool,
    validate: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """A counting sort, in which each thread has its own counters."""
    count, (num_src, num_dst) = source.size(0), size
    edges = as_array(source.long().contiguous()), as_array(target.long().contiguous())
    thread_count = min(get_thread_count(4 * count), count // max(num_dst, 1) + 1)
    cursors, ptr = np.zeros((thread_count, num_dst), np.int64), np.empty(num_dst + 1, np.int64)
    col = allocate_tensor((count,), dtype, source.device)
    perm = allocate_tensor((count * with_perm,), torch.long, source.device)
    parallel_for(_count_edges_kernel, thread_count, *edges, num_src, cursors)
    _init_cursors_kernel(cursors, ptr)
    outputs = col, perm if with_perm else ptr[:0]
    parallel_for(_scatter_edges_kernel, thread_count, *edges, cursors, *outputs)
    return torch.from_numpy(ptr), col, perm


@compile_kernel
def _count_edges_kernel(
    thread: int, thread_count: int, source: NDArray, target: NDArray, num_src: int, counts: NDArray
) -> None:
    for edge in range(*get_thread_range(thread, thread_count, len(target))):
        if not (0 <= source[edge] < num_src and 0 <= target[edge] < counts.shape[1]):
            raise IndexError
        counts[thread, target[edge]] += 1


@compile_kernel
def _init_cursors_kernel(counts: NDArray, ptr: NDArray) -> None:
    total = 0
    for target in range(counts.shape[1]):
        ptr[target] = total
        for thread in range(counts.shape[0]):
            counts[thread, target], total = total, total + counts[thread, target]
    ptr[-1] = total


@compile_kernel
def _scatter_edges_kernel(
    thread: int,
    thread_count: int,
    source: NDArray,
    target: NDArray,
    cursors: NDArray,
    col: NDArray,
    perm: NDArray,
) -> None:
    for edge in range(*get_thread_range(thread, thread_count, len(target))):
        prefetch_item(col, cursors[thread, target[min(edge + 16, len(target) - 1)]])
        slot = cursors[thread, target[edge]]
        cursors[thread, target[edge]] = slot + 1
        col[slot] = source[edge]
        if len(perm):
            perm[slot] = edge


def compute_inverse_degree(ptr: Tensor, extra_terms: int, dtype: torch.dtype) -> Tensor:
    out = np.empty(ptr.size(0) - 1, np.float64 if dtype == torch.float64 else np.float32)
    _inverse_degree_kernel(as_array(ptr), extra_terms, out)
    return torch.from_numpy(out)


@compile_kernel
def _inverse_degree_kernel(ptr: NDArray, extra_terms: int, out: NDArray) -> None:
    for target in range(len(out)):
        out[target] = 1 / max(ptr[target + 1] - ptr[target] + extra_terms, 1)


def compute_asymmetry(ptr: Tensor, col: Tensor) -> int:
    checksums = np.zeros(get_thread_count(8 * len(col)), np.int64)
    parallel_for(_hash_edges_kernel, len(checksums), ptr, col, checksums)
    return int(checksums.sum())


@compile_kernel
def _hash_edges_kernel(
    thread: int, thread_count: int, ptr: NDArray, col: NDArray, checksums: NDArray
) -> None:
    checksum = 0
    for target in range(*get_thread_range(thread, thread_count, len(ptr) - 1)):
        for source in col[ptr[target] : ptr[target + 1]]:
            checksum += hash_counter_kernel(np.int64(source), target)
            checksum -= hash_counter_kernel(target, np.int64(source))
    checksums[thread] = checksum
