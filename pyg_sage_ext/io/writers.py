"""Embeddings and predictions to CSV, Parquet or .npy, in chunks and atomically."""

import io
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

from pyg_sage_ext.io.atomic import flush_file, open_atomic_file, reject_overwrite
from pyg_sage_ext.io.tables.cells import escape_formula

SUFFIXES = (".csv", ".parquet", ".npy")


def check_output(path: Path, overwrite: bool, suffixes: Sequence[str] = SUFFIXES) -> None:
    """Raise before any work is done if `path` could not be written afterwards."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in one of {', '.join(suffixes)}")
    reject_overwrite(path, overwrite)
    if path.suffix.lower() == ".npy":
        reject_overwrite(path.with_suffix(".txt"), overwrite)


def write_rows(
    path: Path,
    ids: Sequence[str],
    chunks: Iterable[NDArray],
    names: Sequence[str],
    decode_labels: Callable[[NDArray], list[str]] | None = None,
    overwrite: bool = False,
    escape_formulas: bool = True,
) -> None:
    """Write a table of `id`, with `decode_labels` also `label`, and the columns `names`.

    A .npy file holds only the values, and a .txt file beside it one id per line: with the name
    `val.npy`, that is the authors' format. `escape_formulas` applies to CSV alone.
    """
    check_output(path, overwrite)
    with open_atomic_file(path, overwrite) as temporary_path:
        if path.suffix.lower() == ".npy":
            _write_npy(temporary_path, chunks, (len(ids), len(names)))
            flush_file(temporary_path)  # A full disk must raise before the ids are replaced.
            return _write_ids(path.with_suffix(".txt"), ids)
        text_names = ["id"] if decode_labels is None else ["id", "label"]
        schema = pa.schema([(n, "str") for n in text_names] + [(n, "float32") for n in names])
        remaining_ids = iter(ids)

        def build_table(chunk: NDArray) -> pa.Table:
            texts = [list(islice(remaining_ids, len(chunk)))]
            texts += [decode_labels(chunk)] if decode_labels else []
            return pa.table([*texts, *chunk.T], schema=schema)

        if path.suffix.lower() == ".csv":
            escape_text = escape_formula if escape_formulas else str
            with temporary_path.open("w", encoding="utf-8", newline="") as text_file:
                return _write_csv(text_file, map(build_table, chunks), schema, escape_text)
        with pyarrow.parquet.ParquetWriter(temporary_path, schema, use_dictionary=False) as file:
            for chunk in chunks:
                file.write_table(build_table(chunk))


def write_ranking(
    path: Path | None,
    texts: dict[str, list[str]],
    scores: NDArray,
    overwrite: bool,
    escape_formulas: bool,
) -> None:
    """Write the columns `texts`, `rank` and `score`, for `scores` of shape `[num_queries, k]`.

    A score of -inf marks a rank without a result. Without a `path`, it prints CSV.
    """
    ranks = np.tile(np.arange(1, scores.shape[1] + 1), len(scores))
    columns = {name: pa.array(values, pa.string()) for name, values in texts.items()}
    table = pa.table(columns | {"rank": ranks, "score": scores.ravel()})
    table, escape_text = (
        table.filter(scores.ravel() > -np.inf),
        escape_formula if escape_formulas else str,
    )
    if path is None:
        return _write_csv(sys.stdout, [table], table.schema, escape_text)
    with open_atomic_file(path, overwrite) as temporary_path:
        if path.suffix.lower() == ".parquet":
            return pyarrow.parquet.write_table(table, temporary_path)
        with temporary_path.open("w", encoding="utf-8", newline="") as file:
            _write_csv(file, [table], table.schema, escape_text)


def _write_npy(path: Path, chunks: Iterable[NDArray], shape: tuple[int, int]) -> None:
    with path.open("wb") as file:
        header: Any = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk, "<f4").data)


def _write_ids(path: Path, ids: Sequence[str]) -> None:
    with open_atomic_file(path) as target, target.open("w", encoding="utf-8", newline="") as file:
        for name in ids:
            if "\n" in name or "\r" in name:
                raise ValueError(f"The id {name!r} has a line break: write .csv or .parquet")
            file.write(name + "\n")


def _write_csv(
    file: IO[str], tables: Iterable[pa.Table], schema: pa.Schema, escape_text: Callable[[str], str]
) -> None:
    """Write CSV. Arrow formats the numbers, many times faster, but it would quote every id."""
    text_count = schema.types.count(pa.string())
    options = pyarrow.csv.WriteOptions(include_header=False)
    file.write(",".join(_quote_cell(escape_text(name)) for name in schema.names) + "\n")
    for table in tables:
        numbers = io.BytesIO()
        pyarrow.csv.write_csv(table.select(range(text_count, len(schema))), numbers, options)
        columns = [column.to_pylist() for column in table.columns[:text_count]]
        texts = [map(_quote_cell, map(escape_text, cells)) for cells in columns]
        rows = zip(*texts, numbers.getvalue().decode().splitlines(keepends=True), strict=True)
        file.writelines(map(",".join, rows))


def _quote_cell(text: str) -> str:
    # Semicolons and tabs are quoted too: a spreadsheet may split on them, and run what follows.
    needs_quotes = any(character in text for character in ',;\t"\r\n')
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text
