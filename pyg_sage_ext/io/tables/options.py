"""How to read tables. `read_tables`, `prepare` and the command line all take these."""

from dataclasses import dataclass
from typing import Any, Literal

from pyg_sage_ext.arguments import check_choice


@dataclass(frozen=True)
class TableOptions:
    """Column names match in any letter case.

    Args:
        id: The node table's id column (default: id).
        source: The edge table's source column (default: source).
        target: The edge table's target column (default: target).
        weight: The edge table's weight column.
        reverse_weights: How an edge's weights combine where it is listed in both directions.
        directed: Pass messages only from source to target (default: as the file says, or not).
        target_separator: A target cell lists several ids, separated by this.
        label: The class column, or several 0/1 columns.
        label_separator: A label cell lists several classes, separated by this.
        missing_labels: The labels that mean unlabelled; none keeps markers such as NA as classes.
        split: A column of train, val and test (default: split, if there is one).
        time: A column of numbers or dates: the oldest nodes train and the newest test.
        edge_time: With time, the edges' time column (default: one named alike; '' for none).
        val_from: With time, the first time that validates.
        test_from: With time, the first time that tests.
        split_seed: The seed of the split that is made when none is given (default: 0).
        columns: Use only these columns as features.
        exclude: Leave these columns out.
        numeric: Take these columns as numbers.
        categorical: Take these columns as categories.
        text: Take these columns as free text.
        vector: Take these columns as lists of numbers.
        category_separator: What separates several categories in a cell ('' for nothing).
        text_encoder: The name or directory of a sentence-transformers model for the text columns.
        features: A .npy matrix with a row of further features for each row of the node table.
        unknown: What to do with an edge to an id that is not in the node table.
        duplicates: What to do with a repeated id: refuse it, or keep its first row.
        header: The files name their columns. Otherwise these are 1, 2, ... and last.
        edge_header: The same for the edge file, where it differs.
        encoding: The files' encoding, such as utf-16 or cp1252.
        edge_encoding: The same for the edge file, where it differs.
        delimiter: The text between cells (default: tab, semicolon, bar, comma, :: or blanks).
        decimal: The decimal mark (default: a point, or a comma where the file shows it).
        thousands: The separator of thousands: a comma, point, apostrophe or space.
        day_first: Whether 01/02/2024 is in February, where no other date of the column tells.
    """

    id: str | None = None
    source: str | None = None
    target: str | None = None
    weight: str | None = None
    reverse_weights: Literal["max", "sum"] | None = None
    directed: bool | None = None
    target_separator: str | None = None
    label: list[str] | None = None
    label_separator: str | None = None
    missing_labels: list[str] | None = None
    split: str | None = None
    time: str | None = None
    edge_time: str | None = None
    val_from: str | None = None
    test_from: str | None = None
    split_seed: int | None = None
    columns: list[str] | None = None
    exclude: list[str] | None = None
    numeric: list[str] | None = None
    categorical: list[str] | None = None
    text: list[str] | None = None
    vector: list[str] | None = None
    category_separator: str | None = None
    text_encoder: str | None = None
    features: Any = None
    unknown: Literal["error", "drop"] = "error"
    duplicates: Literal["error", "first"] = "error"
    header: bool = True
    edge_header: bool | None = None
    encoding: str = "utf-8"
    edge_encoding: str | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    thousands: str | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        for name in ("label", "columns", "exclude", "numeric", "categorical", "text", "vector"):
            if isinstance(value := getattr(self, name), str | int):
                object.__setattr__(self, name, [str(value)])
        if (markers := self.missing_labels) is not None:
            markers = [markers] if isinstance(markers, str | int | float) else markers
            object.__setattr__(self, "missing_labels", [str(marker) for marker in markers])
        check_choice("reverse_weights", self.reverse_weights, ("max", "sum", None))
        check_choice("unknown", self.unknown, ("error", "drop"))
        check_choice("duplicates", self.duplicates, ("error", "first"))
        check_choice("decimal", self.decimal, (".", ",", None))
        check_choice("thousands", self.thousands, (",", ".", "'", " ", None))
        if self.thousands is not None and self.thousands == self.decimal:
            raise ValueError(f"`thousands` and `decimal` are both {self.decimal!r}")
        if self.delimiter is not None and not 0 < len(self.delimiter.encode()) <= 4:
            raise ValueError(f"`delimiter` must have one to four bytes, got {self.delimiter!r}")
        if self.split and self.time:
            raise ValueError("Pass `split` or `time`, not both")
        has_cutoff = self.val_from is not None or self.test_from is not None
        if self.time is None and (has_cutoff or self.edge_time):
            raise ValueError("`val_from`, `test_from` and `edge_time` need `time`")


# The options that a schema stores, as the defaults for reading later tables.
_EDGE_OPTIONS = "source", "target", "weight", "directed", "target_separator", "reverse_weights"
SCHEMA_OPTIONS = "id", "label", "label_separator", "missing_labels", "day_first", *_EDGE_OPTIONS
