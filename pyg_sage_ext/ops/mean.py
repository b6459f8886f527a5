"""The mean of each target's sources."""

import torch
from torch import Tensor

from pyg_sage_ext.backends import get_backend, reference
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.dispatch import get_accumulation_dtype, is_eager, is_traced
from pyg_sage_ext.ops.features import is_sparse
from pyg_sage_ext.ops.linear import DeferredLinear, Messages, apply_linear, materialize_messages
from pyg_sage_ext.ops.spmm import sum_edge_weights, sum_neighbors

# A matrix product does about this many multiplications in the time that one value is gathered.
_GATHER_COST = 30


def divide_or_zero(sums: Tensor | float, total: Tensor) -> Tensor:
    """Return `sums / total`, but zero where `total` is zero, with a finite gradient."""
    is_zero = total == 0
    return (sums / total.masked_fill(is_zero, 1)).masked_fill(is_zero, 0)


def compute_mean_scale(csr: CSR, dtype: torch.dtype, extra_terms: int = 0) -> Tensor:
    """Return the factor `[num_dst]` from each sum to a mean, with `extra_terms` of weight one."""
    if csr.weight is None or csr.divide_by_degree:
        backend = get_backend(csr.ptr) if is_eager(csr.ptr) else reference
        return backend.compute_inverse_degree(csr.ptr, extra_terms, get_accumulation_dtype(dtype))
    total = sum_edge_weights(csr) + extra_terms
    # Dividing in two steps keeps the gradient of a tiny total within float32.
    magnitude = total.detach().abs().clamp(min=torch.finfo(total.dtype).tiny)
    return divide_or_zero(1, total / magnitude) / magnitude


def should_average_first(x: Messages, num_dst: int, num_edges: int) -> bool:
    """Whether it is cheaper to gather the sources at full width and project only their means."""
    if not isinstance(x, DeferredLinear) or x.bias is not None or x.relu or is_sparse(x.x):
        return False
    out_channels, in_channels = x.weight.shape
    if is_traced(x.weight):  # A choice by size would recompile from batch to batch.
        return in_channels <= out_channels
    products = (x.x.shape[0] - num_dst) * in_channels * out_channels
    return products >= _GATHER_COST * num_edges * (in_channels - out_channels)


def average_neighbors(x: Messages, csr: CSR, scale: Tensor | None = None) -> Tensor:
    """Return the weighted mean `[num_dst, channels]` of each target's sources, or zero for none.

    `scale` replaces `compute_mean_scale(csr)`. A mean commutes with a linear map, so the cheaper
    order is used.
    """
    if isinstance(x, DeferredLinear):
        if should_average_first(x, csr.num_dst, csr.col.size(0)):
            return apply_linear(average_neighbors(x.x, csr, scale), x.weight)
        x = materialize_messages(x)
    return sum_neighbors(x, csr, compute_mean_scale(csr, x.dtype) if scale is None else scale)
