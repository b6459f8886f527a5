"""L2 normalisation in one pass over the rows, alone or with the preceding ReLU."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.backends.cpu.allocator import allocate_tensor
from pyg_sage_ext.backends.cpu.compilation import compile_kernel
from pyg_sage_ext.backends.cpu.runtime import (
    compute_dot,
    get_thread_count,
    get_thread_range,
    parallel_for,
)


def l2_normalize_forward(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, inverse_norm = allocate_tensor(x.shape, x.dtype, x.device), x.new_empty(len(x))
    parallel_for(_l2_forward_kernel, get_thread_count(x.numel()), x, eps, inverse_norm, out)
    return out, inverse_norm


def l2_normalize_backward(grad: Tensor, x: Tensor, inverse_norm: Tensor) -> Tensor:
    out = allocate_tensor(x.shape, x.dtype, x.device)
    parallel_for(_l2_backward_kernel, get_thread_count(x.numel()), grad, x, inverse_norm, out)
    return out


def relu_normalize_forward(x: Tensor, eps: float) -> Tensor:
    inverse_norm = x.new_empty(len(x))
    parallel_for(_relu_forward_kernel, get_thread_count(x.numel()), x, eps, inverse_norm)
    return inverse_norm


def relu_normalize_backward(grad: Tensor, out: Tensor, inverse_norm: Tensor) -> None:
    parallel_for(_relu_backward_kernel, get_thread_count(grad.numel()), grad, out, inverse_norm)


@compile_kernel
def _l2_forward_kernel(
    thread: int, thread_count: int, x: NDArray, eps: float, inverse_norm: NDArray, out: NDArray
) -> None:
    for i in range(*get_thread_range(thread, thread_count, len(x))):
        inverse_norm[i] = 1 / max(np.sqrt(compute_dot(x[i], x[i])), eps)
        row, out_row, factor = x[i], out[i], inverse_norm[i]
        for c in range(len(row)):
            out_row[c] = row[c] * factor


@compile_kernel
def _l2_backward_kernel(
    thread: int, thread_count: int, grad: NDArray, x: NDArray, inverse_norm: NDArray, out: NDArray
) -> None:
    for i in range(*get_thread_range(thread, thread_count, len(x))):
        grad_row, row, out_row, factor = grad[i], x[i], out[i], inverse_norm[i]
        projection = compute_dot(grad_row, row) * factor * factor
        for c in range(len(row)):
            out_row[c] = (grad_row[c] - projection * row[c]) * factor


@compile_kernel
def _relu_forward_kernel(
    thread: int, thread_count: int, x: NDArray, eps: float, inverse_norm: NDArray
) -> None:
    zero = x.dtype.type(0)
    for i in range(*get_thread_range(thread, thread_count, len(x))):
        row, squares = x[i], zero
        for c in range(len(row)):
            value = zero if row[c] < 0 else row[c]
            row[c] = value
            squares += value * value
        inverse_norm[i] = 1 / max(np.sqrt(squares), eps)
        factor = inverse_norm[i]
        for c in range(len(row)):
            row[c] *= factor


@compile_kernel
def _relu_backward_kernel(
    thread: int, thread_count: int, grad: NDArray, out: NDArray, inverse_norm: NDArray
) -> None:
    zero = out.dtype.type(0)
    for i in range(*get_thread_range(thread, thread_count, len(out))):
        grad_row, row, factor = grad[i], out[i], inverse_norm[i]
        dot = compute_dot(grad_row, row)
        for c in range(len(row)):
            value = (grad_row[c] - dot * row[c]) * factor
            grad_row[c] = value if row[c] > 0 else zero
