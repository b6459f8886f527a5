"""The node table: ids, labels, the split, and the schema that turns the rest into features."""

import functools
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.graph.schema import Schema, SplitRule
from pyg_sage_ext.graph.splits import build_split_masks
from pyg_sage_ext.io.atomic import to_path
from pyg_sage_ext.io.tables import splits
from pyg_sage_ext.io.tables.columns import choose_column_types, is_unnamed
from pyg_sage_ext.io.tables.database import Database, format_examples
from pyg_sage_ext.io.tables.features import encode_columns, fit_columns, fit_matrix
from pyg_sage_ext.io.tables.labels import Labels, parse_labels
from pyg_sage_ext.io.tables.numbers import parse_columns
from pyg_sage_ext.io.tables.options import SCHEMA_OPTIONS, TableOptions
from pyg_sage_ext.io.tables.reader import open_table
from pyg_sage_ext.io.tables.view import Dialect

log = logging.getLogger("pyg_sage_ext")

# Encoders are fitted on at most this many training nodes, and on fewer in a wide table.
_SAMPLE_ROWS = 100_000
_SAMPLE_CELLS = 20_000_000


class NodeTable:
    """Provides the table `ids` (id in NFC, row, spelling). With a `schema`, nothing is fitted."""

    def __init__(
        self, db: Database, source: Any, options: TableOptions, schema: Schema | None
    ) -> None:
        default = "id" if options.header or not isinstance(source, str | os.PathLike) else "1"
        keys = {"`id`": default if options.id is None else options.id}
        self.table = table = open_table(
            db, source, "node", keys, Dialect.from_options(options, "node")
        )
        self.db, self.options, self.excluded_columns = db, options, dict[str, str]()
        self._cells = table.load_cells()
        self._id = self._find_id_column(keys["`id`"])
        label_names = options.label or []
        if schema is not None and any(table.find_column(name) is None for name in label_names):
            label_names = []
        labels = [table.get_column_index(name, "`label`") for name in label_names]
        is_stored = schema is not None and not splits.is_rule_replaced(options, schema.split_rule)
        rule = schema.split_rule if schema is not None and is_stored else self._choose_rule()
        split_column = None if rule.column is None else table.find_column(rule.column)
        self._create_id_tables()
        # A hash of the id alone, so that neither the split nor the sample depends on row order.
        hash_keys = self._fetch_column(f"md5_number_lower('{int(rule.seed)}:' || id)")
        self.count = len(hash_keys)

        self.labels = None
        if labels:
            is_same_task = schema is not None and options.label == schema.options["label"]
            class_names = schema.class_names if schema is not None and is_same_task else None
            self.labels = parse_labels(table, labels, self._kept_cells, options, class_names)
        self.split_rule, self.split = self._split_nodes(rule, is_stored, split_column, hash_keys)

        features, row_count = options.features, len(self._kept)
        self._matrix = np.empty((row_count, 0)) if features is None else load_matrix(features)
        if (count := len(self._matrix)) != row_count:
            raise ValueError(f"`features` has {count:,} rows, but {table.title} has {row_count:,}")
        reserved = {self._id, *labels, *([] if split_column is None else [split_column])}
        self.schema = schema or self._fit_schema(hash_keys, reserved, len(labels) > 1)
        if self.labels is not None:
            self.labels = self.labels.reorder_classes(self.schema.class_names or self.labels.names)
        if self.schema.matrix_width != self._matrix.shape[1]:
            raise ValueError(
                f"The model takes {self.schema.matrix_width} features from a .npy matrix, "
                f"but this graph has {self._matrix.shape[1]} (`features`, or PREFIX-feats.npy)"
            )

    def _choose_rule(self) -> SplitRule:
        """Return the rule that the options ask for, without its cutoffs."""
        options, seed = self.options, int(self.options.split_seed or 0)
        if options.time:
            self.table.get_column_index(options.time, "`time`")
            return SplitRule("number", options.time, seed=seed)
        if options.split:
            self.table.get_column_index(options.split, "`split`")
        if options.split or self.table.find_column("split") is not None:
            return SplitRule("column", options.split or "split", seed=seed)
        return SplitRule("hash", seed=seed)

    def _split_nodes(
        self, rule: SplitRule, is_stored: bool, column: int | None, hashes: NDArray
    ) -> tuple[SplitRule, NDArray]:
        """Return the rule with its cutoffs, and each node's split code."""
        if rule.kind == "hash":
            # Only labelled nodes can be scored, so only they are held out.
            is_known = np.zeros(self.count, bool) if self.labels is None else self.labels.is_known
            if not is_stored:
                rule = replace(rule, cutoffs=splits.choose_hash_cutoffs(hashes[is_known]))
            return rule, splits.split_at_cutoffs(hashes, rule.cutoffs) * is_known
        if column is None:
            return rule, np.full(self.count, splits.TRAIN, np.int8)
        location = self.table.describe_column(column)
        if rule.kind == "column":
            cells = self.table.read_text(column, self._kept_cells.column(column))
            return rule, splits.parse_split_column(cells, location, strict=not is_stored)

        ((times, is_date),) = parse_columns(self.table, [column], self._kept_cells)
        if not is_stored:
            bounds = self.options.val_from, self.options.test_from
            cutoffs = splits.choose_time_cutoffs(times, is_date, *bounds, location)
            rule = replace(rule, kind="date" if is_date else "number", cutoffs=cutoffs)
        elif is_date != (rule.kind == "date") and not np.isnan(times).all():
            raise ValueError(f"{location} held {rule.kind}s in training, but does not here")
        return rule, splits.split_at_cutoffs(times, rule.cutoffs)

    @property
    def width(self) -> int:
        return sum(column.width for column in self.schema.columns)

    def read_text(self, index: int) -> list[str]:
        """Return each node's cell in the column `index`."""
        return self.table.read_text(index, self._kept_cells.column(index)).fill_null("").to_pylist()

    def iter_ids(self) -> Iterator[pa.RecordBatch]:
        query = "SELECT spelling AS id FROM ids WHERE spelling IS NOT NULL"
        return self.db.iter_batches(query, 1 << 18)

    def list_ids(self) -> list[str]:
        return [name for batch in self.iter_ids() for name in batch[0].to_pylist()]

    def build_features(self) -> Tensor:
        """Return the features `[count, width]` of all nodes."""
        x, start = np.empty((self.count, self.width), self.schema.dtype), 0
        for block in self.iter_features():
            x[start : (start := start + len(block))] = block
        return torch.from_numpy(x)

    def build_labels(self) -> dict[str, Tensor]:
        """Return the split masks, and `y` if there are labels."""
        masks = build_split_masks(torch.from_numpy(self.split))
        if self.labels is None:
            return masks
        y = torch.from_numpy(self.labels.y)
        return masks | {"y": y.long() if y.dim() == 1 else y.float()}

    def iter_features(self) -> Iterator[NDArray]:
        """Yield the features `[batch_size, width]` of all nodes, in order."""
        schema, start = self.schema, 0
        for block in encode_columns(self.table, self._cells, schema, self.options.text_encoder):
            rows = slice(start, start := start + len(block))
            with np.errstate(over="ignore"):
                block = np.concatenate([block, self._matrix[rows]], 1, dtype=schema.dtype)
            block = block if self._kept[rows].all() else block[self._kept[rows]]
            if not np.isfinite(block).all():
                names = [column.name for column in schema.columns for _ in range(column.width)]
                name = names[np.argwhere(~np.isfinite(block))[0, 1]].removeprefix("--")
                raise ValueError(f"{self.table.title}: {name!r} is not finite in float32")
            yield block

    def _find_id_column(self, name: str) -> int:
        """Return the column `name`, or without a column `id`, an unnamed index."""
        table = self.table
        unnamed = [index for index, title in enumerate(table.names) if is_unnamed(title)]
        if name != "id" or table.find_column(name) is not None or len(unnamed) != 1:
            return table.get_column_index(name, "`id`")
        # An index may be mere row numbers, beside a column of the ids that the edges use.
        query = "SELECT DISTINCT unnest([source, target]) FROM (FROM ends LIMIT 1000)"
        edge_ids = self.db.fetch_table(query).column(0).drop_null()
        if len(edge_ids) == 0 and table.is_number(unnamed[0]):
            return table.get_column_index(name, "`id`")
        for index in [index for index in range(len(table.names)) if index != unnamed[0]][:16]:
            cells = table.read_text(index, self._cells.column(index))
            is_unique = pc.count_distinct(cells).as_py() == len(cells)
            if is_unique and 2 * pc.is_in(edge_ids, cells).to_numpy().sum() > len(edge_ids):
                raise ValueError(
                    f"{table.title} has no column 'id'. Pass `id={table.names[index]!r}`, or "
                    f"`id={table.names[unnamed[0]]!r}` if the index holds the ids."
                )
        return unnamed[0]

    @functools.cached_property
    def _kept_cells(self) -> pa.Table:
        return self._cells if self._kept.all() else self._cells.filter(self._kept)

    def _create_id_tables(self) -> None:
        db, table = self.db, self.table
        db.connection.register("id_cells", self._cells.select([self._id]))
        rows = f"SELECT {table.build_text_sql(self._id)} AS v0 FROM id_cells"
        location = table.describe_column(self._id)
        db.run_query(f"CREATE TABLE lines AS SELECT nfc_normalize(v0) AS id, * FROM ({rows})")
        query = "SELECT count(*), count(v0), count(DISTINCT id) FROM lines"
        total, named, distinct = db.run_query(query)[0]
        if count := total - named:
            first = db.fetch_value("SELECT min(rowid) + 1 FROM lines WHERE v0 IS NULL")
            raise ValueError(f"{location} is empty in {count:,} rows, first in data row {first}")
        for (last,) in db.run_query("SELECT v0 FROM lines WHERE rowid = ?", total - 1):
            self._check_last_row(last)
        self._kept = np.ones(total, bool)
        if distinct < total:
            query = "SELECT id FROM lines GROUP BY id HAVING count(*) > 1 ORDER BY id LIMIT 6"
            examples = format_examples([row[0] for row in db.run_query(query)])
            found = f"{location}: {total - distinct:,} rows repeat an id, such as {examples}"
            if self.options.duplicates == "error":
                raise ValueError(f"{found}. Remove them, or pass `duplicates='first'`.")
            log.warning("%s. The first row of each was kept.", found)
            first_rows = "SELECT min(rowid) FROM lines GROUP BY id"
            db.run_query(f"DELETE FROM lines WHERE rowid NOT IN ({first_rows})")
            self._kept = np.isin(np.arange(total), self._fetch_column("rowid"))
        row_sql = "(row_number() OVER () - 1)::INTEGER"
        db.run_query(f"CREATE TABLE ids AS SELECT id, {row_sql} AS row, v0 AS spelling FROM lines")

    def _check_last_row(self, node_id: str) -> None:
        """Refuse a spreadsheet's row of totals, unless an edge shows that it is a node."""
        if node_id.casefold().rstrip(":") not in ("total", "totals", "grand total", "sum"):
            return
        if not self.db.run_query("FROM ends WHERE ? IN (source, target) LIMIT 1", node_id):
            raise ValueError(
                f"{self.table.title}: the last row, {node_id!r}, has no edge and may hold column "
                "totals. Delete it, or if it is a node, move it up."
            )

    def _fetch_column(self, sql: str) -> NDArray:
        return self.db.fetch_table(f"SELECT {sql} FROM lines").column(0).to_numpy()

    def _fit_schema(self, hashes: NDArray, reserved: set[int], has_label_columns: bool) -> Schema:
        table, visible = self.table, np.flatnonzero(self.split <= splits.TRAIN)
        if not (self.split == splits.TRAIN).any():
            raise ValueError(f"The training set is empty: {table.title} has no training row")
        sample_size = min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(table.names))
        chosen = visible[hashes[visible].argsort()[:sample_size]]
        lines = np.flatnonzero(self._kept)[chosen]
        is_chosen = np.zeros(len(self._kept), bool)
        is_chosen[lines] = True
        sample = self._cells.filter(is_chosen).take(lines.argsort().argsort())
        column_types, self.excluded_columns = choose_column_types(
            table, sample, self.options, reserved
        )
        columns = fit_columns(table, sample, column_types, self.options)
        if width := self._matrix.shape[1]:
            columns.append(fit_matrix(self._matrix[np.sort(lines[: _SAMPLE_CELLS // width])]))
        stored_options = {name: getattr(self.options, name) for name in SCHEMA_OPTIONS}
        orders = set(table.day_first.values()) - {None}
        stored_options["day_first"] = orders.pop() if len(orders) == 1 else self.options.day_first
        names = self._choose_class_names(self.labels, has_label_columns) if self.labels else None
        return Schema(columns, names, stored_options, self.split_rule)

    def _choose_class_names(self, labels: Labels, has_label_columns: bool) -> list[str]:
        is_visible, title = self.split != splits.TEST, self.table.title
        names = labels.names if has_label_columns else labels.find_visible_classes(is_visible)
        if len(names) < 2:
            raise ValueError(f"{title}: `label` needs two classes outside the test nodes: {names}")
        known = labels.y[is_visible]
        if known.ndim == 2 and not ((known == 0).any() and (known == 1).any()):
            raise ValueError(f"{title}: `label` needs both 0 and 1 outside the test nodes")
        return names


def load_matrix(source: Any) -> NDArray:
    """Return a numeric matrix: `source` itself, or the .npy file at that path, memory-mapped."""
    try:
        is_array = hasattr(source, "shape")
        matrix = np.asarray(source) if is_array else np.lib.format.open_memmap(to_path(source), "r")
    except ValueError as error:
        raise ValueError(f"{source} is not a .npy file of numbers: {error}") from error
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiub":
        given = f"{matrix.dtype} of shape {list(matrix.shape)}"
        raise ValueError(f"The features must be a matrix of numbers, not {given}")
    return matrix
