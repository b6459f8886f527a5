"""Validation of label tensors."""

import torch
from torch import Tensor
from torch_geometric.data import Data


def read_labels(data: Data, count: int) -> Tensor:
    """Return `data.y` as class indices `[count]` or 0/1 `[count, labels]`. Unknown is negative."""
    y = data.get("y")
    if not isinstance(y, Tensor):
        raise ValueError("Supervised training needs labels in `y`")
    if y.dim() not in (1, 2) or y.size(0) != count:
        raise ValueError(f"`y` has shape {list(y.shape)}, but there are {count} nodes")
    y = y[:, 0] if y.dim() == 2 and y.size(1) == 1 else y
    if y.is_floating_point():
        y = y.nan_to_num(-1, 0.5, 0.5)
        if (y != y.round()).any():
            raise ValueError("`y` must hold class indices or 0/1 labels, but some are not integers")
    return y.long() if y.dim() == 1 else y.to(torch.int16).clamp(-1, 2).to(torch.int8)


def is_labelled(y: Tensor) -> Tensor:
    """Return a mask `[num_nodes]` of the nodes that have at least one known label."""
    return y >= 0 if y.dim() == 1 else (y >= 0).any(1)


def count_classes(y: Tensor) -> int:
    """Return the number of classes or labels that the known labels `y` imply."""
    if y.dim() == 2:
        return y.size(1)
    classes = y.unique()
    count = max(int(classes[-1]) + 1 if len(classes) else 0, 2)
    if count > max(1000, 10 * len(classes)):
        raise ValueError(
            f"`y` has {len(classes):,} classes, but numbers them up to {count - 1:,}. Number them "
            "consecutively from 0, e.g. with `y.unique(return_inverse=True)`."
        )
    return count


def find_label_values(y: Tensor, num_values: int) -> Tensor:
    """Return a mask `[num_values]` of the classes, or for several labels of 0 and 1, in `y`."""
    is_present = torch.zeros(num_values + 1, dtype=torch.bool, device=y.device)
    return is_present.index_fill_(0, y.flatten().long().clamp(-1, num_values - 1) + 1, True)[1:]


def check_label_variety(is_present: Tensor) -> None:
    """Raise unless `is_present`, from `find_label_values`, shows two different training labels."""
    if is_present.sum() < 2:
        raise ValueError(
            f"The training labels have a single class, {is_present.nonzero()[:, 0].tolist()}, and "
            "classification needs two. A negative label means unknown, so convert labels of -1 "
            "and +1 with `(y > 0).long()`."
        )
