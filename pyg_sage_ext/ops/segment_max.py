"""The element-wise maximum of each target's sources. Only its argmax is saved for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.dispatch import (
    is_traced,
    register_custom_op,
    support_batched_grads,
    to_kernel_dtype,
)
from pyg_sage_ext.ops.features import FeatureView, is_sparse, to_dense
from pyg_sage_ext.ops.linear import DeferredLinear, Messages, apply_linear

# The sparse weight gradient has one term per target where the dense one has one per source, but
# runs about this many times slower than a matrix product.
_SPARSE_SLOWDOWN = 2


def compute_neighbor_max(x: Messages, csr: CSR) -> Tensor:
    """Return the maximum `[num_dst, channels]` of each target's sources, or zero for none.

    Edge weights are ignored.
    """
    relu = isinstance(x, DeferredLinear) and x.relu
    if isinstance(x, DeferredLinear):
        if _has_sparse_weight_grad(x, csr):
            return _ProjectedMax.apply(x.weight, x.bias, FeatureView.from_tensor(x.x), csr, relu)
        x = apply_linear(x.x, x.weight, x.bias)
    x = to_dense(x)
    wide = to_kernel_dtype(x)
    with_argmax = x.requires_grad and torch.is_grad_enabled()
    return _apply_segment_max(wide, csr.ptr, csr.col, relu, with_argmax)[0].to(x.dtype)


def _has_sparse_weight_grad(x: DeferredLinear, csr: CSR) -> bool:
    if is_traced(x.weight) or not torch.is_grad_enabled():
        return False
    if is_sparse(x.x) or (isinstance(x.x, Tensor) and x.x.requires_grad):
        return False
    matrix = FeatureView.from_tensor(x.x).values
    return (
        x.x.dtype == x.weight.dtype == torch.float32
        and matrix.size(1) >= get_backend(matrix).TUNING.min_sparse_grad_channels
        and matrix.is_contiguous()
        and x.x.shape[0] > _SPARSE_SLOWDOWN * csr.num_dst
    )


def _create_fake_max(
    x: Tensor, ptr: Tensor, col: Tensor, relu: bool, with_argmax: bool
) -> tuple[Tensor, Tensor]:
    num_dst, channels = ptr.size(0) - 1, x.size(1)
    return x.new_empty(num_dst, channels), col.new_empty(num_dst if with_argmax else 0, channels)


def _setup_max(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.num_src = inputs[0].size(0)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _max_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    grad_x = None if grad is None else _scatter_by_argmax(grad, *ctx.saved_tensors, ctx.num_src)
    return grad_x, None, None, None, None


@register_custom_op(_create_fake_max, _setup_max, _max_backward)
def _apply_segment_max(
    x: Tensor, ptr: Tensor, col: Tensor, relu: bool, with_argmax: bool
) -> tuple[Tensor, Tensor]:
    return get_backend(x).segment_max_forward(x, ptr, col, relu, with_argmax)


def _scatter_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (argmax,) = ctx.saved_tensors
    padded = F.pad(grad, (0, 0, 1, 0))  # Row 0 serves the argmax -1.
    return padded.gather(0, argmax.long() + 1), None, None


@register_custom_op(
    lambda grad, argmax, num_src: grad.new_empty(num_src, grad.size(1)),
    lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    _scatter_backward,
)
def _scatter_by_argmax(grad: Tensor, argmax: Tensor, num_src: int) -> Tensor:
    return get_backend(grad).segment_max_backward(grad, argmax, num_src)


class _ProjectedMax(torch.autograd.Function):
    """The maximum of projected constant features, whose weight gradient reads only argmax rows."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor | None, x: FeatureView, csr: CSR, relu: bool
    ) -> Tensor:
        projected = apply_linear(x, weight, bias)
        out, argmax = _apply_segment_max(projected.float(), csr.ptr, csr.col, relu, True)
        ctx.x, ctx.degree = x, csr.col.size(0) // max(csr.num_dst, 1) + 1
        ctx.save_for_backward(argmax, x.values)
        return out.to(projected.dtype)

    @staticmethod
    @support_batched_grads
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, (argmax, matrix) = ctx.x, ctx.saved_tensors
        grad = grad.to(x.dtype)
        if torch.is_grad_enabled():  # A second derivative will follow.
            grad_src = _scatter_by_argmax(grad, argmax, x.shape[0])
            grad_weight, grad_bias = grad_src.t() @ x.to_dense(), grad_src.sum(0)
        else:
            index = torch.arange(len(matrix), device=matrix.device) if x.index is None else x.index
            kernel = get_backend(grad).compute_pool_weight_grad
            grad_weight, grad_bias = kernel(grad, argmax, matrix, index, ctx.degree)
            if x.scale is not None:
                grad_weight = grad_weight.mul_(x.scale).addr_(grad_bias, x.offset)
        return grad_weight, grad_bias if ctx.needs_input_grad[1] else None, None, None, None
