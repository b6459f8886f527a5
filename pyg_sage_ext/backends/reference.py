"""Every kernel in plain torch, for any device. The other backends are tested against it.

`ptr` and `col` are a CSR matrix: target `t` has the sources `col[ptr[t]:ptr[t + 1]]`.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.backends.formulas import (
    MIN_LSTM_GRAD,
    Seed,
    compute_lstm_grads,
    hash_counter,
    hash_node,
)
from pyg_sage_ext.backends.rows import RowSelection
from pyg_sage_ext.backends.tuning import Tuning

TUNING = Tuning()
_MAX_TILE_SIZE = 1 << 25


def allocate_tensor(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, is_exact: bool = False
) -> Tensor:
    """Return an uninitialised tensor. Unless `is_exact`, its storage may be larger than it."""
    return torch.empty(shape, dtype=dtype, device=device)


def sort_edges(
    source: Tensor,
    target: Tensor,
    size: tuple[int, int],
    dtype: torch.dtype,
    with_perm: bool,
    validate: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort edges stably by target. Return `ptr`, `col` in `dtype`, and the permutation or none.

    With `validate`, raises `IndexError` for an index beyond `size`, which is (sources, targets).
    """
    if validate and len(source):
        bounds = torch.stack([*source.long().aminmax(), *target.long().aminmax()]).tolist()
        if min(bounds) < 0 or bounds[1] >= size[0] or bounds[3] >= size[1]:
            raise IndexError
    # A GPU's radix sort takes half as many passes over 32 bits.
    target, perm = target.to(torch.int32 if size[1] < 2**31 - 1 else torch.long).sort(stable=True)
    rows = torch.arange(size[1] + 1, dtype=target.dtype, device=target.device)
    ptr = torch.searchsorted(target, rows)
    return ptr, source[perm].to(dtype), perm if with_perm else perm.new_empty(0)


def compute_asymmetry(ptr: Tensor, col: Tensor) -> int:
    """Return a checksum of the edges, in which an edge and its reverse cancel."""
    source, target = col.long(), torch.repeat_interleave(ptr.diff())
    return int((hash_counter(source, target) - hash_counter(target, source)).sum())


def multiply_rows(
    out: Tensor,
    x: RowSelection,
    right: Tensor,
    bias: Tensor | None,
    accumulate: bool,
    tile_rows: int,
) -> None:
    """Write `x @ right + bias` to `out`, or with `accumulate`, add it."""
    for tile, left in _iter_row_tiles(x, right.dtype, tile_rows):
        _multiply_into(out[tile], left, right, accumulate)
        if bias is not None:
            out[tile].add_(bias)


def accumulate_linear_grad(sums: Tensor, x: RowSelection, grad: Tensor, tile_rows: int) -> None:
    """Add `x.T @ grad` to `sums[:-1]`, and the column sums of `grad` to `sums[-1]`."""
    for tile, rows in _iter_row_tiles(x, grad.dtype, tile_rows):
        _multiply_into(sums[:-1], rows.t(), grad[tile], True)
        sums[-1] += grad[tile].sum(0)


def _iter_row_tiles(
    x: RowSelection, dtype: torch.dtype, tile_rows: int
) -> Iterator[tuple[slice, Tensor]]:
    for start in range(0, len(x.matrix if x.index is None else x.index), tile_rows):
        tile = slice(start, start + tile_rows)
        rows = x.matrix[tile] if x.index is None else x.matrix.index_select(0, x.index[tile])
        if x.scale is not None and x.offset is not None:
            is_copy = x.index is not None and rows.dtype == x.scale.dtype
            rows = torch.addcmul(x.offset, rows, x.scale, out=rows if is_copy else None)
        yield tile, rows.to(dtype)


def _multiply_into(out: Tensor, left: Tensor, right: Tensor, accumulate: bool) -> None:
    if out.dtype == left.dtype:
        out.addmm_(left, right, beta=int(accumulate))
    else:
        (out.add_ if accumulate else out.copy_)(left @ right)


