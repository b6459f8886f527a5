"""An LSTM over each target's sources, without padding.

Targets are sorted by descending degree, so step `t` works on a prefix: those with more than `t`
sources. Time and memory are then proportional to the number of edges.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.formulas import hash_counter
from pyg_sage_ext.ops.csr import CSR, build_ptr, coo_to_csr
from pyg_sage_ext.ops.dispatch import (
    get_accumulation_dtype,
    get_compute_dtype,
    is_traced,
    register_custom_op,
    reject_second_derivative,
    support_batched_grads,
)
from pyg_sage_ext.ops.linear import (
    LinearGradAccumulator,
    Messages,
    materialize_messages,
    multiply_tiles,
)
from pyg_sage_ext.ops.memory import allocate_like

# The activated gates and the cell states of all steps, or nothing.
_Activations = list[Tensor]


class PackedSequences(NamedTuple):
    """Targets by descending degree, and their sources by step. A step reads the first targets."""

    targets: Tensor
    sources: Tensor
    step_sizes: list[int]


@register_custom_op(lambda col, *_: col.new_empty(col.shape, dtype=torch.long))
def _permute_edges(
    col: Tensor, ptr: Tensor, seed: Tensor | None, src_keys: Tensor | None, dst_keys: Tensor | None
) -> Tensor:
    count, targets = col.size(0), CSR(ptr, col, 0).get_targets()
    if seed is not None:
        ranks = hash_counter(seed, torch.arange(count, device=col.device))
    else:
        target = targets if dst_keys is None else dst_keys[targets].long()
        source = col if src_keys is None else src_keys[col]
        ranks = hash_counter(hash_counter(0, target), source.long())
    order = ranks.argsort(stable=True)
    return coo_to_csr(order, targets[order], count, ptr.size(0) - 1, False, False)[1].long()


def shuffle_neighbors(csr: CSR, random: bool, keys: tuple[Tensor | None, Tensor | None]) -> CSR:
    """Reorder each target's edges: at `random`, or by a hash of the (source, target) `keys`."""
    seed = torch.randint(2**62, (), device=csr.col.device) if random else None
    return csr.take_edges(csr.ptr, _permute_edges(csr.col, csr.ptr, seed, *keys))


def pack_sequences(
    ptr: Tensor,
    col: Tensor,
    max_length: int,
    max_edges: int,
    max_targets: int,
    bounds: Sequence[int] = (),
) -> Iterator[PackedSequences]:
    """Yield the targets that have sources in groups, each with its last `max_length` sources.

    With a CSR's degree `bounds`, those are the steps' sizes, and shorter sequences start with -1.
    """
    if len(col) == 0:
        return
    max_length = min(max_length, len(bounds) or max_length)
    degree, order = ptr.diff().clamp(max=max_length).sort(descending=True, stable=True)
    if bounds:
        host_lengths = (torch.tensor(bounds[:max_length]) > torch.arange(len(degree))[:, None]).sum(
            1
        )
    else:
        host_lengths = degree.cpu()  # The one read of the device: the steps' sizes shape the loop.
    offsets, start, count = host_lengths.cumsum(0), 0, int(host_lengths.count_nonzero())
    while start < count:
        limit = int(torch.searchsorted(offsets, offsets[start] + max_edges, right=True))
        stop = min(limit, start + max_targets, count)
        targets, ranks = order[start:stop], torch.arange(stop - start, device=ptr.device)
        sizes = torch.bincount(host_lengths[start:stop] - 1).flip(0).cumsum(0).flip(0).tolist()
        # A CUDA graph cannot copy from the host.
        batch_sizes = (
            torch.stack([ptr.new_full((), n) for n in sizes]) if bounds else ptr.new_tensor(sizes)
        )
        step = torch.repeat_interleave(batch_sizes, output_size=sum(sizes))
        rank = torch.arange(len(step), device=ptr.device) - build_ptr(batch_sizes)[step]
        remaining = torch.searchsorted(-batch_sizes, -ranks)[rank] - step
        sources = col[(ptr[targets + 1][rank] - remaining).clamp_(min=0)].long()
        sources = sources.where(remaining <= degree[start:stop][rank], -1) if bounds else sources
        yield PackedSequences(targets, sources, sizes)
        start = stop


