import pytest
import torch
from torch_geometric.utils import to_dense_adj

from pyg_sage_ext.evaluation.baselines import compute_sgc_features, score_baselines
from pyg_sage_ext.evaluation.probe import Splits, run_probe
from tests.helpers import make_community_graph


def test_each_split_excludes_later_splits():
    data = make_community_graph()
    graphs = Splits.from_data(data).graphs
    assert data.train_mask[graphs["train"].csr.col].all()
    assert not data.test_mask[graphs["val"].csr.col].any()
    assert len(graphs["test"].csr.col) == data.num_edges


def test_sgc_averages_twice():
    data = make_community_graph()
    normalized_adjacency = to_dense_adj(data.edge_index, max_num_nodes=200)[0] + torch.eye(200)
    normalized_adjacency /= normalized_adjacency.sum(1, keepdim=True)
    actual = compute_sgc_features(Splits.from_data(data).graphs["test"], torch.arange(200))
    torch.testing.assert_close(actual, normalized_adjacency @ normalized_adjacency @ data.x)


def test_the_probe_scores_informative_features_above_random_ones():
    data = make_community_graph(600)
    splits = Splits.from_data(data)
    assert run_probe(splits, lambda graph, nodes: torch.eye(3)[data.y[nodes]])["micro_f1"] == 1
    assert run_probe(splits, lambda graph, nodes: torch.randn(len(nodes), 3))["micro_f1"] < 0.45
    majority_class = data.y[data.train_mask].mode().values
    majority_fraction = (data.y[data.test_mask] == majority_class).float().mean().item()
    assert score_baselines(splits)["constant"]["micro_f1"] == pytest.approx(majority_fraction)


def test_sgc_memory_is_not_quadratic_in_feature_count():
    data = make_community_graph(20)
    data.x = torch.randn(20, 200_000)  # A square matrix would take 160 GB.
    assert (
        compute_sgc_features(Splits.from_data(data).graphs["test"], torch.arange(20)).shape
        == data.x.shape
    )
