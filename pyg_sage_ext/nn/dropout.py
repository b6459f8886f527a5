"""Dropout of whole feature columns, and of single values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.ops.dispatch import is_eager
from pyg_sage_ext.ops.features import Features, scale_columns


class ColumnDropout(torch.nn.Module):
    """In training, zero each column of `[num_nodes, channels]` with probability `p`."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Features) -> Features:
        ones = torch.ones(x.shape[-1], dtype=x.dtype, device=x.device)
        return scale_columns(x, F.dropout(ones, self.p)) if self.training else x


class FastDropout(torch.nn.Dropout):
    """`Dropout` that takes four decisions from each random draw, the main cost on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p > 0 and isinstance(x, Tensor) and is_eager(x)):
            return super().forward(x)
        bits = x.new_empty(x.numel() // 4 + 1, dtype=torch.long).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
        is_kept = draws >= min(round(self.p * 2**16), 2**16 - 1) - 2**15
        return x * is_kept.to(x.dtype).mul_(1 / (1 - self.p))
