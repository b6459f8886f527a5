"""ReLU and L2 normalisation in one pass, with a program for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sage_ext.backends import reference
from pyg_sage_ext.backends.cuda import runtime

# A row is held in registers.
_MAX_CHANNELS = 1 << 13


def relu_normalize_forward(x: Tensor, eps: float) -> Tensor:
    if not _is_supported(x):
        return reference.relu_normalize_forward(x, eps)
    inverse_norm = x.new_empty(len(x))
    arguments = x, inverse_norm, x.size(1), eps
    runtime.launch_kernel(_relu_normalize_kernel, (len(x),), *arguments, **_get_constants(x))
    return inverse_norm


def relu_normalize_backward(grad: Tensor, out: Tensor, inverse_norm: Tensor) -> None:
    if not _is_supported(grad):
        return reference.relu_normalize_backward(grad, out, inverse_norm)
    arguments = grad, out, inverse_norm, grad.size(1)
    runtime.launch_kernel(
        _relu_normalize_backward_kernel, (len(grad),), *arguments, **_get_constants(grad)
    )


def _is_supported(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.size(1) <= _MAX_CHANNELS


def _get_constants(x: Tensor) -> dict[str, int]:
    width = triton.next_power_of_2(max(x.size(1), 16))
    return {"WIDTH": width, "num_warps": min(max(width // 256, 1), 8)}


@triton.jit
def _relu_normalize_kernel(
    x: tl.tensor, inverse_norm: tl.tensor, channels: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    values = tl.load(x + row * channels + columns, columns < channels, 0.0)
    values = tl.where(values < 0, 0.0, values)  # NaN stays.
    norm = tl.sqrt(tl.sum(values * values, 0))
    factor = 1 / tl.where(norm < eps, eps, norm)
    tl.store(x + row * channels + columns, values * factor, columns < channels)
    tl.store(inverse_norm + row, factor)


@triton.jit
def _relu_normalize_backward_kernel(
    grad: tl.tensor,
    out: tl.tensor,
    inverse_norm: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    grads = tl.load(grad + row * channels + columns, columns < channels, 0.0)
    values = tl.load(out + row * channels + columns, columns < channels, 0.0)
    grads = (grads - tl.sum(grads * values, 0) * values) * tl.load(inverse_norm + row)
    tl.store(grad + row * channels + columns, tl.where(values > 0, grads, 0.0), columns < channels)
