"""A graph from a table for each edge type and node type. Each node type has its own ids."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch_geometric.data import HeteroData
from torch_geometric.utils import coalesce

from pyg_sage_ext.graph.graph import TypedGraph
from pyg_sage_ext.graph.ids import KnownIds, hash_ids, normalize_id
from pyg_sage_ext.graph.schema import Schema, SplitRule
from pyg_sage_ext.graph.summary import format_excluded, summarize_typed_graph
from pyg_sage_ext.graph.typed import get_label_store
from pyg_sage_ext.io.tables.database import format_examples, open_database
from pyg_sage_ext.io.tables.edge_table import EdgeTable, create_empty_table
from pyg_sage_ext.io.tables.node_table import NodeTable
from pyg_sage_ext.io.tables.options import TableOptions
from pyg_sage_ext.io.tables.splits import split_at_cutoffs
from pyg_sage_ext.io.tables.typed_edges import TypedEdges, read_typed_edges, strip_decimal_points
from pyg_sage_ext.io.tables.typed_options import distribute_options
from pyg_sage_ext.io.tables.view import MissingColumnError

log = logging.getLogger("pyg_sage_ext")


def read_typed_tables(
    edges: Mapping[Any, Any],
    nodes: Mapping[str, Any],
    schema: Schema | None,
    given: Mapping[str, Any],
    known: Mapping[str, KnownIds] | None = None,
) -> TypedGraph:
    """Return what `read_tables` does for dicts. A type without a table has its edges' nodes.

    With `known`, it returns only new nodes, which the edges number after the known ones.
    """
    _check_types(edges, nodes, schema, known is not None)
    known = known or defaultdict(KnownIds)
    options = distribute_options(given, edges.keys(), nodes)
    stored = {tuple(key): value for key, value in schema.options["edges"]} if schema else {}
    node_times = [options[key]["time"] for key in nodes if "time" in options[key]]
    time_names = [*node_times, "time"] if node_times else []
    tables = {
        key: read_typed_edges(source, key, stored.get(key, {}) | options[key], time_names)
        for key, source in edges.items()
    }

    graph, schemas = TypedGraph(HeteroData(), {}, None, schema), {}
    for node_type in (key for key in options if isinstance(key, str)):
        type_schema = None if schema is None else schema.node_types[node_type]
        ends = [
            (ids, table.options[role])
            for key, table in tables.items()
            for end, ids, role in zip(key[::2], table.ends, ("source", "target"), strict=True)
            if end == node_type
        ]
        source, type_options = nodes.get(node_type), options[node_type]
        if source is None:
            ids = pa.chunked_array([ids.cast(pa.string()) for ids, _ in ends], pa.string()).unique()
            ids = ids.filter(
                pa.array([name not in known[node_type] for name in ids.to_pylist()], pa.bool_())
            )
            if type_schema is not None and not type_schema.is_structural:
                if len(ids) or not known[node_type]:
                    examples = format_examples(ids[:6].to_pylist())
                    raise ValueError(
                        f"The model needs a table of {node_type!r} with the features of {examples}"
                    )
                continue
            if schema is None and len(ids) == 0:
                raise ValueError(
                    f"No edge names a node of the type {node_type!r}: its tables have no rows"
                )
            source, type_options = pa.table({"id": ids.sort()}), {"id": "id"}
        id_names = [name for _, name in ends if name] + ["id", node_type]
        schemas[node_type] = _add_nodes(
            graph, node_type, source, id_names, type_schema, type_options
        )

    # The graph has the classes and the split of the type that has labels or masks.
    main_schema = schema or schemas[str(get_label_store(graph)[0])]
    for key, table in tables.items():
        _add_edges(graph, key, table, known, options[key].get("unknown"), main_schema.split_rule)
    if schema is None:
        edge_options = [[list(key), table.options] for key, table in tables.items()]
        shared = {"directed": True, "weight": None, "edges": edge_options}
        all_options = main_schema.options | shared
        graph.schema = replace(main_schema, columns=[], options=all_options, node_types=schemas)
        log.info("%s", summarize_typed_graph(graph))
    return graph


def _check_types(
    edges: Mapping[Any, Any], nodes: Any, schema: Schema | None, is_addition: bool
) -> None:
    for key in edges:
        if not (isinstance(key, tuple) and [type(name) for name in key] == [str] * 3):
            raise ValueError(f"A key of `edges` must be (source type, name, target type): {key!r}")
    if not ((edges or is_addition) and isinstance(nodes, Mapping)):
        raise ValueError("A typed graph needs an edge table, and `nodes` as a dict by node type")
    node_types = {*nodes, *(end for key in edges for end in key[::2])}
    expected = node_types if schema is None else set(schema.node_types)
    if node_types - expected or (node_types != expected and not is_addition):
        raise ValueError(
            f"The model has the node types {sorted(expected)}, not {sorted(node_types)}"
        )


def _add_nodes(
    graph: TypedGraph,
    node_type: str,
    source: Any,
    id_names: list[str],
    schema: Schema | None,
    given: dict[str, Any],
) -> Schema:
    """Add the nodes of a table, whose ids are in the first of the columns `id_names` it has."""
    options = TableOptions(**(schema.options if schema else {}) | given)
    if schema is not None and options.label == []:  # As in `open_tables`.
        schema = replace(schema, split_rule=SplitRule("column"))
    id_names = [options.id] if options.id else id_names if options.header else ["1"]
    errors = []
    for name in id_names:
        with open_database() as db:
            EdgeTable(db, create_empty_table(["source", "target"]), TableOptions(), None)
            try:
                nodes = NodeTable(db, source, replace(options, id=name), schema)
            except MissingColumnError as error:
                if name not in error.names:
                    raise
                errors.append(error)
                continue
            graph.node_ids[node_type] = ids = nodes.list_ids()
            store = graph.data[node_type]
            store.num_nodes, store.node_key = len(ids), hash_ids(ids, True)
            store.x = nodes.build_features() if nodes.width else None
            if nodes.labels is not None or options.split or options.time:
                store.update(nodes.build_labels())
            graph.class_names = (nodes.labels and nodes.labels.names) or graph.class_names
            for index in map(nodes.table.find_column, ("name", "title")):
                if index is not None:
                    graph.titles[node_type] = nodes.read_text(index)
            for line in format_excluded(nodes.excluded_columns):
                log.warning("%s: %s", node_type, line)
            return nodes.schema
    raise errors[0]


def _find_rows(ids: pa.Array, new_ids: Sequence[str], known: KnownIds) -> NDArray:
    """Return the row of each of `ids` among the `known` ones and then `new_ids`, or -1."""
    index = pc.index_in(
        ids, strip_decimal_points(pa.array(map(normalize_id, new_ids), pa.string()))
    )
    rows = pc.add(index.cast(pa.int64()), known.num_rows).fill_null(-1).to_numpy().copy()
    if known:
        rows[rows < 0] = [known.get(name, -1) for name in ids.filter(rows < 0).to_pylist()]
    return rows


def _add_edges(
    graph: TypedGraph,
    edge_type: Any,
    table: TypedEdges,
    known: Mapping[str, KnownIds],
    unknown: str | None,
    rule: SplitRule,
) -> None:
    rows = []
    for node_type, ids in zip(edge_type[::2], table.ends, strict=True):
        rows.append(_find_rows(ids, graph.node_ids.get(node_type, []), known[node_type]))
        if examples := ids.filter(rows[-1] < 0).unique()[:6].to_pylist():
            message = f"{table.title}: {(rows[-1] < 0).sum():,} rows name an id that is not in "
            message += f"the table of {node_type!r}, such as {format_examples(examples)}"
            if unknown != "drop":
                raise ValueError(f"{message}. Add those nodes, or pass `unknown='drop'`.")
            log.warning("%s. They were dropped.", message)
    is_known, store = np.minimum(*rows) >= 0, graph.data[edge_type]
    store.edge_index = torch.from_numpy(np.stack(rows)[:, is_known])
    if "edge_weight" in table.values:
        store.edge_weight = torch.from_numpy(table.values["edge_weight"][is_known]).float()
    if (time := table.values.get("time")) is not None:
        store.time = torch.from_numpy(time[is_known])
        if rule.kind in ("number", "date"):
            store.edge_split = torch.from_numpy(split_at_cutoffs(time[is_known], rule.cutoffs))
    else:  # With times, a repeated edge is another event.
        store.edge_index, store.edge_weight = coalesce(store.edge_index, store.get("edge_weight"))
