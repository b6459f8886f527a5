"""Linear maps of dense, sparse and lazily gathered features."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.dispatch import (
    get_accumulation_dtype,
    get_compute_dtype,
    is_traced,
    support_batched_grads,
)
from pyg_sage_ext.ops.features import Features, FeatureView, is_sparse, to_dense, to_selection
from pyg_sage_ext.ops.memory import allocate_like
from pyg_sage_ext.ops.spmm import sum_neighbors


@dataclass(frozen=True)
class DeferredLinear:
    """`x @ weight.T + bias`, then optionally ReLU, not yet computed.

    An aggregation that receives one can reorder the work, or differentiate it sparsely.
    """

    x: Features
    weight: Tensor
    bias: Tensor | None = None
    relu: bool = False


Messages = Features | DeferredLinear


def materialize_messages(messages: Messages) -> Tensor:
    """Return `messages` as a dense `[num_src, channels]` tensor."""
    if not isinstance(messages, DeferredLinear):
        return to_dense(messages)
    out = apply_linear(messages.x, messages.weight, messages.bias)
    return out.relu_() if messages.relu else out


def apply_linear(
    x: Features, weight: Tensor, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    """Return `x @ weight.T + bias + addend`. `addend` may be overwritten."""
    if isinstance(x, FeatureView) and is_sparse(x):
        out = _apply_sparse_linear(x, weight, bias)
    elif is_traced(weight) or not _should_tile(x, weight):
        out = F.linear(to_dense(x), weight, bias)
    else:
        dtype = get_compute_dtype(weight)
        x = x if isinstance(x, FeatureView) else x.to(dtype)
        addend = None if addend is None else addend.to(dtype)
        return _TiledLinear.apply(addend, x, weight.to(dtype), bias)
    return out if addend is None else out.add_(addend)


def _should_tile(x: Features, weight: Tensor) -> bool:
    return x.shape[0] * weight.numel() >= get_backend(weight).TUNING.min_tiled_linear_work


def _apply_sparse_linear(x: FeatureView, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Sum the columns of `weight` by each row's entries. The view's scaling moves to `weight`."""
    entries, dtype = x.gather_rows(), get_compute_dtype(weight)
    assert isinstance(entries, CSR)
    if x.scale is not None and x.offset is not None:
        weight, bias = weight * x.scale, F.linear(x.offset, weight, bias)
    out = sum_neighbors(weight.t(), entries)
    return (out if bias is None else out.add_(bias)).to(dtype)


def multiply_tiles(
    out: Tensor, x: Features, right: Tensor, bias: Tensor | None = None, accumulate: bool = False
) -> None:
    """Write or add `x @ right + bias` to `out`, gathering one tile of `x` at a time."""
    backend = get_backend(out)
    backend.multiply_rows(out, to_selection(x), right, bias, accumulate, backend.TUNING.tile_rows)


class LinearGradAccumulator:
    """The weight and bias gradients of a linear map, summed over inputs in at least float32."""

    def __init__(self, weight: Tensor) -> None:
        dtype = get_accumulation_dtype(weight.dtype)
        self.sums = allocate_like(weight, weight.size(1) + 1, weight.size(0), dtype=dtype).zero_()

    def add_batch(self, x: Features, grad: Tensor) -> None:
        backend = get_backend(grad)
        backend.accumulate_linear_grad(self.sums, to_selection(x), grad, backend.TUNING.tile_rows)

    def get_grads(self) -> tuple[Tensor, Tensor]:
        grad_weight = self.sums[:-1].t().clone(memory_format=torch.contiguous_format)
        return grad_weight, self.sums[-1].clone()


def _iter_contiguous_tiles(x: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield `x` whole if it is contiguous, and else copies of its tiles, in one buffer."""
    if x.is_contiguous():
        yield slice(None), x
        return
    step = 8 * get_backend(x).TUNING.tile_rows
    buffer = allocate_like(x, min(step, len(x)), x.size(1))
    for start in range(0, len(x), step):
        rows = x[start : start + step]
        yield slice(start, start + step), buffer[: len(rows)].copy_(rows)


class _TiledLinear(torch.autograd.Function):
    """Gathers a `FeatureView` into cache tile by tile, once forward and once backward."""

    @staticmethod
    def forward(
        ctx: Any, addend: Tensor | None, x: Features, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.view = x if isinstance(x, FeatureView) else None
        # Saving a view's values lets autograd detect an in-place change of them.
        ctx.save_for_backward(x if isinstance(x, Tensor) else x.values, weight)
        out = allocate_like(weight, x.shape[0], len(weight)) if addend is None else addend
        if addend is not None:
            ctx.mark_dirty(addend)
        multiply_tiles(out, x, weight.t(), bias, accumulate=addend is not None)
        return out

    @staticmethod
    @support_batched_grads
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        x = x if ctx.view is None else ctx.view
        if torch.is_grad_enabled():  # A second derivative will follow.
            grads = grad, grad @ weight, grad.t() @ to_dense(x).to(grad.dtype), grad.sum(0)
        else:
            grad_x = allocate_like(grad, x.shape[0] * needs_grad[1], x.shape[1])
            accumulator = LinearGradAccumulator(weight)
            # A sum's gradient is a broadcast, which is made contiguous one tile at a time.
            for tile, grad_tile in _iter_contiguous_tiles(grad):
                if needs_grad[1]:
                    multiply_tiles(grad_x[tile], grad_tile, weight)
                if any(needs_grad[2:]):
                    accumulator.add_batch(x[tile], grad_tile)
            grads = grad, grad_x, *accumulator.get_grads()
        return tuple(grads[i] if is_needed else None for i, is_needed in enumerate(needs_grad))
