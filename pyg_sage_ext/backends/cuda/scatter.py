"""The gradients of the sum and the maximum, by atomic additions in float32.

Their order varies, so `torch.use_deterministic_algorithms` selects torch's own ops instead.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sage_ext.backends import reference
from pyg_sage_ext.backends.cuda import runtime
from pyg_sage_ext.backends.cuda.runtime import find_upper_bound, get_column_blocks

_TILE_EDGES = 16
_BLOCK = 1024


def should_scatter(work: int) -> bool:
    return not torch.are_deterministic_algorithms_enabled()


def spmm_backward(
    grad: Tensor,
    ptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    num_src: int,
) -> Tensor:
    if grad.dtype == torch.float64:
        return reference.spmm_backward(grad, ptr, col, weight, scale, num_src)
    out = grad.new_zeros(num_src, grad.size(1), dtype=torch.float32)
    block_count, width = get_column_blocks(grad.size(1))
    inputs = (None if v is None else v.contiguous() for v in (grad, ptr, col, weight, scale))
    grid, sizes = (
        (triton.cdiv(len(col), _TILE_EDGES), block_count),
        (len(ptr), len(col), grad.size(1)),
    )
    runtime.launch_kernel(
        _spmm_backward_kernel, grid, out, *inputs, *sizes, TILE=_TILE_EDGES, WIDTH=width
    )
    return out.to(grad.dtype)


def segment_max_backward(grad: Tensor, argmax: Tensor, num_src: int) -> Tensor:
    if grad.dtype == torch.float64 or not should_scatter(0):
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        return reference.segment_max_backward(wide, argmax, num_src).to(grad.dtype)
    out, count = grad.new_zeros(num_src, grad.size(1), dtype=torch.float32), grad.numel()
    arguments = out, grad.contiguous(), argmax.contiguous(), count, grad.size(1)
    runtime.launch_kernel(
        _segment_max_backward_kernel, (triton.cdiv(count, _BLOCK),), *arguments, BLOCK=_BLOCK
    )
    return out.to(grad.dtype)


@triton.jit
def _spmm_backward_kernel(
    out: tl.tensor,
    grad: tl.tensor,
    ptr: tl.tensor,
    col: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    ptr_size: tl.tensor,
    num_edges: tl.tensor,
    channels: tl.tensor,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    edges = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    is_inside = (edges < num_edges)[:, None] & (columns < channels)[None, :]
    edges = tl.minimum(edges, num_edges - 1)
    targets, sources = find_upper_bound(ptr, ptr_size, edges) - 1, tl.load(col + edges).to(tl.int64)
    rows = tl.load(grad + targets[:, None] * channels + columns[None, :], is_inside, 0.0).to(
        tl.float32
    )
    if weight is not None:
        rows *= tl.load(weight + edges).to(tl.float32)[:, None]
    if scale is not None:
        rows *= tl.load(scale + targets).to(tl.float32)[:, None]
    tl.atomic_add(out + sources[:, None] * channels + columns[None, :], rows, is_inside, "relaxed")


@triton.jit
def _segment_max_backward_kernel(
    out: tl.tensor,
    grad: tl.tensor,
    argmax: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sources = tl.load(argmax + index, index < count, -1).to(tl.int64)
    values = tl.load(grad + index, sources >= 0, 0.0).to(tl.float32)
    tl.atomic_add(out + sources * channels + index % channels, values, sources >= 0, "relaxed")
