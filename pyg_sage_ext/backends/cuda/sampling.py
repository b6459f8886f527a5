"""Neighbours, walks and negatives. A seed gives the sample that it gives on the CPU."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sage_ext.backends import reference
from pyg_sage_ext.backends.cuda import runtime
from pyg_sage_ext.backends.cuda.runtime import (
    find_upper_bound,
    hash_counter_kernel,
    hash_node_kernel,
)
from pyg_sage_ext.backends.formulas import Seed
from pyg_sage_ext.backends.tuning import MAX_FANOUT

_NO_KEY = tl.constexpr(1 << 62)
_BLOCK = 256
_BLOCK_NODES = 16
_BLOCK_KEYS = 512
# A weighted draw scans a node's edges in one program. Beyond this many, `reference` serves, whose
# work is parallel over the edges.
_MAX_WEIGHTED_DEGREE = 1 << 13


def fill_random_bits(out: Tensor, seed: Seed, first_counter: int) -> None:
    arguments = out, len(out), first_counter, _as_tensor(seed, out)
    runtime.launch_kernel(
        _random_bits_kernel, (triton.cdiv(len(out), _BLOCK),), *arguments, BLOCK=_BLOCK
    )


def sample_uniform(
    out: Tensor, start: Tensor, stop: Tensor, ptr: Tensor, replace: bool, seed: Seed, fanout: int
) -> None:
    if fanout > MAX_FANOUT:
        return reference.sample_uniform(out, start, stop, ptr, replace, seed, fanout)
    ranges, grid = (start.contiguous(), stop.contiguous()), (triton.cdiv(len(start), _BLOCK_NODES),)
    arguments = out, *ranges, ptr, len(start), fanout, _as_tensor(seed, out)
    constants = {
        "REPLACE": replace,
        "SLOTS": triton.next_power_of_2(max(fanout, 2)),
        "BLOCK": _BLOCK_NODES,
    }
    runtime.launch_kernel(_sample_uniform_kernel, grid, *arguments, **constants)


def sample_by_key(
    out: Tensor, start: Tensor, stop: Tensor, ptr: Tensor, col: Tensor, seed: Seed
) -> None:
    arguments = out, start.contiguous(), stop.contiguous(), ptr, col, _as_tensor(seed, out)
    runtime.launch_kernel(
        _sample_by_key_kernel, (len(start),), *arguments, BLOCK=_BLOCK_KEYS, num_warps=2
    )


def sample_weighted(
    start: Tensor, stop: Tensor, weight: Tensor, fanout: int, replace: bool, seed: int
) -> tuple[Tensor, Tensor]:
    if fanout > MAX_FANOUT or (stop - start).max() > _MAX_WEIGHTED_DEGREE:
        return reference.sample_weighted(start, stop, weight, fanout, replace, seed)
    ptr, ranges = start.new_zeros(len(start) + 1), (start.contiguous(), stop.contiguous(), weight)
    runtime.launch_kernel(
        _count_weighted_kernel, (len(start),), ptr, *ranges, fanout, REPLACE=replace, BLOCK=_BLOCK
    )
    out = ptr.new_empty(int(ptr.cumsum_(0)[-1]))
    constants = {
        "REPLACE": replace,
        "SLOTS": triton.next_power_of_2(max(fanout, 2)),
        "BLOCK": _BLOCK // 4,
    }
    runtime.launch_kernel(
        _sample_weighted_kernel,
        (len(start),),
        out,
        ptr,
        *ranges,
        _as_tensor(seed, out),
        **constants,
    )
    return ptr, out


def sample_walk_step(
    start: Tensor, stop: Tensor, col: Tensor, index: Tensor, seed: Seed, step: int
) -> Tensor:
    out, count = index.new_empty(len(index)), len(index)
    arguments = (
        out,
        start.contiguous(),
        stop.contiguous(),
        col,
        index.contiguous(),
        count,
        step * count,
        _as_tensor(seed, out),
    )
    runtime.launch_kernel(
        _walk_step_kernel, (triton.cdiv(count, _BLOCK),), *arguments, BLOCK=_BLOCK
    )
    return out


def sample_cumulative(cumulative: Tensor, count: int, seed: Seed) -> Tensor:
    out = cumulative.new_empty(count, dtype=torch.long)
    arguments = out, cumulative.contiguous(), len(cumulative), count, _as_tensor(seed, out)
    runtime.launch_kernel(
        _sample_cumulative_kernel, (triton.cdiv(count, _BLOCK),), *arguments, BLOCK=_BLOCK
    )
    return out


def _as_tensor(seed: Seed, like: Tensor) -> Tensor:
    return seed if isinstance(seed, Tensor) else like.new_full((), seed, dtype=torch.long)


@triton.jit
def _random_bits_kernel(
    out: tl.tensor, count: tl.tensor, first_counter: tl.tensor, seed: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, hash_counter_kernel(tl.load(seed), first_counter + index), index < count)


@triton.jit
def _draw_uniform(seed: tl.tensor, counter: tl.tensor) -> Any:
    """Return a float64 in [0, 1)."""
    return (hash_counter_kernel(tl.load(seed), counter) >> 11).to(tl.float64) / 0x10000000000000


@triton.jit
def _sample_uniform_kernel(
    out: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    ptr: tl.tensor,
    num_nodes: tl.tensor,
    fanout: tl.tensor,
    seed: tl.tensor,
    REPLACE: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    nodes = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), num_nodes - 1)[:, None]
    first, offset, ranks = (
        tl.load(start + nodes),
        tl.load(ptr + nodes),
        tl.arange(0, SLOTS)[None, :],
    )
    degree, count = tl.load(stop + nodes) - first, tl.load(ptr + nodes + 1) - offset
    bits = hash_counter_kernel(tl.load(seed), offset + ranks)
    if REPLACE:
        choices = bits % tl.maximum(degree, 1)
    else:  # Floyd's algorithm: a draw that is in the sample already gives way to `top`.
        top = degree - count + ranks
        choices, rank = tl.where(degree > count, bits % (top + 1), top), 1
        while rank < fanout:
            draw = tl.sum(tl.where(ranks == rank, choices, 0), 1)[:, None]
            is_repeat = tl.max(((choices == draw) & (ranks < rank)).to(tl.int32), 1)[:, None] > 0
            choices = tl.where(is_repeat & (ranks == rank), top, choices)
            rank += 1
    tl.store(out + offset + ranks, first + choices, (ranks < count) & (degree > 0))


@triton.jit
def _load_keys(col: tl.tensor, ranks: tl.tensor, degree: tl.tensor, seed: tl.tensor) -> Any:
    """Return each source's 32-bit key, followed by its 30-bit rank, which breaks ties."""
    sources = tl.load(col + ranks, ranks < degree, 0).to(tl.int64)
    return tl.where(ranks < degree, (hash_node_kernel(seed, sources) << 30) | ranks, _NO_KEY)


