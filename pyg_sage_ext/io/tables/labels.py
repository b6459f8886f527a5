"""Label columns to class indices."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pyg_sage_ext.io.tables.cells import MISSING, choose_spellings, fold_text
from pyg_sage_ext.io.tables.database import format_examples
from pyg_sage_ext.io.tables.numbers import cast_columns, parse_other_cells
from pyg_sage_ext.io.tables.options import TableOptions
from pyg_sage_ext.io.tables.view import TableView

log = logging.getLogger("pyg_sage_ext")

_MAX_CLASSES = 10_000

# In the form that `fold_text` returns.
_MISSING_MARKERS = MISSING | {
    "n.a", "n\\a", "-nan", "#n/a n/a", "#na", "nat", "nil", "\\n", "blank",
    "unknown", "unk", "undefined", "unlabeled", "unlabelled", "unassigned", "missing",
    "unspecified", "not available", "not applicable", "not known", "no label", "no data", "tbd",
    "#value!", "#ref!", "#div/0!", "#null!", "#name?", "#num!",
    "?", "??", "???", ".", "..", "...", "--", " ", "\u2013", "\u2014",
}  # fmt: skip
_SENTINEL_NUMBER = re.compile(r"-(1|100|9+)")


@dataclass(frozen=True)
class Labels:
    """`y` holds class indices `[num_nodes]`, or 0/1 `[num_nodes, num_labels]`. -1 is unknown."""

    y: NDArray
    names: list[str]

    @property
    def is_known(self) -> NDArray:
        return np.asarray(self.y >= 0 if self.y.ndim == 1 else (self.y >= 0).any(1))

    def find_visible_classes(self, visible: NDArray) -> list[str]:
        """Return the classes of the `visible` nodes, so that no others affect the model."""
        y = self.y[visible]
        numbers = np.unique(y[y >= 0]) if y.ndim == 1 else np.flatnonzero((y > 0).any(0))
        return sorted((self.names[index] for index in numbers), key=_get_natural_sort_key)

    def reorder_classes(self, first: list[str]) -> Labels:
        """Return the labels renumbered to start with `first`. Other 0/1 columns are dropped."""
        names = first + sorted(set(self.names) - set(first), key=_get_natural_sort_key)
        if self.y.ndim == 1:
            position = {name: index for index, name in enumerate(names)}
            return Labels(np.array([*(position[name] for name in self.names), -1])[self.y], names)
        absent = np.where(self.is_known, 0, -1).astype(np.int8)
        columns = dict(zip(self.names, self.y.T, strict=True))
        return Labels(np.stack([columns.get(name, absent) for name in first], 1), first)


def _get_natural_sort_key(name: str) -> tuple[int, str]:
    return (len(name), name) if name.isdigit() else (1 << 30, name)


def parse_labels(
    table: TableView,
    columns: list[int],
    rows: pa.Table,
    options: TableOptions,
    class_names: list[str] | None,
) -> Labels:
    """Read the `columns` of `rows`: several 0/1 columns, one of lists, or one of classes.

    `class_names` are those of a model's schema, whose spellings are then used.
    """
    if len(columns) > 1:
        return _read_label_columns(table, columns, rows, options.missing_labels, class_names)
    index = columns[0]
    template = f"c{index}::VARCHAR[]" if table.is_list(index) else "{}"
    cells, location = (
        table.read_text(index, rows.column(index), template),
        table.describe_column(index),
    )
    has_lists = table.is_list(columns[0]) or options.label_separator is not None
    if has_lists and not table.is_list(columns[0]):
        cells = pc.split_pattern(cells, options.label_separator)
    encoded = (pc.utf8_trim_whitespace(cells.flatten()) if has_lists else cells).dictionary_encode()
    texts, codes = encoded.dictionary.to_pylist(), encoded.indices.fill_null(-1).to_numpy()
    _check_class_count(len(texts), None if class_names else len(codes), location)

    counts = dict(zip(texts, np.bincount(codes + 1)[1:].tolist(), strict=True))
    class_by_text = _assign_classes(
        counts, options, options.decimal or ".", class_names or [], location
    )
    names = sorted(set(class_by_text.values()))
    positions = {name: position for position, name in enumerate(names)}
    indices = [positions[class_by_text[text]] if text in class_by_text else -1 for text in texts]
    y = np.array([*indices, -1])[codes]
    if not has_lists:
        return Labels(y, names)

    parents = pc.list_parent_indices(cells).to_numpy()
    flags = np.zeros((len(cells), len(names)), np.int8)
    flags[parents[y >= 0], y[y >= 0]] = 1
    is_marker = (y < 0) & np.array([*map(bool, texts), False])[codes]
    flags[np.setdiff1d(parents[is_marker], parents[y >= 0])] = -1
    flags[np.flatnonzero(cells.is_null())] = -1
    return Labels(flags, names)


def _check_class_count(class_count: int, label_count: int | None, location: str) -> None:
    found = f"{location} has {class_count:,} different labels"
    hint = "Name another `label`, or if a cell lists several classes, pass `label_separator`."
    if class_count > _MAX_CLASSES:
        raise ValueError(f"{found}, and the limit is {_MAX_CLASSES:,}. {hint}")
    if label_count is not None and class_count > max(20, label_count // 2):
        raise ValueError(f"{found} in {label_count:,} rows: fewer than two for each. {hint}")


def _assign_classes(
    counts: dict[str, int],
    options: TableOptions,
    decimal: str,
    class_names: list[str],
    location: str,
) -> dict[str, str]:
    """Map each text in `counts` to its class name. Those that mean unlabelled are left out."""
    folded = {text: fold_text(text, decimal) for text in counts if text}
    known = {fold_text(name, decimal): name for name in class_names}
    if options.missing_labels is None:
        markers = _find_markers({*folded.values(), *known}) - set(known)
        if found := [text for text in folded if folded[text] in markers]:
            raise _build_marker_error(location, found)
    missing = {fold_text(text, decimal) for text in options.missing_labels or ()}
    exact_names, spellings = set(class_names), choose_spellings(counts, decimal)
    classes = {
        text: text if text in exact_names else known.get(key, spellings[text])
        for text, key in folded.items()
        if key not in missing
    }
    if merged := [f"{text!r} as {name!r}" for text, name in classes.items() if text != name]:
        log.warning("%s: read %s", location, ", ".join(merged[:5]))
    return classes


def _find_markers(labels: set[str]) -> set[str]:
    """Return those of the folded `labels` that usually mark a missing value."""
    markers = {t for t in labels if t.strip("()[]<>").replace("_", " ") in _MISSING_MARKERS}
    others = labels - markers
    if "-" in others and "+" not in others:
        markers.add("-")
    # -1 is a class in a signed pair, and on a scale such as -2 to 2.
    sentinels = set(filter(_SENTINEL_NUMBER.fullmatch, others))
    if others - (sentinels - {"-1"}) == {"-1", "1"} or "-2" in others:
        sentinels -= {"-1", "-9"} if "-8" in others else {"-1"}
    return markers | sentinels


def _build_marker_error(location: str, markers: list[str]) -> ValueError:
    return ValueError(
        f"{location} holds {format_examples(markers)}, which may mean unlabelled or be a class. "
        f"Pass `missing_labels={markers}` for the first, or `missing_labels=[]` for the second."
    )


def _read_label_columns(
    table: TableView,
    columns: list[int],
    rows: pa.Table,
    missing_labels: list[str] | None,
    class_names: list[str] | None,
) -> Labels:
    """Read columns of 0 and 1, or of -1 and +1."""
    missing = {fold_text(text, table.decimal) for text in missing_labels or ()}
    flags = []
    for column, values in zip(columns, cast_columns(table, columns, rows), strict=True):
        cells = rows.column(column)
        if missing and not table.is_number(column):
            markers = [t for t in cells.unique().drop_null().to_pylist() if fold_text(t) in missing]
            is_marker = pc.is_in(cells, pa.array(markers, cells.type))
            cells, values[is_marker.to_numpy()] = pc.if_else(is_marker, None, cells), np.nan
        values = parse_other_cells(table, column, values, cells).values
        sentinels = [int(text) for text in missing if text.lstrip("-").isdigit()]
        values[np.isin(values, sentinels)] = np.nan
        if not np.isin(values[~np.isnan(values)], (-1, 0, 1)).all():
            location = table.describe_column(column)
            raise ValueError(f"{location} is one of several labels, so it must hold 0 or 1")
        flags.append(values)
    y = np.stack(flags, 1)
    if missing_labels is None and (y == 0).any() and (y == -1).any():
        raise _build_marker_error(table.describe_column(columns[(y == -1).any(0).argmax()]), ["-1"])
    y = np.nan_to_num(y.clip(min=0), nan=-1).astype(np.int8)
    return Labels(y, class_names or [table.names[column] for column in columns])
