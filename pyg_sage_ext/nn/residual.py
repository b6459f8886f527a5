"""The activation of a residual layer."""

from typing import Any

from torch import Tensor
from torch.nn import LayerNorm, Module

from pyg_sage_ext.nn.dropout import FastDropout
from pyg_sage_ext.nn.hooks import has_hooks
from pyg_sage_ext.ops.layer_norm import apply_relu_layer_norm, should_fuse_layer_norm


def activate_residual(h: Tensor, residual: Tensor | None, dropout: Any, norm: Any) -> Tensor:
    """Return `norm(dropout(h.relu()) + residual)`. `residual` and `dropout` may be `None`."""
    if (
        isinstance(h, Tensor)
        and _can_bypass(norm, LayerNorm)
        and norm.bias is not None
        and (dropout is None or _can_bypass(dropout, FastDropout))
        and should_fuse_layer_norm(h, residual, norm.weight)
    ):
        p = dropout.p if dropout is not None and dropout.training else 0.0
        return apply_relu_layer_norm(h, residual, norm.weight, norm.bias, norm.eps, p)
    h = h.relu() if dropout is None else dropout(h.relu())
    return norm(h if residual is None else h + residual)


def _can_bypass(module: Module, module_class: type[Module]) -> bool:
    """Whether a call of `module` runs only the `forward` of `module_class`."""
    return type(module) is module_class and not has_hooks(module)
