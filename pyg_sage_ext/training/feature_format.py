"""The dtype and the layout in which training reads the features."""

import dataclasses

import torch
from torch import Tensor

from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.nn.scaler import has_large_offset
from pyg_sage_ext.ops.features import FeatureView
from pyg_sage_ext.ops.random import subsample_nodes

# Wide features with a lower density than this are multiplied as a sparse matrix.
_SPARSE_DENSITY = 0.04


def choose_feature_format(graph: IndexedGraph, visible_nodes: Tensor) -> IndexedGraph:
    """Round float64 features that need no centring, and make sparse ones a sparse matrix.

    Both decisions read `visible_nodes` alone, as even rounding must not depend on the others.
    """
    x = graph.x
    if x.dtype == torch.float64 and len(visible_nodes):
        sample = x[subsample_nodes(visible_nodes, 4096)].to_dense()
        # A column that is constant in the sample may still vary slightly elsewhere.
        std = sample.std(0, correction=0).clamp(min=1e-10)
        if not has_large_offset(sample.mean(0), std).any():
            x = x.convert_values(torch.get_default_dtype())
    if isinstance(x.matrix, Tensor) and x.shape[1] >= 256 and x.matrix.numel() <= 1 << 29:
        sample = x.matrix[subsample_nodes(visible_nodes, 512)]
        if sample.count_nonzero() < _SPARSE_DENSITY * sample.numel():
            x = FeatureView.from_tensor(x.matrix.to_sparse())
    return dataclasses.replace(graph, x_dict=graph.x_dict | {graph.seed_type: x})
