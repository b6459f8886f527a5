"""Inference of each node column's type, from training nodes alone."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from pyg_sage_ext.io.tables.categories import infer_separator, split_items
from pyg_sage_ext.io.tables.cells import MISSING, is_number_like, parse_number
from pyg_sage_ext.io.tables.numbers import cast_columns
from pyg_sage_ext.io.tables.options import TableOptions
from pyg_sage_ext.io.tables.text import count_words
from pyg_sage_ext.io.tables.view import UNNAMED_INDEX, TableView

COLUMN_TYPES = ("numeric", "categorical", "text", "vector")
VECTOR_SEPARATOR = r"[,;\s]+"

_INFERENCE_ROWS = 2000
_SERIAL_NAME = re.compile(r"(^|[\W_])(id|no|nr|index|idx|row|key)$")

# Columns of these names are never features unless they are asked for.
_RESERVED = {"": "it has no name", "label": "pass `label` to train on it", "split": "it is a split"}


def choose_column_types(
    table: TableView, sample: pa.Table, options: TableOptions, reserved: set[int]
) -> tuple[dict[int, str], dict[str, str]]:
    """Return each feature column's type by index, and why others are left out, by name.

    `reserved` are the id, label, split and time.
    """
    column_types = {
        table.get_column_index(name, f"`{column_type}`"): column_type
        for column_type in COLUMN_TYPES
        for name in getattr(options, column_type) or ()
    }
    listed = {table.get_column_index(name, "`columns`") for name in options.columns or ()}
    named = listed | set(column_types)
    if conflicts := named & reserved:
        location = table.describe_column(min(conflicts))
        raise ValueError(f"{location} is the id, label, split or time: it cannot be a feature")
    excluded = {table.get_column_index(name, "`exclude`") for name in options.exclude or ()}
    candidates = named if options.columns is not None else set(range(len(table.names)))
    candidates = candidates - reserved - excluded

    unknown, excluded_columns = sorted(candidates - set(column_types)), {}
    # A column that starts with plain numbers is numeric, without counting its values.
    is_plain = np.isfinite(cast_columns(table, unknown, sample[:100])).mean(1) > 0.9
    for index, is_numeric in zip(unknown, is_plain, strict=True):
        name = "" if is_unnamed(table.names[index]) else table.names[index].casefold()
        if index in table.categorical:
            column_type = "categorical"
        elif table.types[index].startswith(("STRUCT", "MAP")):
            column_type = "it holds nested records"
        elif is_numeric and not _SERIAL_NAME.search(name):
            column_type = "numeric"
        else:
            cells = sample.column(index)[:_INFERENCE_ROWS]
            counts = Counter(table.read_text(index, cells).drop_null().to_pylist())
            counts = Counter({cell: n for cell, n in counts.items() if cell.lower() not in MISSING})
            column_type = _infer_column_type(name, counts, options.category_separator)
        reason = _RESERVED.get(name) if index not in named else None
        if reason is None and column_type in COLUMN_TYPES:
            column_types[index] = column_type
        elif index in named:
            raise ValueError(f"{table.describe_column(index)} cannot be a feature: {column_type}")
        elif table.names[index] != UNNAMED_INDEX:
            excluded_columns[table.names[index] or f"column {index + 1}"] = reason or column_type
    # By name, so that the order of the columns in the file does not matter.
    names = [table.names[index] for index in set(column_types) - excluded]
    names.sort(key=lambda name: (len(name), name.casefold()))
    indices = [table.get_column_index(name, "a feature") for name in names]
    return {index: column_types[index] for index in indices}, excluded_columns


def is_unnamed(name: str) -> bool:
    """Whether `name` is one that pandas gives to a saved index."""
    return re.fullmatch(r"|unnamed: \d+|__index_level_\d+__", name.casefold()) is not None


def _infer_column_type(name: str, counts: dict[str, int], separator: str | None) -> str:
    """Return one of `COLUMN_TYPES`, or the reason for none, given the count of each value."""
    total = sum(counts.values())
    if total == 0:
        return "it is empty on training nodes"

    def compute_fraction(test: Callable[[str], bool]) -> float:
        return sum(count for cell, count in counts.items() if test(cell)) / total

    if compute_fraction(_is_vector) >= 0.5:
        return "vector"
    is_varied = total >= 20 and len(counts) > total / 2
    if is_varied and _SERIAL_NAME.search(name) and all(map(str.isdigit, counts)):
        return "it looks like a serial number; pass `numeric` to use it"
    # Other values in a numeric column are an error, not a category.
    text_count = sum(not is_number_like(cell) for cell in counts)
    if compute_fraction(is_number_like) >= 0.5 or len(counts) > 10 * text_count:
        return "numeric"
    if separator is None and infer_separator(counts):
        return "categorical"
    if separator and any(separator in cell for cell in counts):
        items = [item for cell in counts for item in split_items(cell, separator)]
        if sum(map(count_words, items)) <= 4 * len(items):
            return "categorical"
    words = sum(count_words(cell) * count for cell, count in counts.items()) / total
    if words >= 4 or (is_varied and words >= 1.5):
        return "text"
    if is_varied:
        return "it looks like an identifier; pass `categorical` or `text` to use it"
    return "categorical"


def _is_vector(cell: str) -> bool:
    items = re.split(VECTOR_SEPARATOR, cell.strip("[]() "))
    # Without brackets it could be one number with separators: 1,234,567.
    is_separated = len(items) > 1 and (not is_number_like(cell) or cell.count(".") > 1)
    is_separated &= not re.fullmatch(r"-?\d{1,3}(\.\d{3})+,\d+", cell)
    is_list = cell.startswith("[") or is_separated
    return is_list and all(parse_number(item) is not None for item in items)
