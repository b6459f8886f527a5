"""A graph of users and items, from a table of their interactions."""

from typing import Any

from pyg_sage_ext.graph.graph import TypedGraph
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.io.tables.typed import read_typed_tables
from pyg_sage_ext.io.tables.typed_options import SHARED_OPTIONS

EDGE_TYPE = ("user", "interacts", "item")

_UNUSED_OPTIONS = {
    "source", "target", "weight", "reverse_weights", "directed", "target_separator", "label",
    "label_separator", "missing_labels", "split", "edge_time", "val_from", "test_from",
}  # fmt: skip


def read_interactions(
    interactions: Any,
    items: Any = None,
    users: Any = None,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    *,
    schema: Schema | None = None,
    **options: Any,
) -> TypedGraph:
    """Read users, items and the edges `("user", "interacts", "item")`, for `fit_links`.

    Users and items each have their own ids. Every row is a link, whatever its other columns say.

    Args:
        interactions: A row for each interaction, in any format of `read_tables`.
        items, users: A row for each, whose id is in a column named as in `interactions`, or `id`.
            Its other columns become features. A column `title` or `name` is shown in results.
        user, item: The id columns of `interactions`; by default `user` and `item`, or 1 and 2.
        time: Its column of numbers or dates.
        schema: A model's, to read new tables as its training tables were read.
        **options: Those of `TableOptions`. The ones that name columns apply to `items`.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if unused := options.keys() & _UNUSED_OPTIONS:
        raise ValueError(f"`{min(unused)}` does not apply to interactions: every row is one link")
    options = (schema.options.get("dialect", {}) if schema else {}) | options
    dialect = {name: options[name] for name in ("header", "edge_header") if name in options}
    for name in options.keys() - (SHARED_OPTIONS - {"id"}):
        options[name] = {"item": options[name]}
    columns = {"source": user, "target": item, "edge_time": time}
    nodes = {name: table for name, table in (("user", users), ("item", items)) if table is not None}
    graph = read_typed_tables({EDGE_TYPE: interactions}, nodes, schema, options | columns)
    if schema is None and graph.schema is not None:
        graph.schema.options["dialect"] = dialect
    return graph