def compute_inverse_degree(ptr: Tensor, extra_terms: int, dtype: torch.dtype) -> Tensor:
    """Return `1 / max(degree + extra_terms, 1)` for each target, in float32 or float64."""
    count = ptr.diff().add_(extra_terms) if extra_terms else ptr.diff().clamp_(min=1)
    return count.to(dtype).reciprocal_()


def spmm_forward(
    out: Tensor,
    x: RowSelection,
    ptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
) -> None:
    """Write `out[t] = scale[t] * sum(weight[e] * x[col[e]])`. `x` has no index."""
    matrix, weight = (
        x.matrix.detach(),
        None if weight is None else weight.to(out.dtype).contiguous(),
    )

    def sum_rows(rows: Tensor, index: Tensor) -> Tensor:
        return torch.embedding_bag(rows, index, ptr, False, 0, False, weight, True)[0]

    if matrix.dtype == out.dtype:
        sums = sum_rows(matrix, col)
    else:  # Each edge's row is converted, for as many columns at a time as fit in a tile.
        edges, width = torch.arange(len(col), device=col.device), _MAX_TILE_SIZE // (len(col) + 1)
        tiles = (tile.index_select(0, col).to(out.dtype) for tile in matrix.split(width + 1, 1))
        sums = torch.cat([sum_rows(tile, edges) for tile in tiles], 1)
    if x.scale is not None and x.offset is not None:
        total = (
            ptr.diff()
            if weight is None
            else torch.segment_reduce(weight, "sum", offsets=ptr, unsafe=True)
        )
        sums = sums.mul_(x.scale).addr_(total.to(out.dtype), x.offset.to(out.dtype))
    if scale is None:
        out.copy_(sums)
    else:
        torch.mul(sums, scale[:, None], out=out)


def prefetch_rows(matrix: Tensor, index: Tensor) -> None:
    """Start reading `matrix[index]` if it is in a mapped file, and not in memory."""


def should_scatter(work: int) -> bool:
    """Whether `spmm_backward` beats transposing the edges, for `work` = edges x channels."""
    return False


def spmm_backward(
    grad: Tensor,
    ptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    num_src: int,
) -> Tensor:
    """Return `[num_src, channels]`: each source's sum of `weight[e] * scale[t] * grad[t]`."""
    rows = grad if scale is None else grad * scale[:, None]
    rows = rows.repeat_interleave(ptr.diff(), 0, output_size=len(col))
    rows = rows if weight is None else rows * weight[:, None]
    return grad.new_zeros(num_src, grad.size(1)).index_add_(0, col, rows.to(grad.dtype))


def segment_max_forward(
    x: Tensor, ptr: Tensor, col: Tensor, relu: bool, with_argmax: bool
) -> tuple[Tensor, Tensor]:
    """Return each target's maximum `[num_dst, channels]` of `x`, and its source if asked for.

    A target without sources has the maximum 0 and the argmax -1, as has one that `relu` clips.
    """
    max_mode = 2
    out, _, _, argmax = torch.embedding_bag(
        x.detach(), col.long(), ptr, False, max_mode, False, None, True
    )
    out = out.relu_() if relu else out
    if not with_argmax:
        return out, col.new_empty(0, x.size(1))
    is_constant = out == 0 if relu else (ptr.diff() == 0)[:, None]
    return out, argmax[: len(out)].masked_fill(is_constant, -1).to(col.dtype)


def segment_max_backward(grad: Tensor, argmax: Tensor, num_src: int) -> Tensor:
    """Return `[num_src, channels]`, with each element of `grad` added to its `argmax` row."""
    padded = grad.new_zeros(num_src + 1, grad.size(1))  # Row 0 takes the argmax -1.
    return padded.scatter_add_(0, argmax.long() + 1, grad)[1:].clone()


