"""Random walks, and the counting of their visits."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.backends.cpu.compilation import compile_allocating_kernel, compile_kernel
from pyg_sage_ext.backends.cpu.runtime import (
    get_thread_count,
    get_thread_range,
    hash_counter_kernel,
    parallel_for,
)
from pyg_sage_ext.backends.cpu.sampling import find_slot
from pyg_sage_ext.backends.cpu.top_k import insert_sorted


def sample_walk_step(
    start: Tensor, stop: Tensor, col: Tensor, index: Tensor, seed: int, step: int
) -> Tensor:
    out, thread_count = index.new_empty(len(index)), get_thread_count(16 * len(index))
    parallel_for(
        _walk_step_kernel, thread_count, start, stop, col, index.contiguous(), seed, step, out
    )
    return out


def select_most_frequent(values: Tensor, excluded: Tensor, count: int) -> tuple[Tensor, Tensor]:
    best, counts = values.new_zeros(2, len(values), count)
    thread_count = get_thread_count(16 * values.numel())
    parallel_for(_most_frequent_kernel, thread_count, values, excluded, best, counts)
    return best, counts


@compile_kernel
def _walk_step_kernel(
    thread: int,
    thread_count: int,
    start: NDArray,
    stop: NDArray,
    col: NDArray,
    index: NDArray,
    seed: int,
    step: int,
    out: NDArray,
) -> None:
    # In two short loops, the cache misses of many walks overlap.
    walks = range(*get_thread_range(thread, thread_count, len(index)))
    for walk in walks:
        first, last = start[index[walk]], stop[index[walk]]
        bits = hash_counter_kernel(seed, step * len(index) + walk)
        out[walk] = first + bits % (last - first) if last > first else -1
    for walk in walks:
        out[walk] = col[out[walk]] if out[walk] >= 0 else index[walk]


@compile_allocating_kernel
def _most_frequent_kernel(
    thread: int,
    thread_count: int,
    values: NDArray,
    excluded: NDArray,
    best: NDArray,
    counts: NDArray,
) -> None:
    width, last_rank = values.shape[1], best.shape[1] - 1
    table = np.zeros(4 << int(np.log2(width)), np.int32)
    distinct, totals = np.empty(width, np.int64), np.zeros(width, np.int64)
    for row in range(*get_thread_range(thread, thread_count, len(values))):
        table[:], size = 0, 0
        for value in values[row]:
            slot = find_slot(table, distinct, value)
            if table[slot] == 0:
                distinct[size], totals[size] = value, 0
                table[slot] = size = size + 1
            totals[table[slot] - 1] += value != excluded[row]
        for i in range(size if last_rank >= 0 else 0):
            if totals[i] > counts[row, last_rank]:
                insert_sorted(counts[row], best[row], totals[i], distinct[i])
