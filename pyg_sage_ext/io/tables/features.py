"""Columns to features: fitted on a sample of the training nodes, applied batch by batch."""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pyg_sage_ext.graph.schema import Column, Schema
from pyg_sage_ext.io.tables.categories import encode_categories, fit_categories
from pyg_sage_ext.io.tables.cells import fold_text
from pyg_sage_ext.io.tables.columns import VECTOR_SEPARATOR
from pyg_sage_ext.io.tables.numbers import Numbers, parse_columns
from pyg_sage_ext.io.tables.options import TableOptions
from pyg_sage_ext.io.tables.text import encode_text, fit_text
from pyg_sage_ext.io.tables.view import TableView, get_batch_size
from pyg_sage_ext.nn.scaler import has_large_offset

log = logging.getLogger("pyg_sage_ext")

_NOT_A_NUMBER = "Correct it, or list the column in `categorical` or `exclude`."


def fit_columns(
    table: TableView, sample: pa.Table, column_types: dict[int, str], options: TableOptions
) -> list[Column]:
    """Return the encoding of each column, fitted on the rows `sample`, given the types by index."""
    fitters: dict[str, Any] = {
        "numeric": _fit_numeric,
        "categorical": functools.partial(
            fit_categories, separator=options.category_separator, decimal=options.decimal or "."
        ),
        "text": functools.partial(fit_text, encoder=options.text_encoder),
        "vector": _fit_vector,
    }
    columns, values = [], _read_columns(table, sample, [*column_types.items()], False)
    for (index, column_type), cells in zip(column_types.items(), values, strict=True):
        try:
            columns.append(fitters[column_type](table.names[index].casefold(), cells))
        except ValueError as error:
            location = table.describe_column(index)
            raise ValueError(f"{location} cannot be encoded as {column_type}: {error}") from error
    if options.text_encoder is not None and "text" not in column_types.values():
        raise ValueError(
            f"`text_encoder` needs a text column, but {table.title} has none: pass `text`"
        )
    return columns


def encode_columns(
    table: TableView, rows: pa.Table, schema: Schema, text_encoder: str | None
) -> Iterator[NDArray]:
    """Yield the features of `rows` in batches, apart from those of a .npy matrix."""
    columns = [column for column in schema.columns if column.kind != "matrix"]
    purpose = "the model was trained with it"
    column_types = [(table.get_column_index(c.name, purpose), c.kind) for c in columns]
    width = sum(column.width for column in columns)
    fold = str if schema.has_exact_text else functools.partial(fold_text, decimal=table.decimal)
    batch_size = get_batch_size(width + schema.matrix_width)
    for first in range(0, len(rows), batch_size):
        batch = rows.slice(first, batch_size)
        values = _read_columns(table, batch, column_types, schema.has_exact_text)
        out, start = np.empty((len(batch), width), schema.dtype, order="F"), 0
        for (index, _), column, cells in zip(column_types, columns, values, strict=True):
            encoded = out[:, start : (start := start + column.width)]
            try:
                encoded[:] = _encode_column(column, cells, fold, text_encoder)
            except ValueError as error:
                raise ValueError(f"{table.describe_column(index)}: {error}") from error
            if first == 0 and len(out) >= 10 and _is_blank(column, cells, encoded):
                location = table.describe_column(index)
                log.warning("%s has no value that the model was trained on", location)
        yield out


def _read_columns(
    table: TableView, rows: pa.Table, column_types: list[tuple[int, str]], has_exact_text: bool
) -> Iterator[Any]:
    """Yield each column of `rows` as `Numbers`, or as an array of strings or of lists."""
    numeric = [index for index, column_type in column_types if column_type == "numeric"]
    numbers = iter(parse_columns(table, numeric, rows, _NOT_A_NUMBER))
    for index, column_type in column_types:
        if column_type == "numeric":
            yield next(numbers)
            continue
        if column_type == "vector" and table.is_list(index):
            template = f"try_cast(c{index} AS DOUBLE[])"
        elif column_type == "vector":
            text = f"trim(replace({{0}}, '{table.decimal}', '.'), '[]() ')"
            template = f"try_cast(regexp_split_to_array({text}, '{VECTOR_SEPARATOR}') AS DOUBLE[])"
        elif column_type == "categorical":  # A frame's 7 and true are 7.0 and True in its CSV file.
            text = r"regexp_replace({0}, '^(-?\d+)\.0$', '\1')"
            template = f"if(lower({text}) IN ('true', 'false'), lower({text}), {text})"
        else:
            template = "{}" if has_exact_text else "nfc_normalize({})"
        yield table.read_text(index, rows.column(index), template)


