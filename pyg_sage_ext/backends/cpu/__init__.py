"""Numba kernels for the CPU. `reference` documents each function."""

from pyg_sage_ext.backends.cpu.allocator import allocate_tensor
from pyg_sage_ext.backends.cpu.csr import compute_asymmetry, compute_inverse_degree, sort_edges
from pyg_sage_ext.backends.cpu.layer_norm import relu_layer_norm_backward, relu_layer_norm_forward
from pyg_sage_ext.backends.cpu.lstm_cell import (
    lstm_cell_backward,
    lstm_cell_forward,
    recompute_hidden,
)
from pyg_sage_ext.backends.cpu.matmul import accumulate_linear_grad, multiply_rows
from pyg_sage_ext.backends.cpu.normalize import (
    l2_normalize_backward,
    l2_normalize_forward,
    relu_normalize_backward,
    relu_normalize_forward,
)
from pyg_sage_ext.backends.cpu.readahead import prefetch_rows
from pyg_sage_ext.backends.cpu.runtime import TUNING
from pyg_sage_ext.backends.cpu.sampling import (
    relabel_nodes,
    sample_by_key,
    sample_uniform,
    sample_weighted,
)
from pyg_sage_ext.backends.cpu.segment_max import (
    compute_pool_weight_grad,
    segment_max_backward,
    segment_max_forward,
)
from pyg_sage_ext.backends.cpu.spmm import should_scatter, spmm_backward, spmm_forward
from pyg_sage_ext.backends.cpu.top_k import merge_top_k
from pyg_sage_ext.backends.cpu.walks import sample_walk_step, select_most_frequent

__all__ = [
    "TUNING", "accumulate_linear_grad", "allocate_tensor", "compute_asymmetry",
    "compute_inverse_degree", "compute_pool_weight_grad", "l2_normalize_backward",
    "l2_normalize_forward", "lstm_cell_backward", "lstm_cell_forward", "merge_top_k",
    "multiply_rows", "prefetch_rows", "recompute_hidden", "relabel_nodes",
    "relu_layer_norm_backward", "relu_layer_norm_forward", "relu_normalize_backward",
    "relu_normalize_forward", "sample_by_key", "sample_uniform", "sample_walk_step",
    "sample_weighted", "segment_max_backward", "segment_max_forward", "select_most_frequent",
    "should_scatter", "sort_edges", "spmm_backward", "spmm_forward",
]  # fmt: skip
