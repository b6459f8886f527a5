"""From parsed arguments to graphs and node lists."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.arguments import check_choice
from pyg_sage_ext.graph.graph import Graph, TypedGraph
from pyg_sage_ext.graph.ids import REMOVED_ID
from pyg_sage_ext.graph.indexed import get_end_types
from pyg_sage_ext.io.tables.cells import ESCAPED
from pyg_sage_ext.io.tables.options import TableOptions

_INTERACTION_OPTIONS = "items", "users", "user", "item"


def get_table_options(args: Any) -> dict[str, Any]:
    values = {field.name: args.get(field.name) for field in fields(TableOptions)}
    if args.directed and args.undirected:
        raise ValueError("Pass --directed or --undirected, not both")
    values["directed"] = False if args.undirected else args.directed or None
    return {name: value for name, value in values.items() if value is not None}


def read_graph(args: Any, schema: Any = None) -> Any:
    """Return the graph that the arguments name, importing only the reader that it needs."""
    sources = ("edges", "graph", "graphsage", "dataset", "interactions")
    given = [name for name in sources if args[name] is not None]
    if len(given) != 1:
        raise ValueError(f"Pass exactly one of {', '.join(f'--{name}' for name in sources)}")
    options = get_table_options(args)
    applicable = {
        "edges": ["nodes", *options],
        "graphsage": ["links", "directed", "missing_labels"],
        "dataset": ["root"],
        "graph": [],
        "interactions": [*options, *_INTERACTION_OPTIONS],
    }
    for name in (*options, "nodes", "links", "root", *_INTERACTION_OPTIONS):
        if args.get(name) is not None and name not in applicable[given[0]]:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to --{given[0]}")

    if args.interactions is not None:
        from pyg_sage_ext.io.tables.interactions import read_interactions

        tables = (args.get(name) for name in _INTERACTION_OPTIONS)
        return read_interactions(args.interactions, *tables, schema=schema, **options)
    if args.edges is not None:
        from pyg_sage_ext.io.tables.graph import read_tables

        # Applying a model needs no labels, so nothing in their column can stop it.
        options = {"label": [] if schema else None} | options
        return read_tables(args.edges, args.nodes, schema=schema, **options)
    if args.graphsage is not None:
        from pyg_sage_ext.io.graphsage import read_graphsage

        return read_graphsage(args.graphsage, schema=schema, links=args.links, **options)
    if args.graph is not None:
        from pyg_sage_ext.io.storage.graph import open_graph

        return open_graph(args.graph)
    from pyg_sage_ext.io.datasets import load_dataset

    return load_dataset(args.dataset, args.root and Path(args.root))


def read_graph_for_model(args: Any, model: Any) -> Any:
    """Return the graph for a saved `model`. Without a schema, that needs a feature matrix."""
    schema = model.schema
    if args.interactions is not None and not (schema and "dialect" in schema.options):
        raise ValueError("--interactions needs a model that was trained on them")
    if model.is_typed and args.interactions is None and args.graph is None:
        raise ValueError("The model has several node types: pass --interactions or --graph")
    graph = read_graph(args, schema)
    if isinstance(graph, TypedGraph):
        return graph
    if isinstance(graph, Data):
        if schema is not None:
            raise ValueError("The model was trained on tables, so it cannot read --dataset")
        return Graph(graph, [str(row) for row in range(graph.num_nodes)], None, None)
    if schema is None and graph.schema and [c.kind for c in graph.schema.columns] != ["matrix"]:
        raise ValueError(
            "The model was trained on a feature matrix, not on columns. Give the features with "
            "--features, and a node table of ids alone."
        )
    return graph


def select_node_type(graph: Any, node_type: str | None, model: Any) -> tuple[Graph, str | None]:
    """Return the ids of `node_type`, and its name: by default the items or the labelled nodes."""
    if not (isinstance(graph, TypedGraph) and model.is_typed):
        if node_type is not None or isinstance(graph, TypedGraph):
            raise ValueError("--type and typed graphs need a model with several node types")
        return graph, None
    node_type = node_type or get_end_types(model.edge_type)[1] or model.encoder.node_type
    check_choice("--type", node_type, graph.nodes)
    return graph.nodes[node_type], node_type


def list_nodes(graph: Graph) -> tuple[Sequence[str], Tensor | None]:
    """Return the ids and rows of the nodes that have not been removed; `None` is every row."""
    if REMOVED_ID not in graph.node_ids:
        return graph.node_ids, None
    rows = [row for row, node_id in enumerate(graph.node_ids) if node_id != REMOVED_ID]
    return [graph.node_ids[row] for row in rows], torch.tensor(rows, dtype=torch.long)


def read_node_selection(
    args: Any, graph: Graph, flag: str = "only", names: Iterable[str] = ()
) -> tuple[list[str], Tensor]:
    """Return the ids in `--flag` and their rows. A file has one id per line, or a CSV id column."""
    value = args[flag]
    if not os.path.isfile(value):  # noqa: PTH113 (`Path` raises on a long list of ids)
        if re.search(r"\.(txt|csv|tsv)$", value):
            raise FileNotFoundError(f"--{flag}: the file {value} does not exist")
        cells = value.split(",")
    else:
        name = args.id or (graph.schema and graph.schema.options["id"]) or "id"
        cells = _read_id_column(
            Path(value),
            args.encoding or "utf-8",
            {"id", name.casefold(), *(other.casefold() for other in names)},
        )
    ids = [cell.strip() for cell in cells if cell.strip()]
    if escaped := {node_id for node_id in ids if re.match(ESCAPED, node_id)}:
        # In CSV that we wrote, the quote is an escape. Elsewhere it may be part of the id.
        is_csv = value.lower().endswith(".csv")
        literal = set() if is_csv else escaped.intersection(graph.node_ids)
        ids = [node_id[1:] if node_id in escaped - literal else node_id for node_id in ids]
    if not ids:
        raise ValueError(f"--{flag} names no node")
    return ids, graph.get_node_indices(ids)


def _read_id_column(path: Path, encoding: str, names: set[str]) -> list[str]:
    """Return the column that has one of `names`, or else the lines."""
    try:
        lines = path.read_text(encoding).removeprefix("\ufeff").strip().splitlines()
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"--only: {path} is not {encoding} text: pass --encoding") from error
    for delimiter in ",;\t":
        header, *rows = csv.reader(lines or [""], delimiter=delimiter)
        for index, name in enumerate(header):
            if name.strip().casefold() in names:
                return ["".join(row[index : index + 1]) for row in rows]
    return [",".join(row) for row in csv.reader(lines)]
