"""One table as a view in DuckDB, and the SQL that reads its cells as text.

The views name their columns c0, c1, ..., so no user's text is ever part of a query.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from pyg_sage_ext.io.tables.cells import ESCAPED
from pyg_sage_ext.io.tables.database import Database, format_examples
from pyg_sage_ext.io.tables.options import TableOptions

MAX_COLUMNS = 20_000
UNNAMED_INDEX = "__index_level_0__"

_BATCH_CELLS = 1 << 23
_READ_ERRORS = (
    duckdb.InvalidInputException,
    duckdb.ConversionException,
    duckdb.BinderException,
    pa.ArrowInvalid,
)
_NUMBER_TYPE = re.compile(r"\w*INT|U?INTEGER|FLOAT|DOUBLE|BOOLEAN|DECIMAL\(.*\)")


@dataclass(frozen=True)
class Dialect:
    """How one table is written. The fields are those of `TableOptions`."""

    header: bool
    encoding: str
    delimiter: str | None
    decimal: str | None
    thousands: str | None
    day_first: bool | None
    target_separator: str | None

    @staticmethod
    def from_options(options: TableOptions, role: str) -> Dialect:
        header, encoding, separator = options.header, options.encoding, None
        if role == "edge":
            header = header if options.edge_header is None else options.edge_header
            encoding, separator = options.edge_encoding or encoding, options.target_separator
        decimal = options.decimal or {".": ",", ",": "."}.get(options.thousands or "")
        decimal = decimal or ("." if options.vector else None)  # Or `1,2` would be one number.
        delimiter = "\t" if options.delimiter == r"\t" else options.delimiter
        return Dialect(
            header, encoding, delimiter, decimal, options.thousands, options.day_first, separator
        )


class MissingColumnError(ValueError):
    """A table lacks one of the columns `names`."""

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = list(names)


class FileTable(NamedTuple):
    """A table that was extracted from the file `path`."""

    path: Path
    table: pa.Table


@dataclass(frozen=True)
class TableView:
    """A DuckDB view of a table. `title` names it in messages, and `view` in queries.

    Attributes:
        categorical: The columns of numbers that the source marks as categories.
        day_first: For each column of dates that has been read, whether its day comes first, or
            `None` if the order does not matter.
    """

    db: Database
    title: str
    view: str
    names: list[str]
    types: list[str]
    dialect: Dialect
    is_text_file: bool = False
    categorical: set[int] = field(default_factory=set)
    day_first: dict[int, bool | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_column_count(self.title, len(self.names))

    @property
    def decimal(self) -> str:
        return self.dialect.decimal or "."

    @property
    def has_header(self) -> bool:
        return self.dialect.header

    @functools.cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            indices.setdefault(name.casefold(), []).append(index)
        return indices

    def find_column(self, name: str) -> int | None:
        """Return the index of the column `name`, in any letter case, or `None`."""
        name = str(name).strip().casefold()
        if name == "last" and not self.has_header:
            return len(self.names) - 1
        found = self._indices_by_name.get(name, [])
        if len(found) > 1:
            raise ValueError(f"{self.title} has {len(found)} columns named {name!r}: rename them")
        return found[0] if found else None

    def get_column_index(self, name: str, purpose: str) -> int:
        """Return the index of the column `name`. An error names its `purpose`."""
        if (index := self.find_column(name)) is None:
            names = format_examples(self.names, 12)
            message = f"{self.title} has no column {name!r} ({purpose}). It has {names}."
            raise MissingColumnError(message, [name])
        return index

    def describe_column(self, index: int) -> str:
        return f"{self.title}, column {self.names[index]!r}"

    def is_list(self, index: int) -> bool:
        return self.types[index].endswith("]")

    def is_number(self, index: int) -> bool:
        return _NUMBER_TYPE.fullmatch(self.types[index]) is not None

    def build_text_sql(self, index: int) -> str:
        """Return SQL for a column as trimmed text, which is NULL where it is empty."""
        value = f"c{index}::VARCHAR"
        if self.types[index] in ("FLOAT", "DOUBLE"):  # pandas makes floats of integers with gaps.
            value = rf"regexp_replace(nullif({value}, 'nan'), '\.0$', '')"
        return self.build_cleaning_sql(value)

    def build_cleaning_sql(self, value: str) -> str:
        without_tabs = rf"regexp_replace({value}, '^[ \t]+|[ \t]+$', '', 'g')"
        value = f"trim(if(contains({value}, chr(9)), {without_tabs}, {value}))"
        if self.is_text_file:
            pattern = ESCAPED.replace("'", "''")
            unescaped = rf"regexp_replace({value}, '{pattern}', '\1')"
            value = f"if(starts_with({value}, ''''), {unescaped}, {value})"
        return f"nullif({value}, '')"

    def build_row_filter_sql(self) -> str:
        """Return SQL that drops empty rows and, as in concatenated files, repeated headers."""
        if self.types[:2] != ["VARCHAR"] * 2:
            return "true"
        conditions = ["true"]
        if self.has_header:
            self.db.run_query(
                f"SET VARIABLE {self.view}_header = ?", [name.lower() for name in self.names[:2]]
            )
            first, second = (
                f"coalesce(lower(trim(c{i})), '') <> getvariable('{self.view}_header')[{i + 1}]"
                for i in range(2)
            )
            # The first test is the cheapest, and settles nearly every row.
            is_data = f"NOT contains(lower(c0), getvariable('{self.view}_header')[1])"
            conditions.append(f"if({is_data}, true, {first} OR {second})")
        if self.is_text_file:  # `_normalize_lines` has removed the unquoted ones.
            cells = ", ".join(f"c{index}" for index in range(min(len(self.names), 64)))
            conditions.append(f"(c0 <> '' AND c0 NOT LIKE ' %' OR trim(concat({cells})) <> '')")
        return " AND ".join(conditions)

    def load_cells(self) -> pa.Table:
        """Return all rows, memory-mapped, so that a wide table is parsed only once."""
        path, others = self.db.directory / f"{self.view}.arrow", []
        for index, dtype in enumerate(self.types):
            if dtype != "VARCHAR" and not (self.is_number(index) or self.is_list(index)):
                others.append(f"c{index}::VARCHAR AS c{index}")
        query = f"SELECT * {f'REPLACE ({", ".join(others)})' if others else ''} FROM {self.view}"
        # Each thread holds 2,048 cells of every column, in several operators.
        self.db.run_query(f"SET memory_limit = '{1000 + len(self.names) // 2}MB'")
        with self.translate_errors():
            reader = self.db.connection.sql(query).to_arrow_reader(get_batch_size(len(self.names)))
            with pa.ipc.new_file(str(path), reader.schema) as writer:
                for batch in reader:
                    writer.write_batch(batch)
        return pa.ipc.open_file(pa.memory_map(str(path))).read_all()

    def read_text(self, index: int, cells: Any, template: str = "{}") -> pa.Array:
        """Return `cells` of the column `index` as cleaned text, within the SQL `template`."""
        sql = template.format(self.build_text_sql(index))
        return self.db.evaluate_sql([sql], **{f"c{index}": cells})[0]

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (*_READ_ERRORS, OSError) as error:
            # Arrow reports an error of a stream, or a damaged file, as an `OSError` without errno.
            if isinstance(error, OSError) and (error.errno or "Out of Memory" in str(error)):
                raise
            cause = re.split("Possible fix|\n\n", str(error))[0].strip()
            cause = cause.removeprefix("Invalid Input Error: ").replace("\n", "; ")
            hint = " Check that line's delimiters and quotes." if self.is_text_file else ""
            raise ValueError(f"{self.title} cannot be read: {cause[:400]}.{hint}") from error


def check_column_count(title: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise ValueError(
            f"{title} has {count:,} columns, and the limit is {MAX_COLUMNS:,}. Pass the numbers as "
            "a matrix in `features`, or as one `vector` column."
        )


def get_batch_size(width: int) -> int:
    """Return how many rows of `width` values make a batch."""
    return max(_BATCH_CELLS // max(width, 16), 64)
