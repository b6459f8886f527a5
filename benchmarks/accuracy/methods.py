"""The benchmarked methods. Each returns test scores for one or more table rows."""

import copy
import functools
import time
from collections.abc import Callable
from typing import Any

from torch_geometric.data import Data

from benchmarks.accuracy.pyg_baseline import run_residual_script
from pyg_sage_ext import fit
from pyg_sage_ext.evaluation.baselines import (
    compute_sgc_features,
    reset_trained_weights,
    score_baselines,
)
from pyg_sage_ext.evaluation.embeddings import score_embeddings
from pyg_sage_ext.evaluation.metrics import score_encoder
from pyg_sage_ext.evaluation.probe import Splits
from pyg_sage_ext.nn.encoder import AGGREGATORS

Scores = dict[str, dict[str, float]]
Method = Callable[[Data, Splits, int], Scores]


def run_fit(
    name: str, supervised: bool, data: Data, splits: Splits, seed: int, **options: Any
) -> Scores:
    if name.endswith("no features"):
        data = copy.copy(data)
        data.num_nodes, data.x = data.num_nodes, None
        splits = Splits.from_data(data, max_nodes=data.num_nodes)
    start = time.perf_counter()
    model = fit(data, supervised, seed=seed, **options)
    timing = {"seconds": time.perf_counter() - start}
    if supervised:
        probabilities = model.predict(data, splits.nodes["test"])
        return {name: splits.score_predictions(probabilities, threshold=model.threshold) | timing}
    return {
        name.replace("unsupervised", "untrained"): score_encoder(
            splits, reset_trained_weights(model).embed
        ),
        name: score_encoder(splits, model.embed) | timing,
    }


def run_baselines(data: Data, splits: Splits, seed: int) -> Scores:
    scores = score_baselines(splits)
    return scores | {"SGC": scores["SGC"] | score_embeddings(splits, compute_sgc_features)}


def run_script(num_blocks: int, data: Data, splits: Splits, seed: int) -> Scores:
    return {f"PyG script, {num_blocks} blocks": run_residual_script(splits, num_blocks)}


def _build_method(name: str, supervised: bool, **options: Any) -> dict[str, Method]:
    return {name: functools.partial(run_fit, name, supervised, **options)}


METHODS: dict[str, Method] = {"baselines": run_baselines}
METHODS |= {f"PyG script {count}": functools.partial(run_script, count) for count in (2, 4)}
for mode in ("unsupervised", "supervised"):
    for aggregator in AGGREGATORS:
        METHODS |= _build_method(
            f"{aggregator} {mode}", mode == "supervised", aggregator=aggregator
        )
    for is_on in True, False:  # Small graphs are otherwise trained without sampling.
        options = {"batch_size": 256, "num_neighbors": [10, 5], "layer_sampling": is_on}
        METHODS |= _build_method(
            f"mean {mode}, layer_sampling={is_on}", mode == "supervised", **options
        )
    METHODS |= _build_method(f"mean {mode}, no features", mode == "supervised")
METHODS |= _build_method("the paper's preset, supervised", True, preset="paper")
