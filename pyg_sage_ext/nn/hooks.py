"""Tests for the hooks that a fused or in-place op would bypass."""

from torch.nn import Module
from torch.nn.modules.module import _has_any_global_hook


def count_hooks(module: Module) -> int:
    """Return the number of forward and backward hooks that are registered on `module`."""
    forward_count = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return forward_count + len(module._backward_hooks) + len(module._backward_pre_hooks)


def has_hooks(module: Module) -> bool:
    """Whether a call of `module` runs a hook: its own, or a global one."""
    return bool(_has_any_global_hook()) or count_hooks(module) > 0
