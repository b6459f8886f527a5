"""Neighbour sampling and relabelling."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.backends.cpu.compilation import compile_allocating_kernel, compile_kernel
from pyg_sage_ext.backends.cpu.intrinsics import (
    KEY_LANES,
    hash_node_kernel,
    prefetch_item,
    select_keys_below,
)
from pyg_sage_ext.backends.cpu.runtime import (
    as_array,
    get_thread_count,
    get_thread_range,
    hash_counter_kernel,
    parallel_for,
)
from pyg_sage_ext.backends.formulas import MAX_HASH


def sample_uniform(
    out: Tensor, start: Tensor, stop: Tensor, ptr: Tensor, replace: bool, seed: int, fanout: int
) -> None:
    _sample_uniform_kernel(start.numpy(), stop.numpy(), ptr.numpy(), out.numpy(), replace, seed)


def sample_by_key(
    out: Tensor, start: Tensor, stop: Tensor, ptr: Tensor, col: Tensor, seed: int
) -> None:
    degree = as_array(stop - start)
    thread_count = get_thread_count(4 * int(degree.sum()))
    # `2 * KEY_LANES` pads each buffer to whole vectors, and keeps threads a cache line apart.
    buffers = np.empty((thread_count, 2, degree.max(initial=0) + 2 * KEY_LANES), np.int64)
    arguments = start, stop, ptr, col, seed & 0xFFFFFFFF, buffers, out
    parallel_for(_sample_by_key_kernel, thread_count, *arguments)


def sample_weighted(
    start: Tensor, stop: Tensor, weight: Tensor, fanout: int, replace: bool, seed: int
) -> tuple[Tensor, Tensor]:
    capacity = len(start) * fanout if replace else int((stop - start).clamp(max=fanout).sum())
    ptr, positions = np.zeros(len(start) + 1, np.int64), np.empty(capacity, np.int64)
    ranges = start.numpy(), stop.numpy()
    _sample_weighted_kernel(*ranges, ptr, positions, replace, seed, weight.numpy(), fanout)
    return torch.from_numpy(ptr), torch.from_numpy(positions[: ptr[-1]])


def relabel_nodes(known: Tensor, found: Tensor, num_ids: int) -> tuple[Tensor, Tensor]:
    count = len(known) + len(found)
    ids, local_ids = known.new_empty(count), found.to(torch.long, copy=True)
    ids[: len(known)] = known
    # A slot for every id is faster than hashing, until clearing the slots dominates.
    is_direct = num_ids <= 16 * count
    table = np.zeros(num_ids if is_direct else 2 << count.bit_length(), np.int32)
    count = _relabel_kernel(as_array(ids), len(known), as_array(local_ids), table, is_direct)
    return ids[:count], local_ids


@compile_allocating_kernel
def _sample_uniform_kernel(
    start: NDArray, stop: NDArray, ptr: NDArray, out: NDArray, replace: bool, seed: int
) -> None:
    max_degree = 0
    for node in range(len(start)):
        max_degree = max(max_degree, stop[node] - start[node])
    is_sampled = np.zeros(0 if replace else max_degree, np.bool_)

    for node in range(len(start)):
        first, degree = start[node], stop[node] - start[node]
        slots = range(ptr[node], ptr[node + 1])
        if degree == 0:
            continue
        if replace:
            for slot in slots:
                out[slot] = first + hash_counter_kernel(seed, slot) % degree
        elif len(slots) == degree:
            for slot in slots:
                out[slot] = first + slot - ptr[node]
        else:  # Floyd's algorithm: one draw for each member of the subset.
            for slot in slots:
                top = degree - (ptr[node + 1] - slot)
                choice = hash_counter_kernel(seed, slot) % (top + 1)
                choice = top if is_sampled[choice] else choice
                is_sampled[choice] = True
                out[slot] = first + choice
            for slot in slots:
                is_sampled[out[slot] - first] = False


@compile_kernel
def _sample_by_key_kernel(
    thread: int,
    thread_count: int,
    start: NDArray,
    stop: NDArray,
    ptr: NDArray,
    col: NDArray,
    seed: int,
    buffers: NDArray,
    out: NDArray,
) -> None:
    """Select the few keys below a threshold, and rank them. A key's low 31 bits are its index."""
    keys, candidates = buffers[thread, 0], buffers[thread, 1]
    for node in range(*get_thread_range(thread, thread_count, len(start))):
        first, degree, count = start[node], stop[node] - start[node], ptr[node + 1] - ptr[node]
        prefetch_node = min(node + 4, len(start) - 1)
        for position in range(
            start[prefetch_node], min(stop[prefetch_node], start[prefetch_node] + 128) + 15, 16
        ):
            prefetch_item(col, position)
        if degree <= count:
            for rank in range(degree):
                out[ptr[node] + rank] = first + rank
            continue
        sources = col[first : first + degree]
        for i in range(degree):
            keys[i] = np.int64(hash_node_kernel(seed, sources[i])) << 31 | i
        keys[degree : degree + KEY_LANES] = MAX_HASH
        size, fraction = 0, (count + 2 * np.sqrt(count) + 1) / degree
        while size < count:
            threshold = int(fraction * MAX_HASH) if fraction < 1 else MAX_HASH
            size, fraction = select_keys_below(keys[:degree], threshold, candidates), 2 * fraction
        candidates[size : size + KEY_LANES] = MAX_HASH
        for i in range(size):
            rank = select_keys_below(candidates[:size], candidates[i], None)
            keys[rank] = candidates[i]
        for rank in range(count):
            out[ptr[node] + rank] = first + (keys[rank] & 0x7FFFFFFF)


