"""Batch normalisation of a padded batch."""

from typing import Any

import torch
from torch import Tensor


def apply_masked_batch_norm(norm: Any, x: Tensor, mask: Any) -> Tensor:
    """Return `norm(x)` in training, for a `BatchNorm1d` that is not affine.

    Only the rows in `mask` `[num_nodes]` count towards the statistics.
    """
    count, mask = mask.sum(), mask[:, None]
    x = x.to(torch.promote_types(x.dtype, norm.running_mean.dtype))
    mean = (x * mask).sum(0) / count
    centered = x - mean
    squares = (centered * mask).square().sum(0)
    with torch.no_grad():
        variance = squares / (count - 1).clamp(min=1)
        norm.num_batches_tracked += 1
        # Without a momentum, as under stochastic weight averaging, all batches count equally.
        rate = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
        for running, value in (norm.running_mean, mean), (norm.running_var, variance):
            running += rate * (value - running)
    return centered * (squares / count + norm.eps).rsqrt()
