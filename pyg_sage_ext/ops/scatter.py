"""Reductions of one message for each edge, for PyG's message path."""

from typing import Any, Literal

import torch
import torch_geometric.typing
from torch import Tensor
from torch_geometric.utils import segment

from pyg_sage_ext.ops.csr import coo_to_csr
from pyg_sage_ext.ops.dispatch import get_accumulation_dtype, is_eager


def reduce_messages(
    messages: Tensor, index: Tensor, size: int, reduce: Literal["sum", "max"]
) -> Tensor:
    """Reduce `[num_edges, *]` to `[size, *]` by `index`, in at least float32. 0 if empty."""
    messages, index = messages.to(get_accumulation_dtype(messages.dtype)), index.long()
    if torch_geometric.typing.WITH_TORCH_SCATTER and is_eager(messages):
        return _SegmentReduce.apply(messages, index, size, reduce)
    expanded_index = expand_trailing_dims(index, messages).expand_as(messages)
    shape = (size, *messages.shape[1:])
    if reduce == "sum":
        return messages.new_zeros(shape).scatter_add(0, expanded_index, messages)
    # ONNX has no `include_self=False`, and would take the maximum with the initial zeros.
    out = messages.new_full(shape, -torch.inf).scatter_reduce(0, expanded_index, messages, "amax")
    count = reduce_messages(torch.ones_like(index, dtype=out.dtype), index, size, "sum")
    return out.masked_fill(expand_trailing_dims(count == 0, out), 0)


def expand_trailing_dims(vector: Tensor, like: Tensor) -> Tensor:
    """Return `vector` `[n]` as `[n, 1, ...]`, with as many dimensions as `like`."""
    return vector[(slice(None), *[None] * (like.dim() - 1))]


class _SegmentReduce(torch.autograd.Function):
    """torch-scatter's reduction, with a backward pass that, unlike its own, is differentiable."""

    @staticmethod
    def forward(ctx: Any, messages: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
        ptr, _, perm = coo_to_csr(index, index, size, size, True)
        out = segment(messages[perm], ptr, reduce)
        ctx.size = size
        ctx.save_for_backward(index, messages == out[index] if reduce == "max" else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, is_max = ctx.saved_tensors
        if is_max is None:
            return grad[index], None, None, None
        tie_count = reduce_messages(is_max.to(grad.dtype), index, ctx.size, "sum").clamp(min=1)
        return (grad / tie_count)[index] * is_max, None, None, None