@triton.jit
def _sample_by_key_kernel(
    out: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    ptr: tl.tensor,
    col: tl.tensor,
    seed: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each pass finds the next smallest key. The keys of the first block stay in registers."""
    node, ranks = tl.program_id(0), tl.arange(0, BLOCK)
    first, slot, end = tl.load(start + node), tl.load(ptr + node), tl.load(ptr + node + 1)
    degree, key_seed = tl.load(stop + node) - first, tl.load(seed) & 0xFFFFFFFF
    if degree <= end - slot:
        tl.store(out + slot + ranks, first + ranks, ranks < degree)
    else:
        cached, previous = _load_keys(col + first, ranks, degree, key_seed), degree * 0 - 1
        while slot < end:
            smallest, done = tl.where(cached > previous, cached, _NO_KEY), degree * 0 + BLOCK
            while done < degree:
                keys = _load_keys(col + first, done + ranks, degree, key_seed)
                smallest = tl.minimum(smallest, tl.where(keys > previous, keys, _NO_KEY))
                done += BLOCK
            previous = tl.min(smallest, 0)
            tl.store(out + slot, first + (previous & 0x3FFFFFFF))
            slot += 1


@triton.jit
def _count_weighted_kernel(
    ptr: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    weight: tl.tensor,
    fanout: tl.tensor,
    REPLACE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    node = tl.program_id(0)
    first, last, count = tl.load(start + node), tl.load(stop + node), 0
    while first < last:
        edges = first + tl.arange(0, BLOCK)
        count += tl.sum((tl.load(weight + edges, edges < last, 0.0) > 0).to(tl.int32), 0)
        first += BLOCK
    tl.store(ptr + node + 1, tl.minimum(count * fanout if REPLACE else count, fanout))


@triton.jit
def _scan_weights(
    weight: tl.tensor,
    first: tl.tensor,
    degree: tl.tensor,
    rotation: tl.tensor,
    excluded: tl.tensor,
    mass: tl.tensor,
    BLOCK: tl.constexpr,
) -> Any:
    """Return the total weight outside `excluded`, and the edge in which the sum passes `mass`."""
    total, done, choice = tl.zeros((), tl.float64), degree * 0, degree * 0
    while done < degree:
        ranks = done + tl.arange(0, BLOCK)
        edges = first + (ranks + rotation) % degree
        is_free = tl.max((edges[:, None] == excluded[None, :]).to(tl.int32), 1) == 0
        values = tl.load(weight + edges, (ranks < degree) & is_free, 0.0)
        is_reached = (total + (tl.cumsum(values, 0) - values) <= mass) & (values > 0)
        choice = tl.maximum(choice, tl.max(tl.where(is_reached, ranks, 0), 0))
        total, done = total + tl.sum(values, 0), done + BLOCK
    return total, first + (choice + rotation) % degree


@triton.jit
def _sample_weighted_kernel(
    out: tl.tensor,
    ptr: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    weight: tl.tensor,
    seed: tl.tensor,
    REPLACE: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    node = tl.program_id(0)
    first, offset, end = tl.load(start + node), tl.load(ptr + node), tl.load(ptr + node + 1)
    degree, leaves = tl.load(stop + node) - first, tl.full((), 1, tl.int64)
    while leaves < degree:  # `reference` explains the order of the edges.
        leaves *= 2
    slot, excluded = offset, tl.full((SLOTS,), -1, tl.int64)
    while slot < end:
        total = _scan_weights(weight, first, degree, leaves - degree, excluded, 0.0, BLOCK)[0]
        mass = total * _draw_uniform(seed, slot)
        edge = _scan_weights(weight, first, degree, leaves - degree, excluded, mass, BLOCK)[1]
        tl.store(out + slot, edge)
        if not REPLACE:
            excluded = tl.where(tl.arange(0, SLOTS) == slot - offset, edge, excluded)
        slot += 1


@triton.jit
def _walk_step_kernel(
    out: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    col: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    first_counter: tl.tensor,
    seed: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    walks = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    nodes = tl.load(index + walks, walks < count, 0)
    first = tl.load(start + nodes)
    degree = tl.load(stop + nodes) - first
    position = first + hash_counter_kernel(tl.load(seed), first_counter + walks) % tl.maximum(
        degree, 1
    )
    neighbors = tl.load(col + position, degree > 0, 0).to(tl.int64)
    tl.store(out + walks, tl.where(degree > 0, neighbors, nodes), walks < count)


@triton.jit
def _sample_cumulative_kernel(
    out: tl.tensor,
    cumulative: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    seed: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    draws = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mass = _draw_uniform(seed, draws) * tl.load(cumulative + size - 1)
    tl.store(out + draws, find_upper_bound(cumulative, size, mass), draws < count)
