"""L2 normalisation of rows, alone or fused with the preceding ReLU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.ops.dispatch import (
    get_accumulation_dtype,
    is_eager,
    reject_second_derivative,
    support_batched_grads,
)

_EPS = 1e-12


def l2_normalize(x: Tensor, inplace: bool = False) -> Tensor:
    """Return `x` with rows of unit length. With `inplace`, it may be overwritten."""
    if isinstance(x, Tensor) and x.dtype == torch.float16:
        out = F.normalize(x.float(), dim=-1, eps=_EPS).half()  # The epsilon is zero in float16.
        # The gradient of a row near zero would overflow.
        return torch.where(x.abs().amax(-1, keepdim=True) > 1e-3, out, out.detach())
    if inplace and not torch.is_grad_enabled() and is_eager(x):
        return F.normalize(x, dim=-1, eps=_EPS, out=x)
    if _should_fuse(x) and x.requires_grad and x.dtype == get_accumulation_dtype(x.dtype):
        return _L2Normalize.apply(x.contiguous())
    return F.normalize(x, dim=-1, eps=_EPS)


def apply_relu_normalize(x: Tensor, inplace: bool) -> Tensor:
    """Return `l2_normalize(x.relu())`. With `inplace`, `x` and its gradient may be overwritten."""
    if not (inplace and _should_fuse(x)):
        return l2_normalize(x.relu())
    return _ReLUNormalize.apply(x.to(get_accumulation_dtype(x.dtype)).contiguous())


def _should_fuse(x: Tensor) -> bool:
    is_matrix = is_eager(x) and x.dim() == 2
    return is_matrix and x.numel() >= get_backend(x).TUNING.min_fused_normalize_size


class _L2Normalize(torch.autograd.Function):
    """Saves its input, as `F.normalize` does, so that a caller may overwrite the output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out, inverse_norm = get_backend(x).l2_normalize_forward(x, _EPS)
        ctx.save_for_backward(x, inverse_norm)
        return out

    @staticmethod
    @support_batched_grads
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, inverse_norm = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative will follow.
            return torch.autograd.grad(F.normalize(x, eps=_EPS), x, grad, create_graph=True)
        return (get_backend(x).l2_normalize_backward(grad.contiguous(), x, inverse_norm),)


class _ReLUNormalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        inverse_norm = get_backend(x).relu_normalize_forward(x, _EPS)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x, inverse_norm)
        return x

    @staticmethod
    @support_batched_grads
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
        reject_second_derivative()
        grad = grad.contiguous()
        get_backend(grad).relu_normalize_backward(grad, *ctx.saved_tensors)
        return (grad,)
