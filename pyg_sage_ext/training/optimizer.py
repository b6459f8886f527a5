"""The optimiser of all tasks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LinearLR


def build_optimizer(
    parameters: Sequence[Tensor],
    lr: float,
    weight_decay: float,
    warmup_steps: int | None,
    fused: bool,
) -> Any:
    """Return AdamW, with a schedule if there are `warmup_steps`, as Lightning takes them."""
    # In float16, squared gradients underflow, and so would the usual epsilon.
    eps = 1e-4 if parameters[0].dtype == torch.float16 else 1e-8
    # A short run at a high `lr` needs beta2 = 0.95, which decays the first gradients sooner.
    betas = 0.9, 0.95 if warmup_steps else 0.999
    optimizer = torch.optim.AdamW(parameters, lr, betas, eps, weight_decay, fused=fused)
    if not warmup_steps:
        return optimizer
    warmup = LinearLR(optimizer, 1 / (warmup_steps + 1), 1, warmup_steps)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warmup, "interval": "step"}}
