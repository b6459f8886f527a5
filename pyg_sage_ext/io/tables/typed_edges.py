"""The table of one edge type, whose two id columns name nodes of two types."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pyg_sage_ext.io.tables.database import open_database
from pyg_sage_ext.io.tables.edge_table import INTEGER_ID
from pyg_sage_ext.io.tables.numbers import parse_columns
from pyg_sage_ext.io.tables.options import TableOptions
from pyg_sage_ext.io.tables.reader import open_table
from pyg_sage_ext.io.tables.view import Dialect, MissingColumnError, TableView


class TypedEdges(NamedTuple):
    """The ids of the sources and targets, the other columns, and the options that read them."""

    title: str
    ends: list[pa.Array]
    values: dict[str, NDArray]
    options: dict[str, Any]


def read_typed_edges(
    source: Any, edge_type: tuple[str, str, str], given: dict[str, Any], time_names: Sequence[str]
) -> TypedEdges:
    """Read the columns `source` and `target`, or else those named as the node types.

    Without `edge_time`, the first of the columns `time_names` that exists holds the times.
    """
    time = given.get("edge_time")
    options = TableOptions(**{name: value for name, value in given.items() if name != "edge_time"})
    dialect = Dialect.from_options(options, "edge")
    defaults: list[Any] = [("source", "target"), edge_type[::2]] if dialect.header else ["12"]
    errors = []
    for default in defaults:
        names = options.source or default[0], options.target or default[1]
        keys = dict(zip(("`source`", "`target`"), names, strict=True))
        with open_database() as db:
            try:
                table = open_table(db, source, "edge", keys, dialect)
                indices = [table.get_column_index(name, key) for key, name in keys.items()]
            except MissingColumnError as error:
                errors.append(error)
                continue
            if indices[0] == indices[1]:
                raise ValueError(f"{table.describe_column(indices[0])} cannot hold both ends")
            if time is None:
                time = next((n for n in time_names if table.find_column(n) is not None), None)
            stored = {name: given.get(name) for name in ("source", "target", "target_separator")}
            stored |= {"weight": options.weight, "edge_time": time}
            return TypedEdges(table.title, *_read_columns(table, indices, stored), stored)
    raise errors[0]


def _read_columns(
    table: TableView, indices: list[int], options: dict[str, Any]
) -> tuple[list[pa.Array], dict[str, NDArray]]:
    cells, values = table.load_cells(), {}
    ends = [table.read_text(index, cells.column(index), "nfc_normalize({})") for index in indices]
    for attribute, option in ("edge_weight", "weight"), ("time", "edge_time"):
        if options[option]:
            index = table.get_column_index(options[option], f"`{option}`")
            values[attribute] = column = parse_columns(table, [index], cells)[0].values
            is_valid = np.isfinite(column) & ((column >= 0) | (attribute == "time"))
            if count := (~is_valid).sum():
                location = table.describe_column(index)
                found = f"{count:,} rows, first in data row {is_valid.argmin() + 1}"
                raise ValueError(f"{location} is empty or out of range in {found}")
    if separator := options["target_separator"]:
        lists = pc.split_pattern(ends[1], separator)
        targets = pc.utf8_trim_whitespace(pc.list_flatten(lists))
        is_named = pc.not_equal(targets, "")
        rows = pc.list_parent_indices(lists).filter(is_named).to_numpy()
        ends = [ends[0].take(rows), targets.filter(is_named)]
        values = {name: column[rows] for name, column in values.items()}
    for index, ids in zip(indices, ends, strict=True):
        if ids.null_count:
            raise ValueError(f"{table.describe_column(index)} is empty in {ids.null_count:,} rows")
    return [strip_decimal_points(ids) for ids in ends], values


def strip_decimal_points(ids: pa.Array) -> pa.Array:
    """Let `2.0` and `2` name one node, if all `ids` are integers."""
    is_float = pc.any(pc.ends_with(ids, ".0")).as_py()
    if is_float and pc.all(pc.match_substring_regex(ids, f"^{INTEGER_ID}$")).as_py():
        return pc.replace_substring(ids, ".0", "")
    return ids
