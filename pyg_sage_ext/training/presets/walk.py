"""The defaults of unsupervised `fit`."""

import math
from typing import Any

from pyg_sage_ext.training.data import GraphDataModule
from pyg_sage_ext.training.presets.base import (
    Task,
    TrainingConfig,
    build_paper_config,
    build_sampled_config,
    get_num_layers,
    get_paper_fanouts,
    get_shared_options,
    get_typed_model,
    is_small_graph,
)
from pyg_sage_ext.training.tasks.walk import UnsupervisedSAGE
from pyg_sage_ext.training.tasks.walk_data import WalkDataModule


class WalkTask(Task):
    module_class, datamodule_class = UnsupervisedSAGE, WalkDataModule

    def get_config(self, preset: str, data: Any, options: dict[str, Any]) -> TrainingConfig:
        model: dict[str, Any]
        batches: dict[str, Any]
        if data.graph.is_typed:
            model = get_typed_model(preset, data, options) | {
                "loss": "softmax",
                "temperature": 0.6,
            }
            model |= {"hidden_channels": 128, "lr": 5e-3, "dropout": 0.1, "input_dropout": 0.3}
            has_features = any(map(data.graph.has_features, data.graph.node_counts))
            model["smooth_channels"] = min(sum(model["in_channels"].values()), 384) * has_features
            batches = {"num_neighbors": get_paper_fanouts(model["num_layers"]), "walk_length": 1}
            batches |= {"batch_size": _get_pair_count(data)}
            # Id embeddings learn slowly at first, so that shorter epochs would stop too early.
            return build_sampled_config("contrastive", model, batches, data, options, 20)
        if preset == "paper":
            paper = {"scaling": "standard", "lr": 1e-5, "temperature": 1.0, "negative_weight": None}
            # 50 walks of 5 steps give 250 pairs for each node, here in 10 epochs.
            steps = 25 * math.ceil(len(data.seeds) / data.batch_size)
            return build_paper_config(paper, data, options, steps)
        num_layers, in_channels = get_num_layers(options, 2), options["in_channels"]
        model = {"loss": "softmax", "temperature": 0.6, "lr": 5e-3}
        model |= {"num_layers": num_layers, "hidden_channels": 128, "batch_norm": True}
        model |= {"self_loops": True, "root_scale": 0.1}
        model |= get_shared_options(data, options, options.get("hidden_channels", 128))
        width = options.get("out_channels") or options.get("hidden_channels")
        width = model["out_channels"] = width or (256 if in_channels <= 256 else 512)
        if data.graph.is_structural:
            model |= {"lr": 1e-2, "id_channels": 128, "id_dropout": 0.2}
        else:  # At least an eighth of the embedding is trained. No shortcut is wider than `x`.
            shortcuts = min(in_channels, 3 * width // 4), min(in_channels, width // 8)
            model |= {"shortcut_channels": shortcuts if min(shortcuts) > 0 else None}
            # Few columns are seldom redundant, so that dropping most would leave nothing.
            rate = 0.7 if in_channels > 64 else 0.4 if in_channels > 16 else 0.1
            model |= {"mix_shortcuts": True, "input_dropout": rate}
        is_exact = is_small_graph(data, {}) and options["aggregator"] != "lstm"
        batches = {
            "num_neighbors": [-1] * num_layers if is_exact else get_paper_fanouts(num_layers)
        }
        batches |= {"batch_size": _get_pair_count(data), "hide_pairs": True}
        batches["walk_length"] = 3 if data.graph.is_structural else 1
        return build_sampled_config("contrastive", model, batches, data, options)


def _get_pair_count(data: GraphDataModule) -> int:
    """The pairs' edges are hidden, so they must be the smaller part of the graph."""
    return min(1024, max(sum(len(csr.col) for csr in data.train_graph.list_edges()) // 5, 2))
