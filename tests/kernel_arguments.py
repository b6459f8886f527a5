"""The inputs on which the kernels of every backend are compared with `reference`."""

import torch

from pyg_sage_ext.backends import reference
from pyg_sage_ext.backends.rows import RowSelection
from pyg_sage_ext.ops.csr import build_ptr
from tests.helpers import make_random_edges

NUM_SRC = 23


def make_kernel_arguments(num_dst, num_edges, channels, flag, feature_dtype=torch.float32):
    """Return the arguments of each kernel, by its name."""
    source, target = make_random_edges(NUM_SRC, num_dst, num_edges)
    ptr, col, _ = reference.sort_edges(source, target, (NUM_SRC, num_dst), torch.int32, False)
    x, grad = torch.randn(NUM_SRC, channels), torch.randn(num_dst, channels)
    argmax = torch.randint(-1, NUM_SRC, grad.shape, dtype=torch.int32)
    weight, scale = torch.rand(num_edges), torch.rand(num_dst)
    gates, states = torch.rand(num_dst, 4 * channels), torch.randn(4, num_dst, channels)
    inputs, index = torch.randn(NUM_SRC, 4 * channels), torch.randint(NUM_SRC, (num_dst,))
    fanout, degree = channels // 4, ptr.diff()
    sample_ptr = build_ptr((degree > 0) * fanout if flag else degree.clamp(max=fanout))
    # Every fifth range is empty, and is skipped.
    key_ptr, stop = (
        build_ptr(degree.clamp(max=fanout)),
        ptr[1:].where(torch.arange(num_dst) % 5 != 3, ptr[:-1]),
    )
    mass, stride = (weight.double() - 0.2).relu(), 10**9 if flag else 1
    rows = RowSelection(x.to(feature_dtype), index, *torch.rand(2 * flag, channels))
    residual, norm_options = states[1] if flag else None, (1e-2, 0.3 * (channels > 16), 2**62 + 7)
    return {
        "sort_edges": (source, target, (NUM_SRC, num_dst), torch.int32, flag),
        "compute_inverse_degree": (ptr, channels % 2, torch.float64 if flag else torch.float32),
        "compute_asymmetry": (ptr, col),
        "multiply_rows": (gates, rows, torch.randn(channels, 4 * channels) / 8, inputs[0], flag, 7),
        "accumulate_linear_grad": (torch.randn(channels + 1, channels), rows, grad, 7),
        "spmm_forward": (
            grad,
            rows._replace(index=None),
            ptr,
            col,
            weight if channels > 16 else None,
            scale,
        ),
        "fill_random_bits": (index.clone(), -(2**60), 3),
        "sample_by_key": (
            key_ptr.new_zeros(key_ptr[-1] + 1),
            ptr[:-1],
            stop,
            key_ptr,
            col,
            2**40 + 7,
        ),
        "sample_cumulative": (mass.cumsum(0) + 1, num_dst, 7),
        "spmm_backward": (grad, ptr, col, weight if flag else None, scale, NUM_SRC),
        "segment_max_forward": (x, ptr, col, flag, True),
        "segment_max_backward": (grad, argmax, NUM_SRC),
        "compute_pool_weight_grad": (grad, argmax, rows.matrix, torch.randperm(NUM_SRC), 3),
        "l2_normalize_forward": (x * (torch.arange(NUM_SRC) > 0)[:, None], 1e-12),
        "l2_normalize_backward": (grad, states[0], 1 / states[0].norm(dim=1)),
        "relu_layer_norm_forward": (grad, residual, *torch.randn(2, channels), *norm_options),
        "relu_layer_norm_backward": (
            grad,
            states[0],
            residual,
            torch.rand(channels),
            *norm_options,
        ),
        "relu_normalize_forward": (x, 1e-12),
        "relu_normalize_backward": (grad, states[0].relu() / channels, scale),
        "lstm_cell_forward": (gates, inputs, index, *states[:3]),
        "recompute_hidden": (gates, *states[:2]),
        "lstm_cell_backward": (gates, *states),
        "sample_uniform": (
            ptr.new_zeros(sample_ptr[-1] + 1),
            ptr[:-1],
            stop,
            sample_ptr,
            flag,
            7,
            fanout,
        ),
        "sample_weighted": (ptr[:-1], ptr[1:], mass, fanout, flag, 7),
        "sample_walk_step": (ptr[:-1], ptr[1:], col, index % num_dst, 7, 2),
        "select_most_frequent": (argmax.long() + 1, index, fanout),
        "merge_top_k": (states[0].sort(descending=True).values, argmax.long(), gates, 99),
        "relabel_nodes": (index * stride, source * stride, NUM_SRC * stride),
    }
