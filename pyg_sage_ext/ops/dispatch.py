"""Tracing and autograd modes, and the registration of custom ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyg_sage_ext.backends import get_backend


def is_traced(x: Tensor) -> bool:
    """Whether `x` may be a proxy or a fake tensor, whose values cannot be read."""
    return torch.compiler.is_compiling() or type(x) not in (Tensor, torch.nn.Parameter)


def is_exporting() -> bool:
    """Whether `torch.export`, an ONNX exporter or `torch.jit.trace` is recording the call."""
    # Under `torch.compile`, torch 2.11's `is_exporting()` is always true. Its flag is accurate.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def is_transformed() -> bool:
    """Whether export, `torch.func` or forward-mode AD is active; each needs plain torch ops."""
    is_forward_mode = forward_ad._current_level >= 0
    return is_exporting() or torch._C._are_functorch_transforms_active() or is_forward_mode


def is_eager(x: Tensor) -> bool:
    """Whether `x` has real values and no transform is active, so that kernels may read it."""
    return not (is_traced(x) or is_transformed())


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for sums of `dtype`: at least float32, as 16-bit sums overflow and stall."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def to_kernel_dtype(x: Tensor) -> Tensor:
    """Return `x`, converted to float32 if it has 16 bits and its backend's kernels take none."""
    is_supported = not is_traced(x) and get_backend(x).TUNING.supports_half
    return x if is_supported else x.to(get_accumulation_dtype(x.dtype))


def get_compute_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype of a product with `weight`, which autocast may lower."""
    if weight.dtype != torch.float64 and torch.is_autocast_enabled(weight.device.type):
        return torch.get_autocast_dtype(weight.device.type)
    return weight.dtype


def reject_second_derivative() -> None:
    """Raise if the calling backward pass, which is not differentiable, is being recorded."""
    if torch.is_grad_enabled():
        raise RuntimeError("The fused path has no second derivative: set `conv.fuse = False`")


def support_batched_grads(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Let `backward` serve `is_grads_batched=True`, whose gradients a kernel cannot read."""

    @functools.wraps(backward)
    def call_backward(ctx: Any, *grads: Tensor | None) -> Any:
        is_batched = torch._C._functorch.is_legacy_batchedtensor
        batched = [grad for grad in grads if grad is not None and is_batched(grad)]
        if not batched:
            return backward(ctx, *grads)
        level = 1
        batch_size = len(torch._remove_batch_dim(batched[0], level, 1, 0))
        stacks = [
            None if grad is None else torch._remove_batch_dim(grad, level, batch_size, 0)
            for grad in grads
        ]
        results = [
            backward(ctx, *(None if stack is None else stack[index].clone() for stack in stacks))
            for index in range(batch_size)
        ]
        return tuple(
            None if values[0] is None else torch._add_batch_dim(torch.stack(values), 0, level)
            for values in zip(*results, strict=True)
        )

    return call_backward


def register_custom_op(
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function of tensors differentiable, and opaque to `torch.compile`.

    The arguments are those of `torch.library`. Eager calls bypass its dispatcher, which costs
    more than the op itself on a small graph.
    """

    def register_function(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__.lstrip("_")
        op = torch.library.custom_op(f"pyg_sage_ext::{name}", function, mutates_args=())
        op.register_fake(fake)
        eager = function
        if setup_context is not None and backward is not None:
            batched_backward = support_batched_grads(backward)
            op.register_autograd(batched_backward, setup_context=setup_context)

            def forward(ctx: Any, *inputs: Any) -> Any:
                output = function(*inputs)
                setup_context(ctx, inputs, output)
                return output

            methods = {"forward": staticmethod(forward), "backward": staticmethod(batched_backward)}
            function_class: Any = type(name, (torch.autograd.Function,), methods)
            eager = function_class.apply

        def call_op(*args: Any) -> Any:
            return op(*args) if is_traced(args[0]) else eager(*args)

        return call_op

    return register_function
