"""The baselines against which a trained model is reported."""

import copy
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from pyg_sage_ext.evaluation.probe import Splits, predict_class_frequencies, run_probe
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.graph.labels import is_labelled
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.features import FeatureView, scale_columns
from pyg_sage_ext.ops.mean import average_neighbors
from pyg_sage_ext.ops.memory import concat_chunks
from pyg_sage_ext.ops.spmm import sum_neighbors
from pyg_sage_ext.training.module import SAGEModule


def get_raw_features(graph: IndexedGraph, nodes: Tensor) -> Tensor:
    return graph.x[nodes].to_dense()


@torch.no_grad()
def compute_sgc_features(graph: IndexedGraph, nodes: Tensor) -> Tensor:
    """Return SGC's input for `nodes`: the features, averaged twice over each neighbourhood."""
    reached = torch.cat([nodes, graph.csr.select_targets(nodes).col]).unique()
    x = FeatureView(graph.x.to_dense()) if isinstance(graph.x.matrix, CSR) else graph.x
    first_hop = concat_chunks(_iter_means(x, graph.csr, reached), len(reached))
    csr = graph.csr.select_targets(nodes).add_self_loops(nodes)
    csr = csr.with_sources(torch.searchsorted(reached, csr.col), len(reached))
    return average_neighbors(first_hop, csr)


def _iter_means(x: FeatureView, csr: CSR, nodes: Tensor) -> Iterator[Tensor]:
    """Yield the mean of `x` over each of `nodes` and its neighbours, in chunks."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    widened = scale_columns(x, torch.ones((), dtype=dtype))
    for chunk in nodes.split(4096):
        yield average_neighbors(widened, csr.select_targets(chunk).add_self_loops(chunk))


def predict_neighbor_vote(splits: Splits, split: str) -> Tensor:
    """Return each label's frequency among the training neighbours of the nodes of `split`.

    The overall frequencies break ties, and serve a node without such neighbours.
    """
    is_known = splits.masks["train"] & is_labelled(splits.y)
    edges = splits.graphs[split].csr.drop_edge_data().select_targets(splits.nodes[split])
    sources, col = edges.col.unique(return_inverse=True)
    prior, y = predict_class_frequencies(splits.y[is_known], 1), splits.y[sources]
    votes = y == 1 if y.dim() == 2 else y[:, None] == torch.arange(prior.size(1))
    voters = is_known[sources, None] & (y >= 0).view(len(y), *y.shape[1:] or (1,))
    edges = edges.with_sources(col, len(sources))
    totals, counts = (sum_neighbors(values.float(), edges) for values in (votes & voters, voters))
    return (totals + 0.01 * prior) / (counts + 0.01)


def reset_trained_weights(model: SAGEModule) -> SAGEModule:
    """Return a copy of `model` with reinitialised weights. Its scaler and shortcuts are kept."""
    model = copy.deepcopy(model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model.encoder.reset_parameters()
    return model


def score_baselines(splits: Splits) -> dict[str, dict[str, float]]:
    """Return the test scores of the predictors that need no GNN."""
    y = splits.y[splits.nodes["train"]]
    sample = get_raw_features(splits.graphs["train"], splits.nodes["train"][:1000])
    # Standardising bag-of-words features costs these two baselines several points.
    standardize = not ((sample == 0) | (sample == 1)).all()
    return {
        "constant": splits.score_with_threshold(
            lambda split: predict_class_frequencies(y, len(splits.nodes[split]))
        ),
        "neighbour vote": splits.score_with_threshold(
            functools.partial(predict_neighbor_vote, splits)
        ),
        "raw features": run_probe(splits, get_raw_features, standardize),
        "SGC": run_probe(splits, compute_sgc_features, standardize),
    }
