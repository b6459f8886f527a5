"""Files that hold a whole graph, as an edge table and a node table."""

import io
import os
import re
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

import numpy as np
import pyarrow as pa
import scipy.io
import scipy.sparse

from pyg_sage_ext.io.atomic import to_path
from pyg_sage_ext.io.tables.compression import get_format_suffix, open_decompressed
from pyg_sage_ext.io.tables.frames import format_scalar
from pyg_sage_ext.io.tables.options import TableOptions
from pyg_sage_ext.io.tables.view import FileTable

GRAPH_SUFFIXES = (".gml", ".graphml", ".gexf", ".adjlist", ".mtx")

# What Gephi and yEd add to each node.
_DRAWING_ATTRIBUTES = {"r", "g", "b", "size", "x", "y"}, {"shape_type", "x", "y"}

# A Matrix Market header can claim any size, so its nodes without an edge are limited.
MAX_ISOLATED_NODES = 10_000_000


class GraphFile(NamedTuple):
    edges: FileTable
    nodes: FileTable
    is_directed: bool


def read_graph_file(source: Any, options: TableOptions) -> GraphFile | None:
    """Return the tables of `source`, with the column names in `options`, if it is a graph file."""
    if not isinstance(source, str | os.PathLike) or not (path := to_path(source)).is_file():
        return None
    if (suffix := get_format_suffix(path)) not in GRAPH_SUFFIXES:
        return None
    import networkx as nx

    names = options.id or "id", options.source or "source", options.target or "target"
    with open_decompressed(path) as file:
        content = file.read()
    try:
        if suffix == ".mtx":
            edges, nodes, is_directed = _read_matrix_market(content, *names)
        else:
            graph = _parse_networkx(content, suffix, options)
            edges, nodes, is_directed = *_convert_networkx(graph, *names), graph.is_directed()
    except (
        nx.NetworkXException,
        ParseError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        hint = " Name its encoding with `encoding`." if isinstance(error, UnicodeError) else ""
        raise ValueError(f"{path} is not a valid {suffix} file: {error}.{hint}") from error
    return GraphFile(FileTable(path, edges), FileTable(path, nodes), is_directed)


def _parse_networkx(content: bytes, suffix: str, options: TableOptions) -> Any:
    import networkx as nx

    if suffix == ".graphml":
        return nx.read_graphml(io.BytesIO(content))
    if suffix == ".gexf":
        # networkx knows only some spellings of the namespace, and the default weight not at all.
        pattern = rb"""xmlns=["']https?://(www\.)?gexf\.net/[\w.]+["']"""
        content = re.sub(pattern, b'xmlns="http://www.gexf.net/1.2draft"', content, count=1)
        graph = nx.read_gexf(io.BytesIO(content))
        if any(weight is not None for *_, weight in graph.edges(data="weight")):
            graph.graph.setdefault("edge_default", {}).setdefault("weight", 1)
        return graph
    text = content.decode(options.edge_encoding or options.encoding).removeprefix("\ufeff")
    if suffix == ".adjlist":
        lines = [line for line in text.splitlines() if line.strip() and line[0] != "#"]
        if any(line.endswith("}") for line in lines):
            raise ValueError("it has edge attributes, so it is a multi-line adjacency list")
        return nx.parse_adjlist(
            lines, " # ", create_using=nx.DiGraph if options.directed else nx.Graph
        )
    # networkx refuses a repeated edge unless the file declares a multigraph.
    if not re.search(r"\bmultigraph\s+1", text):
        text = re.sub(r"(?m)^\s*graph\s*\[", "graph [ multigraph 1 ", text, count=1)
    # It reads `1e-05` as 1 unless there is a decimal point, and knows `NaN` only in capitals.
    parts = text.split('"')
    parts[::2] = [
        re.sub(r"(?<=\s)([-+]?\d+)(?=[eE][-+]?\d)", r"\1.0", part).replace(" NaN", " NAN")
        for part in parts[::2]
    ]
    text = '"'.join(parts)
    graph = nx.parse_gml(text.splitlines(), label="id")
    labels = {node: str(label) for node, label in graph.nodes(data="label") if label is not None}
    if len(set(labels.values())) == len(graph):  # GML's ids are integers, and its labels names.
        for _, attributes in graph.nodes(data=True):
            del attributes["label"]
        graph = nx.relabel_nodes(graph, labels)
    return graph


def _convert_networkx(graph: Any, id_name: str, *endpoint_names: str) -> tuple[pa.Table, pa.Table]:
    nodes = _build_columns([values for _, values in graph.nodes(data=True)], graph, "node")
    for style in _DRAWING_ATTRIBUTES:
        nodes = {n: v for n, v in nodes.items() if n not in style or not style <= nodes.keys()}
    ids = dict(zip(graph, map(str, graph), strict=True))
    if (name := next((n for n in nodes if n.casefold() == id_name.casefold()), None)) is not None:
        values = nodes.pop(name).to_pylist()
        ids = ids if id_name == "id" else dict(zip(graph, values, strict=True))
    if "label" in nodes and nodes["label"].to_pylist() == list(ids.values()):
        del nodes["label"]  # GEXF repeats the id there.
    edge_list = list(graph.edges(data=True))
    edges = _build_columns([edge[2] for edge in edge_list], graph, "edge")
    edges = {
        n: v for n, v in edges.items() if n.casefold() not in map(str.casefold, endpoint_names)
    }
    for end, name in enumerate(endpoint_names):
        edges[name] = pa.array([ids[edge[end]] for edge in edge_list], pa.string())
    return pa.table(edges), pa.table({id_name: pa.array(ids.values(), pa.string())} | nodes)


def _build_columns(records: list[dict[str, Any]], graph: Any, role: str) -> dict[str, pa.Array]:
    """Return each attribute as text. Nested ones, which hold the drawing style, are skipped."""
    defaults, columns = graph.graph.get(f"{role}_default", {}), {}
    for name in dict.fromkeys(name for record in (defaults, *records) for name in record):
        values = [record.get(name, defaults.get(name)) for record in records]
        if not any(isinstance(value, dict) for value in values):
            texts = [None if value is None else format_scalar(value) for value in values]
            columns[str(name)] = pa.array(texts, pa.string())
    return columns


def _read_matrix_market(
    content: bytes, id_name: str, source_name: str, target_name: str
) -> tuple[pa.Table, pa.Table, bool]:
    """Each entry is an edge from its row to its column. The ids count from 1, as in the file."""
    row_count, column_count, entry_count, _, field, _ = scipy.io.mminfo(io.BytesIO(content))
    if row_count != column_count:
        raise ValueError(f"an adjacency matrix is square, but this is {row_count} x {column_count}")
    if entry_count > len(content):
        raise ValueError(f"it declares {entry_count:,} entries in {len(content):,} bytes")
    if row_count - 2 * entry_count > MAX_ISOLATED_NODES:
        raise ValueError(f"it has over {MAX_ISOLATED_NODES:,} nodes without an edge, the limit")
    matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(content), spmatrix=False))
    matrix.eliminate_zeros()
    is_directed = (matrix != matrix.T).nnz > 0
    matrix = matrix if is_directed else scipy.sparse.tril(matrix)
    edges = {source_name: matrix.row + 1, target_name: matrix.col + 1}
    edges |= {} if field == "pattern" else {"weight": matrix.data.real}
    return pa.table(edges), pa.table({id_name: np.arange(row_count) + 1}), is_directed
