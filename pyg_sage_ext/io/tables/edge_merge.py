"""The merging of repeated edges in a sorted stream."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pyg_sage_ext.io.tables.splits import TEST

Columns = dict[str, NDArray]


def merge_edges(
    batches: Iterable[pa.RecordBatch], reverse_weights: str | None
) -> Iterator[Columns]:
    """Yield the edges of `batches`, which are sorted by `target` and `source`, with each pair once.

    A pair gets its earliest `split` and its total `weight`. Weights of rows marked `is_reverse`
    are combined with the others as `reverse_weights` says. The result has the columns `source`,
    `target` and, as the input allows, `edge_weight`, `edge_split` and `edge_split_weight`.
    """
    pending: Columns = {}  # The last pair, which the next batch may repeat.
    for batch in batches:
        columns = _expand_weights({name: np.asarray(batch[name]) for name in batch.column_names})
        if pending:
            columns = {name: np.concatenate([pending[name], columns[name]]) for name in columns}
        is_first = np.diff(columns["target"], prepend=-1) | np.diff(columns["source"], prepend=-1)
        starts = np.flatnonzero(is_first)
        reducers = {"weight": np.add.reduceat, "split": np.minimum.reduceat}
        columns = {name: reducers.get(name, np.take)(v, starts) for name, v in columns.items()}
        pending = {name: values[-1:] for name, values in columns.items()}
        if len(starts) > 1:
            yield _finish_columns({name: v[:-1] for name, v in columns.items()}, reverse_weights)
    if pending:
        yield _finish_columns(pending, reverse_weights)


def _expand_weights(columns: Columns) -> Columns:
    """Give `weight` the shape `[edges, direction, split]`: its share of each total."""
    if "weight" in columns:
        is_direction = columns.pop("is_reverse")[:, None] == np.array([False, True])
        weight = (columns["weight"][:, None] * is_direction)[:, :, None]
        if "split" in columns:
            weight = weight * (columns["split"][:, None, None] <= np.arange(TEST + 1))
        columns["weight"] = weight
    return columns


def _finish_columns(columns: Columns, reverse_weights: str | None) -> Columns:
    edges = {name: columns[name] for name in ("source", "target")}
    if "split" in columns:
        edges["edge_split"] = columns["split"]
    if "weight" in columns:
        combine = np.maximum if reverse_weights == "max" else np.add
        weight = combine.reduce(columns["weight"], axis=1).astype(np.float32)
        edges["edge_weight"] = weight[:, -1]
        if "split" in columns:
            edges["edge_split_weight"] = weight[:, :-1]
    return edges
