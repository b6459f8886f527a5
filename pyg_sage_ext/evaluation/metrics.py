"""A run's scores beside those of its baselines: the content of `metrics.json`."""

from typing import Any

from torch_geometric.data import Data

from pyg_sage_ext.evaluation.baselines import (
    compute_sgc_features,
    reset_trained_weights,
    score_baselines,
)
from pyg_sage_ext.evaluation.embeddings import score_embeddings
from pyg_sage_ext.evaluation.probe import NodeEncoder, Splits, compute_reported_scores, run_probe
from pyg_sage_ext.graph.graph import Graph, count_nodes
from pyg_sage_ext.graph.labels import is_labelled, read_labels
from pyg_sage_ext.graph.splits import read_masks
from pyg_sage_ext.graph.typed import get_label_store
from pyg_sage_ext.training.module import SAGEModule
from pyg_sage_ext.training.tasks.node import SupervisedSAGE

EMBEDDING_SCORES = ("micro_f1", "few_shot", "nmi", "link_recall")


def evaluate_model(model: SAGEModule, data: Data | Graph, inductive: bool = True) -> dict[str, Any]:
    """Return the best epoch's validation scores and, if there are test nodes, test scores.

    An unsupervised model gets the `EMBEDDING_SCORES`, of which micro-F1 is a linear probe's. Those
    and the baselines use up to 10,000 nodes of each split. `behind` maps each main score to the
    baselines that beat the model on it.
    """
    best = model.get_best_metrics()
    metrics: dict[str, Any] = {k: value for k, value in best.items() if k.startswith("val_")}
    if model.is_typed:  # The baselines read one node type.
        return metrics | _score_typed_model(model, data) | {"behind": {}}
    splits = Splits.from_data(data, inductive)
    has_labels = bool(len(splits.nodes["train"]) and len(splits.nodes["test"]))
    scores, baselines = {}, score_baselines(splits) if has_labels else {}
    if isinstance(model, SupervisedSAGE) and has_labels:
        nodes = splits.masks["test"] & is_labelled(splits.y)
        probabilities = model.predict(splits.graphs["test"], nodes)
        scores = compute_reported_scores(probabilities, splits.y[nodes], model.threshold)
    elif not isinstance(model, SupervisedSAGE) and splits.masks["test"].any():
        scores = score_encoder(splits, model.embed)
        baselines["SGC"] = baselines.get("SGC", {}) | score_embeddings(splits, compute_sgc_features)
        baselines["untrained encoder"] = score_encoder(splits, reset_trained_weights(model).embed)
    if scores:
        metrics |= {f"test_{name}": value for name, value in scores.items()}
        metrics["baselines"] = baselines
    return metrics | {"behind": _find_better_baselines(metrics)}


def _score_typed_model(model: SAGEModule, data: Any) -> dict[str, float]:
    if not isinstance(model, SupervisedSAGE):
        return {}
    store = get_label_store(data)[1]
    y = read_labels(store, count_nodes(store))
    if not (nodes := read_masks(store, len(y), False)["test"] & is_labelled(y)).any():
        return {}
    scores = compute_reported_scores(model.predict(data, nodes), y[nodes], model.threshold)
    return {f"test_{name}": value for name, value in scores.items()}


def score_encoder(splits: Splits, encode: NodeEncoder) -> dict[str, float]:
    """Return the probe's scores, if there are labels, and those of `score_embeddings`."""
    has_labels = len(splits.nodes["train"]) and len(splits.nodes["test"])
    return (run_probe(splits, encode) if has_labels else {}) | score_embeddings(splits, encode)


def list_comparisons(metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Return each main score's value by method, ending with "GraphSAGE"."""
    if "ndcg" in metrics:
        return metrics["ndcg"]
    baselines, names = metrics.get("baselines", {}), ["micro_f1", "average_precision"]
    names = (
        list(EMBEDDING_SCORES)
        if "val_mrr" in metrics or "untrained encoder" in baselines
        else names
    )
    comparisons = {
        name: {method: scores[name] for method, scores in baselines.items() if name in scores}
        | {"GraphSAGE": metrics[f"test_{name}"]}
        for name in names
        if f"test_{name}" in metrics
    }
    if not comparisons and "val_mrr_untrained" in metrics:
        return {
            "val_mrr": {
                "untrained encoder": metrics["val_mrr_untrained"],
                "GraphSAGE": metrics["val_mrr"],
            }
        }
    if not comparisons and "val_micro_f1" in metrics:
        return {"val_micro_f1": {"GraphSAGE": metrics["val_micro_f1"]}}
    return comparisons


def _find_better_baselines(metrics: dict[str, Any]) -> dict[str, list[str]]:
    better = {
        name: [method for method, value in values.items() if value > values["GraphSAGE"] + 1e-6]
        for name, values in list_comparisons(metrics).items()
    }
    return {name: methods for name, methods in better.items() if methods}
