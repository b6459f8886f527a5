"""A graph from an edge table and a node table."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.ids import KnownIds, normalize_id
from pyg_sage_ext.graph.schema import Schema, SplitRule
from pyg_sage_ext.graph.structure import compute_structural_features
from pyg_sage_ext.graph.summary import format_summary
from pyg_sage_ext.io.atomic import to_path
from pyg_sage_ext.io.tables.database import format_examples, open_database
from pyg_sage_ext.io.tables.edge_table import EdgeTable, create_empty_table
from pyg_sage_ext.io.tables.graph_files import read_graph_file
from pyg_sage_ext.io.tables.node_table import NodeTable
from pyg_sage_ext.io.tables.options import TableOptions
from pyg_sage_ext.io.tables.splits import is_rule_replaced
from pyg_sage_ext.io.tables.typed import read_typed_tables

log = logging.getLogger("pyg_sage_ext")


def read_tables(
    edges: Any,
    nodes: Any = None,
    label: Any = None,
    *,
    schema: Schema | None = None,
    **options: Any,
) -> Any:
    """Read files, by their suffix, or data frames. Ids are text. docs/tables.md lists the formats.

    It returns a `Graph`. Given `edges` by edge type and `nodes` by node type, as dicts, it returns
    a `TypedGraph`, and each option may be such a dict too.

    Args:
        edges: A row for each edge, or a graph file, which brings its nodes and direction too.
            Other edges are undirected unless `directed=True`.
        nodes: A row for each node, whose other columns become features. Without it, the nodes
            are those of the edges, and the features are structural.
        label: The class column, or a list of 0/1 columns.
        schema: A model's, to read new tables as its training tables were read.
        **options: Those of `TableOptions`.
    """
    if isinstance(edges, Mapping):
        return read_typed_tables(edges, nodes or {}, schema, {"label": label} | options)
    with open_tables(edges, nodes, schema, label=label, **options) as (edge_table, node_table):
        data, ids = _build_data(edge_table, node_table), node_table.list_ids()
    if node_table.schema.is_structural:
        data.x = compute_structural_features(data.edge_index[1].bincount(minlength=len(ids)))
    data.update(node_table.build_labels())
    labels, schema = node_table.labels, node_table.schema
    return Graph(data, ids, (labels and labels.names) or schema.class_names, schema)


def read_additions(
    edges: Any, nodes: Any, schema: Schema, known: KnownIds, **options: Any
) -> tuple[list[str], Data]:
    """Return the new nodes' ids, and their features and edges, numbered after the `known` rows."""
    with open_tables(edges, nodes, schema, known=known, **{"label": []} | options) as tables:
        ids, data = tables[1].list_ids(), _build_data(*tables)
    if schema.is_structural:
        data.x = compute_structural_features(torch.zeros(len(ids)))
    return ids, data


