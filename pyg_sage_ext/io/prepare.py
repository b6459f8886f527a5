"""Tables to a graph directory, in bounded memory."""

import itertools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.arguments import check_choice
from pyg_sage_ext.graph.ids import hash_ids
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.io.atomic import PathLike
from pyg_sage_ext.io.storage.graph import (
    GRAPH_FORMAT,
    append_array,
    write_metadata,
    write_text,
    write_typed_graph,
)
from pyg_sage_ext.io.tables.graph import open_tables, read_tables

_ARRAY_NAMES = {"source": "col", "edge_weight": "weight"}


def prepare(
    edges: Any,
    nodes: Any,
    out: PathLike,
    *,
    dtype: Literal["float32", "float16", "bfloat16"] = "float32",
    schema: Schema | None = None,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Write what `read_tables` would give to the directory `out`, for `open_graph`.

    `dtype` is how the features are stored; computation uses the model's dtype. The tables of a
    typed graph must fit in memory while they are read.
    """
    check_choice("dtype", dtype, ("float32", "float16", "bfloat16"))
    if isinstance(edges, Mapping):
        with GRAPH_FORMAT.open_writer(out, overwrite) as manifest:
            graph = read_tables(edges, nodes, schema=schema, **options)
            for store in graph.data.node_stores if dtype != "float32" else ():
                store.x = _round_features(store.x.numpy(), dtype) if "x" in store else None
            return write_typed_graph(manifest, graph)
    with (
        GRAPH_FORMAT.open_writer(out, overwrite) as manifest,
        open_tables(edges, nodes, schema, **options) as (edge_table, node_table),
    ):
        is_wide = dtype == "float32" and node_table.schema.dtype == np.float64
        for block in node_table.iter_features() if node_table.width else ():
            append_array(manifest, "x", block if is_wide else _round_features(block, dtype))

        ptr = np.zeros(node_table.count + 1, np.int64)
        empty_batch = edge_table.create_empty_batch()
        for columns in itertools.chain([empty_batch], edge_table.iter_batches()):
            target = columns.pop("target")
            for name, values in columns.items():
                append_array(manifest, _ARRAY_NAMES.get(name, name), values)
            if len(target):
                ptr[target[0] + 1 : target[-1] + 2] += np.bincount(target - target[0])
        append_array(manifest, "ptr", ptr.cumsum())
        append_array(manifest, "split", node_table.split)
        if (labels := node_table.labels) is not None:
            append_array(manifest, "y", labels.y)

        schema = node_table.schema
        for (ids,) in (batch.columns for batch in node_table.iter_ids()):
            append_array(manifest, "node_key", hash_ids(ids.to_pylist(), not schema.has_exact_text))
        write_text(manifest, "ids", (batch[0] for batch in node_table.iter_ids()))
        write_metadata(manifest, schema, labels.names if labels else schema.class_names)


def _round_features(block: NDArray, dtype: str) -> Tensor:
    """Return `block` in `dtype`, unless that would overflow or erase a column's variation."""
    exact = torch.from_numpy(block)
    rounded = exact.to(getattr(torch, dtype))
    if dtype == "float32" or len(block) == 0:
        return rounded
    if not all(extreme.isfinite() for extreme in rounded.aminmax()):
        raise ValueError(f"A feature is too large for {dtype}: pass `dtype='float32'`")
    step = len(block) // 1024 + 1
    error = (rounded[::step] - exact[::step]).std(0, correction=0)
    std = exact[::step].std(0, correction=0)
    if len(block) >= 16 and (is_erased := error > 0.25 * std).any():
        raise ValueError(
            f"Feature {int(is_erased.nonzero()[0])} varies too little for its size to be stored in "
            f"{dtype}: pass `dtype='float32'`"
        )
    return rounded
