"""ReLU, dropout, a residual and layer normalisation in one pass, with no intermediate tensor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.backends.cpu.allocator import allocate_tensor
from pyg_sage_ext.backends.cpu.compilation import compile_kernel
from pyg_sage_ext.backends.cpu.intrinsics import hash_node_kernel
from pyg_sage_ext.backends.cpu.runtime import (
    get_thread_count,
    get_thread_range,
    hash_counter_kernel,
    parallel_for,
)


def relu_layer_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    p: float,
    seed: int,
) -> Tensor:
    out, thread_count = allocate_tensor(x.shape, x.dtype, x.device), get_thread_count(x.numel())
    residual, masks = (
        x[:, :0] if residual is None else residual,
        x.new_ones(thread_count, x.size(1)),
    )
    parallel_for(_forward_kernel, thread_count, x, residual, weight, bias, eps, p, seed, masks, out)
    return out


def relu_layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    p: float,
    seed: int,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    has_residual, thread_count = residual is not None, get_thread_count(x.numel())
    residual = x[:, :0] if residual is None else residual
    grad_x, grad_residual = (allocate_tensor(t.shape, x.dtype, x.device) for t in (x, residual))
    masks, sums = x.new_ones(thread_count, x.size(1)), x.new_zeros(thread_count, 2, x.size(1))
    inputs = grad, x, residual, weight, eps, p, seed, masks
    parallel_for(_backward_kernel, thread_count, *inputs, sums, grad_x, grad_residual)
    grad_weight, grad_bias = sums.sum(0)
    return grad_x, grad_residual if has_residual else None, grad_weight, grad_bias


@compile_kernel
def _fill_mask(mask: NDArray, p: float, seed: int, row_index: int) -> None:
    """Write the dropout factors of one row. With `p` = 0, `mask` keeps its ones."""
    row_seed, threshold = hash_counter_kernel(seed, row_index), np.uint32(p * 2**32)
    zero, factor = mask.dtype.type(0), mask.dtype.type(1 / (1 - p))
    for c in range(len(mask) if p else 0):
        mask[c] = factor if hash_node_kernel(row_seed, c) >= threshold else zero


@compile_kernel
def _center_row(row: NDArray, mask: NDArray, residual: NDArray, eps: float, out: NDArray) -> Any:
    """Write `relu(row) * mask + residual` minus its mean. Return 1 / standard deviation."""
    zero, count = row.dtype.type(0), row.dtype.type(len(row))
    total, squares = zero, zero
    for c in range(len(row)):
        value = (zero if row[c] < 0 else row[c]) * mask[c]
        out[c] = value
        total += value
    for c in range(len(residual)):
        out[c] += residual[c]
        total += residual[c]
    mean = total / count
    for c in range(len(row)):
        out[c] -= mean
        squares += out[c] * out[c]
    return row.dtype.type(1) / np.sqrt(squares / count + row.dtype.type(eps))


@compile_kernel
def _forward_kernel(
    thread: int,
    thread_count: int,
    x: NDArray,
    residual: NDArray,
    weight: NDArray,
    bias: NDArray,
    eps: float,
    p: float,
    seed: int,
    masks: NDArray,
    out: NDArray,
) -> None:
    for i in range(*get_thread_range(thread, thread_count, len(x))):
        row, mask = out[i], masks[thread]
        _fill_mask(mask, p, seed, i)
        factor = _center_row(x[i], mask, residual[i], eps, row)
        for c in range(len(row)):
            row[c] = row[c] * factor * weight[c] + bias[c]


@compile_kernel
def _backward_kernel(
    thread: int,
    thread_count: int,
    grad: NDArray,
    x: NDArray,
    residual: NDArray,
    weight: NDArray,
    eps: float,
    p: float,
    seed: int,
    masks: NDArray,
    sums: NDArray,
    grad_x: NDArray,
    grad_residual: NDArray,
) -> None:
    zero, count = x.dtype.type(0), x.dtype.type(x.shape[1])
    mask, grad_weight, grad_bias = masks[thread], sums[thread, 0], sums[thread, 1]
    for i in range(*get_thread_range(thread, thread_count, len(x))):
        inputs, grad_row, row, residual_row = x[i], grad[i], grad_x[i], grad_residual[i]
        _fill_mask(mask, p, seed, i)
        factor, total, dot = _center_row(inputs, mask, residual[i], eps, row), zero, zero
        for c in range(len(row)):
            product = grad_row[c] * row[c] * factor
            grad_weight[c] += product
            grad_bias[c] += grad_row[c]
            total += grad_row[c] * weight[c]
            dot += product * weight[c]
        mean, slope = total / count, dot * factor / count
        for c in range(len(row)):
            row[c] = (grad_row[c] * weight[c] - mean - row[c] * slope) * factor
        for c in range(len(residual_row)):
            residual_row[c] = row[c]
        for c in range(len(row)):
            value = row[c] * mask[c]
            row[c] = value if inputs[c] > 0 else zero
