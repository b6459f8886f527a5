"""Formulas that are written once, and evaluated on tensors or compiled for scalars."""

from typing import Any

from torch import Tensor

# A CUDA graph would keep an integer seed, so there it is a scalar on the device.
type Seed = int | Tensor

MAX_HASH = (1 << 63) - 1

# Smaller LSTM gradients are flushed to zero, as denormal arithmetic is many times slower.
MIN_LSTM_GRAD = 1e-26


def hash_counter(seed: Any, counter: Any) -> Any:
    """Return 63 well-mixed bits for each int64 `counter`, the same on every device.

    This is SplitMix64's finaliser in signed arithmetic, where masks make the shifts logical.
    """
    z = seed ^ ((counter + 1) * -0x61C8864680B583EB)
    z = (z ^ ((z >> 30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    z = (z ^ ((z >> 27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return (z ^ ((z >> 31) & 0x1FFFFFFFF)) & 0x7FFFFFFFFFFFFFFF


def hash_node(seed: Any, node: Any) -> Any:
    """Return 32 well-mixed bits, for a 32-bit `seed`. A CPU computes sixteen of these at once.

    This is MurmurHash3's finaliser. Distinct nodes below 2**32 get distinct results.
    """
    z = (node * 0x9E3779B1 + seed) & 0xFFFFFFFF
    z = ((z ^ (z >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    z = ((z ^ (z >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return z ^ (z >> 16)


def compute_lstm_grads(
    gates: Any, previous: Any, tanh_cell: Any, d_hidden: Any, d_cell: Any
) -> Any:
    """Return the gradients of the four gates before activation, and of the `previous` cell."""
    input_gate, forget_gate, cell_gate, output_gate = gates
    d_tanh, d_output = d_hidden * output_gate, d_hidden * tanh_cell * output_gate
    d_cell = d_cell + d_tanh - d_tanh * tanh_cell * tanh_cell
    d_cell_gate, d_previous = d_cell * input_gate, d_cell * forget_gate
    d_input, d_forget = d_cell_gate * cell_gate, d_previous * previous
    d_cell_gate = d_cell_gate - d_input * cell_gate
    d_input, d_forget = d_input - d_input * input_gate, d_forget - d_forget * forget_gate
    return d_input, d_forget, d_cell_gate, d_output - d_output * output_gate, d_previous
