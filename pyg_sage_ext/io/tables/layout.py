"""Where a text file's rows start, and how they are split.

DuckDB's sniffer proposes the delimiter, and the required columns confirm it. The sniffer does not
choose the first row, because it takes the rows before a ragged line for a title, and drops them.
"""

import ast
import csv
import glob
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import duckdb

from pyg_sage_ext.io.tables.cells import parse_number
from pyg_sage_ext.io.tables.database import format_examples
from pyg_sage_ext.io.tables.view import MissingColumnError, TableView, check_column_count

MAX_TITLE_LINES = 31

_SAMPLE_LINES = 200
_EDGE_NAMES = {"source", "target"}
_INTEGER_PAIR = r"\s*\d+[\s,;|:]+\d"
_SPACED_COMMENT = r"(?:[#%]{2}|[#%](?=[ \t\n]|\Z))"
_ATTRIBUTES = re.compile(r"[ \t](\{.*\})[ \t]*$", re.MULTILINE)


@dataclass(frozen=True)
class Layout:
    """The dialect of one file.

    Attributes:
        skip: The number of lines before the first row.
        comment: A pattern for the start of the comment lines among the rows, if there can be any.
        is_blank_separated: Any run of spaces and tabs is one delimiter.
        has_attributes: Each line ends with networkx's dictionary, whose keys are `names[2:]`.
    """

    skip: int
    delimiter: str
    names: list[str]
    has_header: bool
    comment: str | None = None
    is_blank_separated: bool = False
    has_attributes: bool = False


def find_layout(table: TableView, text: str, keys: dict[str, str], suffix: str) -> Layout:
    """Return the layout of a file that starts with `text`. `keys` are as in `open_table`."""
    lines = list(islice(io.StringIO(text), _SAMPLE_LINES))
    if not any(map(str.strip, lines)):
        raise ValueError(f"{table.title} is empty")
    if not table.dialect.header:
        return _find_headerless_layout(table, lines, rejects_header=True)
    required = {str(name).strip().casefold() for name in keys.values()}
    if layout := _find_header(table, lines, required):
        return layout
    if required == {"id"} and (layout := _find_header(table, lines, {""})):
        return layout
    if table.view == "edge" and required == _EDGE_NAMES:
        layout = _find_headerless_layout(table, lines, rejects_header=suffix == ".edgelist")
        has_comments = any(line[0] in "#%" for line in lines[: layout.skip])
        is_numeric = all(
            cell.isdigit() for cell in re.split(r"::|\s+", lines[layout.skip].strip())[:2]
        )
        is_edge_list = layout.delimiter in (" ", "\t", "::") and len(layout.names) > 1
        # pandas names columns 0 and 1, so integers alone do not show that a .tsv has no header.
        is_certain = is_numeric and (has_comments or suffix not in (".csv", ".tsv"))
        if is_edge_list and (is_certain or layout.has_attributes or suffix == ".edgelist"):
            return layout
    start = format_examples([next(line.strip() for line in lines if line.strip())])
    raise MissingColumnError(
        f"{table.title} has no header with the column {' and '.join(map(repr, keys.values()))}; "
        f"it starts {start}. Name the columns with {' and '.join(keys)}, or pass "
        f"`{'edge_' * (table.view == 'edge')}header=False` if it has none.",
        keys.values(),
    )


