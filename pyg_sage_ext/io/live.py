"""The live graph's input and output: adding tables, and saving."""

from collections.abc import Mapping
from typing import Any, cast

import pyarrow as pa
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from pyg_sage_ext.graph.graph import TypedGraph
from pyg_sage_ext.graph.ids import REMOVED_ID
from pyg_sage_ext.graph.indexed import EdgeType
from pyg_sage_ext.graph.mutable import MutableGraph
from pyg_sage_ext.graph.mutable_nodes import MutableNodes
from pyg_sage_ext.graph.splits import SPLITS, build_split_masks
from pyg_sage_ext.inference.live import LiveGraph
from pyg_sage_ext.io.atomic import PathLike
from pyg_sage_ext.io.storage.graph import (
    GRAPH_FORMAT,
    append_array,
    write_metadata,
    write_text,
    write_typed_graph,
)
from pyg_sage_ext.ops.csr import build_ptr


class PersistentLiveGraph(LiveGraph):
    """What `model.attach` returns: a `LiveGraph` that reads tables and writes graph directories."""

    def add_tables(self, edges: Any, nodes: Any = None, **options: Any) -> Any:
        """Call `add` with the rows of tables as `read_tables` takes them. Either may be `None`."""
        from pyg_sage_ext.io.tables.graph import read_additions
        from pyg_sage_ext.io.tables.interactions import EDGE_TYPE
        from pyg_sage_ext.io.tables.typed import read_typed_tables

        graph = self._graph
        if graph.schema is None:
            raise ValueError("`add_tables` needs a live graph that was attached to a `Graph`")
        with self.lock:
            for stored in graph.nodes.values():
                stored.rows_by_id.num_rows = stored.num_nodes
            known: Any = {key: stored.rows_by_id for key, stored in graph.nodes.items()}
            if graph.is_typed:
                if "dialect" in graph.schema.options and not isinstance(edges, Mapping | None):
                    edges = {EDGE_TYPE: edges}
                options = graph.schema.options.get("dialect", {}) | options
                tables = graph.read_by_type(edges, "edges"), graph.read_by_type(nodes, "nodes")
                new = read_typed_tables(*tables, graph.schema, {"label": []} | options, known)
                x = {key: store.get("x", store.num_nodes) for key, store in new.data.node_items()}
                stores = dict(new.data.edge_items())
                kept = {key: self._drop_stored_edges(key, store) for key, store in stores.items()}
                edge_index, weight = ({key: pair[i] for key, pair in kept.items()} for i in (0, 1))
                time = {key: store.time for key, store in stores.items() if "time" in store}
                z = self.add(x, edge_index, edge_weight=weight, time=time, ids=new.node_ids)
                for key in new.titles.keys() & graph.titles.keys():
                    titles, first = (
                        graph.titles[key],
                        graph.nodes[key].num_nodes - len(new.titles[key]),
                    )
                    titles += [*[""] * (first - len(titles)), *new.titles[key]]
                return z
            ids, data = read_additions(edges, nodes, graph.schema, known[None], **options)
            edge_index, weight = self._drop_stored_edges(None, data)
            return self.add(data.x, edge_index, edge_weight=weight, ids=ids)

    def _drop_stored_edges(self, edge_type: EdgeType, store: Any) -> tuple[Any, Any]:
        """Return the edges and weights of `store`. As the reader does, merge untimed repeats."""
        edge_index, weight = store.edge_index, store.get("edge_weight")
        if edge_type not in self._graph.edges or "time" in store:
            return edge_index, weight
        is_new = ~self._graph.find_edges(edge_type, *edge_index.to(self._graph.device))[1].cpu()
        if weight is not None and not is_new.all():
            raise ValueError("Some edges are in the graph already: call `remove_edges` first")
        return edge_index[:, is_new], weight

    def save(self, directory: PathLike, overwrite: bool = False) -> None:
        """Write the edited graph, atomically. `model.attach(open_graph(directory))` resumes it.

        Added and removed nodes have no label, and are in no split.
        """
        graph = self._graph
        with self.lock, GRAPH_FORMAT.open_writer(directory, overwrite) as manifest:
            if graph.is_typed:
                return write_typed_graph(manifest, _build_typed_graph(graph))
            nodes, edges = graph.nodes[None], graph.edges[None]
            dtype = _choose_feature_dtype(nodes)
            for rows in nodes.iter_chunks():
                if not nodes.is_structural:  # `open_graph` computes those.
                    append_array(manifest, "x", nodes.get_features(rows).to(dtype))
                edge_ids = edges.find_incoming(rows)[1]
                for name in edges.columns:
                    append_array(manifest, name, edges.get_column(name, edge_ids))
            arrays = {"ptr": build_ptr(nodes.degrees.rows), "node_key": nodes.keys.rows}
            for name, values in (arrays | _build_labels(nodes)).items():
                append_array(manifest, name, values)
            write_text(manifest, "ids", [pa.array(_list_ids(nodes), pa.string())])
            write_metadata(manifest, graph.schema, graph.class_names)