def _pack_for_backend(
    x: Tensor, ptr: Tensor, col: Tensor, max_length: int, bounds: Sequence[int], for_training: bool
) -> Iterator[PackedSequences]:
    tuning = get_backend(x).TUNING
    max_edges = tuning.lstm_group_size // x.size(1) if for_training else col.size(0)
    return pack_sequences(ptr, col, max_length, max_edges, tuning.tile_rows, bounds)


def _run_forward_steps(
    x: Tensor, weight: Tensor, group: PackedSequences, saved: _Activations | None
) -> Tensor:
    """Return the last hidden states of `group`, and append its activations to `saved`."""
    channels, backend, sizes = x.size(1) // 4, get_backend(x), group.step_sizes
    hidden = allocate_like(x, sizes[0], channels, dtype=get_accumulation_dtype(x.dtype))
    # Unless they are saved, each step overwrites the gates and the cells of the step before last.
    row_count = 2 * sizes[0] if saved is None else len(group.sources)
    buffers = [
        allocate_like(x, row_count, 4 * channels),
        allocate_like(hidden, row_count, channels),
    ]
    starts = itertools.cycle([0, sizes[0]]) if saved is None else itertools.accumulate([0, *sizes])
    previous = torch.zeros_like(hidden)
    for step, (index, start) in enumerate(zip(group.sources.split(sizes), starts, strict=False)):
        count = len(index)
        gates, cell = (buffer[start : start + count] for buffer in buffers)
        if step:
            multiply_tiles(gates, hidden[:count], weight.t())
        else:
            gates.zero_()
        backend.lstm_cell_forward(gates, x, index, previous[:count], cell, hidden[:count])
        previous = cell
    if saved is not None:
        saved += buffers
    return hidden


def _run_backward_steps(
    saved: _Activations,
    weight: Tensor,
    group: PackedSequences,
    grad_hidden: Tensor,
    grad_x: Tensor,
    grad_weight: LinearGradAccumulator,
) -> None:
    """Add one group's gradients to `grad_x` and `grad_weight`. This consumes `saved`."""
    backend, (all_gates, all_cells) = get_backend(grad_x), saved
    saved.clear()
    gates, cells = all_gates.split(group.step_sizes), all_cells.split(group.step_sizes)
    grad_cell, hidden = allocate_like(all_cells, 2, *grad_hidden.shape).zero_()
    for step, count in reversed(list(enumerate(group.step_sizes))):
        previous = cells[step - 1][:count] if step else hidden.zero_()
        states = previous, cells[step], grad_hidden[:count], grad_cell[:count]
        backend.lstm_cell_backward(gates[step], *states)
        if step:
            backend.recompute_hidden(gates[step - 1][:count], previous, hidden[:count])
            grad_weight.add_batch(hidden[:count], gates[step])
            multiply_tiles(grad_hidden[:count], gates[step], weight)
    # The gradients of padding are zero.
    grad_x.index_add_(0, group.sources.clamp(min=0), all_gates.to(grad_x.dtype))


def _compute_states(
    x: Tensor,
    weight: Tensor,
    ptr: Tensor,
    col: Tensor,
    max_length: int,
    bounds: Sequence[int],
    saved: list[tuple[PackedSequences, _Activations]] | None,
) -> Tensor:
    out = allocate_like(x, ptr.size(0) - 1, weight.size(1)).zero_()
    for group in _pack_for_backend(x, ptr, col, max_length, bounds, saved is not None):
        if saved is not None:
            saved.append((group, []))
        states = _run_forward_steps(x, weight, group, saved[-1][1] if saved else None)
        out[group.targets] = states.to(x.dtype)
    return out