def compute_pool_weight_grad(
    grad: Tensor, argmax: Tensor, x: Tensor, index: Tensor, degree: int
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias gradients of a linear map of `x[index]` that a maximum follows.

    `degree`, the mean number of sources of a target, is a hint for blocking.
    """
    grad_src = segment_max_backward(grad, argmax, len(index))
    return grad_src.t() @ x[index].to(grad.dtype), grad_src.sum(0)


def l2_normalize_forward(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return `x` with rows of unit length, and the inverse norms."""
    inverse_norm = x.norm(dim=1).clamp_(min=eps).reciprocal_()
    return x * inverse_norm[:, None], inverse_norm


def l2_normalize_backward(grad: Tensor, x: Tensor, inverse_norm: Tensor) -> Tensor:
    """Return the gradient of the input `x`, given `grad`, that of the output."""
    out = x * inverse_norm[:, None]
    dots = (grad * out).sum(1, keepdim=True)
    return torch.addcmul(grad, out, dots, value=-1).mul_(inverse_norm[:, None])


def relu_normalize_forward(x: Tensor, eps: float) -> Tensor:
    """Apply ReLU and L2 normalisation to the rows of `x` in place. Return the inverse norms."""
    inverse_norm = x.relu_().norm(dim=1).clamp_(min=eps).reciprocal_()
    x.mul_(inverse_norm[:, None])
    return inverse_norm


def relu_normalize_backward(grad: Tensor, out: Tensor, inverse_norm: Tensor) -> None:
    """Turn `grad`, the gradient of the output `out`, into that of the input."""
    grad.sub_((grad * out).sum(1, keepdim=True) * out).mul_(inverse_norm[:, None] * (out > 0))


def relu_layer_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    p: float,
    seed: int,
) -> Tensor:
    """Return the layer normalisation of `dropout(x.relu(), p) + residual`. `seed` sets the mask."""
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    bits = hash_node(hash_counter(seed, rows)[:, None] & 0xFFFFFFFF, columns)
    h = x.relu() * (bits >= int(p * 2**32)) / (1 - p)
    return F.layer_norm(h if residual is None else h + residual, weight.shape, weight, bias, eps)


