"""The reported scores against independent answers."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from pyg_sage_ext import fit
from pyg_sage_ext.evaluation.baselines import predict_neighbor_vote
from pyg_sage_ext.evaluation.embeddings import score_embeddings
from pyg_sage_ext.evaluation.metrics import evaluate_model
from pyg_sage_ext.evaluation.probe import Splits, compute_reported_scores
from pyg_sage_ext.graph.splits import build_split_masks
from tests.helpers import QUICK, make_community_graph


def test_ranking_scores_equal_sklearn():
    probabilities = torch.rand(200, 3).round(decimals=1)
    y = (torch.rand(200, 3) < probabilities).long().masked_fill(torch.rand(200, 3) < 0.2, -1)
    scores = compute_reported_scores(probabilities, y, 0.5)
    for name, score in ("roc_auc", roc_auc_score), ("average_precision", average_precision_score):
        values = [
            score(t[t >= 0], p[t >= 0]) for t, p in zip(y.t(), probabilities.t(), strict=True)
        ]
        assert scores[name] == pytest.approx(np.mean(values), abs=1e-6)


def test_the_neighbor_vote_counts_training_labels_alone():
    edge_index = to_undirected(torch.tensor([[0, 1, 2, 4, 5], [3, 3, 3, 3, 3]]))
    data = Data(torch.ones(6, 1), edge_index, y=torch.tensor([0, 1, 1, 0, 0, 0]))
    data.update(build_split_masks(torch.tensor([0, 0, 0, 2, 1, 2])))
    votes = predict_neighbor_vote(Splits.from_data(data), "test")
    torch.testing.assert_close(votes, torch.tensor([[1 / 3, 2 / 3]] * 2))


def test_embedding_scores_of_perfect_and_of_random_embeddings():
    cliques = torch.arange(600).view(-1, 6)
    pairs = torch.cat([torch.combinations(members) for members in cliques]).t()
    data = Data(torch.ones(600, 1), to_undirected(pairs), y=torch.arange(600) // 300)
    data.update(build_split_masks(torch.tensor([0, 0, 0, 0, 1, 2] * 100)))
    z = torch.cat([torch.eye(2)[data.y], 0.1 * torch.eye(100).repeat_interleave(6, 0)], 1)
    splits, edge_counts = Splits.from_data(data), []

    def encode_nodes(graph, nodes):
        edge_counts.append(len(graph.csr.col))
        return z[nodes]

    assert score_embeddings(splits, encode_nodes) == {"few_shot": 1, "nmi": 1, "link_recall": 1}
    assert edge_counts[-1] == data.num_edges - 2 * 100  # The ranked edges were hidden.
    z = torch.randn_like(z)
    scores = score_embeddings(splits, encode_nodes)
    assert max(scores["few_shot"] - 0.5, scores["nmi"], scores["link_recall"]) < 0.15


def test_a_run_behind_a_baseline_says_so():
    data = make_community_graph()
    metrics = evaluate_model(fit(data, lr=0.0, shortcut_share=0.0, **QUICK), data)
    assert {"neighbour vote", "SGC"} <= set(metrics["behind"]["micro_f1"])
    metrics = evaluate_model(fit(data, False, **QUICK), data)
    for name in "micro_f1", "few_shot", "nmi", "link_recall":
        for method in "SGC", "untrained encoder":
            is_behind = metrics["baselines"][method][name] > metrics[f"test_{name}"] + 1e-6
            assert is_behind == (method in metrics["behind"].get(name, ()))
