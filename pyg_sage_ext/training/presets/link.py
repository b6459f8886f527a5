"""The defaults of `fit_links`."""

import math
from dataclasses import replace
from typing import Any

from pyg_sage_ext.graph.indexed import get_end_types
from pyg_sage_ext.graph.links import is_bipartite
from pyg_sage_ext.training.presets.base import (
    Task,
    TrainingConfig,
    get_num_layers,
    get_typed_options,
    list_featureless_types,
)
from pyg_sage_ext.training.presets.walk import WalkTask
from pyg_sage_ext.training.tasks.link import LinkSAGE
from pyg_sage_ext.training.tasks.link_data import LinkDataModule
from pyg_sage_ext.training.tasks.pinsage_data import PinSAGEDataModule


class LinkTask(Task):
    module_class, datamodule_class = LinkSAGE, LinkDataModule

    def get_config(self, preset: str, data: Any, options: dict[str, Any]) -> TrainingConfig:
        graph, (src_type, dst_type) = data.graph, get_end_types(data.edge_type)
        model: dict[str, Any] = {"edge_type": data.edge_type, "warmup_steps": 5}
        if not graph.is_typed:  # The unsupervised encoder, as its shortcuts rank links well.
            encoder = WalkTask().get_config(preset, data, options).model
            model |= {k: v for k, v in encoder.items() if k not in ("loss", "temperature")}
            model["temperature"] = 0.1
        else:
            # A user gets no id embedding, so that a new one is ranked for as well as an old one.
            is_user = {src_type} if is_bipartite(data.edge_type) else set()
            has_ids = {dst_type, *list_featureless_types(graph)} - is_user
            has_other_edges = not is_user or any(key[2] != src_type for key in graph.relations)
            model |= get_typed_options(data, has_ids) | {"other_types": [dst_type]}
            model |= {
                "num_layers": get_num_layers(options, 1 + has_other_edges),
                "hidden_channels": 128,
            }
            model |= {"lr": 1e-2, "dropout": 0.1, "id_channels": 128, "id_dropout": 0.3}
            model |= {"input_dropout": 0.3, "weight_decay": 0.1}
            model["content_weight"] = 0.0 if dst_type in list_featureless_types(graph) else 0.5
            model["history_channels"] = 64 if is_user else 0
        fanouts = [50, *[10] * model["num_layers"]][: model["num_layers"]]
        # In one node type, the hidden links must be the smaller part of the graph.
        limit = (
            len(data.seeds)
            if is_bipartite(data.edge_type)
            else len(data.train_graph.links.col) // 5
        )
        batches = {"num_neighbors": fanouts, "batch_size": min(512, max(limit, 2))}
        steps = min(max(math.ceil(len(data.seeds) / 512), 20), 100)
        return TrainingConfig(
            "link", model, batches | {"steps_per_epoch": steps}, 30, 8, decay=0.95
        )


class PinSAGETask(LinkTask):
    datamodule_class = PinSAGEDataModule

    def get_data_options(self, preset: str) -> dict[str, Any]:
        return {"num_negatives": 500}

    def get_config(self, preset: str, data: Any, options: dict[str, Any]) -> TrainingConfig:
        config = super().get_config(preset, data, options)
        model = config.model | {"margin": 1.0, "history_channels": 0, "content_weight": 0.0}
        return replace(config, name="pinsage", model=model, max_epochs=20)
