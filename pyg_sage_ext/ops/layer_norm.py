"""Layer normalisation, fused with the preceding ReLU, dropout and residual connection."""

from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.backends import get_backend, reference
from pyg_sage_ext.ops.dispatch import get_accumulation_dtype, is_eager, support_batched_grads
from pyg_sage_ext.ops.random import generate_seed


def should_fuse_layer_norm(x: Tensor, residual: Tensor | None, weight: Tensor) -> bool:
    """Whether `apply_relu_layer_norm` takes these tensors, and is faster than torch's ops."""
    return (
        is_eager(x)
        and x.numel() >= get_backend(x).TUNING.min_fused_layer_norm_size
        and x.shape[1:] == weight.shape
        and x.dtype == weight.dtype == get_accumulation_dtype(x.dtype)
        and (residual is None or (residual.shape, residual.dtype) == (x.shape, x.dtype))
    )


def apply_relu_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float, p: float = 0.0
) -> Tensor:
    """Return the layer normalisation of `dropout(x.relu(), p) + residual`, `[num_rows, channels]`.

    The dropout mask is not saved: the backward pass computes it again from a seed.
    """
    residual = None if residual is None else residual.contiguous()
    options = eps, float(p), generate_seed() if p else 0
    return _ReLULayerNorm.apply(x.contiguous(), residual, weight, bias, options)


class _ReLULayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        options: tuple[float, float, int],
    ) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(x, residual, weight)
        return get_backend(x).relu_layer_norm_forward(x, residual, weight, bias, *options)

    @staticmethod
    @support_batched_grads
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Only `reference` has a second derivative.
        backend = reference if torch.is_grad_enabled() else get_backend(grad)
        arguments = *ctx.saved_tensors, *ctx.options
        return *backend.relu_layer_norm_backward(grad.contiguous(), *arguments), None