def relu_layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    p: float,
    seed: int,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Return the gradients of `x`, `residual`, `weight` and the bias, by differentiable ops."""
    forward = functools.partial(relu_layer_norm_forward, eps=eps, p=p, seed=seed)
    inputs = x, x.new_zeros(()) if residual is None else residual, weight, torch.zeros_like(weight)
    grad_x, grad_residual, grad_weight, grad_bias = torch.func.vjp(forward, *inputs)[1](grad)
    return grad_x, None if residual is None else grad_residual, grad_weight, grad_bias


def lstm_cell_forward(
    gates: Tensor, x: Tensor, index: Tensor, previous: Tensor, cell: Tensor, hidden: Tensor
) -> None:
    """Add `x[index]` to `gates` `[n, 4 * channels]`, activate them, and write both states.

    The index -1 pads the start of a sequence: it closes the input gate, so the states stay zero.
    """
    gates.add_(x[index] * (index[:, None] >= 0))
    input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, 1)
    input_gate.masked_fill_(index[:, None] < 0, -torch.inf)
    torch.mul(input_gate.sigmoid_(), cell_gate.tanh_(), out=cell)
    cell.addcmul_(forget_gate.sigmoid_(), previous)
    torch.tanh(cell, out=hidden).mul_(output_gate.sigmoid_())


def recompute_hidden(gates: Tensor, cell: Tensor, hidden: Tensor) -> None:
    """Write `hidden` from the activated `gates` and `cell`."""
    torch.tanh(cell, out=hidden).mul_(gates.chunk(4, 1)[3])


def lstm_cell_backward(
    gates: Tensor, previous: Tensor, cell: Tensor, d_hidden: Tensor, d_cell: Tensor
) -> None:
    """Overwrite `gates` with their gradients, and `d_cell` with that of the `previous` cell."""
    grads = compute_lstm_grads(gates.chunk(4, 1), previous, cell.tanh(), d_hidden, d_cell)
    *d_gates, d_previous = grads
    gates.copy_(torch.cat(d_gates, 1))
    d_cell.copy_(d_previous.hardshrink(MIN_LSTM_GRAD))


def fill_random_bits(out: Tensor, seed: Seed, first_counter: int) -> None:
    """Write `hash_counter` of the counters from `first_counter` on."""
    out.copy_(hash_counter(seed, torch.arange(len(out), device=out.device) + first_counter))


def sample_uniform(
    out: Tensor, start: Tensor, stop: Tensor, ptr: Tensor, replace: bool, seed: Seed, fanout: int
) -> None:
    """Fill each `out[ptr[i]:ptr[i + 1]]`, at most `fanout` long, uniformly from a range.

    That range is `[start[i], stop[i])`. If it is empty, nothing is written.
    """
    degree = stop - start
    counts = ptr.diff() * (degree > 0)
    rank = torch.arange(fanout if fanout <= 64 else int(counts.max()), device=ptr.device)
    slots, is_used = ptr[:-1, None] + rank, rank < counts[:, None]
    if replace:
        choice = hash_counter(seed, slots) % degree.clamp(min=1)[:, None]
    else:
        surplus = (degree - counts)[:, None]
        choice = _resolve_collisions(hash_counter(seed, slots) % (surplus + rank + 1), surplus)
    used = is_used.nonzero(as_tuple=True)
    out[slots[used]] = (start[:, None] + choice)[used]


def _resolve_collisions(choice: Tensor, surplus: Tensor) -> Tensor:
    """Floyd's algorithm, for all steps at once.

    Step `rank` has drawn from `[0, surplus + rank]`, and takes that upper bound instead if the draw
    is in the sample already.
    """
    rank = torch.arange(choice.size(1), device=choice.device)
    ordered, order = choice.sort(stable=True)
    is_repeat = torch.zeros_like(choice, dtype=torch.bool)
    is_repeat.scatter_(1, order[:, 1:], ordered[:, 1:] == ordered[:, :-1])
    # A draw collides if it repeats one, or is the bound of an earlier step that collided. Pointer
    # jumping resolves those chains.
    link = torch.where(is_repeat | (choice < surplus), rank, choice - surplus)
    for _ in range((len(rank) - 1).bit_length()):
        link = link.gather(1, link)
    return torch.where(is_repeat.gather(1, link) | (surplus == 0), surplus + rank, choice)


def sample_by_key(
    out: Tensor, start: Tensor, stop: Tensor, ptr: Tensor, col: Tensor, seed: Seed
) -> None:
    """As `sample_uniform`, write the positions whose sources have the smallest keys.

    The keys are random, but all ranges share them, so that their samples overlap.
    """
    degree, counts = stop - start, ptr.diff()
    node = torch.repeat_interleave(degree)
    rank = torch.arange(len(node), device=node.device) - (degree.cumsum(0) - degree)[node]
    positions, is_used = start[node] + rank, rank < counts[node]
    keys = hash_node(seed & 0xFFFFFFFF, col[positions].long()) * (degree > counts)[node]
    out[(ptr[node] + rank)[is_used]] = positions[(node << 32 | keys).argsort(stable=True)][is_used]


def sample_cumulative(cumulative: Tensor, count: int, seed: Seed) -> Tensor:
    """Return `count` independent indices, given the float64 `cumulative` sum of their weights."""
    bits = hash_counter(seed, torch.arange(count, device=cumulative.device))
    return torch.searchsorted(
        cumulative, (bits >> 11).double() / 2**52 * cumulative[-1], right=True
    )


def sample_weighted(
    start: Tensor, stop: Tensor, weight: Tensor, fanout: int, replace: bool, seed: int
) -> tuple[Tensor, Tensor]:
    """Return (ptr, positions): up to `fanout` from each range, sampled by float64 `weight`."""
    degree = stop - start
    node = torch.repeat_interleave(degree)
    offset = torch.arange(len(node), device=node.device) - (degree.cumsum(0) - degree)[node]
    # Ordered as the leaves of a binary heap, so that a sum tree gives the same sample.
    rotation = 2 ** degree.clamp(min=1).double().log2().ceil().long() - degree
    candidates = start[node] + (offset + rotation[node]) % degree[node]
    mass = weight[candidates]
    counts = torch.zeros_like(degree).index_add_(0, node, (mass > 0).long())
    counts = (counts > 0) * fanout if replace else counts.clamp(max=fanout)
    ptr = F.pad(counts.cumsum(0), (1, 0))
    positions = start.new_empty(int(ptr[-1]))
    for step in range(int(counts.max())):
        total = mass.new_zeros(len(degree)).index_add_(0, node, mass)
        cumulative = (mass / total[node]).nan_to_num(0).cumsum(0)
        is_active = counts > step
        slots, base = ptr[:-1][is_active] + step, ((total > 0).cumsum(0) - 1)[is_active]
        uniform = (hash_counter(seed, slots).double() / 2.0**63).clamp(1e-8, 1 - 1e-8)
        chosen = torch.searchsorted(cumulative, base + uniform, right=True)
        positions[slots] = candidates[chosen]
        mass = mass if replace else mass.index_fill(0, chosen, 0)
    return ptr, positions


def sample_walk_step(
    start: Tensor, stop: Tensor, col: Tensor, index: Tensor, seed: Seed, step: int
) -> Tensor:
    """For each `i` in `index`, return a uniform one of `col[start[i]:stop[i]]`, or else `i`."""
    first, degree = start[index], stop[index] - start[index]
    bits = hash_counter(seed, torch.arange(len(index), device=index.device) + step * len(index))
    position = (first + bits % degree.clamp(min=1)).clamp_(max=len(col) - 1)
    return torch.where(degree > 0, col[position], index)


def select_most_frequent(values: Tensor, excluded: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each row's `count` most frequent `values` but its `excluded`, and their counts.

    A tie goes to the one that occurs first. Unused ranks have the value and the count 0.
    """
    ordered, first = values.sort(stable=True)
    start = torch.searchsorted(ordered, ordered)
    counts = torch.searchsorted(ordered, ordered, right=True) - start
    is_first = start == torch.arange(values.size(1), device=values.device)
    counts *= is_first & (ordered != excluded[:, None])
    best = (counts * values.size(1) - first).topk(count).indices
    counts = counts.gather(1, best)
    return ordered.gather(1, best) * (counts > 0), counts


