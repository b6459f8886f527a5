"""What the presets of all tasks share."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from pyg_sage_ext.graph.indexed import IndexedGraph, NodeType
from pyg_sage_ext.training.data import GraphDataModule

# Up to these sizes, one step on the whole training graph costs about as much as a sampled one.
_MAX_WHOLE_GRAPH_NODES = 50_000
_MAX_WHOLE_GRAPH_EDGES = 2_000_000
_MAX_IDS = 1 << 17


@dataclass(frozen=True)
class TrainingConfig:
    """One run's defaults.

    Attributes:
        name: The stem of its checkpoint's file name.
        model, data: Arguments of the module, and attributes of the data module.
        min_delta: The least gain in `selection_score` that postpones early stopping.
        decay: That of the weights' moving average.
    """

    name: str
    model: dict[str, Any]
    data: dict[str, Any]
    max_epochs: int
    early_stopping_epochs: int
    min_delta: float = 0.0
    decay: float = 0.9


class Task:
    """A Lightning module, its data module, and their presets."""

    module_class: ClassVar[Any]
    datamodule_class: ClassVar[Any]

    def prepare_data(self, graph: Any, seed: int) -> tuple[Any, dict[str, Any]]:
        """Return the graph to train on, and the module's arguments that follow from it."""
        return graph, {}

    def get_data_options(self, preset: str) -> dict[str, Any]:
        """Return those default arguments of the data module that only its constructor reads."""
        return {}

    def get_config(self, preset: str, data: Any, options: dict[str, Any]) -> TrainingConfig:
        """Return the defaults, given all of the user's `options`."""
        raise NotImplementedError


def count_ids(data: GraphDataModule, node_type: NodeType = None) -> int:
    return min(len(data.list_trained_nodes(node_type)), _MAX_IDS)


def list_featureless_types(graph: IndexedGraph) -> list[NodeType]:
    return [name for name in graph.node_counts if not graph.has_features(name)]


def get_typed_options(data: GraphDataModule, id_types: Iterable[NodeType]) -> dict[str, Any]:
    """Return the arguments of `TypedGraphSAGE` that describe the graph."""
    graph = data.graph
    return {
        "in_channels": {name: graph.x_dict[name].shape[1] for name in graph.node_counts},
        "edge_types": [list(edge_type or ()) for edge_type in graph.relations],
        "node_type": graph.seed_type,
        "num_ids": {name: count_ids(data, name) for name in sorted(id_types, key=str)},
    }


def is_small_graph(data: GraphDataModule, options: dict[str, Any]) -> bool:
    """Whether to take steps on the whole graph, which a `batch_size` rules out."""
    node_count = sum(data.graph.node_counts.values()) - int((~data.visible).sum())
    edge_count = sum(len(csr.col) for csr in data.train_graph.list_edges())
    is_small = node_count <= _MAX_WHOLE_GRAPH_NODES and edge_count <= _MAX_WHOLE_GRAPH_EDGES
    return is_small and "batch_size" not in options


def get_typed_model(preset: str, data: GraphDataModule, options: dict[str, Any]) -> dict[str, Any]:
    if preset == "paper" or "encoder" in options:
        raise ValueError("`preset='paper'` and `encoder` are not options for a typed graph")
    graph = data.graph
    id_types = graph.node_counts if "id_channels" in options else list_featureless_types(graph)
    return get_typed_options(data, id_types) | {"num_layers": get_num_layers(options, 2)}


def get_num_layers(options: dict[str, Any], default: int) -> int:
    return options.get("num_layers", len(options.get("num_neighbors", range(default))))


def get_paper_fanouts(num_layers: int) -> list[int]:
    return {1: [25], 2: [10, 25]}.get(num_layers, [10, 10] + [5] * (num_layers - 2))


def get_shared_options(
    data: GraphDataModule, options: dict[str, Any], width: int
) -> dict[str, Any]:
    """Return the width of the aggregator's inner network, and without features, the id count."""
    model = {"aggr_channels": width} if options["aggregator"] in ("pool", "lstm") else {}
    if data.graph.is_structural or "id_channels" in options:
        model["num_ids"] = count_ids(data)
    return model


def build_paper_config(
    model: dict[str, Any], data: GraphDataModule, options: dict[str, Any], steps: int | None = None
) -> TrainingConfig:
    num_layers = get_num_layers(options, 2)
    if "id_channels" in options:
        model = model | {"num_ids": count_ids(data)}
    batches = {
        "num_neighbors": get_paper_fanouts(num_layers),
        "replace": True,
        "steps_per_epoch": steps,
    }
    return TrainingConfig("paper", model | {"num_layers": num_layers}, batches, 10, 10, decay=0.0)


def build_sampled_config(
    name: str,
    model: dict[str, Any],
    batches: dict[str, Any],
    data: Any,
    options: dict[str, Any],
    min_steps: int = 5,
) -> TrainingConfig:
    """Add a schedule. Unless `max_epochs` is given, short epochs let validation stop it early."""
    pass_steps = math.ceil(len(data.seeds) / options.get("batch_size", batches["batch_size"]))
    steps = min(max(pass_steps, min_steps), 500 if "max_epochs" in options else 50)
    max_epochs = max(300 // steps, min(20 * pass_steps, 10_000) // steps)
    batches = batches | {"steps_per_epoch": steps}
    return TrainingConfig(name, model, batches, max_epochs, max(25 // steps, 3), 1e-3, 0.8)
