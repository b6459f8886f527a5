"""The edge table: ids mapped to rows, duplicates merged, sorted by target, in bounded memory."""

import logging
from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyg_sage_ext.graph.ids import normalize_id
from pyg_sage_ext.graph.schema import SplitRule
from pyg_sage_ext.io.tables.database import Database, format_examples
from pyg_sage_ext.io.tables.edge_merge import Columns, merge_edges
from pyg_sage_ext.io.tables.numbers import build_date_sql, build_number_sql, parse_other_cells
from pyg_sage_ext.io.tables.options import TableOptions
from pyg_sage_ext.io.tables.reader import open_table
from pyg_sage_ext.io.tables.splits import TEST
from pyg_sage_ext.io.tables.view import Dialect

log = logging.getLogger("pyg_sage_ext")

_BATCH = 1 << 21
_GEPHI_TYPES = {"directed", "undirected", "mutual"}
INTEGER_ID = r"-?\d+(\.0)?"


class EdgeTable:
    """Provides the view `ends` (source, target, weight, time), with the ids as text."""

    def __init__(
        self, db: Database, source: object, options: TableOptions, stored_rule: SplitRule | None
    ) -> None:
        dialect = Dialect.from_options(options, "edge")

        def get_keys(header: bool) -> dict[str, str]:
            return {
                "`source`": options.source or ("source" if header else "1"),
                "`target`": options.target or ("target" if header else "2"),
            }

        table = open_table(db, source, "edge", get_keys(dialect.header), dialect)
        keys = get_keys(table.has_header)
        self.db, self.table, self.options = db, table, options
        self.source, self.target = (table.get_column_index(v, key) for key, v in keys.items())
        if self.source == self.target:
            location = table.describe_column(self.source)
            raise ValueError(f"{location} cannot be both `source` and `target`")
        self.weight, self.excluded_columns, self.count = None, dict[str, str](), 0
        if options.weight is not None:
            self.weight = table.get_column_index(options.weight, "`weight`")
        elif table.find_column("weight") is not None:
            self.excluded_columns["the edges' weight"] = "pass `weight` to use it"

        self.is_directed = self._infer_direction() if options.directed is None else options.directed
        self.reverse_weights = options.reverse_weights
        self._has_stored_rule = stored_rule is not None
        self.time = self._find_time_column(stored_rule)

        time = "NULL AS no_time" if self.time is None else f"c{self.time}"
        weight = "NULL::DOUBLE" if self.weight is None else build_number_sql(table, self.weight)
        source_sql, target_sql = map(table.build_text_sql, (self.source, self.target))
        others = f"{source_sql} AS source, {weight} AS weight, {time} FROM {table.view}"
        query = f"SELECT {target_sql} AS target, {others}"
        required = "source IS NOT NULL OR target IS NOT NULL"
        if options.target_separator is not None or table.is_list(self.target):
            db.run_query("SET VARIABLE separator = ?", options.target_separator)
            items = f"string_split({target_sql}, getvariable('separator'))"
            items = f"c{self.target}::VARCHAR[]" if table.is_list(self.target) else items
            listed = f"SELECT unnest({items}) AS item, {others}"
            target_sql = table.build_cleaning_sql("item")
            query = f"SELECT * EXCLUDE (item), {target_sql} AS target FROM ({listed})"
            required = "target IS NOT NULL"
        db.run_query(f"CREATE VIEW ends AS FROM ({query}) WHERE {required}")

    def _infer_direction(self) -> bool:
        """Return what a column `Type` of Directed or Undirected says, as Gephi writes it."""
        if [name.casefold() for name in self.table.names].count("type") != 1:
            return False
        index = self.table.get_column_index("type", "the direction")
        query = f"SELECT DISTINCT lower({self.table.build_text_sql(index)}) FROM {self.table.view}"
        with self.table.translate_errors():
            values = {row[0] for row in self.db.run_query(f"{query} LIMIT 5")} - {None}
        if "directed" in values and values != {"directed"} and values <= _GEPHI_TYPES:
            raise ValueError(
                f"{self.table.describe_column(index)} mixes directed and undirected edges. Pass "
                "`directed=False`, or `directed=True` with each undirected edge listed both ways."
            )
        return values == {"directed"}

    def _find_time_column(self, stored_rule: SplitRule | None) -> int | None:
        options = self.options
        if stored_rule is not None:
            name = stored_rule.edge_time
            return None if name is None else self.table.find_column(name)
        if (name := options.edge_time) is not None:
            return self.table.get_column_index(name, "`edge_time`") if name else None
        if not (options.time and self.table.has_header):
            return None
        candidates = (self.table.find_column(name) for name in (options.time, "time"))
        return next((column for column in candidates if column is not None), None)

    def fetch_distinct_ids(self) -> pa.Table:
        """Return the column `id`, with one spelling of each id in the table."""
        with self.table.translate_errors():
            query = "SELECT DISTINCT unnest([source, target]) AS id FROM ends"
            return self.db.fetch_table(
                f"SELECT min(id) AS id FROM ({query}) WHERE id IS NOT NULL "
                "GROUP BY nfc_normalize(id) ORDER BY 1"
            )

    def infer_node_table(self, known: Mapping[str, int]) -> pa.Table:
        """Return a table of the ids that are not `known`, for a graph without a node table."""
        ids = self.fetch_distinct_ids()
        if pc.all(pc.match_substring_regex(ids["id"], f"^{INTEGER_ID}$")).as_py():
            floats = ids["id"].filter(pc.ends_with(ids["id"], ".0"))
            integers = pc.utf8_slice_codeunits(floats, 0, -2)
            repeated = integers.filter(pc.is_in(integers, ids["id"].combine_chunks()))
            # pandas writes a whole column as floats if it has a missing value.
            query = "SELECT count(DISTINCT source LIKE '%.0') * count(DISTINCT target LIKE '%.0')"
            is_mixed = 0 < len(floats) < len(ids) or (len(floats) > 0 and len(known) > 0)
            if (
                is_mixed
                and not any(name in known for name in floats.to_pylist())
                and self.db.fetch_value(f"{query} FROM ends") == 1
            ):
                names = pc.replace_substring(ids["id"], ".0", "").unique()
                ids, repeated = pa.table({"id": names}).sort_by("id"), repeated[:0]
            for name in repeated[:1].to_pylist():
                raise ValueError(
                    f"{self.table.title} has both ids {name!r} and {name + '.0'!r}. Save the ids "
                    "as integers, or if these are two nodes, list both in `nodes`."
                )
        if known:
            is_new = [normalize_id(name) not in known for name in ids["id"].to_pylist()]
            return ids.filter(pa.array(is_new, pa.bool_()))
        return ids

    def log_id_space(self, has_node_table: bool) -> None:
        """Say that both id columns share one id space, which merges user 1 with item 1."""
        names = [self.table.names[column] for column in (self.source, self.target)]
        is_default = [name.casefold() for name in names] == ["source", "target"]
        if has_node_table or is_default:
            return
        log.warning(
            "edges: columns %r and %r are one set of ids, so the same id in both is one node. If "
            "they name different things, such as users and items, separate them with a prefix on "
            "each column's ids.",
            *names,
        )

    def create_empty_batch(self) -> Columns:
        """Return the columns of `iter_batches`, with no rows."""
        columns: Columns = {"source": np.empty(0, np.int32), "target": np.empty(0, np.int32)}
        if self.weight is not None:
            columns["edge_weight"] = np.empty(0, np.float32)
        if self.time is not None:
            columns["edge_split"] = np.empty(0, np.int8)
        if self.weight is not None and self.time is not None:
            columns["edge_split_weight"] = np.empty((0, 2), np.float32)
        return columns

    def join_ids(self, rule: SplitRule) -> None:
        """Check the edges, and create the table `listed` of their rows in the table `ids`."""
        db = self.db
        self._check_weights()
        # DuckDB spills what grows with the edges, but its joins need some memory for each node.
        megabytes = 1000 + db.fetch_value("SELECT count(*) FROM ids") // 10_000
        db.run_query(f"SET memory_limit = '{megabytes}MB'")
        # Without a row count for a file, it might hash the edges instead of the ids.
        db.run_query("SET disabled_optimizers = 'join_order,build_side_probe_side'")
        join = (
            "CREATE OR REPLACE TABLE listed AS SELECT a.row AS s, b.row AS t, weight, "
            f"{self._build_split_sql(rule)} AS split FROM ends "
            "LEFT JOIN ids a ON nfc_normalize(source) = a.id "
            "LEFT JOIN ids b ON nfc_normalize(target) = b.id"
        )
        query = "SELECT count(*), count(s) FILTER (t IS NOT NULL), count(split) FROM listed"
        for is_retry in (False, True):
            with self.table.translate_errors():
                db.run_query(join)
            total, self._listed_count, timed_count = db.run_query(query)[0]
            if is_retry or self._listed_count == total or not self._add_float_aliases():
                break
        if self._listed_count < total:
            self._report_unknown(total - self._listed_count, total)
        if self.time is not None and timed_count < total:
            raise ValueError(
                f"{self.table.describe_column(self.time)} should hold {rule.kind}s, as the nodes' "
                f"`time` does, but {total - timed_count:,} edges have none. Correct them, or pass "
                "`edge_time=''` to ignore it."
            )
        if self.weight is not None and not self.is_directed and self.reverse_weights is None:
            self.reverse_weights = self._infer_reverse_weights()

    def _add_float_aliases(self) -> bool:
        """Let `2.0` and `2` name one node if all ids are integers. Return whether they are."""
        if self.db.run_query(f"FROM ids WHERE NOT regexp_full_match(id, '{INTEGER_ID}') LIMIT 1"):
            return False
        aliases = "SELECT if(id LIKE '%.0', id[:-3], id || '.0') AS id, row, NULL FROM ids"
        self.db.run_query(f"INSERT INTO ids FROM ({aliases}) ANTI JOIN ids USING (id)")
        return True

    def iter_batches(self) -> Iterator[Columns]:
        """Yield the edges of `listed` by target and then source, as `merge_edges` describes."""
        extras = "" if self.time is None else ", split"
        extras += "" if self.weight is None else ", weight, {} AS is_reverse"
        query = f"SELECT t AS target, s AS source{extras.format('false')} FROM listed "
        query += "WHERE s IS NOT NULL AND t IS NOT NULL"
        if not self.is_directed:
            query += f" UNION ALL SELECT s, t{extras.format('true')} FROM listed WHERE s <> t"
        self.count, rows = 0, self.db.iter_batches(f"FROM ({query}) ORDER BY ALL", _BATCH)
        for edges in merge_edges(rows, self.reverse_weights):
            is_counted = (edges["source"] <= edges["target"]) | self.is_directed
            self.count += int(is_counted.sum())
            yield edges
        if repeats := self._listed_count - self.count:
            note = "" if self.weight is None else ", and their weights added"
            note += " within each direction" if note and self.reverse_weights == "max" else ""
            log.warning(f"{self.table.title}: {repeats:,} repeated edges were merged{note}")

    def _build_split_sql(self, rule: SplitRule) -> str:
        """Return SQL for the first split that may see an edge, or NULL for an invalid time."""
        if self.time is None:
            return "NULL::TINYINT"
        time = f"nullif({build_number_sql(self.table, self.time)}, 'nan')"
        if rule.kind == "date":
            time = build_date_sql(self.table, self.time)
        code = " + ".join(f"({time} >= '{float(c)!r}'::DOUBLE)::TINYINT" for c in rule.cutoffs)
        # Every edge had a time in training, so one without is new.
        is_empty = f"{self.table.build_text_sql(self.time)} IS NULL"
        return f"if({is_empty}, {TEST}, {code})::TINYINT" if self._has_stored_rule else code

    def _infer_reverse_weights(self) -> Literal["max", "sum"] | None:
        """Tell one edge that is listed in both directions from two edges that add up."""
        pair_count, equal_count = self.db.run_query(
            "SELECT count(*), count(*) FILTER (abs(forward - backward) <= 1e-6 * forward) FROM ("
            "SELECT sum(weight) FILTER (s < t) AS forward, sum(weight) FILTER (s > t) AS backward "
            "FROM listed GROUP BY least(s, t), greatest(s, t)) WHERE forward + backward IS NOT NULL"
        )[0]
        if 0 < equal_count < pair_count:
            raise ValueError(
                f"{self.table.title}: {pair_count:,} edges are listed in both directions, "
                f"{equal_count:,} with equal weights and the others not. Pass `directed=True`, or "
                "`reverse_weights='sum'` to add the two, or 'max' to count each edge once."
            )
        return None if pair_count == 0 else "max" if equal_count else "sum"

    def _check_weights(self) -> None:
        if self.weight is None:
            return
        plain = build_number_sql(self.table, self.weight)
        query = f"SELECT c{self.weight} FROM {self.table.view} WHERE {plain} IS NULL LIMIT 1000"
        with self.table.translate_errors():
            cells = self.db.fetch_table(query).column(0)
        parse_other_cells(self.table, self.weight, np.full(len(cells), np.nan), cells)
        invalid = "weight IS NULL OR isnan(weight) OR weight < 0 OR weight > 1e30"
        if count := self.db.fetch_value(f"SELECT count(*) FROM ends WHERE {invalid}"):
            location = self.table.describe_column(self.weight)
            raise ValueError(f"{location} is missing, negative or too large for {count:,} edges")

    def _report_unknown(self, count: int, total: int) -> None:
        all_ids = "SELECT DISTINCT nfc_normalize(unnest([source, target])) AS id FROM ends"
        query = f"SELECT coalesce(id, '') FROM ({all_ids}) ANTI JOIN ids USING (id) ORDER BY 1"
        rows = self.db.run_query(f"{query} LIMIT 6")
        columns = " or ".join(repr(self.table.names[index]) for index in (self.source, self.target))
        found = (
            f"{self.table.title}: {count:,} of {total:,} edges have an id in {columns} that is "
            f"not in the node table, such as {format_examples([row[0] for row in rows])}"
        )
        if self.options.unknown == "error":
            for name, column, row in ("source", self.source, "s"), ("target", self.target, "t"):
                query = f"SELECT count(DISTINCT {row}), count({row}) FROM listed"
                known = self.db.run_query(query)[0]
                id_count = self.db.fetch_value(f"SELECT count(DISTINCT {name}) FROM ends")
                if 2 * known[0] < id_count or 2 * known[1] < total:
                    raise ValueError(
                        f"{found}. Most of {self.table.names[column]!r} is unknown. Both columns "
                        "are one set of ids: if it names another kind of node, "
                        "such as items beside "
                        "users, separate them with a prefix and list both kinds in the node table."
                    )
            raise ValueError(f"{found}. Add those nodes, or pass `unknown='drop'`.")
        log.warning("%s. They were dropped.", found)


def create_empty_table(names: list[str | None]) -> pa.Table:
    return pa.table({name: pa.array([], pa.string()) for name in names if name})