def _compute_grads(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    ptr: Tensor,
    col: Tensor,
    max_length: int,
    bounds: Sequence[int],
    saved: list[tuple[PackedSequences, _Activations]],
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `weight`. Activations that `saved` lacks are recomputed."""
    grad_x = allocate_like(x, *x.shape, dtype=get_accumulation_dtype(x.dtype)).zero_()
    grad_weight = LinearGradAccumulator(weight)
    groups: Iterable[Any] = list(saved) or (
        (g, []) for g in _pack_for_backend(x, ptr, col, max_length, bounds, True)
    )
    saved.clear()
    for group, activations in groups:
        if not activations:
            _run_forward_steps(x, weight, group, activations)
        _run_backward_steps(activations, weight, group, grad[group.targets], grad_x, grad_weight)
    return grad_x.to(x.dtype), grad_weight.get_grads()[0].to(x.dtype)


@register_custom_op(lambda grad, x, weight, *_: (x.new_empty(x.shape), torch.empty_like(weight)))
def _recompute_lstm_grads(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    ptr: Tensor,
    col: Tensor,
    max_length: int,
    bounds: Sequence[int],
) -> tuple[Tensor, Tensor]:
    return _compute_grads(grad, x, weight, ptr, col, max_length, bounds, [])


def _setup_lstm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.max_length, ctx.bounds = inputs
    ctx.save_for_backward(*tensors)


def _lstm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    reject_second_derivative()
    return *_recompute_lstm_grads(grad, *ctx.saved_tensors, ctx.max_length, ctx.bounds), *[None] * 4


@register_custom_op(
    lambda x, weight, ptr, *_: x.new_empty(ptr.size(0) - 1, weight.size(1)),
    _setup_lstm,
    _lstm_backward,
)
def _apply_lstm(
    x: Tensor, weight: Tensor, ptr: Tensor, col: Tensor, max_length: int, bounds: Sequence[int]
) -> Tensor:
    return _compute_states(x, weight, ptr, col, max_length, bounds, None)


class _SavingLSTM(torch.autograd.Function):
    """`_apply_lstm` that saves its activations instead of `x`. A second backward recomputes."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, csr: CSR, max_length: int, messages: list[Messages]
    ) -> Tensor:
        ctx.activations, ctx.max_length, ctx.messages = [], max_length, messages[0]
        ctx.save_for_backward(x.new_empty(()).expand_as(x), weight, csr.ptr, csr.col)
        ctx.bounds = csr.degree_bounds
        return _compute_states(x, weight, csr.ptr, csr.col, max_length, ctx.bounds, ctx.activations)

    @staticmethod
    @support_batched_grads
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        reject_second_derivative()
        x, weight, ptr, col = ctx.saved_tensors
        x = x if ctx.activations else materialize_messages(ctx.messages).to(x.dtype)
        grads = _compute_grads(
            grad, x, weight, ptr, col, ctx.max_length, ctx.bounds, ctx.activations
        )
        return *grads, None, None, None


def run_neighbor_lstm(messages: Messages, weight: Tensor, csr: CSR, max_length: int) -> Tensor:
    """Return the last hidden state over each target's last `max_length` sources, or zero for none.

    `messages` `[num_src, 4 * channels]` are the input terms of the gates, biases included, in
    `torch.nn.LSTM`'s order. `weight` is the recurrent matrix.
    """
    x = materialize_messages(messages).to(get_compute_dtype(weight))
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    saved_size = 5 * weight.size(1) * csr.col.size(0)
    if needs_grad and not is_traced(x) and saved_size <= get_backend(x).TUNING.max_lstm_saved_size:
        # In a list, a tensor is not an input of the autograd function.
        return _SavingLSTM.apply(x, weight.to(x.dtype), csr, max_length, [messages])
    return _apply_lstm(x, weight.to(x.dtype), csr.ptr, csr.col, max_length, csr.degree_bounds)
