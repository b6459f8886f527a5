"""Delimited text and blank-separated edge lists, read by DuckDB from a copy in UTF-8."""

import glob
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from pyg_sage_ext.io.tables.compression import get_format_suffix, open_decompressed
from pyg_sage_ext.io.tables.layout import Layout, collapse_blanks, expand_attributes, find_layout
from pyg_sage_ext.io.tables.view import TableView

MAX_LINE_LENGTH = 1 << 25

_CHUNK_LENGTH = 1 << 18
# Between semicolons: a number that cannot be thousands, and a decimal point or a list of numbers.
_DECIMAL_COMMA = re.compile(r'(?m)(^|;)"? *[-+]?(?![1-9]\d{0,2},\d{3}\b)\d+,\d+ *"?(?=$|;)')
_OTHER_NUMBER = re.compile(r'(?m)(^|;)"? *[-+]?\d+(\.\d+|(,\d+){2,}) *"?(?=$|;)')


def open_delimited(table: TableView, path: Path, keys: dict[str, str]) -> TableView:
    """Return a view of the rows of `path`. Errors give the line numbers of the original."""
    copy_path, encoding = table.db.directory / f"{table.view}.csv", table.dialect.encoding
    try:
        with open_decompressed(path) as raw, copy_path.open("wb") as copy:
            chunks = _iter_chunks(io.TextIOWrapper(raw, encoding), table.title)
            start = next(chunks, "").removeprefix("\ufeff")
            while start.count("\n") < 4 and (chunk := next(chunks, "")):
                start += chunk
            if "\0" in start:
                raise UnicodeError  # UTF-16 without a byte-order mark is valid UTF-8.
            layout = find_layout(table, start, keys, get_format_suffix(path))
            # Empty lines take the place of the title and the header.
            start = "\n" * layout.skip + "".join(islice(io.StringIO(start), layout.skip, None))
            line_size = 1 << 21
            for chunk in itertools.chain([start], chunks):
                line_size = max(line_size, copy.write(_normalize_lines(chunk, layout).encode()))
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{table.title} is not {encoding} text. Name its encoding, such as utf-16 or cp1252, "
            "with `encoding` (`edge_encoding` for the edge file alone)."
        ) from error

    dialect = replace(table.dialect, header=layout.has_header)
    if dialect.decimal is None and layout.delimiter == ";":
        has_comma = _DECIMAL_COMMA.search(start) and not _OTHER_NUMBER.search(start)
        dialect = replace(dialect, decimal="," if has_comma else ".")
    types = ["VARCHAR"] * len(layout.names)
    table = replace(table, names=layout.names, types=types, dialect=dialect, is_text_file=True)
    table.db.run_query(f"SET VARIABLE {table.view}_file = ?", glob.escape(str(copy_path)))
    table.db.run_query(f"SET VARIABLE {table.view}_delimiter = ?", layout.delimiter)
    columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(types)))
    table.db.run_query(
        f"CREATE VIEW {table.view} AS FROM read_csv(getvariable('{table.view}_file'), "
        f"delim = getvariable('{table.view}_delimiter'), quote = '\"', escape = '\"', "
        f"columns = {{{columns}}}, auto_detect = false, header = false, skip = {layout.skip}, "
        f"max_line_size = {line_size}, buffer_size = {max(2 * line_size, 1 << 25)}) "
        f"WHERE {table.build_row_filter_sql()}"
    )
    return table


def _iter_chunks(file: io.TextIOBase, title: str) -> Iterator[str]:
    """Yield runs of whole lines."""
    while chunk := file.read(_CHUNK_LENGTH):
        chunk += (rest := file.readline(MAX_LINE_LENGTH))
        if len(rest) + len(chunk[:_CHUNK_LENGTH].rpartition("\n")[2]) >= MAX_LINE_LENGTH:
            raise ValueError(
                f"{title} has a line of over {MAX_LINE_LENGTH:,} characters, the limit"
            )
        yield chunk


def _normalize_lines(text: str, layout: Layout) -> str:
    """Return `text` with comments and lines without a value emptied, and blanks collapsed."""
    text = ("\n" + text).replace("\n\ufeff", "\n")  # Concatenated files repeat the byte-order mark.
    if layout.comment and ("\n#" in text or "\n%" in text):
        text = re.sub(rf"\n{layout.comment}.*", "\n", text)
    if layout.is_blank_separated:
        text = expand_attributes(text, layout.names[2:]) if layout.has_attributes else text
        text = collapse_blanks(text)
    blank = rf"\n[ \t{re.escape(layout.delimiter)}]+(?=\n|\Z)"
    return re.sub(blank, "\n", text)[1:]
