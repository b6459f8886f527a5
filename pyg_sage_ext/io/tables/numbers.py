"""Cells as numbers: decimal marks, thousands separators, booleans and dates."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pyg_sage_ext.io.tables.cells import ISO_DATE, parse_number
from pyg_sage_ext.io.tables.database import format_examples
from pyg_sage_ext.io.tables.view import TableView

_TIMES = "", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"
_NAMED_MONTHS = "%d %b", "%d %B", "%b %d", "%B %d"
# With `/`, `.`, `-` and `,` written as spaces. A two-digit year comes first, or 21 would be 0021.
_DATE_FORMATS = {
    day_first: [
        f"{start} {year}{time}"
        for time in _TIMES
        for start in (order, *_NAMED_MONTHS)
        for year in ("%y", "%Y")
    ]
    for day_first, order in ((True, "%d %m"), (False, "%m %d"))
}
_LOCAL_DATE = (
    r"^\s*(\d\d?[/-]\d\d?[/-]\d\d|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d|\d{4}[/.]\d\d?[/.]\d|"
    r"\d\d?\.?[ -][A-Za-z]{3}|[A-Za-z]{3,9}\.? \d)"
)


class Numbers(NamedTuple):
    """A column in float64, with NaN where it is missing. Dates are days since 1970."""

    values: NDArray
    is_date: bool


def build_number_sql(table: TableView, index: int) -> str:
    """Return SQL for a column as DOUBLE, which is NULL where a cell is not a plain number."""
    if table.is_number(index):
        return f"c{index}::DOUBLE"
    text = f"c{index}::VARCHAR"
    if thousands := table.dialect.thousands:
        mark = {" ": r"\pZ", "'": "[''\u2019]"}.get(thousands, f"[{thousands}]")
        pattern = rf"\s*[-+]?\d{{1,3}}({mark}\d{{2,3}})*{mark}\d{{3}}([{table.decimal}]\d*)?\s*"
        joined = f"regexp_replace({text}, '{mark}', '', 'g')"
        text = f"if(regexp_full_match({text}, '{pattern}'), {joined}, {text})"
    text = text if table.decimal == "." else f"translate({text}, ',.', '.x')"
    return f"try_cast({text} AS DOUBLE)"


def build_date_sql(table: TableView, index: int) -> str:
    """Return SQL for a column as days since 1970, which is NULL where a cell is not a date."""
    return _build_date_sql(f"c{index}::VARCHAR", _infer_day_first(table, index) is not False)


def _build_date_sql(text: str, day_first: bool) -> str:
    spaced = rf"trim(regexp_replace({text}, '[/.,\s-]+', ' ', 'g'))"
    year_first = [f"%Y %m %d{time}" for time in _TIMES]
    return (
        rf"epoch(CASE WHEN regexp_matches({text}, '^\s*\d{{4}}-') "
        f"THEN try_cast({text} AS TIMESTAMPTZ) "
        rf"WHEN regexp_matches({text}, '^\s*\d{{4}}') THEN try_strptime({spaced}, {year_first}) "
        rf"WHEN regexp_matches({text}, '{_LOCAL_DATE}') "
        f"THEN try_strptime({spaced}, {_DATE_FORMATS[day_first]}) END) / 86400"
    )


def _infer_day_first(table: TableView, index: int) -> bool | None:
    """Return the order in which more of a column's dates are valid; `None` if they agree."""
    if index not in table.day_first:
        by_day, by_month = (_build_date_sql("text", day_first) for day_first in (True, False))
        by_year = r"try_strptime(regexp_replace(text, '[/-]', ' ', 'g'), '%y %m %d')"
        cells = f"SELECT DISTINCT c{index}::VARCHAR AS text FROM {table.view}"
        with table.translate_errors():
            day_count, month_count, year_count, example, first = table.db.run_query(
                f"SELECT count(a), count(b), count({by_year}), min(text) FILTER (a <> b), "
                f"min(text) FROM (SELECT text, {by_day} AS a, {by_month} AS b FROM ({cells} "
                f"WHERE regexp_matches(text, '{_LOCAL_DATE}')))"
            )[0]
        day_first = day_count > month_count if day_count != month_count else None
        if day_first and year_count == day_count and not table.dialect.day_first:
            raise ValueError(
                f"{table.describe_column(index)} has dates such as {first!r}, whose day or year "
                "could come first. Pass `day_first=True`, or save the years with four digits."
            )
        if day_first is None and example is not None:
            day_first = table.dialect.day_first
            if day_first is None:
                raise ValueError(
                    f"{table.describe_column(index)} has dates such as {example!r}, whose day or "
                    "month could come first. Pass `day_first=True` or `day_first=False`."
                )
        table.day_first[index] = day_first
    return table.day_first[index]


