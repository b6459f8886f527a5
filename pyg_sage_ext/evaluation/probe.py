"""Inductive evaluation of node representations, by a logistic regression on them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.graph.graph import Graph, get_data
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.graph.labels import is_labelled, read_labels
from pyg_sage_ext.graph.pyg import from_pyg
from pyg_sage_ext.graph.splits import SPLITS, read_masks, restrict_to_split
from pyg_sage_ext.ops.random import subsample_nodes
from pyg_sage_ext.training.metrics import (
    DEFAULT_THRESHOLD,
    choose_threshold,
    compute_average_precision,
    compute_classification_scores,
)

# Maps a graph and some of its nodes to `[len(nodes), channels]`.
NodeEncoder = Callable[[IndexedGraph, Tensor], Tensor]


@dataclass(frozen=True)
class Splits:
    """For each split, its nodes' mask, its labelled nodes and the graph that it may see."""

    graphs: dict[str, IndexedGraph]
    nodes: dict[str, Tensor]
    y: Tensor
    masks: dict[str, Tensor]

    @staticmethod
    def from_data(data: Data | Graph, inductive: bool = True, max_nodes: int = 10_000) -> Splits:
        """Build the splits of `data`, each of which is a fixed sample of up to `max_nodes`."""
        graph = from_pyg(data, torch.float32)
        masks = read_masks(get_data(data), graph.num_nodes, inductive)
        y = torch.full((graph.num_nodes,), -1)
        y = y if get_data(data).y is None else read_labels(get_data(data), graph.num_nodes)
        hidden = {"train": masks["val"] | masks["test"], "val": masks["test"] & ~masks["val"]}
        graphs = dict.fromkeys(SPLITS, graph)
        if inductive:
            graphs |= {name: restrict_to_split(graph, name, ~mask) for name, mask in hidden.items()}
        nodes = {
            split: subsample_nodes((mask & is_labelled(y)).nonzero()[:, 0], max_nodes)
            for split, mask in masks.items()
        }
        return Splits(graphs, nodes, y, masks)

    def score_predictions(
        self, probabilities: Tensor, split: str = "test", threshold: float = DEFAULT_THRESHOLD
    ) -> dict[str, float]:
        return compute_reported_scores(probabilities, self.y[self.nodes[split]], threshold)

    def score_with_threshold(
        self, predict: Callable[[str], Tensor], split: str = "test"
    ) -> dict[str, float]:
        """Score `predict(split)`, at the threshold that is best for `predict("val")`."""
        threshold = DEFAULT_THRESHOLD
        if len(self.nodes["val"]):
            threshold = choose_threshold(predict("val"), self.y[self.nodes["val"]])
        return self.score_predictions(predict(split), split, threshold)


def compute_reported_scores(probabilities: Tensor, y: Tensor, threshold: float) -> dict[str, float]:
    """Return the scores of training, and the average precision, which suits imbalanced classes."""
    scores = compute_classification_scores(probabilities, y, threshold)
    return scores | {"average_precision": compute_average_precision(probabilities, y)}


def run_probe(splits: Splits, encode: NodeEncoder, standardize: bool = True) -> dict[str, float]:
    """Return the test scores of a linear classifier, whose penalty validation chooses."""
    rows = {split: encode(splits.graphs[split], splits.nodes[split]) for split in SPLITS}
    # float64 is rounded only once it is centred.
    rows = {split: x.to(torch.promote_types(x.dtype, torch.float32)) for split, x in rows.items()}
    if standardize:
        mean, std = rows["train"].mean(0), rows["train"].std(0, correction=0)
        rows = {split: (x - mean) / torch.where(std > 1e-8, std, 1) for split, x in rows.items()}
    rows = {split: x.float() for split, x in rows.items()}
    y = splits.y[splits.nodes["train"]]
    penalties = (100.0, 10.0, 1.0) if len(rows["val"]) else (10.0,)
    candidates = [_fit_classifier(rows["train"], y, penalty) for penalty in penalties]

    def score_candidate(predict: Callable[[Tensor], Tensor], split: str) -> dict[str, float]:
        return splits.score_with_threshold(lambda name: predict(rows[name]), split)

    if len(candidates) > 1:
        candidates.sort(key=lambda predict: -score_candidate(predict, "val")["micro_f1"])
    return score_candidate(candidates[0], "test")


def predict_class_frequencies(y: Tensor, count: int) -> Tensor:
    """Return the frequency of each class in `y`, as probabilities `[count, num_classes]`."""
    if y.dim() == 1:
        return (y.bincount() / len(y)).expand(count, -1)
    return ((y == 1).sum(0) / (y >= 0).sum(0).clamp(min=1)).expand(count, -1)


def _fit_classifier(x: Tensor, y: Tensor, penalty: float) -> Callable[[Tensor], Tensor]:
    if y.dim() == 1 and len(y.unique()) < 2:
        return lambda rows: predict_class_frequencies(y, len(rows))
    model = LogisticRegression(alpha=penalty, max_iter=300)
    model = model if y.dim() == 1 else OneVsRestClassifier(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "Label .* is present in all training examples")
        model.fit(x.numpy(), y.clamp(min=0).numpy())

    def predict(rows: Tensor) -> Tensor:
        out = np.zeros((len(rows), model.classes_.max() + 1), np.float32)
        out[:, model.classes_] = model.predict_proba(rows.numpy())
        return torch.from_numpy(out)

    return predict
