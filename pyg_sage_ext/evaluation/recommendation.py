"""The recommenders that need no training, and their scores beside a model's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.backends.formulas import hash_counter
from pyg_sage_ext.graph.links import replace_links
from pyg_sage_ext.ops.csr import concat_ranges
from pyg_sage_ext.training.metrics import compute_ranking_scores
from pyg_sage_ext.training.tasks.link import LinkSAGE
from pyg_sage_ext.training.tasks.link_data import LinkDataModule
from pyg_sage_ext.training.tasks.pinsage_data import PinSAGEDataModule

# Scores `[num_users, num_items]` from a 0/1 matrix of those users' histories.
Scorer = Callable[[Any], NDArray]

RANK = 20
_USER_CHUNK = 256
_MAX_RIDGE_SIZE = 1 << 26


def build_matrix(links: Tensor, shape: tuple[int, int]) -> Any:
    """Return the 0/1 matrix of the (user, item) `links`."""
    matrix = scipy.sparse.csr_array((np.ones(links.size(1), np.float32), links.numpy()), shape)
    return matrix.sign()


def fit_popularity(train: Any) -> Scorer:
    counts = train.sum(0)
    return lambda histories: np.tile(counts, (histories.shape[0], 1))


def fit_item_knn(train: Any, exponent: float = 0.5) -> Scorer:
    """Sum each candidate's co-occurrences with the history, over both counts to the `exponent`."""
    scale = scipy.sparse.diags_array(np.maximum(train.sum(0), 1) ** -exponent)
    scaled = (train @ scale).tocsr()
    return lambda histories: ((histories @ scaled.T) @ scaled).toarray()


def fit_content_ridge(x: NDArray, is_known: NDArray, penalty: float = 100.0) -> Scorer:
    """Regress each history on the features `x` of the items that are in the mask `is_known`."""
    x = x - x[is_known].mean(0)
    inverse = np.linalg.inv(
        x[is_known].T @ x[is_known] + penalty * np.eye(x.shape[1], dtype=x.dtype)
    )
    return lambda histories: (histories @ x) @ inverse @ x.T


def rank_items(scorer: Scorer, histories: Any, candidates: Tensor) -> Tensor:
    """Return the rows `[num_users, RANK]` of the best `candidates` outside the `histories`."""
    rankings = []
    for start in range(0, histories.shape[0], _USER_CHUNK):
        chunk = histories[start : start + _USER_CHUNK]
        scores = np.array(scorer(chunk), np.float32)
        scores[chunk.nonzero()] = -np.inf
        rankings.append(
            torch.from_numpy(scores)[:, candidates].topk(min(RANK, len(candidates))).indices
        )
    return candidates[torch.cat(rankings)]


def evaluate_recommender(model: LinkSAGE, data: Any, **data_options: Any) -> dict[str, Any]:
    """Return the NDCG at 20 of `model` and of the baselines, on the links that training held out.

    Warm users have the rest of their history, and cold users only its first ten links. Cold items
    are those without a training link, ranked among themselves.
    """
    datamodule_class = PinSAGEDataModule if "walks" in model.training_inputs else LinkDataModule
    datamodule = datamodule_class(data, edge_type=model.edge_type, **data_options)
    graph, held_out = datamodule.val_graph, datamodule.val_edges
    best = model.get_best_metrics()
    metrics: dict[str, Any] = {
        name: value for name, value in best.items() if name.startswith("val_")
    }
    if held_out.size(1) == 0 or (links := graph.links) is None:
        return metrics | {"ndcg": {}, "behind": {}}
    shape, all_items = (links.num_dst, links.num_src), torch.arange(links.num_src)
    first_links = links.take_edges(
        *concat_ranges(links.ptr[:-1], links.ptr[1:].minimum(links.ptr[:-1] + 10))
    )
    train = build_matrix(links.get_pairs(), shape)
    scorers = {"popularity": fit_popularity(train), "item-kNN": fit_item_knn(train)}
    is_known, x = train.sum(0) > 0, graph.x_dict[model.dst_type]
    if graph.has_features(model.dst_type) and x.shape[1] * max(x.shape) <= _MAX_RIDGE_SIZE:
        scorers["content ridge"] = fit_content_ridge(x.to_dense().float().numpy(), is_known)
    # In a fixed random order, so that a baseline's ties do not follow the rows.
    new_items = all_items[~is_known][hash_counter(0, all_items[~is_known]).argsort()]
    tasks = {
        "warm users": (links, all_items),
        "cold users": (first_links, all_items),
        "cold items": (links, new_items),
    }
    results = {}
    for task, (csr, candidates) in tasks.items():
        targets = held_out[:, torch.isin(held_out[1], candidates)]
        if targets.size(1) == 0:
            continue
        users, targets[0] = targets[0].unique(return_inverse=True)
        histories = build_matrix(csr.get_pairs(), shape)[users.numpy()]
        rankings = {name: rank_items(s, histories, candidates) for name, s in scorers.items()}
        task_graph = replace_links(graph, model.edge_type, csr)
        rankings["GraphSAGE"] = model.recommend(task_graph, users, RANK, candidates)[1]
        results[task] = {
            name: compute_ranking_scores(r, targets)["ndcg"] for name, r in rankings.items()
        }
    behind = {task: [n for n, v in s.items() if v > s["GraphSAGE"]] for task, s in results.items()}
    return metrics | {
        "ndcg": results,
        "behind": {task: names for task, names in behind.items() if names},
    }
