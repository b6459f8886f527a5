"""The options of each table of a typed graph."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from pyg_sage_ext.arguments import check_choice
from pyg_sage_ext.io.tables.database import open_database
from pyg_sage_ext.io.tables.options import TableOptions
from pyg_sage_ext.io.tables.reader import open_table
from pyg_sage_ext.io.tables.view import Dialect, MissingColumnError

# Given once, these apply to every table.
SHARED_OPTIONS = {
    "header", "edge_header", "encoding", "edge_encoding", "delimiter", "decimal", "thousands",
    "day_first", "unknown", "duplicates", "id", "source", "target", "text_encoder",
    "category_separator",
}  # fmt: skip
_EDGE_OPTIONS = {"source", "target", "weight", "edge_time", "target_separator"}
_UNTYPED_OPTIONS = {"directed", "reverse_weights"}


def distribute_options(
    given: Mapping[str, Any], edge_types: Collection[Any], nodes: Mapping[str, Any]
) -> dict[Any, dict[str, Any]]:
    """Return the options of each node type and edge type.

    A dict gives a value for each type. Another option that names node columns belongs to the table
    that has the column `label`, or to the only one.
    """
    given = {name: value for name, value in given.items() if value is not None}
    if unused := given.keys() & _UNTYPED_OPTIONS:
        raise ValueError(f"`{min(unused)}` does not apply to a typed graph: list each edge once")
    node_types = [*nodes, *(end for key in edge_types for end in key[::2])]
    options: dict[Any, dict[str, Any]] = {key: {} for key in (*node_types, *edge_types)}
    for name, value in sorted(given.items(), key=lambda item: item[0] not in SHARED_OPTIONS):
        if isinstance(value, Mapping):
            values = value
        elif name in SHARED_OPTIONS:
            values = dict.fromkeys(options, value)
        elif name in _EDGE_OPTIONS:
            if len(edge_types) > 1:
                raise ValueError(f"Pass `{name}` as a dict by edge type, as there are several")
            values = dict.fromkeys(edge_types, value)
        elif name == "label" and value == []:
            values = dict.fromkeys(nodes, value)
        else:
            values = {_find_owner(name, given.get("label"), nodes, options): value}
        for key, type_value in values.items():
            is_shared = name in SHARED_OPTIONS and (
                not isinstance(value, Mapping) or name not in _EDGE_OPTIONS
            )
            keys = options if is_shared else edge_types if name in _EDGE_OPTIONS else node_types
            check_choice(name, key, dict.fromkeys(keys))
            options[key][name] = type_value
    return options


def _find_owner(name: str, label: Any, nodes: Mapping[str, Any], options: dict[Any, Any]) -> str:
    """Return the node type to which the option `name` applies."""
    owners = list(label) if isinstance(label, Mapping) else list(nodes)
    if len(owners) > 1 and label and not isinstance(label, Mapping):
        column = (TableOptions(label=label).label or [""])[0]
        owners = [key for key in owners if _has_column(nodes[key], column, options[key])]
        if not owners:
            raise ValueError(f"No node table has the column {column!r} (`label`)")
    if len(owners) != 1:
        raise ValueError(f"Pass `{name}` as a dict by node type, to choose among {owners}")
    return owners[0]


def _has_column(source: Any, column: str, options: dict[str, Any]) -> bool:
    dialect_options = {name: options[name] for name in options.keys() & SHARED_OPTIONS}
    dialect = Dialect.from_options(TableOptions(**dialect_options), "node")
    with open_database() as db, suppress(MissingColumnError):
        table = open_table(db, source, "node", {"`label`": column}, dialect)
        return table.find_column(column) is not None
    return False
