"""The scores of embeddings besides the probe: few-shot accuracy, NMI and link recall.

Each is measured on the unseen nodes of one split. docs/accuracy.md gives the protocol.
"""

import warnings

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import normalized_mutual_info_score
from torch import Tensor

from pyg_sage_ext.evaluation.probe import NodeEncoder, Splits
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.graph.subgraph import extract_subgraph
from pyg_sage_ext.inference.top_k import find_top_k
from pyg_sage_ext.ops.normalize import l2_normalize
from pyg_sage_ext.ops.random import generate_random_bits, subsample_nodes

_SHOT_COUNT, _DRAW_COUNT = 5, 20
_MAX_LINK_QUERIES, _RECALL_RANK = 2000, 20
# A larger graph's links are ranked among a sample of this many nodes.
_MAX_LINK_CANDIDATES = 50_000


def score_embeddings(splits: Splits, encode: NodeEncoder, split: str = "test") -> dict[str, float]:
    """Return those of `few_shot`, `nmi` and `link_recall` that the labels and edges allow."""
    scores = {}
    if splits.y.dim() == 1 and len(splits.nodes["train"]) and len(splits.nodes[split]):
        parts = [encode(splits.graphs[s], splits.nodes[s]) for s in ("train", split)]
        train, unseen = (l2_normalize((z - parts[0].mean(0)).float()).numpy() for z in parts)
        y_train, y_unseen = (splits.y[splits.nodes[s]].numpy() for s in ("train", split))
        classes = [np.flatnonzero(y_train == label) for label in np.unique(y_train)]
        if len(classes) > 1:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                scores["few_shot"] = _score_few_shot(train, y_train, classes, unseen, y_unseen)
                clusters = KMeans(len(classes), n_init=5, random_state=0).fit(train).predict(unseen)
            scores["nmi"] = float(normalized_mutual_info_score(y_unseen, clusters))
    recall = compute_link_recall(splits.graphs[split], splits.masks[split], encode)
    return scores | ({} if recall is None else {"link_recall": recall})


def _score_few_shot(
    train: NDArray, y_train: NDArray, classes: list[NDArray], unseen: NDArray, y_unseen: NDArray
) -> float:
    rng, accuracies = np.random.default_rng(0), []
    for _ in range(_DRAW_COUNT):
        rows = np.concatenate([rng.permutation(members)[:_SHOT_COUNT] for members in classes])
        accuracies.append(
            LogisticRegression().fit(train[rows], y_train[rows]).score(unseen, y_unseen)
        )
    return float(np.mean(accuracies))


def compute_link_recall(
    graph: IndexedGraph, is_unseen: Tensor, encode: NodeEncoder
) -> float | None:
    """Remove an edge from each unseen node to a seen one; return how often it is in the top 20."""
    csr = graph.csr
    nodes = subsample_nodes((is_unseen & (csr.degree > 1)).nonzero()[:, 0], _MAX_LINK_QUERIES)
    edges = csr.drop_edge_data().select_targets(nodes)
    pairs = torch.stack([nodes[edges.get_targets()], edges.col.long()])
    pairs = pairs[:, ~is_unseen[pairs[1]]]
    if pairs.size(1) == 0:
        return None
    pairs = pairs[:, generate_random_bits(0, pairs.size(1), pairs.device).argsort()]
    queries, positives = pairs = pairs[:, np.unique(pairs[0], return_index=True)[1]]
    graph = graph.with_edges(extract_subgraph(csr, None, pairs))
    sample = subsample_nodes(torch.arange(graph.num_nodes), _MAX_LINK_CANDIDATES)
    neighbors = graph.csr.drop_edge_data().select_targets(queries).add_self_loops(queries)
    candidates = torch.cat([sample, pairs.flatten()]).unique()
    rows = torch.full((graph.num_nodes,), -1).index_put_(
        (candidates,), torch.arange(len(candidates))
    )
    z = l2_normalize(encode(graph, candidates).float())
    excluded = neighbors.with_sources(rows[neighbors.col], len(candidates))
    _, nearest = find_top_k(z[rows[queries]], z.split(8192), _RECALL_RANK, excluded)
    return float((nearest == rows[positives, None]).any(1).float().mean())