def _is_blank(column: Column, cells: Any, encoded: NDArray) -> bool:
    return bool(np.isnan(cells.values).all() if column.kind == "numeric" else not encoded.any())


def _fit_numeric(name: str, cells: Numbers) -> Column:
    """Fit standardisation, or for a 0/1 or mostly zero column, scaling to [-1, 1]."""
    values, is_date = cells
    known = values[~np.isnan(values)]
    if len(known) == 0:
        raise ValueError("it is empty on training nodes")
    mean = known.mean()
    nonzero_count = np.count_nonzero(known)
    is_indicator = 2 * nonzero_count < len(known) or nonzero_count == np.count_nonzero(known == 1)
    center, std = (0.0, np.abs(known).max()) if is_indicator else (mean, known.std())
    # A column with missing values gets a second feature that marks them.
    statistics = np.array([mean, center, std if std > 1e-12 * abs(mean) else abs(mean) or 1.0])
    width, arrays = 1 + (len(known) < len(values)), {"statistics": statistics}
    return Column(name, "numeric", width, [], arrays, "date" if is_date else "number")


def _fit_vector(name: str, cells: pa.Array) -> Column:
    cells = cells.drop_null()
    if len(cells) == 0 or len(cells[0]) == 0:
        raise ValueError("it is empty on training nodes")
    matrix = _stack_vectors(cells, len(cells[0]))
    return replace(fit_matrix(matrix), name=name, kind="vector", arrays={"mean": matrix.mean(0)})


def fit_matrix(matrix: NDArray) -> Column:
    """Describe features `[num_nodes, width]` that are used as they are."""
    needs_float64 = matrix.dtype.kind != "b" and matrix.dtype not in (np.float16, np.float32)
    if needs_float64:
        needs_float64 = has_large_offset(matrix.mean(0), matrix.std(0)).any()
    value_type: Any = "float64" if needs_float64 else None
    return Column("--features", "matrix", matrix.shape[1], value_type=value_type)  # A stored name.


def _stack_vectors(cells: pa.Array, width: int) -> NDArray:
    if other := set(cells.value_lengths().unique().to_pylist()) - {width}:
        raise ValueError(f"its lists should all have {width} numbers, but one has {min(other)}")
    values = cells.flatten().to_numpy(zero_copy_only=False)
    if not np.isfinite(values).all():
        raise ValueError("a list holds something other than a finite number")
    return values.reshape(-1, width)


def _encode_column(
    column: Column, cells: Any, fold: Callable[[str], str], text_encoder: str | None
) -> NDArray:
    if column.kind == "numeric":
        cells, value_type = cells.values, "date" if cells.is_date else "number"
        if column.value_type not in (None, value_type) and not np.isnan(cells).all():
            raise ValueError(
                f"it held {column.value_type}s in training, but holds {value_type}s here. "
                "Save it as it was, with dates in ISO form such as 2021-06-01."
            )
        mean, center, std = column.arrays["statistics"]
        missing = np.isnan(cells)
        scaled = (np.where(missing, mean, cells) - center) / std
        return np.stack([scaled, missing], 1) if column.width == 2 else scaled[:, None]
    if column.kind == "vector":
        out = np.tile(column.arrays["mean"], (len(cells), 1))
        out[np.flatnonzero(cells.is_valid())] = _stack_vectors(cells.drop_null(), column.width)
        return out
    if column.kind == "categorical":
        return encode_categories(column, cells, fold)
    return encode_text(column, cells, text_encoder)