def merge_top_k(scores: Tensor, indices: Tensor, products: Tensor, start: int) -> None:
    """Merge `products`, the columns from `start` on, into descending `scores` and `indices`."""
    best, columns = products.topk(min(scores.size(1), products.size(1)), sorted=False)
    scores[:], order = torch.cat([scores, best], 1).topk(scores.size(1))
    indices[:] = torch.cat([indices, columns + start], 1).gather(1, order)


def find_first_occurrences(ids: Tensor, num_ids: int) -> Tensor:
    """Return the index at which each of `ids`, which are below `num_ids`, first occurs.

    The work is proportional to `ids`, not to `num_ids`.
    """
    if num_ids > 256 * len(ids):
        ordered, order = ids.sort(stable=True)
        return order[torch.searchsorted(ordered, ids)]
    position = torch.arange(len(ids), device=ids.device)
    return ids.new_full((num_ids,), len(ids)).scatter_reduce_(0, ids, position, "amin")[ids]


def relabel_nodes(known: Tensor, found: Tensor, num_ids: int) -> tuple[Tensor, Tensor]:
    """Append the new ids in `found` to `known`. Return all, and each found one's first index."""
    ids, count = torch.cat([known, found.long()]), len(known)
    first, position = (
        find_first_occurrences(ids, num_ids),
        torch.arange(len(ids), device=ids.device),
    )
    is_kept = (first == position) | (position < count)
    return ids[is_kept], (is_kept.cumsum(0) - 1)[first[count:]]
