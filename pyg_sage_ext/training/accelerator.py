"""A launch's accelerator, and the role of this process in it."""

from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities import rank_zero_only


def choose_accelerator(devices: Any = 1) -> str:
    """Return "cuda" or "cpu". Lightning's "auto" would also pick MPS, which has no float64."""
    # `is_available` also detects an unusable GPU, but after it a forked rank cannot use CUDA.
    has_cuda = torch.cuda.device_count() > 0 and (devices != 1 or torch.cuda.is_available())
    return "cuda" if has_cuda else "cpu"


def is_first_process() -> bool:
    """Whether this process is or will start rank 0. It needs no process group."""
    return vars(rank_zero_only)["rank"] == 0 and LightningEnvironment().node_rank() == 0
