"""A graph with the user's ids and class names."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import NodeStorage

from pyg_sage_ext.graph.ids import (
    REMOVED_ID,
    hash_ids,
    lookup_rows,
    normalize_id,
    parse_integer_ids,
)
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.ops.csr import CSR


@dataclass(eq=False, repr=False)
class Graph:
    """What the readers return. Text stays off `data`, where it would break PyG's loaders.

    Attributes:
        data: Features, edges and, where they exist, labels and split masks. Its `node_key` is a
            hash of each id, by which an LSTM orders neighbours. With edge times, `edge_split` is
            the first split that sees each edge, as an index into `SPLITS`, and
            `edge_split_weight` `[num_edges, 2]` holds the weights in training and validation.
        node_ids: Each row's id, as text.
        class_names: Each class's name, or `None` without labels.
        schema: How columns became features, or `None` if the graph did not come from tables.
        index: The edges of a graph directory, which then has no `data.edge_index`.
    """

    data: Data
    node_ids: Sequence[str]
    class_names: list[str] | None
    schema: Schema | None
    index: CSR | None = None

    def __post_init__(self) -> None:
        if self.schema is not None and "node_key" not in self.data:
            self.data.node_key = hash_ids(self.node_ids, not self.schema.has_exact_text)

    @functools.cached_property
    def integer_ids(self) -> Tensor:
        return parse_integer_ids(self.node_ids)

    def get_node_indices(self, ids: Iterable[str]) -> Tensor:
        """Return the row of each of `ids`."""
        ids = [normalize_id(node_id) for node_id in ids]
        required = set(ids) - {REMOVED_ID}
        all_ids = enumerate(map(normalize_id, self.node_ids))
        return lookup_rows({node_id: row for row, node_id in all_ids if node_id in required}, ids)

    def __repr__(self) -> str:
        edges = self.data.num_edges if self.index is None else self.index.col.size(0)
        return (
            f"Graph(nodes={len(self.node_ids)}, edges={edges}, features={self.data.num_features})"
        )


@dataclass(eq=False, repr=False)
class TypedGraph:
    """A `Graph` with several node types, each of which has its own ids.

    Attributes:
        data: The features and edges, and on one node type, any labels and split masks.
        node_ids: For each node type, each row's id, as text.
        class_names, schema: As in `Graph`.
        titles: For some node types, a name to show for each node.
    """

    data: HeteroData
    node_ids: dict[str, Sequence[str]]
    class_names: list[str] | None
    schema: Schema | None
    titles: dict[str, Sequence[str]] = field(default_factory=dict)

    @functools.cached_property
    def nodes(self) -> dict[str, Graph]:
        """For each node type, a `Graph` without edges, which looks up its ids."""
        schemas = self.schema.node_types if self.schema else {}
        return {
            name: Graph(Data(**self.data[name]), ids, self.class_names, schemas.get(name))
            for name, ids in self.node_ids.items()
        }

    def __repr__(self) -> str:
        counts = ", ".join(f"{name}={len(ids)}" for name, ids in self.node_ids.items())
        return f"TypedGraph({counts}, edges={self.data.num_edges})"


def unwrap_data(graph: Any) -> Any:
    """Return the PyG container that `graph` is or holds."""
    return graph.data if isinstance(graph, Graph | TypedGraph) else graph


def with_data(graph: Any, data: Any) -> Any:
    """Return `data`, with the ids and the schema of `graph` if it has them."""
    return replace(graph, data=data) if isinstance(graph, Graph | TypedGraph) else data


def get_data(graph: Any) -> Data:
    """Return the homogeneous `Data` that `graph` is or holds."""
    data = graph.data if isinstance(graph, Graph) else graph
    if not isinstance(data, Data):
        raise TypeError(f"Expected one homogeneous `Data` or `Graph`, got {type(graph).__name__}")
    return data


def count_nodes(data: Data | NodeStorage) -> int:
    """Return the number of nodes. Without `x` or `num_nodes`, the labels or masks give it."""
    names = (
        ("y", "train_mask", "val_mask", "test_mask")
        if data.get("x") is None and "num_nodes" not in data
        else ()
    )
    sizes = [
        len(value) for name in names if isinstance(value := data.get(name), Tensor) and value.dim()
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unable to accurately infer 'num_nodes'")
        return max([data.num_nodes or 0, *sizes])
