"""The unsupervised losses, and a ranking metric."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from pyg_sage_ext.ops.linear import apply_linear
from pyg_sage_ext.ops.memory import allocate_like
from pyg_sage_ext.ops.normalize import l2_normalize


def compute_walk_loss(
    anchor: Tensor,
    positive: Tensor,
    negatives: Tensor,
    temperature: float = 1.0,
    negative_weight: float | None = None,
) -> Tensor:
    r"""The paper's loss, averaged over pairs.

    .. math::
        -\log \sigma(z_u z_v / T) - Q \, E_n \log \sigma(-z_u z_n / T)

    `anchor` and `positive` are `[pairs, d]`; all pairs share the `[Q, d]` negatives. As in the
    paper they are summed, unless `negative_weight` replaces Q.
    """
    positive_term = F.logsigmoid((anchor * positive).sum(1) / temperature).mean()
    negative_term = F.logsigmoid(anchor @ negatives.t() / -temperature).mean()
    weight = len(negatives) if negative_weight is None else negative_weight
    return -positive_term - weight * negative_term


def compute_softmax_loss(
    z: Tensor,
    anchors: Tensor,
    candidates: Tensor,
    temperatures: Sequence[float],
    types: Tensor | None = None,
) -> Tensor:
    """Return the cross-entropy of each anchor's positive, `candidates[i]`, among all `candidates`.

    Both index the rows of `z`. Its channels are split into one group for each temperature: a low
    one separates near nodes, and a high one forms clusters. Given the rows' node `types`, only
    candidates of the positive's type compete with it.
    """
    labels = torch.arange(len(anchors), device=z.device)
    # The anchor itself, and copies of its positive, are not negatives.
    is_excluded = (candidates == anchors[:, None]) | (candidates == candidates[labels, None])
    if types is not None:
        is_excluded |= types[candidates] != types[candidates[labels, None]]
    is_excluded.diagonal().fill_(False)
    bias = z.new_zeros(is_excluded.shape).masked_fill_(is_excluded, -torch.inf)
    losses = []
    for part, temperature in zip(z.tensor_split(len(temperatures), 1), temperatures, strict=True):
        part = l2_normalize(part)
        queries, keys = (
            part.index_select(0, anchors) / temperature,
            part.index_select(0, candidates),
        )
        losses.append(F.cross_entropy(torch.addmm(bias, queries, keys.t()), labels))
    return torch.stack(losses).mean()


def compute_reciprocal_ranks(
    anchor: Tensor, positive: Tensor, negatives: Tensor, is_excluded: Tensor | None = None
) -> Tensor:
    """Return 1 / rank `[num_pairs]` of each positive among `negatives`. A tie counts half."""
    margin = anchor @ negatives.t() - (anchor * positive).sum(1, keepdim=True)
    margin = margin if is_excluded is None else margin.masked_fill(is_excluded, -torch.inf)
    return 1 / (1 + (margin > 1e-6).sum(1) + (margin.abs() <= 1e-6).sum(1) / 2)


def compute_link_losses(
    queries: Tensor,
    anchors: Tensor,
    positives: Tensor,
    negatives: Tensor,
    bias: Tensor,
    margin: float | None,
) -> Tensor:
    """Return the loss `[num_links]` of each of `positives`, for its query `queries[anchors]`.

    It is the cross-entropy among the `negatives`, or the mean hinge loss with a `margin`. `bias`
    `[num_queries, num_negatives]` is added to the scores of the negatives, and -inf skips one.
    """
    # With a finite bias, a query that skips every negative still has a gradient.
    finite_bias = torch.clamp(bias, min=-1e4, out=allocate_like(bias, *bias.shape))
    logits = apply_linear(queries, negatives, addend=finite_bias).float()
    scores = (queries.index_select(0, anchors) * positives).sum(1)
    if margin is None:
        return F.softplus(_LogSumExp.apply(logits).index_select(0, anchors) - scores)
    hinges = (logits.index_select(0, anchors) - scores[:, None] + margin).relu()
    return hinges.sum(1) / bias.isfinite().sum(1).clamp(min=1)[anchors]


class _LogSumExp(torch.autograd.Function):
    """`logsumexp(1)` through torch's fused softmax, which the backward pass reuses."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        probabilities = torch.softmax(logits, 1, out=allocate_like(logits, *logits.shape))
        ctx.save_for_backward(probabilities)
        return logits.amax(1) - probabilities.amax(1).log()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (probabilities,) = ctx.saved_tensors
        return torch.mul(
            grad[:, None], probabilities, out=allocate_like(grad, *probabilities.shape)
        )
