"""Validation of node features and edge data."""

from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.features import FeatureView


def validate_features(x: Any, dtype: torch.dtype) -> FeatureView:
    """Return a detached view of `x` `[num_nodes, channels]`, which must be finite in `dtype`."""
    if not isinstance(x, Tensor) or x.dim() != 2 or x.size(1) == 0:
        given = f"shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"The features `x` must be a tensor [num_nodes, channels], got {given}")
    if not x.is_floating_point():
        raise ValueError(f"The features `x` have dtype {x.dtype}: convert them with `x.float()`")
    x = x.detach()
    view = FeatureView.from_tensor(x.contiguous() if x.layout == torch.strided else x)
    if (index := _find_non_finite(view.values, dtype)) is not None:
        if isinstance(view.matrix, CSR):
            index = [int(view.matrix.get_targets()[index[0]]), int(view.matrix.col[index[0]])]
        raise ValueError(f"Feature {index[1]} of node {index[0]} is not finite in {dtype}")
    return view


def validate_edge_data(values: Tensor | None, name: str) -> Tensor | None:
    """Return the finite `values`, detached and as floats. `name` is used in the error message."""
    if values is None:
        return None
    if (index := _find_non_finite(values, values.dtype)) is not None:
        raise ValueError(f"`{name}` of edge {index[0]} is not finite (NaN or infinite)")
    return values.detach() if values.is_floating_point() else values.float()


def _find_non_finite(values: Tensor, dtype: torch.dtype) -> list[int] | None:
    """Return the index of the first value that is NaN or infinite in `dtype`, if there is one."""
    # The extremes show any NaN or infinity in one pass, with no mask the size of the data.
    if values.numel() == 0 or torch.stack(values.aminmax()).to(dtype).isfinite().all():
        return None
    start = 0
    for block in values.split(1 << 14):
        if len(index := block.to(dtype).isfinite().logical_not().nonzero()):
            return [start + int(index[0, 0]), *index[0, 1:].tolist()]
        start += len(block)
    return None