def cast_columns(table: TableView, indices: list[int], cells: pa.Table) -> NDArray:
    """Return `[len(indices), len(cells)]`, with NaN where a cell is not a plain number.

    Columns of one type are cast as one array, since a query for each would take far longer.
    """
    out = np.empty((len(indices), len(cells)))
    for dtype in {table.types[index] for index in indices} if len(cells) else ():
        rows = [row for row, index in enumerate(indices) if table.types[index] == dtype]
        chunks = [chunk for row in rows for chunk in cells.column(indices[row]).chunks]
        index, stacked = indices[rows[0]], pa.concat_arrays(chunks)
        (values,) = table.db.evaluate_sql(
            [build_number_sql(table, index)], **{f"c{index}": stacked}
        )
        out[rows] = values.to_numpy(zero_copy_only=False).reshape(len(rows), -1)
    return out


def parse_columns(
    table: TableView, indices: list[int], cells: pa.Table, hint: str = "Correct the file."
) -> list[Numbers]:
    """Return the columns `indices` of `cells`. A cell that is no number or date is an error."""
    matrix = cast_columns(table, indices, cells)
    columns = [Numbers(values, False) for values in matrix]
    for row in np.flatnonzero(~np.isfinite(matrix).all(1)):
        index = indices[row]
        columns[row] = parse_other_cells(table, index, matrix[row], cells.column(index), hint)
    return columns


def parse_other_cells(
    table: TableView, index: int, values: NDArray, cells: Any, hint: str = "Correct the file."
) -> Numbers:
    """Complete `values`, the plain numbers among `cells`, with the booleans and dates."""
    location, is_date, rows = table.describe_column(index), False, np.isnan(values)
    if not table.is_number(index) and rows.sum() > cells.null_count:
        if table.is_list(index):
            raise ValueError(f"{location} should hold plain numbers or dates, but has lists")
        encoded = pc.dictionary_encode(cells.filter(rows).fill_null(""))
        encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
        texts = encoded.dictionary.to_pylist()
        parsed = [parse_number(text, table.decimal) for text in texts]
        is_date = any(ISO_DATE.match(text.strip()) for text in texts)
        if None in parsed:
            sql = build_date_sql(table, index)
            days = table.db.evaluate_sql([sql], **{f"c{index}": encoded.dictionary})[0].to_pylist()
            parsed = [day if v is None else v for v, day in zip(parsed, days, strict=True)]
            is_date = True
        if invalid := [text for text, value in zip(texts, parsed, strict=True) if value is None]:
            raise ValueError(
                f"{location} should hold plain numbers or dates, but has "
                f"{format_examples(invalid)}. {_suggest_notation(invalid[0].strip()) or hint}"
            )
        if is_date and not rows.all():
            raise ValueError(
                f"{location} mixes dates with plain numbers such as {values[~rows][0]:g}"
            )
        values[rows] = np.array(parsed)[encoded.indices.to_numpy()]
    if np.isinf(values).any():
        raise ValueError(f"{location} has a number that is not finite")
    return Numbers(values, is_date)


def _suggest_notation(cell: str) -> str:
    """Return the options under which `cell` would be a number."""
    hints = []
    if match := re.fullmatch(
        r"[-+]?\d{1,3}(?:([,.'\u2019\s])\d{2,3})*?([,.'\u2019\s])\d{3}([,.]\d+)?", cell
    ):
        mark = {"\u2019": "'"}.get(match[2], match[2]).strip() or " "
        hints.append(f"If {mark!r} separates thousands, pass `thousands={mark!r}`.")
    if match := re.fullmatch(r"[-+]?\d*([,.])\d+([eE][-+]?\d+)?", cell):
        hints.append(f"If {match[1]!r} is the decimal mark, pass `decimal={match[1]!r}`.")
    return " ".join(hints)
