"""The defaults of supervised `fit`."""

import copy
from typing import Any

import torch

from pyg_sage_ext.graph.graph import Graph, TypedGraph, count_nodes, unwrap_data, with_data
from pyg_sage_ext.graph.labels import count_classes, is_labelled, read_labels
from pyg_sage_ext.graph.splits import read_masks
from pyg_sage_ext.graph.typed import get_label_store
from pyg_sage_ext.ops.random import subsample_nodes
from pyg_sage_ext.training.data import GraphDataModule
from pyg_sage_ext.training.presets.base import (
    Task,
    TrainingConfig,
    build_paper_config,
    build_sampled_config,
    get_num_layers,
    get_shared_options,
    get_typed_model,
    is_small_graph,
)
from pyg_sage_ext.training.tasks.node import SupervisedSAGE
from pyg_sage_ext.training.tasks.node_data import NodeDataModule

# With more labels, a linear classifier on the smoothed features adds little.
_MAX_SHORTCUT_LABELS = 20_000
# The shortcut's later layers are square in the number of classes.
_MAX_SHORTCUT_CLASSES = 2048
# Below this adjusted homophily, a class depends on patterns that take more layers to see.
_MIN_HOMOPHILY = 0.25


class NodeTask(Task):
    module_class, datamodule_class = SupervisedSAGE, NodeDataModule

    def prepare_data(self, graph: Any, seed: int) -> tuple[Any, dict[str, Any]]:
        """Hold out validation labels if there are none, and count the classes outside the tests."""
        graph = with_data(graph, copy.copy(unwrap_data(graph)))
        _, data = get_label_store(graph)
        masks = read_masks(data, count_nodes(data), exclusive=True)
        y = read_labels(data, count_nodes(data))
        has_label = is_labelled(y)
        names = (
            graph.schema.class_names
            if isinstance(graph, Graph | TypedGraph) and graph.schema
            else None
        )
        is_known = (masks["train"] | masks["val"]) & has_label
        num_classes = len(names) if names else count_classes(y[is_known])
        if not (masks["val"] & has_label).any():
            nodes = (masks["train"] & has_label).nonzero()[:, 0]
            val_nodes = subsample_nodes(nodes, min(len(nodes) // 6, 10_000), seed)
            data.val_mask = masks["val"].index_fill(0, val_nodes, True)
            data.train_mask = masks["train"] & ~data.val_mask
        options = {"num_classes": num_classes, "multilabel": y.dim() == 2}
        return graph, options

    def get_data_options(self, preset: str) -> dict[str, Any]:
        return {} if preset == "paper" else {"max_val_nodes": 10_000}

    def get_config(self, preset: str, data: Any, options: dict[str, Any]) -> TrainingConfig:
        if data.graph.is_typed:
            return _build_typed_config(preset, data, options)
        if preset == "paper":
            paper = {"scaling": "standard", "lr": 1e-2, "logit_scale": 1.0}
            return build_paper_config(paper, data, options)
        if "encoder" in options:  # Its depth is unknown, as is its largest stable `lr`.
            batches = {"num_neighbors": [25, 10], "batch_size": 1024}
            return build_sampled_config("residual", {"lr": 6e-3}, batches, data, options)
        is_small, is_structural = is_small_graph(data, options), data.graph.is_structural
        is_deep = is_small and not is_structural and compute_homophily(data) < _MIN_HOMOPHILY
        depth = 4 if is_deep else 3 if is_small and is_structural else 2
        width = 128 if not is_small else 64 if options["num_classes"] < 10 else 96
        width = options.get("hidden_channels", width)
        model = {"residual": True, "input_layer": is_small} | get_shared_options(
            data, options, width
        )
        model |= {"num_layers": get_num_layers(options, depth), "hidden_channels": width}
        has_few_labels = len(data.seeds) <= _MAX_SHORTCUT_LABELS
        if has_few_labels and not is_structural and options["num_classes"] <= _MAX_SHORTCUT_CLASSES:
            model["shortcut_share"] = "auto"
        if is_small:
            model["dropout"] = 0.3 if is_deep or options["in_channels"] < 64 else 0.5
        else:
            model["dropout"] = 0.4 if has_few_labels else 0.1
        return _build_residual_config(model, data, options)


def compute_homophily(data: NodeDataModule) -> float:
    """Return how much more often training edges join equal labels than chance would, up to 1."""
    csr, is_seed = data.train_graph.csr, torch.zeros_like(data.visible)
    is_seed[data.seeds] = True
    ends = csr.get_pairs()
    y = data.y[ends[:, is_seed[ends].all(0) & (ends[0] != ends[1])]]
    if y.size(1) < 100:  # Too few to tell.
        return 1.0
    # Several labels count as one class for each combination.
    y = y if y.dim() == 2 else y.flatten(0, 1).unique(dim=0, return_inverse=True)[1].view(2, -1)
    chance = float((y.flatten().bincount() / y.numel()).square().sum())
    return (float((y[0] == y[1]).float().mean()) - chance) / max(1 - chance, 1e-6)


def _build_typed_config(
    preset: str, data: GraphDataModule, options: dict[str, Any]
) -> TrainingConfig:
    model = get_typed_model(preset, data, options)
    model["dropout"] = 0.5 if is_small_graph(data, options) else 0.1
    # The shortcut has a column for each feature and id, on each of up to this many metapaths.
    columns = sum([*model["in_channels"].values(), *model["num_ids"].values()]) * len(
        model["edge_types"]
    )
    if len(data.seeds) <= _MAX_SHORTCUT_LABELS and columns * options["num_classes"] <= 1 << 22:
        model["shortcut_share"] = "auto"
    return _build_residual_config(model, data, options)


def _build_residual_config(
    model: dict[str, Any], data: GraphDataModule, options: dict[str, Any]
) -> TrainingConfig:
    """Add the optimiser's settings, the batches and the schedule of supervised training."""
    model, depth = model | {"warmup_steps": 5, "weight_decay": 0.01}, model["num_layers"]
    if not is_small_graph(data, options):
        batches = {"num_neighbors": [25, 10, *[5] * depth][:depth], "batch_size": 1024}
        return build_sampled_config("residual", model | {"lr": 1e-2}, batches, data, options)
    # An LSTM's time follows the longest neighbourhood.
    fanouts = [10 if options["aggregator"] == "lstm" else -1] * depth
    batches = {"num_neighbors": fanouts, "batch_size": len(data.seeds), "steps_per_epoch": 5}
    return TrainingConfig("residual", model | {"lr": 2e-2}, batches, 60, 5, 1e-3, 0.8)
