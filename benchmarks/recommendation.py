"""NDCG@20 for warm users, cold users and cold items: `python -m benchmarks.recommendation`.

docs/recommendation.md gives the protocol.
"""

import argparse
import functools
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.nn import LightGCN
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor, to_undirected

from pyg_sage_ext import fit_links
from pyg_sage_ext.evaluation.recommendation import (
    RANK,
    Scorer,
    build_matrix,
    fit_content_ridge,
    fit_item_knn,
    fit_popularity,
    rank_items,
)
from pyg_sage_ext.training.metrics import compute_ranking_scores

EDGE_TYPE = ("user", "rates", "item")
DATASETS = ("movielens_small", "movietweetings")


class RankingTask(NamedTuple):
    """The ranked users' known and held-out ratings, and the items to choose from."""

    inputs: pd.DataFrame
    targets: pd.DataFrame
    candidates: Tensor


def read_ratings(directory: Path) -> tuple[pd.DataFrame, NDArray]:
    """Return the ratings of items and users with at least five, and genres and release periods."""
    options: dict[str, Any] = {"header": 0}
    if (suffix := ".csv" if (directory / "ratings.csv").exists() else ".dat") == ".dat":
        options = {"sep": "::", "engine": "python"}
    ratings = pd.read_csv(
        directory / f"ratings{suffix}", names=["user", "item", "rating", "time"], **options
    )
    movies = pd.read_csv(
        directory / f"movies{suffix}", names=["item", "title", "genres"], **options
    )
    for column in "item", "user":
        ratings = ratings[ratings.groupby(column)[column].transform("size") >= 5]
    ratings["item"], item_ids = pd.factorize(ratings["item"])
    ratings["user"] = pd.factorize(ratings["user"])[0]
    movies = movies.set_index("item").loc[item_ids]
    periods = pd.get_dummies(movies["title"].str.extract(r"\((\d{4})\)\s*$")[0].astype(float) // 5)
    return ratings, np.hstack([movies["genres"].fillna("").str.get_dummies("|"), periods]).astype(
        np.float32
    )


def split_ratings(
    ratings: pd.DataFrame, seed: int, is_validation: bool
) -> tuple[pd.DataFrame, dict[str, RankingTask]]:
    """Return the training ratings and the tasks. Validation splits those training ratings again."""
    rng, item_count = np.random.default_rng(seed), ratings["item"].max() + 1
    is_available = np.ones(item_count, bool)
    for _ in range(1 + is_validation):
        ratings = ratings.sample(frac=1, random_state=rng).sort_values("time", kind="stable")
        is_cold_item = (rng.random(item_count) < 0.1) & is_available
        is_cold_user = (rng.random(ratings["user"].max() + 1) < 0.1)[ratings["user"]]
        is_available, on_cold = is_available & ~is_cold_item, is_cold_item[ratings["item"]]
        warm, cold = ratings[~is_cold_user & ~on_cold], ratings[is_cold_user & ~on_cold]
        by_user = warm.groupby("user")["item"]
        is_train = by_user.cumcount() < 0.8 * by_user.transform("size")
        is_first = cold.groupby("user").cumcount() < 10
        warm_items, cold_items = (
            torch.from_numpy(np.flatnonzero(m)) for m in (is_available, is_cold_item)
        )
        tasks = {
            "warm": RankingTask(warm[is_train], warm[~is_train], warm_items),
            "cold user": RankingTask(cold[is_first], cold[~is_first], warm_items),
            "cold item": RankingTask(warm[is_train], ratings[~is_cold_user & on_cold], cold_items),
        }
        ratings = warm[is_train]
    return ratings, tasks


def get_links(ratings: pd.DataFrame) -> Tensor:
    return torch.tensor(ratings[["user", "item"]].to_numpy().T)


def build_graph(ratings: pd.DataFrame, x: NDArray, user_count: int) -> HeteroData:
    data = HeteroData()
    data["user"].num_nodes, data["item"].x = user_count, torch.from_numpy(x)
    data[EDGE_TYPE].edge_index, data[EDGE_TYPE].time = (
        get_links(ratings),
        torch.tensor(ratings["time"].to_numpy()),
    )
    return data


def score_task(task: RankingTask, rank_users: Callable[[Tensor], Tensor]) -> float:
    users, rows = get_links(task.targets)[0].unique(return_inverse=True)
    return compute_ranking_scores(
        rank_users(users), torch.stack([rows, get_links(task.targets)[1]])
    )["ndcg"]


def fit_ease(train: Any, penalty: float) -> Scorer:
    """Steck's (2019) closed-form item-to-item regression."""
    inverse = np.linalg.inv(
        (train.T @ train).toarray() + penalty * np.eye(train.shape[1], dtype=np.float32)
    )
    weights = np.eye(len(inverse), dtype=np.float32) - inverse / np.diag(inverse)
    return lambda histories: histories @ weights


def fit_lightgcn(train: pd.DataFrame, shape: tuple[int, int], layer_count: int) -> Scorer:
    """PyG's LightGCN. A history that training did not see is embedded by one propagation."""
    torch.manual_seed(0)
    users, items = get_links(train) + torch.tensor([[0], [shape[0]]])
    model = LightGCN(sum(shape), 64, layer_count, normalize=False)
    edge_index, weight = gcn_norm(
        to_undirected(torch.stack([users, items])), None, sum(shape), add_self_loops=False
    )
    adjacency = to_torch_csr_tensor(edge_index, weight, sum(shape))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(300):
        index, negatives = (
            torch.randint(len(users), (8192,)),
            torch.randint(shape[0], sum(shape), (8192,)),
        )
        pairs = torch.stack([users[index].repeat(2), torch.cat([items[index], negatives])])
        optimizer.zero_grad()
        model.recommendation_loss(*model(adjacency, pairs).chunk(2), pairs.unique()).backward()
        optimizer.step()
    z = model.get_embedding(adjacency).detach().numpy()
    known, keys = build_matrix(get_links(train), shape), z[shape[0] :]
    queries = {known[[user]].indices.tobytes(): z[user] for user in train["user"].unique()}
    folded = keys / np.sqrt(np.maximum(known.sum(0), 1))[:, None]

    def score_items(histories: Any) -> NDArray:
        rows = np.split(histories.indices, histories.indptr[1:-1])
        return np.stack([queries.get(row.tobytes(), folded[row].sum(0)) for row in rows]) @ keys.T

    return score_items


def score_baselines(
    train: pd.DataFrame,
    tasks: dict[str, RankingTask],
    x: NDArray,
    user_count: int,
    with_lightgcn: bool,
) -> dict[tuple[str, float], list[float]]:
    """Return the scores on all tasks, by method and its hyperparameter."""
    matrix = build_matrix(get_links(train), shape := (user_count, len(x)))
    scorers = {("popularity", 0.0): fit_popularity(matrix)}
    scorers |= {("item-kNN", e): fit_item_knn(matrix, e) for e in (0.1, 0.3, 0.5)}
    scorers |= {("LightGCN", 2.0): fit_lightgcn(train, shape, 2)} if with_lightgcn else {}
    scorers |= {("EASE", p): fit_ease(matrix, p) for p in (100.0, 500.0, 3000.0)}
    scorers |= {
        ("content ridge", p): fit_content_ridge(x, matrix.sum(0) > 0, p)
        for p in (10.0, 100.0, 1000.0)
    }

    def score_method(scorer: Scorer, task: RankingTask) -> float:
        histories = build_matrix(get_links(task.inputs), shape)
        return score_task(
            task, lambda users: rank_items(scorer, histories[users.numpy()], task.candidates)
        )

    return {
        key: [score_method(scorer, task) for task in tasks.values()]
        for key, scorer in scorers.items()
    }


def score_model(
    train: pd.DataFrame, tasks: dict[str, RankingTask], x: NDArray, user_count: int, **options: Any
) -> list[float]:
    """Return the scores on all tasks, and the seconds of training."""
    start = time.perf_counter()
    model = fit_links(build_graph(train, x, user_count), **options)
    seconds, scores = time.perf_counter() - start, []
    for task in tasks.values():
        graph = build_graph(pd.concat([train, task.inputs]).drop_duplicates(), x, user_count)
        recommend = functools.partial(model.recommend, graph, k=RANK, candidates=task.candidates)
        scores.append(score_task(task, lambda users, recommend=recommend: recommend(users)[1]))
    return [*scores, seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of real graphs")
    parser.add_argument("--seeds", type=int, default=3, help="each is also a choice of cold nodes")
    parser.add_argument("--datasets", nargs="+", default=DATASETS, choices=DATASETS)
    args = parser.parse_args()
    for name in args.datasets:
        (ratings, x), results = read_ratings(args.data / name), defaultdict(list)
        user_count = ratings["user"].max() + 1
        for seed in range(args.seeds):
            validation, test = (
                score_baselines(
                    *split_ratings(ratings, seed, is_validation), x, user_count, not is_validation
                )
                for is_validation in (True, False)
            )
            for method in dict.fromkeys(key[0] for key in test):
                keys = [key for key in test if key[0] == method]
                validation.setdefault(keys[0], test[keys[0]])  # LightGCN has one setting.
                results[method].append(
                    [test[max(keys, key=lambda key, i=i: validation[key][i])][i] for i in range(3)]
                )
            for preset in "default", "pinsage":
                split = split_ratings(ratings, seed, False)
                results[preset].append(score_model(*split, x, user_count, seed=seed, preset=preset))
        print(f"\n| {name} | Warm | Cold user | Cold item | Seconds |\n|---|--:|--:|--:|--:|")
        for method, rows in results.items():
            print(
                f"| {method} |",
                " | ".join(f"{value:.3f}" for value in np.mean(rows, 0)),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()
