"""One LSTM step in one launch. The gates may have 16 bits, and the arithmetic has 32."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sage_ext.backends import reference
from pyg_sage_ext.backends.cuda import runtime
from pyg_sage_ext.backends.cuda.runtime import lstm_grads_kernel

_BLOCK = 512


def _build_launcher(kernel: Any, fallback: Callable[..., None]) -> Callable[..., None]:
    """Return a function of contiguous `(gates, *args)` with a thread for each row and channel."""

    def launch_cell(gates: Tensor, *args: Tensor) -> None:
        if gates.dtype == torch.float64 or not all(t.is_contiguous() for t in (gates, *args)):
            return fallback(gates, *args)
        count = gates.numel() // 4
        grid = (triton.cdiv(count, _BLOCK),)
        runtime.launch_kernel(kernel, grid, gates, *args, count, gates.size(1) // 4, BLOCK=_BLOCK)

    return launch_cell


@triton.jit
def _locate_cells(count: tl.tensor, channels: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """Return each thread's offset in the states and in the gates, and whether it has a cell."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return index, index + index // channels * channels * 3, index < count


@triton.jit
def _load_gates(pointer: tl.tensor, channels: tl.tensor, mask: tl.tensor) -> Any:
    return (
        tl.load(pointer, mask, 0.0).to(tl.float32),
        tl.load(pointer + channels, mask, 0.0).to(tl.float32),
        tl.load(pointer + 2 * channels, mask, 0.0).to(tl.float32),
        tl.load(pointer + 3 * channels, mask, 0.0).to(tl.float32),
    )


@triton.jit
def _store_gates(
    pointer: tl.tensor, channels: tl.tensor, mask: tl.tensor, values: tl.tensor
) -> None:
    for gate in tl.static_range(4):
        tl.store(pointer + gate * channels, values[gate], mask)


@triton.jit
def _compute_tanh(x: tl.tensor) -> Any:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _forward_kernel(
    gates: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    previous: tl.tensor,
    cell: tl.tensor,
    hidden: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, offsets, mask = _locate_cells(count, channels, BLOCK)
    row = tl.load(rows + index // channels, mask, 0).to(tl.int64)
    sums = _load_gates(gates + offsets, channels, mask)
    inputs = _load_gates(x + row * channels * 4 + index % channels, channels, mask & (row >= 0))
    input_gate, forget_gate = tl.sigmoid(sums[0] + inputs[0]), tl.sigmoid(sums[1] + inputs[1])
    input_gate = tl.where(row >= 0, input_gate, 0.0)
    cell_gate, output_gate = _compute_tanh(sums[2] + inputs[2]), tl.sigmoid(sums[3] + inputs[3])
    _store_gates(gates + offsets, channels, mask, (input_gate, forget_gate, cell_gate, output_gate))
    state = input_gate * cell_gate + forget_gate * tl.load(previous + index, mask, 0.0)
    tl.store(cell + index, state, mask)
    tl.store(hidden + index, output_gate * _compute_tanh(state), mask)


@triton.jit
def _recompute_hidden_kernel(
    gates: tl.tensor,
    cell: tl.tensor,
    hidden: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, offsets, mask = _locate_cells(count, channels, BLOCK)
    output_gate = tl.load(gates + offsets + 3 * channels, mask, 0.0).to(tl.float32)
    tl.store(hidden + index, output_gate * _compute_tanh(tl.load(cell + index, mask, 0.0)), mask)


@triton.jit
def _backward_kernel(
    gates: tl.tensor,
    previous: tl.tensor,
    cell: tl.tensor,
    d_hidden: tl.tensor,
    d_cell: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, offsets, mask = _locate_cells(count, channels, BLOCK)
    grads = lstm_grads_kernel(
        _load_gates(gates + offsets, channels, mask),
        tl.load(previous + index, mask, 0.0),
        _compute_tanh(tl.load(cell + index, mask, 0.0)),
        tl.load(d_hidden + index, mask, 0.0).to(tl.float32),
        tl.load(d_cell + index, mask, 0.0),
    )
    _store_gates(gates + offsets, channels, mask, grads)
    tl.store(d_cell + index, grads[4], mask)


lstm_cell_forward = _build_launcher(_forward_kernel, reference.lstm_cell_forward)
recompute_hidden = _build_launcher(_recompute_hidden_kernel, reference.recompute_hidden)
lstm_cell_backward = _build_launcher(_backward_kernel, reference.lstm_cell_backward)
