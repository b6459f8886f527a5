"""PinSAGE's visit counts against exact walk probabilities, and its batches in PyG's loaders."""

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader

from pyg_sage_ext import NeighborLoader, PinSAGESampler, PoolSAGEConv
from tests.helpers import RATES, make_random_edges


def make_links():
    """Item 9 has no user."""
    data = HeteroData()
    data["user"].num_nodes, data["item"].x = 7, torch.randn(10, 4)
    data[RATES].edge_index = make_random_edges(7, 9, 25).unique(dim=1)
    return data


def sample_counts(sampler):
    batch = NodeLoader(sampler.data, sampler, "item")(torch.arange(10))
    store = batch[sampler.visit_type]
    source, target = batch["item"].n_id[store.edge_index]
    return torch.zeros(10, 10).index_put_((target, source), store.edge_weight)


@pytest.mark.parametrize("walk_length", [1, 3])
def test_visit_counts_follow_the_exact_probabilities(walk_length, backend):
    data, num_walks = make_links(), 20_000
    links = torch.zeros(7, 10).index_put_(tuple(data[RATES].edge_index), torch.tensor(1.0))
    step = F.normalize(links.t(), 1) @ F.normalize(links, 1)
    expected = sum(step.matrix_power(n + 1) for n in range(walk_length)).fill_diagonal_(0)
    counts = sample_counts(PinSAGESampler(data, RATES, 10, num_walks, walk_length))
    assert torch.equal(counts > 0, expected > 0)
    torch.testing.assert_close(counts / num_walks, expected, atol=0.015 * walk_length, rtol=0)


def test_the_neighbors_are_the_most_visited():
    data, counts = make_links(), []
    for num_neighbors in 2, 10:
        torch.manual_seed(1)
        counts.append(sample_counts(PinSAGESampler(data, RATES, num_neighbors, 300)))
    assert ((counts[0] > 0).sum(1) <= 2).all()
    assert torch.equal(counts[0].topk(2).values, counts[1].topk(2).values)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_batches_feed_importance_pooling(num_workers):
    data = make_links()
    sampler, conv = PinSAGESampler(data, RATES, [3, 2]), PoolSAGEConv(4, 5, reduce="mean")
    options = {"batch_size": 4, "num_workers": num_workers}
    options |= {"multiprocessing_context": "fork"} if num_workers else {}
    pairs = sampler.visit_type, torch.tensor([[0, 1], [2, 3]])
    for loader in (
        NodeLoader(sampler.data, sampler, "item", **options),
        LinkLoader(sampler.data, sampler, pairs, neg_sampling="triplet", **options),
        NeighborLoader(sampler.data, [3, 2], "item", neighbor_sampler=sampler, **options),
    ):
        batch = next(iter(loader))
        store = batch[sampler.visit_type]
        assert store.edge_weight.min() >= 1
        assert (
            conv(batch["item"].x, store.edge_index, edge_weight=store.edge_weight).isfinite().all()
        )
    assert data.edge_types == [RATES]


def test_bad_input():
    data = make_links()
    with pytest.raises(ValueError, match="`edge_type` must be one of"):
        PinSAGESampler(data, ("user", "buys", "item"), 3)
    with pytest.raises(ValueError, match="`num_neighbors` must be positive"):
        PinSAGESampler(data, RATES, -1)
    with pytest.raises(ValueError, match="the limit is"):
        PinSAGESampler(data, RATES, 3, 10**9)
    sampler = PinSAGESampler(data, RATES, 3)
    with pytest.raises(ValueError, match="got 'user'"):
        next(iter(NodeLoader(sampler.data, sampler, "user")))
