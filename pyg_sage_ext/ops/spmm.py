"""The weighted sum of each target's sources, without a tensor of edges x channels."""

from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.rows import RowSelection
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.dispatch import (
    get_accumulation_dtype,
    is_traced,
    register_custom_op,
    to_kernel_dtype,
)
from pyg_sage_ext.ops.features import Features, FeatureView
from pyg_sage_ext.ops.memory import allocate_like, iter_tiles


def sum_neighbors(x: Features, csr: CSR, scale: Tensor | None = None) -> Tensor:
    """Return `out[t] = scale[t] * sum(weight[e] * x[col[e]])`, differentiable to any order."""
    weight = csr.weight
    if scale is not None and (weight is not None or scale.requires_grad):
        weight, scale = scale[csr.get_targets()] * (1 if weight is None else weight), None
    if isinstance(x, FeatureView):
        if isinstance(x.matrix, Tensor) and not (weight is not None and weight.requires_grad):
            return _sum_view_rows(x, CSR(csr.ptr, csr.col, csr.num_src, weight), scale)
        x = x.to_dense()
    return _apply_spmm(x, csr.ptr, csr.col, weight, scale)


def sum_edge_weights(csr: CSR) -> Tensor:
    """Return each target's total edge weight, `[num_dst]`, or its degree without weights."""
    if csr.weight is None:
        return csr.degree
    weight = csr.weight.to(get_accumulation_dtype(csr.weight.dtype))
    return sum_neighbors(weight[:, None], csr.with_edge_sources().drop_edge_data())[:, 0]


def _sum_view_rows(x: FeatureView, csr: CSR, scale: Tensor | None) -> Tensor:
    """Sum rows directly from the view's matrix, and apply its scaling to the sums."""
    matrix, backend = x.values, get_backend(x.values)
    out = allocate_like(matrix, csr.num_dst, matrix.size(1), dtype=get_accumulation_dtype(x.dtype))
    if x.index is not None:
        csr = csr.with_sources(x.index.index_select(0, csr.col), matrix.size(0))
    rows = RowSelection(matrix, None, x.scale, x.offset)
    if out.numel():
        backend.spmm_forward(out, rows, csr.ptr, csr.col, csr.weight, scale)
    return out.to(x.dtype)


def _setup_spmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ptr, col, weight, scale = inputs
    ctx.num_src = x.size(0)
    needs_x = weight is not None and weight.requires_grad
    ctx.save_for_backward(x if needs_x else None, ptr, col, weight, scale)


def _spmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, ptr, col, weight, scale = ctx.saved_tensors
    is_plain = x is None and not (is_traced(grad) or torch.is_grad_enabled())
    backend, is_wide = get_backend(grad), grad.dtype == get_accumulation_dtype(grad.dtype)
    if (
        is_plain
        and (is_wide or backend.TUNING.supports_half)
        and backend.should_scatter(col.size(0) * grad.size(1))
    ):
        return backend.spmm_backward(grad, ptr, col, weight, scale, ctx.num_src), *[None] * 4
    targets = CSR(ptr, col, ctx.num_src).get_targets()
    grad_x = grad_weight = None
    if ctx.needs_input_grad[0]:
        transposed = CSR.from_edges(
            targets, col, (grad.size(0), ctx.num_src), weight, validate=False
        )
        coefficients = transposed.weight if scale is None else scale.index_select(0, transposed.col)
        grad_x = _apply_spmm(grad, transposed.ptr, transposed.col, coefficients, None)
    if x is not None:
        grad_weight = _apply_sddmm(grad, targets, x, col).to(weight.dtype)
    return grad_x, None, None, grad_weight, None


@register_custom_op(
    lambda x, ptr, *_: x.new_empty(ptr.size(0) - 1, x.size(1)), _setup_spmm, _spmm_backward
)
def _apply_spmm(
    x: Tensor, ptr: Tensor, col: Tensor, weight: Tensor | None, scale: Tensor | None
) -> Tensor:
    wide = to_kernel_dtype(x).contiguous()
    out = allocate_like(wide, ptr.size(0) - 1, x.size(1), dtype=get_accumulation_dtype(x.dtype))
    if out.numel():
        get_backend(x).spmm_forward(out, RowSelection(wide), ptr, col, weight, scale)
    return out if out.dtype == x.dtype else out.to(x.dtype)


def _sddmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, index_a, b, index_b = ctx.saved_tensors
    b_to_a = CSR.from_edges(index_b, index_a, (b.size(0), a.size(0)), grad)
    a_to_b = CSR.from_edges(index_a, index_b, (a.size(0), b.size(0)), grad)
    return sum_neighbors(b, b_to_a), None, sum_neighbors(a, a_to_b), None


@register_custom_op(
    lambda a, index_a, *_: a.new_empty(index_a.size(0)),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    _sddmm_backward,
)
def _apply_sddmm(a: Tensor, index_a: Tensor, b: Tensor, index_b: Tensor) -> Tensor:
    """Return the dot product of `a[index_a[e]]` and `b[index_b[e]]` for each `e`."""
    out = a.new_empty(index_a.size(0))
    for tile in iter_tiles(index_a.size(0), a):
        out[tile] = a.index_select(0, index_a[tile]).mul_(b.index_select(0, index_b[tile])).sum(1)
    return out
