"""A run's training curves, scores and embeddings, as one figure."""

import functools
from pathlib import Path
from typing import Any

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.manifold import TSNE
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.evaluation.metrics import list_comparisons
from pyg_sage_ext.graph.graph import Graph, TypedGraph, count_nodes, get_data
from pyg_sage_ext.graph.indexed import get_end_types
from pyg_sage_ext.graph.labels import read_labels
from pyg_sage_ext.graph.splits import read_masks
from pyg_sage_ext.io.atomic import open_atomic_file
from pyg_sage_ext.ops.random import subsample_nodes
from pyg_sage_ext.training.module import SAGEModule
from pyg_sage_ext.training.tasks.link import LinkSAGE
from pyg_sage_ext.training.tasks.node import SupervisedSAGE

_PLOTTED_NODES = 1200
_TITLES = {
    "micro_f1": "Test micro-F1",
    "average_precision": "Test average precision",
    "few_shot": "Few-shot accuracy",
    "nmi": "Clustering NMI",
    "link_recall": "Link recall at 20",
    "warm users": "NDCG at 20, warm users",
    "cold users": "NDCG at 20, cold users",
    "cold items": "NDCG at 20, cold items",
    "val_mrr": "Held-out link MRR",
    "val_micro_f1": "Validation micro-F1",
}
_BLUE, _ORANGE, _GREY = "#2a6fb0", "#e0812b", "#b5b9bf"


def draw_report(path: Path, model: SAGEModule, data: Data | Graph, metrics: dict[str, Any]) -> None:
    """Write a PNG of the training curves, the scores and a t-SNE of the embeddings."""
    figure = Figure(figsize=(15, 5), layout="constrained")
    left, middle, right = figure.subfigures(1, 3, False, width_ratios=[1, 1.25, 1.4])[0]
    _plot_curves(left.subplots(2, sharex=True), model)
    _plot_scores(middle, metrics)
    _plot_embeddings(right.subplots(), model, data)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with open_atomic_file(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=110)


def _plot_curves(axes: Any, model: SAGEModule) -> None:
    score, label = model.selection_metrics[0], "held-out link MRR"
    if isinstance(model, SupervisedSAGE):
        score, label = "val_micro_f1", "validation micro-F1"
    elif isinstance(model, LinkSAGE):
        score, label = "val_ndcg", "validation NDCG at 20"
    for ax, name, color in (axes[0], "train_loss", _ORANGE), (axes[1], score, _BLUE):
        logged = [epoch for epoch in model.history if name in epoch]
        ax.plot([e["step"] for e in logged], [e[name] for e in logged], color=color, marker=".")
    if model.history:
        best = model.history[model.best_epoch]
        for ax in axes:
            ax.axvline(best["step"], color="black", linewidth=0.8, label="best epoch")
        if score == "val_encoder_mrr":
            axes[1].lines[0].set_label("trained channels")
            curve = [
                (epoch["step"], epoch["val_mrr"]) for epoch in model.history if "val_mrr" in epoch
            ]
            axes[1].plot(*zip(*curve, strict=True), color=_GREY, label="all channels")
        if "val_mrr_untrained" in best:
            axes[1].axhline(best["val_mrr_untrained"], color=_GREY, ls="--", label="all, untrained")
        axes[1].legend(frameon=False, fontsize=8)
    axes[0].set(title="Training", ylabel="training loss")
    axes[1].set(xlabel="step", ylabel=label)


def _plot_scores(figure: Any, metrics: dict[str, Any]) -> None:
    comparisons = list_comparisons(metrics)
    for index, (name, bars) in enumerate(comparisons.items()):
        ax = figure.add_subplot(min(len(comparisons), 2), (len(comparisons) + 1) // 2, index + 1)
        is_behind = name in metrics["behind"]
        colors = [*[_GREY] * (len(bars) - 1), _ORANGE if is_behind else _BLUE]
        container = ax.barh(list(bars), list(bars.values()), 0.6, color=colors)
        ax.bar_label(container, fmt="%.3f", padding=3, fontsize=8)
        ax.set_title(_TITLES[name] + "\n(behind a baseline)" * is_behind, fontsize=10)
        ax.set(xlim=(0, 1.3), xticks=[0, 0.5, 1])
        ax.tick_params(labelsize=8)


def _plot_embeddings(ax: Any, model: SAGEModule, graph: Any) -> None:
    node_type = get_end_types(model.edge_type)[1] or getattr(model.encoder, "node_type", None)
    data = graph.nodes[node_type].data if node_type else get_data(graph)
    count = count_nodes(data)
    nodes = subsample_nodes(torch.arange(count), _PLOTTED_NODES)
    points = _project_to_2d(model.embed(graph, nodes, node_type))
    is_test = read_masks(data, count, False)["test"][nodes]
    y = None if data.y is None else read_labels(data, count)[nodes]
    classes = torch.full((len(nodes),), -1) if y is None or y.dim() == 2 else y
    counts = classes[classes >= 0].bincount()
    legend_size = min(10, int(counts.count_nonzero()))
    legend_classes = counts.argsort(descending=True)[:legend_size].tolist()
    palette = dict(zip(sorted(legend_classes), colormaps["tab10"](range(10)), strict=False))
    other = (0.6, 0.65, 0.7, 1.0)
    colors = torch.tensor([tuple(palette.get(index, other)) for index in classes.tolist()])
    ax.scatter(*points[~is_test].T, c=colors[~is_test], s=9, alpha=0.45, linewidths=0)
    ax.scatter(*points[is_test].T, c=colors[is_test], s=22, marker="^", ec="black", lw=0.5)

    names = graph.class_names if isinstance(graph, Graph | TypedGraph) else None
    labels = {i: (names[i][:24] if names else f"class {i}").replace("$", r"\$") for i in palette}
    build_handle = functools.partial(Line2D, [], [], linestyle="")
    handles = [build_handle(marker="o", color=palette[i], label=labels[i]) for i in palette]
    if is_test.any():
        handles.append(build_handle(marker="^", c="black", fillstyle="none", label="unseen (test)"))
    if handles:
        position = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
        ax.legend(handles=handles, frameon=False, fontsize=9, **position)
    ax.set(title="Embeddings (t-SNE)", xticks=[], yticks=[])


def _project_to_2d(z: Tensor) -> Tensor:
    z = z.float()
    if len(z) < 10 or z.size(1) < 3 or z.std(0).max() < 1e-6:
        return torch.nn.functional.pad(z, (0, 1))[:, :2]
    tsne = TSNE(perplexity=min(30, len(z) / 4), max_iter=400, random_state=0)
    return torch.from_numpy(tsne.fit_transform(z.numpy()))
