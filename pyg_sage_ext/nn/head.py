"""The classifier on top of an encoder."""

import torch
from torch import Tensor


class ClassificationHead(torch.nn.Linear):
    """Maps embeddings `[num_nodes, in_channels]` to logits `[num_nodes, num_classes]`.

    The logits are multiplied by `scale`. Those of a shortcut then make up `share` of them.
    """

    def __init__(self, in_channels: int, num_classes: int, scale: float, share: float) -> None:
        super().__init__(in_channels, num_classes)
        self.scale, self.share = scale, share

    def forward(self, z: Tensor, shortcut: Tensor | None = None) -> Tensor:
        return mix_logits(super().forward(z) * self.scale, shortcut, self.share)


def mix_logits(logits: Tensor, shortcut: Tensor | None, share: float) -> Tensor:
    return logits if shortcut is None else logits.lerp(shortcut.to(logits.dtype), share)