@contextmanager
def open_tables(
    edges: Any, nodes: Any, schema: Schema | None, known: KnownIds | None = None, **given: Any
) -> Iterator[tuple[EdgeTable, NodeTable]]:
    """Yield the validated edge and node tables, with the options `given` over those of `schema`."""
    if schema is not None and schema.node_types:
        raise ValueError("The model has several node types: pass `edges` and `nodes` as dicts")
    stored_options = {} if schema is None else schema.options
    given = {name: value for name, value in given.items() if value is not None}
    options = TableOptions(**stored_options | given)
    for name in ("directed", "weight") if schema is not None else ():
        if bool(getattr(options, name)) != bool(stored := stored_options[name]):
            raise ValueError(f"The model was trained {'with' if stored else 'without'} `{name}`")
    if schema is not None and options.label == []:
        # A graph that is read without its labels is only for inference, so nothing in its split or
        # time columns may stop the read.
        schema = replace(schema, split_rule=SplitRule("column"))
    excluded_columns = {}
    if graph_file := read_graph_file(edges, options):
        if nodes is None or (
            isinstance(nodes, str | os.PathLike) and to_path(nodes) == graph_file.nodes.path
        ):
            nodes = graph_file.nodes
        else:
            excluded_columns = dict.fromkeys(
                graph_file.nodes.table.column_names[1:],
                "`nodes` replaces the graph file's attributes",
            )
        edges, is_directed = graph_file.edges, graph_file.is_directed
        options = replace(options, directed=given.get("directed", is_directed))
    if schema is not None:  # A model reads every graph in the direction that it was trained on.
        options = replace(options, directed=bool(stored_options["directed"]))
    stored_rule = None if schema is None else schema.split_rule
    stored_rule = None if stored_rule and is_rule_replaced(options, stored_rule) else stored_rule
    with open_database() as db:
        if edges is None and known is not None:
            names = [options.source or "source", options.target or "target", options.weight]
            edges = create_empty_table(names)
        edge_table = EdgeTable(db, edges, options, stored_rule)
        options = replace(options, directed=edge_table.is_directed)
        has_node_table = nodes is not None
        if not has_node_table:
            if options.features is not None:
                raise ValueError("`features` needs `nodes`, which gives the id of each row")
            nodes = edge_table.infer_node_table(known or KnownIds())
            options = replace(options, id=None, header=True)
            if schema is not None and not schema.is_structural:
                if len(nodes):
                    ids = format_examples(nodes["id"][:6].to_pylist())
                    raise ValueError(f"The model needs features for {ids}: pass `nodes`")
                nodes = create_empty_table(["id", *(column.name for column in schema.columns)])
                options = replace(options, features=np.empty((0, schema.matrix_width)))
        node_table = NodeTable(db, nodes, options, schema)
        if known is not None:
            _append_known_ids(edge_table, node_table.list_ids(), known)
        edge_table.join_ids(node_table.split_rule)
        if schema is None:
            edge_time = None if edge_table.time is None else edge_table.table.names[edge_table.time]
            split_rule = replace(node_table.split_rule, edge_time=edge_time)
            node_table.schema = replace(node_table.schema, split_rule=split_rule)
            edge_table.log_id_space(has_node_table)
        yield edge_table, node_table
        if schema is None:
            _log_summary(edge_table, node_table, excluded_columns)


def _log_summary(edges: EdgeTable, nodes: NodeTable, excluded_columns: dict[str, str]) -> None:
    """Log what was read. If a column was left out, it is a warning, which Python shows."""
    excluded_columns = nodes.excluded_columns | edges.excluded_columns | excluded_columns
    summary = format_summary(
        nodes.count,
        edges.count,
        edges.is_directed,
        split_sizes=[int((nodes.split == code).sum()) for code in range(3)],
        y=nodes.labels.y if nodes.labels else None,
        class_names=nodes.labels.names if nodes.labels else None,
        features=repr(nodes.schema),
        excluded_columns=excluded_columns,
    )
    log.log(logging.WARNING if excluded_columns else logging.INFO, "%s", summary)


def _append_known_ids(edges: EdgeTable, new_ids: list[str], known: KnownIds) -> None:
    """Number the table `ids` after the `known` rows, and add those that the edges mention."""
    if repeated := [name for name in new_ids if normalize_id(name) in known]:
        raise ValueError(f"{len(repeated)} new nodes are in the graph already: {repeated[:5]}")
    mentioned = map(normalize_id, edges.fetch_distinct_ids()["id"].to_pylist())
    spellings = (name if name in known else name.removesuffix(".0") for name in mentioned)
    old_ids = [name for name in dict.fromkeys(spellings) if name in known]
    edges.db.run_query("UPDATE ids SET row = row + ?", known.num_rows)
    query = "INSERT INTO ids SELECT unnest(?::VARCHAR[]), unnest(?::INTEGER[]), NULL"
    edges.db.run_query(query, old_ids, [known[name] for name in old_ids])


def _build_data(edges: EdgeTable, nodes: NodeTable) -> Data:
    batches = [edges.create_empty_batch(), *edges.iter_batches()]
    edge_index = np.empty((2, sum(len(batch["source"]) for batch in batches)), np.int64)
    for name, row in zip(("source", "target"), edge_index, strict=True):
        np.concatenate([batch.pop(name) for batch in batches], out=row)
    data = Data(nodes.build_features(), torch.from_numpy(edge_index))
    for name in batches[0]:
        data[name] = torch.from_numpy(np.concatenate([batch[name] for batch in batches]))
    return data
