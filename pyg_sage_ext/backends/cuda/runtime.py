"""The tuning of the Triton kernels, their launch, and the formulas that they share with the CPU."""

from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl

from pyg_sage_ext.backends.formulas import compute_lstm_grads, hash_counter, hash_node
from pyg_sage_ext.backends.tuning import Tuning

TUNING = Tuning(
    min_fused_normalize_size=0,
    chunk_factor=6,
    prefers_layer_sampling=True,
    supports_half=True,
    replays_steps=True,
)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, unless `grid` is empty."""
    if min(grid) > 0:
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, **constants)


def get_column_blocks(channels: int) -> tuple[int, int]:
    """Return the number of column blocks for rows of `channels`, and their width."""
    width = min(triton.next_power_of_2(max(channels, 16)), 128)
    return triton.cdiv(channels, width), width


def _compile_formula(function: Any) -> Any:
    """Triton looks for `tl` in a function's globals, and evaluates its annotations there."""
    names = {"__name__": __name__, "tl": tl, "Any": tl.tensor}
    return triton.jit(FunctionType(function.__code__, names))


hash_counter_kernel = _compile_formula(hash_counter)
hash_node_kernel = _compile_formula(hash_node)
lstm_grads_kernel = _compile_formula(compute_lstm_grads)


@triton.jit
def find_upper_bound(values: tl.tensor, count: tl.tensor, keys: tl.tensor) -> Any:
    """Return how many of the `count` ascending `values` are at most each of `keys`."""
    low, size = (keys * 0).to(tl.int64), count + tl.zeros((), tl.int64)
    for _ in range(tl.log2(size.to(tl.float32)).to(tl.int32) + 2):
        half = size // 2
        low += tl.where(tl.load(values + tl.maximum(low + half - 1, 0)) <= keys, half, 0)
        size -= half
    return low + (tl.load(values + low) <= keys).to(tl.int64)
