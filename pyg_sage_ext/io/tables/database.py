"""The private DuckDB database in which tables are read, joined and sorted."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from pyg_sage_ext.io.atomic import create_temporary_directory


@dataclass(frozen=True)
class Database:
    connection: duckdb.DuckDBPyConnection
    directory: Path

    def run_query(self, query: str, *parameters: Any) -> list[tuple[Any, ...]]:
        return self.connection.execute(query, parameters).fetchall()

    def fetch_value(self, query: str) -> Any:
        return self.run_query(query)[0][0]

    def iter_batches(self, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        yield from self.connection.sql(query).to_arrow_reader(rows)

    def fetch_table(self, query: str) -> pa.Table:
        return self.connection.sql(query).to_arrow_table()

    def evaluate_sql(self, expressions: Sequence[str], **columns: Any) -> list[pa.Array]:
        """Return the SQL `expressions` for each row of the Arrow arrays `columns`."""
        relation = self.connection.from_arrow(pa.table(columns)).project(", ".join(expressions))
        return [column.combine_chunks() for column in relation.to_arrow_table().columns]


@contextmanager
def open_database() -> Iterator[Database]:
    """Yield a private, offline database that spills to disk beyond about a gigabyte."""
    with create_temporary_directory() as directory:
        config: Any = {
            "temp_directory": str(directory),
            "pandas_analyze_sample": 2**40,  # A type inferred from some rows would round others.
            "memory_limit": "1GB",
            "autoinstall_known_extensions": False,
        }
        config["threads"] = min(os.cpu_count() or 1, 4)  # Each needs its share of that memory.
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'").fetchall()
            try:
                yield Database(connection, directory)
            except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
                cause = f"{str(error).splitlines()[0]}. Reading tables needs disk space"
                raise OSError(f"{cause} in {directory} (TMPDIR).") from error


def format_examples(values: Sequence[Any], count: int = 5) -> str:
    examples = [value if len(str(value)) < 60 else f"{value!s:.57}..." for value in values[:count]]
    return ", ".join(map(repr, examples)) + (", ..." if len(values) > count else "")