def _find_header(table: TableView, lines: list[str], required: set[str]) -> Layout | None:
    """Return the layout with the first header that has the `required` names, even as a comment."""
    found = []
    for index, line in enumerate(lines):
        if index >= MAX_TITLE_LINES and not all(text[0] in "#%\n" for text in lines[:index]):
            break
        for header in dict.fromkeys([line, line.lstrip("#% ")]):
            rest = [header, *lines[index + 1 : index + 20]]
            header_text = (
                "".join(rest[: 1 + header.count('"') % 2 * 5]).casefold().replace('""', '"')
            )
            if not header.strip(" \t\n,;") or not all(name in header_text for name in required):
                continue
            for delimiter in _iter_delimiters(table, [header[:2000]], rest):
                # A comment is often spaced unlike the rows below it.
                is_blank = delimiter == " " and table.dialect.delimiter is None
                is_blank &= table.view == "edge" or "  " in header.strip()
                names, line_count = _split_row(table, rest, delimiter, is_blank)
                has_index = names[0] == "" and len(names) > 1 and all(names[1:]) and not is_blank
                if has_index if required == {""} else required <= set(map(str.casefold, names)):
                    # A comment that merely mentions the default names is not the header.
                    is_comment = line[0] in "#%" and delimiter == " "
                    if (
                        is_comment
                        and required == _EDGE_NAMES
                        and names[0].casefold() not in required
                    ):
                        break
                    layout = Layout(index + line_count, delimiter, names, True, None, is_blank)
                    layout = _inspect_rows(table, layout, lines[layout.skip :], header != line)
                    if delimiter != " ":
                        return layout
                    found.append(layout)  # Another delimiter wins, as a title has spaces.
                    break
    return found[-1] if found and len(found[-1].names) != 1 and required != {""} else None


def _inspect_rows(table: TableView, layout: Layout, lines: list[str], is_commented: bool) -> Layout:
    """Complete `layout` from the `lines` below its header, which may be a comment."""
    comment, rows = _list_rows(lines)

    def has_row_name(
        row: str,
    ) -> bool:  # R's `write.table` quotes one, and omits it from the header.
        cells, _ = _split_row(table, [row], layout.delimiter, layout.is_blank_separated)
        return len(cells) == len(layout.names) + 1 and cells[-1] != ""

    if rows and all(row[0] == '"' and has_row_name(row) for row in rows[:20]):
        layout = replace(layout, names=["", *layout.names])
    is_edge_list = layout.is_blank_separated or (is_commented and layout.delimiter in " \t")
    return replace(layout, comment=comment) if table.view == "edge" and is_edge_list else layout


def _list_rows(lines: list[str]) -> tuple[str, list[str]]:
    """Return the pattern of a comment's start, and the `lines` that are neither comments nor blank.

    `#Drug` may start a comment or be an id. It is a comment above integer ids, or if it starts only
    the first line of a blank-separated list.
    """
    rows = [line for line in lines if line.strip() and not re.match(_SPACED_COMMENT, line)]
    plain_rows = [line for line in rows if line[0] not in "#%"]
    if plain_rows and all(re.match(_INTEGER_PAIR, line) for line in plain_rows):
        return "[#%]", plain_rows
    is_comment = plain_rows and rows[1:] == plain_rows and not re.search("[,;|]", rows[0])
    return _SPACED_COMMENT, plain_rows if is_comment else rows


def _find_headerless_layout(table: TableView, lines: list[str], rejects_header: bool) -> Layout:
    comment, rows = _list_rows(lines)
    if not rows:
        raise ValueError(f"{table.title} has only comments in its first {len(lines)} lines")
    skip, comment_pattern = lines.index(rows[0]), comment if table.view == "edge" else None
    if all(map(_ATTRIBUTES.search, rows)):
        attributes = [_parse_attributes(line[line.index("{") :]) for line in rows]
        names = ["1", "2", *dict.fromkeys(str(key) for keys in attributes for key in keys)]
        return Layout(skip, " ", names, False, comment_pattern, True, True)

    for delimiter in _iter_delimiters(table, rows[:20], rows[:1]):
        if delimiter == table.dialect.target_separator and delimiter not in (
            " ",
            table.dialect.delimiter,
        ):
            continue
        is_blank = delimiter == " " and table.dialect.delimiter is None and table.view == "edge"
        cells = [_split_row(table, [line], delimiter, is_blank)[0] for line in rows[:20]]
        # Ids hold no tab or semicolon, and integer ids no space.
        ids = cells[0][: 1 + (table.view == "edge" and table.dialect.target_separator is None)]
        has_tab = "\t" in rows[0].strip() and '"' not in rows[0] and delimiter not in " \t"
        is_split = len(cells[0]) > 1 and not has_tab and not re.search("[\t;]|::", " ".join(ids))
        is_mixed = delimiter == "\t" and any(
            re.match(r"\d+ +\d", c) for row in cells for c in row[: len(ids)]
        )
        if is_split and not (is_mixed and comment == "[#%]"):
            break
    if rejects_header:
        _reject_header(table, cells)
    names = [str(position + 1) for position in range(len(cells[0]))]
    return Layout(skip, delimiter, names, False, comment_pattern, is_blank)


