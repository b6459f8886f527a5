"""Validation of the nodes that a caller selects."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.ops.csr import check_index

# From this length on, one 0 or 1 for each node is a mask rather than a list of repeated rows.
_MIN_INTEGER_MASK_LENGTH = 8


def to_node_tensor(nodes: Any, num_nodes: int, name: str) -> Tensor:
    """Return `nodes` as a bool mask `[num_nodes]` or as int64 row indices.

    `nodes` may be a tensor, an array, a Series or any iterable. `name` is used in error messages.
    """
    if not isinstance(nodes, Tensor):
        is_array = hasattr(nodes, "__array__") or np.isscalar(nodes)
        array = np.asarray(nodes if is_array else list(nodes))
        array = np.array(array.tolist()) if array.dtype == object else array
        if array.size and array.dtype.kind not in "biu":
            raise ValueError(f"{name} must hold integers or bools, got dtype {array.dtype}")
        is_kept = array.size and array.dtype in (np.bool_, np.uint8)
        nodes = torch.from_numpy(array.astype(array.dtype if is_kept else np.int64))
    if nodes.dtype == torch.bool:
        if nodes.shape != (num_nodes,):
            raise ValueError(f"The mask {name} has shape {list(nodes.shape)} for {num_nodes} nodes")
        return nodes
    if nodes.dim() > 1:
        raise ValueError(f"{name} must be one-dimensional, got shape {list(nodes.shape)}")
    check_index(nodes, num_nodes, name)
    has_mask_length = nodes.numel() == num_nodes >= _MIN_INTEGER_MASK_LENGTH
    if nodes.dtype == torch.uint8 or (has_mask_length and nodes.max() <= 1):
        raise ValueError(
            f"{name} of dtype {nodes.dtype} could be a mask or row indices: pass a bool mask, or "
            "the int64 indices of the selected nodes"
        )
    return nodes.long().reshape(-1)


def to_node_index(nodes: Any, num_nodes: int, name: str) -> Tensor:
    """Return the int64 row indices that `nodes`, a mask or indices, selects."""
    nodes = to_node_tensor(nodes, num_nodes, name)
    return nodes.nonzero()[:, 0] if nodes.dtype == torch.bool else nodes
