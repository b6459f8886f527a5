"""Triton kernels for CUDA. `reference` documents each function, and serves float64."""

from pyg_sage_ext.backends.cuda.lstm_cell import (
    lstm_cell_backward,
    lstm_cell_forward,
    recompute_hidden,
)
from pyg_sage_ext.backends.cuda.normalize import relu_normalize_backward, relu_normalize_forward
from pyg_sage_ext.backends.cuda.runtime import TUNING
from pyg_sage_ext.backends.cuda.sampling import (
    fill_random_bits,
    sample_by_key,
    sample_cumulative,
    sample_uniform,
    sample_walk_step,
    sample_weighted,
)
from pyg_sage_ext.backends.cuda.scatter import segment_max_backward, should_scatter, spmm_backward
from pyg_sage_ext.backends.cuda.segment import segment_max_forward, spmm_forward

__all__ = [
    "TUNING", "fill_random_bits", "lstm_cell_backward", "lstm_cell_forward", "recompute_hidden",
    "relu_normalize_backward", "relu_normalize_forward", "sample_by_key", "sample_cumulative",
    "sample_uniform", "sample_walk_step", "sample_weighted", "segment_max_backward",
    "segment_max_forward", "should_scatter", "spmm_backward", "spmm_forward",
]  # fmt: skip