def _reject_header(table: TableView, rows: list[list[str]]) -> None:
    """Raise if the first of `rows` is the usual names, or only words above a column of numbers."""
    first, *others = rows
    is_header = [cell.casefold() for cell in first[:2]] == ["source", "target"]
    is_header |= first[0].casefold() == "id" and table.view == "node"
    if len(others) > 1 and all(parse_number(cell) is None for cell in first):
        columns = list(zip(*others, strict=False))[: 1 if len(others) < 5 else None]
        is_header |= any(all(re.fullmatch(r"-?[\d.]+", cell) for cell in c) for c in columns)
    if is_header:
        is_edge = table.view == "edge"
        hint = "`edge_header=True`" if is_edge else "`header=True`, and `edge_header=False`"
        raise ValueError(
            f"{table.title} starts with {format_examples(first)}, which looks like a header, but "
            f"is read as having none. Name its columns and pass {hint}"
            + ("." if is_edge else " if only the edge file has no header.")
        )


def _iter_delimiters(table: TableView, *samples: list[str]) -> Iterator[str]:
    """Yield the user's delimiter, or the sniffer's for each sample and then those it misses."""
    if table.dialect.delimiter is not None:
        yield table.dialect.delimiter
        return
    path = table.db.directory / "sample.csv"
    query = "SELECT Delimiter FROM sniff_csv(?, all_varchar = true, quote = '\"', escape = '\"')"
    for sample in samples:
        sample = sample if max(map(len, sample)) < 10_000 else [sample[0][:2000]]
        path.write_text("".join(sample), "utf-8")
        with suppress(duckdb.InvalidInputException):  # No dialect fits the sample.
            yield table.db.run_query(query, glob.escape(str(path)))[0][0]
    yield from ("\t", ";", ",", "::", " ")


def _split_row(
    table: TableView, lines: list[str], delimiter: str, is_blank: bool
) -> tuple[list[str], int]:
    """Return the cells of the first row in `lines`, and how many lines it spans."""
    # `csv` takes one character as the delimiter, and limits the size of a cell.
    lines = [collapse_blanks(f"\n{line}")[1:] if is_blank else line for line in lines]
    lines = [line.replace(delimiter, "\0") for line in lines]
    lines = [re.sub(r'[^\0"]{1000,}', lambda run: run[0][:1000], line) for line in lines]
    reader = csv.reader(lines, delimiter="\0", skipinitialspace=True)
    try:
        cells = [cell.replace("\0", delimiter).strip() for cell in next(reader)] or [""]
    except csv.Error:  # One long quoted cell: its inner delimiters do not count.
        cells = re.sub(r'"[^"]*"', "", lines[0]).split("\0")
    check_column_count(table.title, len(cells))
    return cells, reader.line_num


def collapse_blanks(text: str) -> str:
    """Return lines with one space between their cells and none around them, outside quotes."""
    parts = (text + "\n").split('"')
    for index in range(0, len(parts), 2):
        part = parts[index].replace("\t", " ")
        part = re.sub("  +", " ", part) if "  " in part else part
        parts[index] = part.replace(" \n", "\n").replace("\n ", "\n")
    return '"'.join(parts)[:-1]


def expand_attributes(text: str, keys: list[str]) -> str:
    """Return networkx's edge list with each dictionary replaced by its values for `keys`."""

    def format_values(match: re.Match[str]) -> str:
        values = {str(key): value for key, value in _parse_attributes(match[1]).items()}
        return "".join(' "{}"'.format(str(values.get(key, "")).replace('"', '""')) for key in keys)

    return _ATTRIBUTES.sub(format_values, text)


def _parse_attributes(text: str) -> dict[Any, Any]:
    try:
        return dict(ast.literal_eval(re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text.strip())))
    except (ValueError, SyntaxError, TypeError) as error:
        raise ValueError(f"The edge attributes {text[:60]!r} are not a dictionary") from error
