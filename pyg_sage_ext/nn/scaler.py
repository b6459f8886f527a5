"""Feature scaling that is fitted on the training nodes, and saved with the model."""

from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.ops.features import Features, FeatureView, scale_columns, to_dense
from pyg_sage_ext.ops.memory import iter_tiles


def has_large_offset(mean: Any, std: Any) -> Any:
    """Whether float32 arithmetic on each column, uncentred, would blur its variation."""
    return (std > 0) & (abs(mean) > 1000 * std)


class FeatureScaler(torch.nn.Module):
    """Standardises each column. Until `fit`, it changes nothing.

    With `keep_indicators`, a column that is mostly zero, or only 0 and 1, is divided by the size
    of its non-zero entries instead: standardising would overweight rare words. A column that was
    constant in training is zeroed, as nothing can have been learned about it.
    A column far from zero, such as a timestamp, is centred in float64 before it is rounded.
    """

    scale: Tensor
    offset: Tensor
    center_bits: Tensor

    def __init__(self, channels: int, keep_indicators: bool) -> None:
        super().__init__()
        self.keep_indicators = keep_indicators
        self.register_buffer("scale", torch.ones(channels))
        self.register_buffer("offset", torch.zeros(channels))
        # float64 values, held as integers so that no cast of the module can round them.
        self.register_buffer("center_bits", torch.zeros(channels, dtype=torch.long))
        self.has_center = False

    def fit(self, x: FeatureView) -> None:
        """Set the scale, offset and centre from the rows of `x`."""
        count = x.shape[0]
        # Subtracting one row avoids cancellation in the variance of large values.
        origin = x[:1].to_dense()[0].double()
        totals = origin.new_zeros(4, x.shape[1])
        for tile in iter_tiles(count, x.values):
            rows = x[tile].to_dense()
            shifted = rows - origin
            totals[0] += shifted.sum(0)
            totals[1] += shifted.square_().sum(0)
            totals[2] += (rows != 0).sum(0)
            totals[3] += (rows == 1).sum(0)
        shift, squares, nonzero, ones = totals / count
        mean, variance = origin + shift, (squares - shift**2).clamp(min=0)
        std = variance.sqrt()
        if self.keep_indicators:
            is_indicator = (nonzero < 0.5) | (nonzero == ones)
            std = torch.where(is_indicator, ((variance + mean**2) / nonzero).sqrt(), std)
        scale = torch.where(variance > 0, 1 / std, 0).clamp(max=torch.finfo(self.scale.dtype).max)
        self.scale.copy_(scale)
        center = torch.where(has_large_offset(mean, variance.sqrt()), mean, 0)
        self.center_bits.copy_(center.view(torch.long))
        self.has_center = bool(center.any())
        self.offset.copy_((center - mean) * scale)

    def forward(self, x: Features) -> Features:
        if x.shape[-1] != (channels := self.scale.size(0)):
            raise ValueError(f"The model takes {channels} features, but `x` has {x.shape[-1]}")
        if self.has_center:
            x = self._subtract_center(x)
        elif isinstance(x, Tensor) and x.dtype == torch.float64:
            x = x.to(self.scale.dtype)
        return scale_columns(x, self.scale, self.offset)

    def check_resolution(self, dtype: torch.dtype) -> None:
        """Raise if features in `dtype` cannot resolve the variation of a centred column."""
        error = self.center_bits.view(torch.float64).abs() * self.scale * torch.finfo(dtype).eps
        if dtype != torch.float64 and (error > 0.25).any():
            raise ValueError(
                f"Feature {int(error.argmax())} was float64 in training, and {dtype} rounds away "
                "its variation: pass `x` in float64"
            )

    def _subtract_center(self, x: Features) -> Features:
        center = self.center_bits.view(torch.float64)
        if isinstance(x, Tensor):
            return (x - center).to(self.scale.dtype)
        out = self.scale.new_empty(x.shape)
        for tile in iter_tiles(len(out), out):
            out[tile] = to_dense(x[tile]) - center
        return FeatureView(out)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if f"{prefix}scale" in state_dict:  # Format version 1 has no centre.
            state_dict.setdefault(f"{prefix}center_bits", torch.zeros_like(self.center_bits))
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.has_center = bool(self.center_bits.any())
