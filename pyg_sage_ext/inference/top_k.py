"""Exact top-k search by dot product, in bounded memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pyg_sage_ext.arguments import check_positive
from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.linear import multiply_tiles
from pyg_sage_ext.ops.memory import allocate_like

# Scores are computed for this many queries at a time, in tiles that stay in the cache.
_QUERY_ROWS = 1024
# With `_QUERY_ROWS` queries, 2,048 columns would map all rows to the same cache sets.
_TILE_SIZE = _QUERY_ROWS * (2048 + 16)


def find_top_k(
    queries: Tensor,
    candidates: Iterable[Tensor],
    k: int,
    excluded: CSR | None = None,
    is_removed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the `k` highest scores `[len(queries), k]`, descending, and their candidates' rows.

    `candidates` yields consecutive rows. `excluded` has a target for each query, whose sources it
    skips, and every query skips the rows in the mask `is_removed`. Where fewer than `k` remain, the
    score is -inf and the row -1.
    """
    check_positive(k=k)
    queries = queries.to(torch.promote_types(queries.dtype, torch.float32))
    scores = queries.new_full((len(queries), k), -torch.inf)
    indices, start = torch.full((len(queries), k), -1), 0
    excluded_pairs = (
        torch.empty(2, 0, dtype=torch.long) if excluded is None else excluded.get_pairs()
    )
    excluded_queries, excluded_rows = excluded_pairs[:, excluded_pairs[1].argsort()]
    backend, tile_rows = get_backend(queries), _TILE_SIZE // max(min(len(queries), _QUERY_ROWS), 1)
    for tile in (tile for chunk in candidates for tile in chunk.split(tile_rows)):
        keys, stop = tile.to(queries.dtype).t(), start + len(tile)
        inside = slice(*torch.searchsorted(excluded_rows, torch.tensor([start, stop])))
        for first in range(0, len(queries), _QUERY_ROWS):
            rows = slice(first, first + _QUERY_ROWS)
            products = allocate_like(queries, len(queries[rows]), len(tile))
            multiply_tiles(products, queries[rows], keys)
            if is_removed is not None:
                products[:, is_removed[start:stop]] = -torch.inf
            targets = excluded_queries[inside] - first
            is_inside = (targets >= 0) & (targets < len(products))
            products[targets[is_inside], excluded_rows[inside][is_inside] - start] = -torch.inf
            backend.merge_top_k(scores[rows], indices[rows], products, start)
        start = stop
    return scores, indices.masked_fill_(scores == -torch.inf, -1)


def find_nearest(
    queries: Tensor,
    nodes: Tensor,
    candidates: Iterable[Tensor],
    k: int,
    num_nodes: int,
    is_removed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return `find_top_k` among `num_nodes`, for `queries` that skip their own rows, `nodes`."""
    check_positive(k=k)
    count = min(k, num_nodes - 1 - (0 if is_removed is None else int(is_removed.sum())))
    excluded = CSR(torch.arange(len(nodes) + 1), nodes.cpu(), num_nodes)
    scores, indices = find_top_k(queries, candidates, max(count, 1), excluded, is_removed)
    return scores[:, : max(count, 0)], indices[:, : max(count, 0)]
