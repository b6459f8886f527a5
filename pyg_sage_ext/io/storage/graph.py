"""A graph directory. It is memory-mapped: processes share its pages, and it may exceed memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.graph.graph import Graph, TypedGraph
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.graph.splits import build_split_masks
from pyg_sage_ext.graph.structure import compute_structural_features
from pyg_sage_ext.io.atomic import PathLike
from pyg_sage_ext.io.storage.manifest import Manifest, StorageFormat
from pyg_sage_ext.ops.csr import CSR, check_index
from pyg_sage_ext.ops.memory import as_bytes, map_private

_NODE_ARRAYS = ("x", "y", "split", "node_key")
_EDGE_ARRAYS = ("col", "weight", "attr", "edge_split", "edge_split_weight")
_ARRAY_FILES = (f"{name}.bin" for name in ("ptr", *_NODE_ARRAYS, *_EDGE_ARRAYS))

GRAPH_FORMAT = StorageFormat(
    "graph directory",
    "graph.json",
    2,
    (*_ARRAY_FILES, "ids.arrow", "schema.safetensors", "type*.bin", "type*.arrow"),
)


def open_graph(directory: PathLike) -> Any:
    """Open what `prepare` or `live.save` wrote, after checking its checksums and indices."""
    with GRAPH_FORMAT.open_reader(directory) as manifest:
        settings = manifest.settings
        arrays = {
            name: _map_array(manifest.files[f"{name}.bin"], getattr(torch, dtype), shape)
            for name, (dtype, shape) in settings["arrays"].items()
        }
        schema = None
        if settings["schema"] is not None:
            tensors = safetensors.torch.load(manifest.files["schema.safetensors"].read_bytes())
            schema = Schema.from_state(settings["schema"], tensors)
        if "types" in settings:
            return _assemble_typed_graph(manifest, arrays, schema)
        ids = _map_text(manifest.files["ids.arrow"])
        ptr, col, count = arrays["ptr"], arrays["col"], len(ids)
        check_index(col, count, "the edges")
        lengths = {"ptr": count + 1} | dict.fromkeys(_NODE_ARRAYS, count)
        if any(len(array) != lengths.get(name, len(col)) for name, array in arrays.items()):
            raise RuntimeError("its arrays differ in length")
        if ptr.dtype != torch.long or ptr[0] != 0 or ptr[-1] != len(col) or (ptr.diff() < 0).any():
            raise RuntimeError("its edge offsets are not in order")
        if schema and schema.is_structural:
            arrays["x"] = compute_structural_features(ptr.diff())
        names = "y", "node_key", "edge_split", "edge_split_weight"
        optional = {name: arrays.get(name) for name in names}
        data = Data(
            arrays.get("x"),
            num_nodes=None if "x" in arrays else count,
            **optional,
            **build_split_masks(arrays["split"]),
        )
        csr = CSR(ptr, col, count, arrays.get("weight"), arrays.get("attr"))
        return Graph(data, ids, settings["class_names"], schema, csr)


def _assemble_typed_graph(
    manifest: Manifest, arrays: dict[str, Tensor], schema: Schema | None
) -> TypedGraph:
    graph = TypedGraph(HeteroData(), {}, manifest.settings["class_names"], schema)
    for position, key in enumerate(manifest.settings["types"]):
        prefix, store = f"type{position}-", graph.data[key if isinstance(key, str) else tuple(key)]
        store.update({k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)})
        for name, texts in ("ids", graph.node_ids), ("titles", graph.titles):
            if path := manifest.files.get(f"{prefix}{name}.arrow"):
                texts[key] = _map_text(path)
                store.num_nodes = len(texts[key])
    return graph


def write_typed_graph(manifest: Manifest, graph: TypedGraph) -> None:
    """Write the tensors and the ids of each node type and edge type, under its position."""
    stores = dict(graph.data.node_items()) | dict(graph.data.edge_items())
    for position, (key, store) in enumerate(stores.items()):
        for name, values in store.items():
            if isinstance(values, Tensor):
                append_array(manifest, f"type{position}-{name}", values)
        for name, texts in ("ids", graph.node_ids), ("titles", graph.titles):
            if key in texts:
                write_text(manifest, f"type{position}-{name}", [pa.array(texts[key], pa.string())])
    manifest.settings["types"] = list(stores)
    write_metadata(manifest, graph.schema, graph.class_names)


def append_array(manifest: Manifest, name: str, rows: Tensor | NDArray) -> None:
    """Add rows to an array's file, and keep its dtype and shape in the manifest."""
    rows = rows if isinstance(rows, Tensor) else torch.tensor(rows)
    dtype = str(rows.dtype).removeprefix("torch.")
    arrays = manifest.settings.setdefault("arrays", {})
    _, shape = arrays.setdefault(name, (dtype, [0, *rows.shape[1:]]))
    shape[0] += len(rows)
    with (manifest.files.get(f"{name}.bin") or manifest.add_file(f"{name}.bin")).open("ab") as file:
        file.write(as_bytes(rows))


def write_text(manifest: Manifest, name: str, batches: Iterable[Any]) -> None:
    """Write a column of text, such as the node ids, which comes in `batches`."""
    path = manifest.add_file(f"{name}.arrow")
    with pa.ipc.new_file(path, pa.schema({"id": pa.string()})) as file:
        for batch in batches:
            file.write(pa.record_batch({"id": batch}))


def write_metadata(
    manifest: Manifest, schema: Schema | None, class_names: list[str] | None
) -> None:
    settings = None
    if schema is not None:
        settings, arrays = schema.to_state()
        manifest.add_file("schema.safetensors").write_bytes(safetensors.torch.save(arrays))
    manifest.settings.update(schema=settings, class_names=class_names)


def _map_text(path: Path) -> StoredIds:
    return StoredIds(pa.ipc.open_file(pa.memory_map(str(path))).read_all()[0])


def _map_array(path: Path, dtype: torch.dtype, shape: list[int]) -> Tensor:
    with path.open("rb") as file:
        return map_private(file, dtype).view(shape)


class StoredIds(Sequence[str]):
    """Ids that become Python strings only as they are read."""

    def __init__(self, values: pa.ChunkedArray) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        values = self.values[index]
        return values.to_pylist() if isinstance(index, slice) else values.as_py()

    def __contains__(self, node_id: object) -> bool:
        return pc.index(self.values, node_id).as_py() >= 0

    def __iter__(self) -> Iterator[str]:
        for chunk in self.values.chunks:
            yield from chunk.to_pylist()
