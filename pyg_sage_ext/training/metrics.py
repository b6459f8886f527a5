"""Ranking and classification scores, and decision thresholds. Some labels may be unknown."""

import torch
from torch import Tensor
from torch_geometric.metrics import LinkPredMRR, LinkPredNDCG, LinkPredRecall
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_average_precision, multilabel_stat_scores
from torchmetrics.utilities import dim_zero_cat

from pyg_sage_ext.ops.csr import build_ptr

DEFAULT_THRESHOLD = 0.5


class PredictionBuffer(Metric):
    """The probabilities and labels of an evaluation epoch, concatenated over all ranks."""

    probabilities: list[Tensor]
    y: list[Tensor]

    def __init__(self) -> None:
        super().__init__(compute_with_cache=False)
        self.add_state("probabilities", [], dist_reduce_fx="cat")
        self.add_state("y", [], dist_reduce_fx="cat")

    def update(self, probabilities: Tensor, y: Tensor) -> None:
        self.probabilities.append(probabilities)
        self.y.append(y)

    def compute(self) -> tuple[Tensor, Tensor]:
        return dim_zero_cat(self.probabilities).cpu(), dim_zero_cat(self.y).cpu()


def decide_labels(probabilities: Tensor, multilabel: bool, threshold: float) -> Tensor:
    """Return class indices `[num_nodes]`, or with `multilabel`, 0/1 `[num_nodes, num_labels]`."""
    if multilabel:
        return (probabilities.double() > threshold).long()
    if probabilities.size(1) == 2:
        return (probabilities[:, 1].double() > threshold).long()
    return probabilities.argmax(1)


def choose_threshold(probabilities: Tensor, y: Tensor) -> float:
    """Return the threshold with the best macro-F1 for two classes, or micro-F1 for several labels.

    Among equally good ones it is the nearest to one half, which more classes always get.
    """
    if y.dim() == 2:
        values, is_positive = probabilities[y >= 0], y[y >= 0] == 1
    elif probabilities.size(1) == 2:
        values, is_positive = probabilities[:, 1], y == 1
    else:
        return DEFAULT_THRESHOLD
    count, positive_count = len(values), int(is_positive.sum())
    if positive_count in (0, count):
        return DEFAULT_THRESHOLD

    values, order = values.double().sort()
    distinct = torch.cat([values.new_zeros(1), values.unique_consecutive()])
    midpoints = distinct[:-1].lerp(distinct[1:], 0.5)
    thresholds = torch.cat([values.new_tensor([DEFAULT_THRESHOLD]), midpoints])
    rejected = torch.searchsorted(values, thresholds, right=True)
    false_negatives = build_ptr(is_positive[order])[rejected].double()
    scores = 2 * (positive_count - false_negatives) / (count - rejected + positive_count)
    if y.dim() == 1:
        scores += 2 * (rejected - false_negatives) / (rejected + count - positive_count)
    best = thresholds[scores >= scores.max() - 1e-12]
    return float(best[(best - DEFAULT_THRESHOLD).abs().argmin()])


def compute_classification_scores(
    probabilities: Tensor, y: Tensor, threshold: float = DEFAULT_THRESHOLD
) -> dict[str, float]:
    """Return micro-F1, macro-F1, and the mean ROC AUC of the classes that occur and do not."""
    multilabel, count = y.dim() == 2, probabilities.size(1)
    predicted, truth = decide_labels(probabilities, multilabel, threshold), y.to(torch.int8)
    if not multilabel:
        # One-hot, as the multiclass metrics need a confusion matrix, which is quadratic in the
        # classes. A class that the model never saw is one more, which it never predicts.
        classes = torch.arange(count + 1)
        predicted = (predicted[:, None] == classes).to(torch.int8)
        truth = (y.clamp(max=count)[:, None] == classes).to(torch.int8)
    true_positives, false_positives, _, false_negatives, _ = multilabel_stat_scores(
        predicted, truth, truth.size(1), average=None, ignore_index=-1, validate_args=False
    ).t()
    totals = 2 * true_positives + false_positives + false_negatives
    f1 = 2 * true_positives / totals.clamp(min=1)
    areas = _compute_roc_areas(probabilities, truth[:, :count])
    return {
        "micro_f1": float(2 * true_positives.sum() / totals.sum().clamp(min=1)),
        "macro_f1": float((f1 if multilabel else f1[totals > 0]).mean()),
        "roc_auc": float(areas.mean()) if len(areas) else 0.5,
    }


def compute_average_precision(probabilities: Tensor, y: Tensor) -> float:
    """Return the mean average precision of the classes that occur; of two, the rarer one's."""
    truth = y if y.dim() == 2 else (y[:, None] == torch.arange(probabilities.size(1))).long()
    counts = (truth == 1).sum(0)
    classes = counts.nonzero()[:, 0]
    classes = (
        classes[counts[classes].argmin(keepdim=True)]
        if y.dim() == 1 and len(counts) == 2
        else classes
    )
    scores = [
        binary_average_precision(
            probabilities[:, c], truth[:, c].long(), ignore_index=-1, validate_args=False
        )
        for c in classes.tolist()
    ]
    return float(torch.stack(scores).mean()) if scores else 0.0


def _compute_roc_areas(probabilities: Tensor, truth: Tensor) -> Tensor:
    """Return the ROC AUC of each column that has both 0 and 1, from the ranks of its positives."""
    scores, is_positive = (
        probabilities.masked_fill(truth < 0, torch.inf).t().contiguous(),
        truth.t() == 1,
    )
    ordered = scores.sort().values
    ranks = torch.searchsorted(ordered, scores) + torch.searchsorted(ordered, scores, right=True)
    positives, negatives = is_positive.sum(1), (truth == 0).sum(0)
    areas = ((ranks * is_positive).sum(1) - positives**2).double() / (2 * positives * negatives)
    return areas[positives * negatives > 0]


def compute_ranking_scores(indices: Tensor, links: Tensor) -> dict[str, float]:
    """Return the recall, NDCG and MRR of the rankings `indices`, for (ranking, target) `links`."""
    metrics = {"recall": LinkPredRecall, "ndcg": LinkPredNDCG, "mrr": LinkPredMRR}
    indices = indices.masked_fill(indices < 0, int(links[1].max()) + 1)
    scores = {}
    for name, metric_class in metrics.items():
        metric = metric_class(indices.size(1))
        metric.sync_on_compute = metric._to_sync = False  # Every rank has all the links.
        metric.update(indices, links)
        scores[name] = float(metric.compute())
    return scores
