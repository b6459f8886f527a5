"""Node ids: matching, hashing, and the selection of nodes by id, row or mask."""

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.selection import to_node_index

# The id of a row whose node was removed from a live graph. No table can hold it.
REMOVED_ID = ""

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_NOT_AN_INTEGER = -(2**63)
_HASH_BATCH_SIZE = 1 << 16


class IdLookup(Protocol):
    """A graph whose nodes have ids."""

    @property
    def integer_ids(self) -> Tensor: ...

    def get_node_indices(self, ids: Iterable[str]) -> Tensor: ...


class KnownIds(dict[str, int]):
    """Rows by normalised id. `num_rows` also counts the rows of removed nodes."""

    num_rows = 0


def normalize_id(node_id: str) -> str:
    """Return the form in which ids are compared: Unicode NFC."""
    return unicodedata.normalize("NFC", node_id)


def lookup_rows(rows: Mapping[str, int], ids: Iterable[str]) -> Tensor:
    """Return the row of each id, given `rows` by normalised id."""
    ids = [normalize_id(node_id) for node_id in ids]
    if unknown_ids := [node_id for node_id in ids if node_id not in rows]:
        raise ValueError(f"{len(unknown_ids)} ids are not in the graph, such as {unknown_ids[:5]}")
    return torch.tensor([rows[node_id] for node_id in ids], dtype=torch.long)


def hash_ids(ids: Iterable[str], normalize: bool) -> Tensor:
    """Return an int64 key for each id that is the same in every file, process and release."""
    digests = bytearray()
    for batch in itertools.batched(ids, _HASH_BATCH_SIZE):
        is_normal = not normalize or all(map(str.isascii, batch))
        encoded = map(str.encode, batch if is_normal else map(normalize_id, batch))
        digests += b"".join([hashlib.blake2b(text, digest_size=8).digest() for text in encoded])
    return torch.from_numpy(np.frombuffer(digests, "<i8").astype(np.int64))


def parse_integer_ids(ids: Iterable[str]) -> Tensor:
    """Return each id's integer value, or the lowest int64 where it has none."""
    values = (int(node_id) if _INTEGER.fullmatch(node_id) else _NOT_AN_INTEGER for node_id in ids)
    return torch.from_numpy(np.fromiter(values, np.int64))


def select_nodes(nodes: Any, num_nodes: int, lookup: IdLookup | None) -> Tensor:
    """Return the rows that `nodes` selects: by row indices, a mask or, with a `lookup`, ids."""
    if isinstance(nodes, Tensor):
        return to_node_index(nodes, num_nodes, "`nodes`")
    if np.isscalar(nodes):
        nodes = [nodes]
    elif not hasattr(nodes, "__array__"):
        nodes = list(nodes)
    items = nodes if isinstance(nodes, list) else np.ravel(nodes).tolist()
    if any(isinstance(item, str) for item in items):
        if lookup is None:
            raise ValueError("Only a `Graph` knows its nodes by text ids: pass row numbers")
        if not all(isinstance(item, str) for item in items):
            raise ValueError("`nodes` mixes text ids with other values: pass every id as a string")
        return lookup.get_node_indices(items)
    if lookup is not None and items and (values := np.array(items)).dtype.kind in "iu":
        _check_rows_are_not_ids(torch.from_numpy(values.astype(np.int64)), lookup.integer_ids)
    return to_node_index(nodes, num_nodes, "`nodes`")


def _check_rows_are_not_ids(values: Tensor, integer_ids: Tensor) -> None:
    is_row = (values >= 0) & (values < len(integer_ids))
    is_same_node = is_row.clone()
    is_same_node[is_row] = integer_ids[values[is_row]] == values[is_row]
    if not is_same_node.all() and torch.isin(values[~is_same_node], integer_ids).any():
        raise ValueError(
            f"The integers in `nodes`, such as {values[:3].tolist()}, could be ids or rows, which "
            "select different nodes: pass strings for ids (`.astype(str)`), or a tensor for rows"
        )
