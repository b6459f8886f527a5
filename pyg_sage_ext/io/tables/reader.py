"""A file or a data frame, opened as a `TableView`. The suffix chooses the library."""

import csv
import functools
import glob
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow.dataset
import pyarrow.feather

from pyg_sage_ext.io.atomic import to_path
from pyg_sage_ext.io.tables.compression import decompress_file, get_format_suffix
from pyg_sage_ext.io.tables.database import Database, format_examples
from pyg_sage_ext.io.tables.delimited import open_delimited
from pyg_sage_ext.io.tables.frames import format_scalar, open_frame, open_relation
from pyg_sage_ext.io.tables.layout import MAX_TITLE_LINES
from pyg_sage_ext.io.tables.view import Dialect, FileTable, TableView


def open_table(
    db: Database, source: Any, role: str, keys: dict[str, str], dialect: Dialect
) -> TableView:
    """Return a view of a file or data frame. `keys` maps argument names to required columns."""
    table = TableView(db, f"The {role} table", role, [], [], dialect)
    if isinstance(source, FileTable):
        table, source = replace(table, title=str(source.path)), source.table
    if hasattr(source, "columns"):
        return open_frame(table, source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"The {role} table must be a path or a data frame, not {type(source)}")
    path = to_path(source)
    if not path.exists():
        raise FileNotFoundError(f"The {role} file {path} does not exist")
    table, suffix = replace(table, title=str(path)), get_format_suffix(path)
    with table.translate_errors():
        if path.is_dir() or suffix in (".parquet", ".pq"):
            return _open_parquet(table, decompress_file(path, db.directory))
        if suffix in (".feather", ".arrow"):
            path = decompress_file(path, db.directory)
            return open_frame(table, pyarrow.feather.read_table(path, memory_map=True))
        if suffix in (".jsonl", ".ndjson", ".json"):
            return _open_json(table, decompress_file(path, db.directory))
        if suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
            return _open_workbook(table, decompress_file(path, db.directory), keys)
        return open_delimited(table, path, keys)


def _open_parquet(table: TableView, path: Path) -> TableView:
    dataset = pyarrow.dataset.dataset(path.resolve(), format="parquet")
    if not dataset.files:
        raise ValueError(f"The directory {path} holds no Parquet file")
    query = (
        "FROM read_parquet(getvariable('{0}_files'), union_by_name = true, hive_partitioning = {1}"
    )
    query += ", hive_types_autocast = false)"
    files = [glob.escape(name) for name in sorted(dataset.files)]
    table.db.run_query(f"SET VARIABLE {table.view}_files = ?", files)
    relation = table.db.connection.sql(query.format(table.view, path.is_dir()))
    metadata = dataset.schema.pandas_metadata if len(files) == 1 else None
    return open_relation(table, relation, relation.columns, metadata)


def _open_json(table: TableView, path: Path) -> TableView:
    """Read the records twice: for their keys, and then as text, so that no id is converted."""
    read = functools.partial(
        table.db.connection.read_json, glob.escape(str(path.resolve())), records="true"
    )
    relation = read(sample_size=-1, map_inference_threshold=-1, field_appearance_threshold=0.0)
    if all(dtype.id == "struct" for dtype in relation.types):
        raise ValueError(
            f"{table.title} has an object for each column: save it with `orient='records'`"
        )
    types = ["VARCHAR[]" if dtype.id == "list" else "VARCHAR" for dtype in relation.types]
    columns = dict(zip(relation.columns, types, strict=True))
    return open_relation(table, read(columns=columns), relation.columns)


def _open_workbook(table: TableView, path: Path, keys: dict[str, str]) -> TableView:
    """Return a view of the sheet that has `keys`, or of the one named for its role."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            sheets = {name: book.get_sheet_by_name(name).to_python() for name in book.sheet_names}
    except CalamineError as error:
        raise ValueError(f"{table.title} is not a readable workbook: {error}") from error
    required = {str(name).strip().casefold() for name in keys.values()}

    def has_keys(row: list[Any]) -> bool:
        return required <= {str(cell).strip().casefold() for cell in row}

    names = [name for name, rows in sheets.items() if any(map(has_keys, rows[:MAX_TITLE_LINES]))]
    names = names or [name for name, rows in sheets.items() if rows] or list(sheets)
    names = [name for name in names if name.casefold().rstrip("s") == table.view] or names
    if len(names) > 1:
        raise ValueError(
            f"{table.title} has the sheets {format_examples(names)}: name the {table.view} table's "
            f"sheet '{table.view}s', or save it alone"
        )
    copy_path = table.db.directory / f"{table.view}_sheet.csv"
    with copy_path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(format_scalar, row) for row in sheets[names[0]])
    # The workbook's numbers were written with a decimal point, whatever it displays.
    dialect = replace(table.dialect, delimiter=",", encoding="utf-8")
    if any(isinstance(cell, float) and cell % 1 for row in sheets[names[0]] for cell in row):
        dialect = replace(
            dialect, decimal=".", thousands=None if dialect.thousands == "." else dialect.thousands
        )
    return open_delimited(replace(table, dialect=dialect), copy_path, keys)
