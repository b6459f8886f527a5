"""Rankings and scores of links, from the vectors of their sources and targets."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.arguments import check_positive
from pyg_sage_ext.graph.indexed import EdgeType
from pyg_sage_ext.graph.links import is_bipartite
from pyg_sage_ext.inference.top_k import find_top_k
from pyg_sage_ext.ops.csr import CSR, take_rows

# The node key of a user who is given by a history. An LSTM's order depends on it.
HISTORY_KEY = -1


def check_query(edge_type: EdgeType, nodes: Any, k: int, history: Any) -> None:
    """Raise unless these arguments of `recommend` fit links of `edge_type`."""
    check_positive(k=k)
    if history is not None and nodes is not None:
        raise ValueError("Pass `nodes` or `history`, not both")
    if history is not None and not is_bipartite(edge_type):
        raise ValueError("`history` needs a model of links between two node types")


def compute_mean_features(
    get_features: Callable[[Tensor], Tensor], num_nodes: int, device: torch.device
) -> Tensor:
    """Return `[1, channels]`, for a user of whom only a history is known: the first users' mean."""
    sample = get_features(torch.arange(min(num_nodes, 4096), device=device))
    return sample.sum(0, keepdim=True) / max(len(sample), 1)


def rank_targets(
    queries: Tensor,
    keys: Iterable[Tensor],
    k: int,
    num_targets: int,
    candidates: Tensor | None,
    seen: CSR | None,
    query_rows: Tensor | None,
    is_removed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return `recommend`'s result. `keys` yields the rows of the distinct `candidates`, or of all.

    A query skips its targets in `seen`, its one of `query_rows`, and the mask `is_removed`.
    """
    empty = torch.zeros(len(queries) + 1, dtype=torch.long)
    seen = CSR(empty, empty[:0], num_targets) if seen is None else seen.to("cpu")
    seen = seen if query_rows is None else seen.add_self_loops(query_rows.cpu())
    if candidates is not None:
        candidates, rows = candidates.cpu(), torch.full((num_targets,), -1)
        rows[candidates] = torch.arange(num_targets := len(candidates))
        seen, is_removed = (
            seen.with_sources(rows[seen.col], num_targets),
            take_rows(is_removed, candidates),
        )
    ranking = find_top_k(queries, keys, max(min(k, num_targets), 1), seen, is_removed)
    scores, indices = (values[:, :num_targets] for values in ranking)
    return scores, indices if candidates is None else candidates[indices].where(indices >= 0, -1)


def score_pairs(
    pairs: Tensor,
    compute_queries: Callable[[Tensor], Tensor],
    compute_keys: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return the dot product `[num_pairs]` of the vectors of each (source, target) in `pairs`."""
    (sources, src_index), (targets, dst_index) = (
        end.unique(return_inverse=True) for end in pairs.long()
    )
    queries, keys = compute_queries(sources), compute_keys(targets)
    chunks = zip(src_index.cpu().split(1 << 16), dst_index.cpu().split(1 << 16), strict=True)
    return torch.cat([(queries[source] * keys[target]).sum(1) for source, target in chunks])
