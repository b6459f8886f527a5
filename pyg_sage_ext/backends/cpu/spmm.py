"""The sum of each target's sources, and its gradient."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.backends.cpu.allocator import allocate_tensor
from pyg_sage_ext.backends.cpu.codegen import VECTOR_LANES
from pyg_sage_ext.backends.cpu.compilation import compile_kernel
from pyg_sage_ext.backends.cpu.intrinsics import MAX_SUM_COLUMNS, sum_sources, widen_float
from pyg_sage_ext.backends.cpu.runtime import (
    as_array,
    get_thread_count,
    get_thread_range,
    parallel_for,
)
from pyg_sage_ext.backends.rows import RowSelection


def spmm_forward(
    out: Tensor,
    x: RowSelection,
    ptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
) -> None:
    sums = as_array(out)
    factors = _convert_factors(out.dtype, sums, weight, scale, x.scale, x.offset)
    thread_count = get_thread_count((col.size(0) + len(sums)) * sums.shape[1])
    parallel_for(
        _spmm_forward_kernel, thread_count, x.matrix.contiguous(), ptr, col, *factors, sums
    )


def _convert_factors(dtype: torch.dtype, like: NDArray, *factors: Tensor | None) -> list[Any]:
    """Return contiguous `factors` of `dtype`, and for `None` an empty array like `like`."""
    empty = np.empty(0, like.dtype)
    return [
        empty
        if factor is None
        else (factor if factor.dtype == dtype else factor.to(dtype)).contiguous()
        for factor in factors
    ]


@compile_kernel
def _spmm_forward_kernel(
    thread: int,
    thread_count: int,
    x: NDArray,
    ptr: NDArray,
    col: NDArray,
    weight: NDArray,
    scale: NDArray,
    column_scale: NDArray,
    offset: NDArray,
    out: NDArray,
) -> None:
    # The threads get equally many edges, as a graph's rows may be ordered by degree.
    first_edge, last_edge = get_thread_range(thread, thread_count, len(col))
    first, last = np.searchsorted(ptr, first_edge), np.searchsorted(ptr, last_edge)
    one = out.dtype.type(1)
    has_vectors = max(x.itemsize, out.itemsize) == 4 and out.shape[1] >= VECTOR_LANES
    for target in range(first, len(out) if thread == thread_count - 1 else last):
        sums, start, stop = out[target], ptr[target], ptr[target + 1]
        if has_vectors:
            for column in range(0, len(sums), MAX_SUM_COLUMNS):
                sum_sources(sums, x, col, weight, (start, stop), column)
        else:
            sums[:] = 0
            for edge in range(start, stop):
                row, factor = x[col[edge]], weight[edge] if len(weight) else one
                for c in range(len(row)):
                    sums[c] += factor * widen_float(row[c])
        factor = scale[target] if len(scale) else one
        if len(offset):
            total = weight[start:stop].sum() if len(weight) else out.dtype.type(stop - start)
            for c in range(len(sums)):
                sums[c] = (sums[c] * column_scale[c] + total * offset[c]) * factor
        elif len(scale):
            for c in range(len(sums)):
                sums[c] *= factor


def should_scatter(work: int) -> bool:
    return get_thread_count(work // 4) == 1  # A scatter cannot use a second thread.


def spmm_backward(
    grad: Tensor,
    ptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    num_src: int,
) -> Tensor:
    out = allocate_tensor((num_src, grad.size(1)), grad.dtype, grad.device)
    gradient = as_array(grad.contiguous())
    factors = _convert_factors(grad.dtype, gradient, weight, scale)
    parallel_for(_spmm_backward_kernel, 1, gradient, ptr, col, *factors, out)
    return out


@compile_kernel
def _spmm_backward_kernel(
    _thread: int,
    _thread_count: int,
    grad: NDArray,
    ptr: NDArray,
    col: NDArray,
    weight: NDArray,
    scale: NDArray,
    out: NDArray,
) -> None:
    one, out[:] = grad.dtype.type(1), 0
    for target in range(len(grad)):
        for edge in range(ptr[target], ptr[target + 1]):
            factor = (weight[edge] if len(weight) else one) * (scale[target] if len(scale) else one)
            row, total = grad[target], out[col[edge]]
            for c in range(len(row)):
                total[c] += factor * row[c]