def _list_ids(nodes: MutableNodes) -> list[str]:
    rows = range(nodes.num_nodes)
    return nodes.node_ids or [REMOVED_ID if row in nodes.removed_rows else str(row) for row in rows]


def _build_typed_graph(graph: MutableGraph) -> TypedGraph:
    typed = TypedGraph(HeteroData(), {}, graph.class_names, graph.schema)
    for node_type, nodes in cast(dict[str, MutableNodes], graph.nodes).items():
        store, rows = typed.data[node_type], torch.cat([*nodes.iter_chunks()])
        typed.node_ids[node_type], store.node_key = _list_ids(nodes), nodes.keys.rows
        if nodes.has_features:
            store.x = nodes.get_features(rows).to(_choose_feature_dtype(nodes))
        if nodes.labels:
            labels = _build_labels(nodes)
            store.update(build_split_masks(labels.pop("split")) | labels)
        if titles := graph.titles.get(node_type):
            padded = enumerate([*titles, *[""] * (nodes.num_nodes - len(titles))])
            typed.titles[node_type] = ["" if row in nodes.removed_rows else t for row, t in padded]
    for edge_type, journal in graph.journals.items():
        is_removed = [graph.nodes[end].find_removed() for end in edge_type[::2]]
        typed.data[edge_type].update(journal.build_store(is_removed))
    return typed


def _choose_feature_dtype(nodes: MutableNodes) -> torch.dtype:
    """Return the attached features' dtype, or a wider one if it would round an edited value."""
    edited, dtype = nodes.edited_x.rows, nodes.base_x.dtype
    candidates = dtype, torch.promote_types(dtype, torch.float32), torch.float64
    return next(dtype for dtype in candidates if torch.equal(edited.to(dtype).double(), edited))


def _build_labels(nodes: MutableNodes) -> dict[str, Tensor]:
    """Return the arrays `split` and, if there are labels, `y`, with a row for each node."""
    count, labels = nodes.base_count, nodes.labels
    arrays = {"split": torch.full((count,), -1 if "train_mask" in labels else 0, dtype=torch.int8)}
    for code, split in enumerate(SPLITS):
        if (mask := labels.get(f"{split}_mask")) is not None and mask.shape == (count,):
            arrays["split"][mask.cpu().bool()] = code
    if (y := labels.get("y")) is not None and y.shape[:1] == (count,):
        arrays["y"] = y.cpu().to(torch.promote_types(y.dtype, torch.int8))
    for name, values in arrays.items():
        padding = values.new_full((nodes.num_nodes - count, *values.shape[1:]), -1)
        arrays[name] = torch.cat([values, padding])
        arrays[name][list(nodes.removed_rows)] = -1
    return arrays
