"""The parts of a job that every implementation does alike."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.speed.meter import time_calls
from benchmarks.speed.workloads import Shape

NEGATIVES = 20


def iter_endlessly(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def get_layer_widths(shape: Shape) -> list[tuple[int, int]]:
    return [(shape.features, shape.width)] + [(shape.width, shape.width)] * (len(shape.fanout) - 1)


def apply_activation(h: Tensor, is_last: bool) -> Tensor:
    """Apply the paper's ReLU and normalisation, as our encoder does."""
    return F.normalize(h if is_last else h.relu())


def time_layer(
    conv: torch.nn.Module, call: Callable[[Tensor], Tensor], x: Tensor, seconds: float
) -> dict[str, float]:
    """Forward and backward, to the input too, as for any layer but a model's first."""
    x = x.requires_grad_()

    def run_step() -> None:
        x.grad = None
        conv.zero_grad()
        call(x).sum().backward()

    return time_calls(run_step, seconds)


def time_training(
    model: torch.nn.Module, compute_loss: Callable[[], Tensor], seconds: float
) -> dict[str, float]:
    """A bare loop with Adam, fused where torch can: the peers run without Lightning's overhead."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=torch.__version__ >= "2.4")

    def run_step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return time_calls(run_step, seconds)


def compute_pair_loss(
    encode_nodes: Callable[[Tensor], Tensor], edge_index: Tensor, count: int
) -> Tensor:
    """The peers take random edges for pairs, which is cheaper than our walks."""
    pairs = edge_index[:, torch.randint(edge_index.size(1), (count + NEGATIVES,))]
    seeds, inverse = torch.cat([pairs[0, :count], pairs[1]]).unique(return_inverse=True)
    anchor, positive, negatives = encode_nodes(seeds)[inverse].split([count, count, NEGATIVES])
    return (
        -F.logsigmoid((anchor * positive).sum(1)).mean()
        - F.logsigmoid(-anchor @ negatives.t()).mean()
    )
