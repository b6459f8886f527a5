"""One LSTM step in one pass over its rows, in float32. Other dtypes use `reference`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Polynomial
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.backends import reference
from pyg_sage_ext.backends.cpu.compilation import compile_kernel
from pyg_sage_ext.backends.cpu.intrinsics import prefetch_row
from pyg_sage_ext.backends.cpu.runtime import get_thread_count, get_thread_range, parallel_for
from pyg_sage_ext.backends.formulas import MIN_LSTM_GRAD, compute_lstm_grads

_ONE, _HALF, _TANH_SATURATION, _MIN_GRAD = map(np.float32, (1, 0.5, 9, MIN_LSTM_GRAD))


def _build_dispatcher(kernel: Callable[..., None], fallback: Callable[..., None], cost: int) -> Any:
    """Return a function of `(gates, *args)` whose kernel does `cost` work for each gate."""

    def dispatch_cell(gates: Tensor, *args: Tensor) -> None:
        if gates.dtype != torch.float32:
            return fallback(gates, *args)
        parallel_for(kernel, get_thread_count(cost * gates.numel()), gates, *args)

    return dispatch_cell


def _build_tanh_polynomials(depth: int) -> tuple[tuple[np.float32, ...], ...]:
    """Return P and Q in tanh(x) = x P(x²) / Q(x²), from Lambert's continued fraction."""
    numerator, denominator = Polynomial([0]), Polynomial([1])
    for odd in range(2 * depth - 1, 0, -2):
        numerator, denominator = denominator, odd * denominator + Polynomial([0, 1]) * numerator
    return tuple(
        tuple(map(np.float32, p.coef[::-1] / denominator.coef[0])) for p in (numerator, denominator)
    )


_NUMERATOR, _DENOMINATOR = _build_tanh_polynomials(14)
_lstm_grads_kernel = compile_kernel(compute_lstm_grads)


@compile_kernel
def _compute_tanh(x: Any) -> Any:
    """Return tanh(x) within 4e-7. A library call would prevent vectorisation."""
    x = _TANH_SATURATION if x > _TANH_SATURATION else x
    x = -_TANH_SATURATION if x < -_TANH_SATURATION else x
    square, numerator, denominator = x * x, _NUMERATOR[0], _DENOMINATOR[0]
    for i in range(1, len(_NUMERATOR)):
        numerator = numerator * square + _NUMERATOR[i]
    for i in range(1, len(_DENOMINATOR)):
        denominator = denominator * square + _DENOMINATOR[i]
    return x * numerator / denominator


@compile_kernel
def _split_gates(row: NDArray) -> tuple[NDArray, ...]:
    width = len(row) // 4
    return row[:width], row[width : 2 * width], row[2 * width : 3 * width], row[3 * width :]


@compile_kernel
def _flush_denormal(x: Any) -> Any:
    return np.float32(0) if abs(x) < _MIN_GRAD else x


@compile_kernel
def _forward_kernel(
    thread: int,
    thread_count: int,
    gates: NDArray,
    x: NDArray,
    index: NDArray,
    previous: NDArray,
    cell: NDArray,
    hidden: NDArray,
) -> None:
    for i in range(*get_thread_range(thread, thread_count, len(gates))):
        prefetch_row(x, index[min(i + 2, len(index) - 1)])
        row_gates, inputs = _split_gates(gates[i]), _split_gates(x[index[i]])
        for gate_index in range(4):
            gate, addend = row_gates[gate_index], inputs[gate_index]
            slope = _ONE if gate_index == 2 else _HALF  # sigmoid(x) = (tanh(x / 2) + 1) / 2
            for c in range(len(gate)):
                gate[c] = slope * _compute_tanh(slope * (gate[c] + addend[c])) + (_ONE - slope)
        input_gate, forget_gate, cell_gate, output_gate = row_gates
        for c in range(len(input_gate)):
            cell[i, c] = state = input_gate[c] * cell_gate[c] + forget_gate[c] * previous[i, c]
            hidden[i, c] = output_gate[c] * _compute_tanh(state)


@compile_kernel
def _recompute_hidden_kernel(
    thread: int, thread_count: int, gates: NDArray, cell: NDArray, hidden: NDArray
) -> None:
    for i in range(*get_thread_range(thread, thread_count, len(gates))):
        output_gate = _split_gates(gates[i])[3]
        for c in range(len(output_gate)):
            hidden[i, c] = output_gate[c] * _compute_tanh(cell[i, c])


@compile_kernel
def _backward_kernel(
    thread: int,
    thread_count: int,
    gates: NDArray,
    previous: NDArray,
    cell: NDArray,
    d_hidden: NDArray,
    d_cell: NDArray,
) -> None:
    for i in range(*get_thread_range(thread, thread_count, len(gates))):
        input_gate, forget_gate, cell_gate, output_gate = _split_gates(gates[i])
        for c in range(len(input_gate)):
            values = input_gate[c], forget_gate[c], cell_gate[c], output_gate[c]
            d_states = _flush_denormal(d_hidden[i, c]), _flush_denormal(d_cell[i, c])
            grads = _lstm_grads_kernel(values, previous[i, c], _compute_tanh(cell[i, c]), *d_states)
            input_gate[c], forget_gate[c], cell_gate[c], output_gate[c], d_cell[i, c] = grads


lstm_cell_forward = _build_dispatcher(_forward_kernel, reference.lstm_cell_forward, 4)
recompute_hidden = _build_dispatcher(_recompute_hidden_kernel, reference.recompute_hidden, 1)
lstm_cell_backward = _build_dispatcher(_backward_kernel, reference.lstm_cell_backward, 2)
