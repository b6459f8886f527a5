"""Tables with typed columns: data frames, Arrow tables and DuckDB relations."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from pyg_sage_ext.io.tables.view import UNNAMED_INDEX, TableView


def open_frame(table: TableView, frame: Any) -> TableView:
    """Return a view of a pandas, Arrow or Polars table."""
    if hasattr(frame, "reset_index"):
        frame, categorical = _normalize_pandas(frame, with_index=table.view == "node")
        names, metadata = [str(name) for name in frame.columns], None
    else:
        frame = pa.table(frame)
        names, metadata = frame.column_names, frame.schema.pandas_metadata
        categorical = {
            i for i, field in enumerate(frame.schema) if _is_numeric_dictionary(field.type)
        }
        frame = frame.cast(pa.schema([f.with_type(_widen_type(f.type)) for f in frame.schema]))
    table.db.connection.register(f"{table.view}_frame", frame)
    relation = table.db.connection.table(f"{table.view}_frame")
    return open_relation(replace(table, categorical=categorical), relation, names, metadata)


def open_relation(
    table: TableView, relation: Any, names: list[str], metadata: dict[str, Any] | None = None
) -> TableView:
    """Return a view of `relation`. `metadata` is what pandas stored with an Arrow table."""
    names, categorical, index_sql = [name.strip() for name in names], set(table.categorical), ""
    for column in (metadata or {}).get("columns", ()):
        is_coded = column["pandas_type"] == "categorical" and column["field_name"] in names
        if is_coded and (index := names.index(column["field_name"])) < len(relation.types):
            categorical |= {index} if str(relation.types[index]) != "VARCHAR" else set()
    aliases = ", ".join(f"c{index}" for index in range(len(names)))
    for level in (metadata or {}).get("index_columns", ()):
        # pandas stores a `RangeIndex` in the metadata alone.
        if isinstance(level, dict) and level["name"] not in names:
            start, step = int(level["start"]), int(level["step"])
            index_sql = f", {start} + {step} * (row_number() OVER () - 1) AS c{len(names)}"
            names.append(str(level["name"] or UNNAMED_INDEX))
    relation.create_view(f"{table.view}_raw")
    query = f"SELECT *{index_sql} FROM {table.view}_raw AS renamed ({aliases})"
    relation = table.db.connection.sql(query)
    types, dialect = list(map(str, relation.types)), replace(table.dialect, header=True)
    table = replace(table, names=names, types=types, dialect=dialect, categorical=categorical)
    relation.filter(table.build_row_filter_sql()).create_view(table.view)
    return table


def format_scalar(value: Any) -> str:
    """Return `value` as text, and a whole float without its `.0`."""
    is_integer = isinstance(value, (float, np.floating)) and float(value).is_integer()
    return str(int(value) if is_integer else value)


def _is_numeric_dictionary(dtype: pa.DataType) -> bool:
    """Whether `dtype` is a dictionary of numbers. One of strings may merely save space."""
    return pa.types.is_dictionary(dtype) and pa.types.is_primitive(dtype.value_type)


def _widen_type(dtype: pa.DataType) -> pa.DataType:
    """Return `dtype` without dictionaries, and with float32 for float16, which DuckDB lacks."""
    if pa.types.is_dictionary(dtype):
        return _widen_type(dtype.value_type)
    if getattr(dtype, "value_type", None) == pa.float16():
        return pa.list_(pa.float32())
    return pa.float32() if dtype == pa.float16() else dtype


def _normalize_pandas(frame: Any, with_index: bool) -> tuple[Any, set[int]]:
    """Return `frame` with its index as columns and DuckDB's types, and its categorical columns."""
    if levels := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(levels)
    elif with_index and frame.index.names == [None] and UNNAMED_INDEX not in frame.columns:
        frame = frame.reset_index(names=UNNAMED_INDEX)
    frame, categorical = frame.copy(deep=False), set()
    for position, dtype in enumerate(frame.dtypes):
        if dtype in (np.float32, np.float64, np.int64):
            continue
        column = frame.iloc[:, position]
        if dtype.kind == "m":
            frame.isetitem(position, column.dt.total_seconds())
        elif dtype.name in ("float16", "halffloat[pyarrow]"):
            frame.isetitem(position, column.astype(np.float32))
        elif dtype.name.startswith("Sparse"):
            frame.isetitem(position, column.sparse.to_dense())
        elif dtype.name.startswith(("category", "period", "interval")):
            if dtype.name == "category" and dtype.categories.dtype.kind in "iufb":
                categorical.add(position)
                column = column.cat.rename_categories(format_scalar)
            frame.isetitem(position, column.astype(str).where(column.notna()))
        elif dtype.name == "object" and _mixes_scalar_types(column):
            frame.isetitem(position, column.map(format_scalar, na_action="ignore"))
    return frame, categorical


def _mixes_scalar_types(column: Any) -> bool:
    """Whether no one DuckDB type holds every value of an `object` column exactly."""
    types = set(map(type, column.dropna()))
    return len(types) > 1 and not any(issubclass(t, (list, tuple, np.ndarray)) for t in types)
