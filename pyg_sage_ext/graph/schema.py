"""How a model's tables become features and labels: JSON and arrays, never a pickle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Column:
    """One source of features. `values` are its categories or words; `arrays` were fitted.

    `value_type` says what a numeric column held, or that a vector or matrix needs float64.
    `options` hold the `separator` of multi-hot categories, or a text's `tokenizer` or `encoder`.
    """

    name: str
    kind: str
    width: int
    values: list[str] = field(default_factory=list)
    arrays: dict[str, NDArray] = field(default_factory=dict)
    value_type: Literal["number", "date", "float64"] | None = None
    options: dict[str, str] = field(default_factory=dict)

    @property
    def description(self) -> str:
        """The kind of encoding, for a summary."""
        if "encoder" in self.options:
            return f"text by {self.options['encoder']}"
        if "separator" in self.options:
            return "multi-hot"
        return "date" if self.value_type == "date" else self.kind

    def to_dict(self) -> dict[str, Any]:
        fields = {"name": self.name, "kind": self.kind, "width": self.width, "values": self.values}
        return fields | ({"options": self.options} if self.options else {})


@dataclass(frozen=True)
class SplitRule:
    """How a node table was split, so that a later read assigns each node as the first did.

    Attributes:
        kind: Whether `column` holds the splits, numeric times or dates, or the ids are hashed.
        cutoffs: The first time or hash that validates, and the first that tests.
        edge_time: The edge table's time column.
    """

    kind: Literal["column", "number", "date", "hash"]
    column: str | None = None
    cutoffs: list[Any] = field(default_factory=list)
    seed: int = 0
    edge_time: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Schema:
    """The encoding of a model's tables. Equal schemas give equal features and edges.

    Attributes:
        columns: The features' sources, in order. With none, the features are structural.
        class_names: The classes that occur outside the test nodes.
        options: The column names and edge options that the tables were read with.
        split_rule: How the nodes were split.
        has_exact_text: Encode categories and words, and hash ids, as they are spelled. It is set
            for format version 1, whose features must not change.
        node_types: In a typed graph, each node type's schema, in place of `columns`.
    """

    columns: list[Column]
    class_names: list[str] | None
    options: dict[str, Any]
    split_rule: SplitRule
    has_exact_text: bool = False
    node_types: dict[str, Schema] = field(default_factory=dict)

    @property
    def is_structural(self) -> bool:
        return not (self.columns or self.node_types)

    @property
    def matrix_width(self) -> int:
        """How many features come from a .npy matrix."""
        return sum(column.width for column in self.columns if column.kind == "matrix")

    @property
    def dtype(self) -> type[np.floating]:
        """float64 where float32 would round away the differences between nodes."""
        is_wide = any(column.value_type == "float64" for column in self.columns)
        return np.float64 if is_wide else np.float32

    def to_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the JSON-serialisable settings, and the fitted arrays by `position/name`."""
        columns = [c.to_dict() | {"value_type": c.value_type} for c in self.columns]
        arrays = {
            f"{index}/{name}": torch.tensor(array)
            for index, column in enumerate(self.columns)
            for name, array in column.arrays.items()
        }
        settings: dict[str, Any] = vars(self) | {
            "columns": columns,
            "split_rule": asdict(self.split_rule),
        }
        del settings["node_types"]
        for position, (name, schema) in enumerate(self.node_types.items()):
            settings.setdefault("node_types", {})[name], type_arrays = schema.to_state()
            arrays |= {f"{position}/{key}": array for key, array in type_arrays.items()}
        return settings, arrays

    @staticmethod
    def from_state(settings: dict[str, Any], arrays: dict[str, Tensor]) -> Schema:
        """Rebuild a schema from the result of `to_state`, of any format version."""
        if "split_rule" not in settings:
            settings = _migrate_version_1(settings)
        columns = [Column(**fields) for fields in settings["columns"]]
        groups: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, array in arrays.items():
            position, name = key.split("/", 1)
            groups[int(position)][name] = array
        for index, column in enumerate(columns):
            column.arrays.update({name: a.cpu().numpy() for name, a in groups[index].items()})
        node_types = {
            name: Schema.from_state(type_settings, groups[index])
            for index, (name, type_settings) in enumerate(settings.get("node_types", {}).items())
        }
        rule, options = SplitRule(**settings["split_rule"]), dict(settings["options"])
        class_names, has_exact_text = settings["class_names"], settings["has_exact_text"]
        return Schema(columns, class_names, options, rule, has_exact_text, node_types)

    def __eq__(self, other: object) -> bool:
        if other is self or not isinstance(other, Schema):
            return other is self
        return self._get_comparison_key() == other._get_comparison_key()

    def _get_comparison_key(self) -> list[Any]:
        arrays = [{k: np.asarray(a).tobytes() for k, a in c.arrays.items()} for c in self.columns]
        edges = [bool(self.options.get(name)) for name in ("directed", "weight")]
        # Equal words and frequencies show that two tokenizers agree on this text.
        columns = [
            replace(c, options={}) if c.values and c.kind == "text" else c for c in self.columns
        ]
        return [[column.to_dict() for column in columns], arrays, edges, self.node_types]

    def __repr__(self) -> str:
        lines = ["features: structural (degree), as there are no others"] * self.is_structural
        for kind in sorted({column.description for column in self.columns}):
            columns = [column for column in self.columns if column.description == kind]
            names = join_names([column.name for column in columns])
            lines.append(f"{kind}: {names} ({sum(column.width for column in columns)} features)")
        lines += [
            f"{name}, {line}"
            for name, schema in self.node_types.items()
            if schema.columns
            for line in repr(schema).splitlines()
        ]
        return "\n".join(lines)


def _migrate_version_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stored no split rule, so only a column named `split` can reproduce its split."""
    return settings | {
        "options": settings["options"] | {"reverse_weights": "sum"},
        "split_rule": asdict(SplitRule("column", "split")),
        "has_exact_text": True,
    }


def join_names(names: Sequence[str], limit: int = 12) -> str:
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix
