"""The reader for the original GraphSAGE file format."""

import json
import logging
import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from pyg_sage_ext.arguments import check_choice
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.io.atomic import PathLike
from pyg_sage_ext.io.tables.database import format_examples
from pyg_sage_ext.io.tables.graph import read_tables
from pyg_sage_ext.io.tables.node_table import load_matrix

log = logging.getLogger("pyg_sage_ext")


def read_graphsage(
    prefix: PathLike,
    *,
    schema: Schema | None = None,
    directed: bool | None = None,
    links: Literal["ids", "positions"] | None = None,
    missing_labels: list[str] | None = None,
) -> Graph:
    """Read `PREFIX-G.json`, and any `-class_map.json`, `-feats.npy` and `-id_map.json`.

    Nodes without `val` and `test` flags are dropped, as the authors' code drops them. Their
    `-walks.txt` is not read, since walks are sampled during training.

    Args:
        prefix: The files' common prefix.
        schema: A trained model's schema, to read another graph for that model.
        directed: Pass messages only from each edge's source to its target.
        links: Whether a link identifies its endpoints by ids (networkx 2 and later) or by their
            positions in the node list (1.x). It is needed only where the file is ambiguous.
        missing_labels: As in `read_tables`.
    """
    prefix = os.path.expanduser(prefix)  # noqa: PTH111 (`Path` would drop a trailing slash)
    path = Path(f"{prefix}-G.json")
    graph = _read_json(path)
    try:
        nodes, link_list = graph["nodes"], graph["links" if "links" in graph else "edges"]
        node_ids = np.array([str(node["id"]) for node in nodes], object)
        pairs = _find_link_positions(path, nodes, link_list, links)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is not networkx node-link JSON: {error!r}") from error

    indices = [position for position, node in enumerate(nodes) if "val" in node and "test" in node]
    if not indices:
        raise ValueError(f"No node in {path} has the flags `val` and `test`")
    if count := len(nodes) - len(indices):
        log.warning("%s: %d nodes lack the flags `val` and `test`, and were dropped", path, count)
    sources, targets = node_ids[pairs[np.isin(pairs, indices).all(1)].T]
    edges = pa.table([sources, targets], schema=pa.schema({"source": "str", "target": "str"}))
    ids, split = (
        node_ids[indices].tolist(),
        [_read_split(path, nodes[position]) for position in indices],
    )
    labels = _read_class_map(Path(f"{prefix}-class_map.json"), ids)
    table = pa.table({"id": pa.array(ids, pa.string()), "split": split} | labels)
    options: dict[str, Any] = {name: name for name in ("id", "source", "target", "split")}
    options |= {"directed": directed, "missing_labels": missing_labels}
    options["features"] = _read_features(str(prefix), ids)
    return read_tables(edges, table, list(labels) or None, schema=schema, **options)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON in a Unicode encoding: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must contain a JSON object, got {type(content).__name__}")
    return content


def _read_split(path: Path, node: dict[str, Any]) -> str:
    for name in "test", "val":
        if node[name] not in (True, False):
            raise ValueError(f"{path}: `{name}` of node {node['id']!r} must be true or false")
        if node[name]:
            return name
    return "train"


def _find_link_positions(
    path: Path, nodes: list[Any], link_list: list[Any], links: str | None
) -> np.ndarray:
    """Return each link's two positions in the node list, `[num_links, 2]`."""
    endpoints = [link[endpoint] for link in link_list for endpoint in ("source", "target")]
    positions = {
        "ids": {node["id"]: position for position, node in enumerate(nodes)},
        "positions": {position: position for position in range(len(nodes))},
    }
    check_choice("links", links, (*positions, None))
    interpretations = [
        np.array([position[endpoint] for endpoint in endpoints], np.int64).reshape(-1, 2)
        for mode, position in positions.items()
        if links in (None, mode) and all(endpoint in position for endpoint in endpoints)
    ]
    if not interpretations:
        examples = format_examples(
            [endpoint for endpoint in endpoints if endpoint not in positions[links or "ids"]]
        )
        raise ValueError(f"{path} has links to nodes that it does not list, such as {examples}")
    if np.array_equal(interpretations[0], interpretations[-1]):
        return interpretations[0]

    # In the right interpretation, a link marked as removed touches a held-out node. And networkx
    # writes the links node by node, so that their sources ascend.
    held_out = np.array([bool(node.get("val") or node.get("test")) for node in nodes])
    removed = np.array([bool(link.get("train_removed")) for link in link_list])
    for is_consistent in (
        [held_out[pairs[removed]].any(1).all() for pairs in interpretations],
        [(np.diff(pairs[:, 0]) >= 0).all() for pairs in interpretations],
    ):
        if sum(is_consistent) == 1:
            return interpretations[int(np.argmax(is_consistent))]
    raise ValueError(
        f"The links in {path} could name ids or positions: pass "
        "`links='ids'` or `links='positions'`"
    )


def _read_class_map(path: Path, node_ids: list[str]) -> dict[str, pa.Array]:
    if not path.exists():
        return {}
    classes = _read_json(path)
    values = [classes.get(name) for name in node_ids]
    shapes = {len(v) if isinstance(v, list) else None for v in values if v is not None}
    if len(shapes) != 1:
        raise ValueError(f"{path} must map ids to one class each, or to equally long 0/1 lists")
    if (width := shapes.pop()) is None:
        return {"label": pa.array([None if v is None else str(v) for v in values], pa.string())}
    flags = np.array([[np.nan] * width if value is None else value for value in values], float)
    return {str(index): pa.array(column) for index, column in enumerate(flags.T)}


def _read_features(prefix: str, node_ids: list[str]) -> np.ndarray | None:
    if not (path := Path(f"{prefix}-feats.npy")).exists():
        return None
    matrix, rows = load_matrix(path), _read_json(Path(f"{prefix}-id_map.json"))
    if missing_ids := [name for name in node_ids if rows.get(name) not in range(len(matrix))]:
        raise ValueError(
            f"{prefix}-id_map.json gives no row of {path} for {len(missing_ids)} nodes, such as "
            f"{format_examples(missing_ids)}"
        )
    return matrix[[int(rows[name]) for name in node_ids]]