@compile_allocating_kernel
def _sample_weighted_kernel(
    start: NDArray,
    stop: NDArray,
    ptr: NDArray,
    out: NDArray,
    replace: bool,
    seed: int,
    weight: NDArray,
    fanout: int,
) -> None:
    """Descend a binary tree of partial sums. Writes `ptr`, as zero weights shorten a sample."""
    tree = np.zeros(2 * (stop - start).max() + 2)
    slot = 0
    for node in range(len(start)):
        first, degree = start[node], stop[node] - start[node]
        tree[1] = 0
        for i in range(degree):
            tree[degree + i] = weight[first + i]
        for i in range(degree - 1, 0, -1):
            tree[i] = tree[2 * i] + tree[2 * i + 1]
        while slot - ptr[node] < fanout and tree[1] > 0:
            mass, i = hash_counter_kernel(seed, slot) / 2.0**63 * tree[1], 1
            while i < degree:
                i *= 2
                if mass >= tree[i] and tree[i + 1] > 0:
                    mass -= tree[i]
                    i += 1
            out[slot] = first + i - degree
            slot += 1
            if not replace:
                tree[i] = 0
                while i > 1:
                    i //= 2
                    tree[i] = tree[2 * i] + tree[2 * i + 1]
        ptr[node + 1] = slot


@compile_kernel
def _compute_initial_slot(table: NDArray, node: int) -> int:
    return hash_counter_kernel(0, node) & (len(table) - 1)


@compile_kernel
def find_slot(table: NDArray, ids: NDArray, node: int) -> int:
    """Return the slot of `node`, or a free one. `table` holds positions in `ids`, plus one."""
    slot = _compute_initial_slot(table, node)
    while table[slot] and ids[table[slot] - 1] != node:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@compile_kernel
def _relabel_kernel(
    ids: NDArray, count: int, local_ids: NDArray, table: NDArray, is_direct: bool
) -> int:
    """`table` holds positions in `ids`, plus one. The ids in `local_ids` become positions."""
    for position in range(count - 1, -1, -1):  # Backwards, to keep a repeated id's first index.
        table[ids[position] if is_direct else find_slot(table, ids, ids[position])] = position + 1
    for i in range(len(local_ids)):
        node, prefetch_node = local_ids[i], local_ids[min(i + 32, len(local_ids) - 1)]
        prefetch_item(
            table, prefetch_node if is_direct else _compute_initial_slot(table, prefetch_node)
        )
        slot = node if is_direct else find_slot(table, ids, node)
        # Written without a branch: whether a node is new cannot be predicted.
        entry = table[slot]
        ids[count] = node
        count += entry == 0
        entry = count if entry == 0 else entry
        table[slot] = entry
        local_ids[i] = entry - 1
    return count
