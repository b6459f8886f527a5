import math

import pytest
import torch
import torch.nn.functional as F
import torch_geometric
from torch_geometric.transforms import AddSelfLoops

from pyg_sage_ext import GraphSAGE, LinkNeighborLoader, NeighborLoader
from pyg_sage_ext.nn.loss import compute_reciprocal_ranks, compute_walk_loss
from pyg_sage_ext.nn.scaler import FeatureScaler
from pyg_sage_ext.ops.features import FeatureView
from tests.helpers import AGGREGATORS, assert_same_function, compute_reference, make_community_graph

EXTRAS = {
    "scaling": "auto",
    "self_loops": True,
    "root_scale": 0.3,
    "shortcut_channels": (3, 2),
    "edge_dim": 2,
}


def make_encoder(aggregator, channels=8, **options):
    width = 6 if aggregator in ("pool", "lstm") else None
    return GraphSAGE(channels, 12, aggregator=aggregator, aggr_channels=width, **options).eval()


@pytest.mark.parametrize("aggregator", ["mean", "pool", "gcn"])
def test_algorithm_one(aggregator, backend):
    data, encoder = make_community_graph(30), make_encoder(aggregator)
    h = F.normalize(compute_reference(encoder.convs[0], data.x, data.x, data.edge_index).relu())
    expected = F.normalize(compute_reference(encoder.convs[1], h, h, data.edge_index))
    assert_same_function(
        encoder(data.x, data.edge_index), expected, [*encoder.parameters()], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize(
    "options", [{}, {"scaling": "standard"}, EXTRAS], ids=["plain", "scaled", "extras"]
)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_batch_with_full_fanout_equals_the_whole_graph(aggregator, options, sparse, backend):
    data, encoder = make_community_graph(300), make_encoder(aggregator, **options).double()
    data.x = data.x.double().relu()
    if encoder.scaler:
        encoder.scaler.fit(FeatureView(data.x))
    if encoder.edge_dim:
        data.edge_weight, data.edge_attr = (
            torch.rand(data.num_edges).double(),
            torch.randn(data.num_edges, 2).double(),
        )
    seeds = torch.tensor([5, 17, 5, 100])
    batch = next(iter(NeighborLoader(data, [-1, -1], seeds, batch_size=4)))
    batch.x = batch.x.to_sparse() if sparse else batch.x
    expected = encoder(data.x, data.edge_index, data.edge_weight, data.edge_attr)[seeds]
    assert_same_function(
        encoder.encode_batch(batch), expected, [p for p in encoder.parameters() if p.requires_grad]
    )


@pytest.mark.parametrize(
    "options",
    [
        {"subgraph_type": "bidirectional"},
        {"subgraph_type": "induced"},
        {"disjoint": True},
        {"transform": AddSelfLoops()},
        {"num_neighbors": [3]},
        {"num_neighbors": [2, 2, 2]},
    ],
)
def test_trimming_never_changes_a_batchs_result(options):
    encoder = make_encoder("lstm")
    batch = next(
        iter(
            NeighborLoader(
                make_community_graph(), **{"num_neighbors": [3, 3], **options}, batch_size=6
            )
        )
    )
    torch.testing.assert_close(
        encoder.encode_batch(batch), encoder(batch.x, batch.edge_index, n_id=batch.n_id)[:6]
    )


def test_link_batches():
    data, encoder = make_community_graph(), make_encoder("mean")
    batch = next(iter(LinkNeighborLoader(data, [-1, -1], batch_size=6)))
    expected = encoder(data.x, data.edge_index)[data.edge_index[:, :6]]
    torch.testing.assert_close(encoder.encode_batch(batch)[batch.edge_label_index], expected)


@pytest.mark.skipif(
    not torch_geometric.typing.WITH_PYG_LIB, reason="PyG's own loader needs pyg-lib"
)
def test_batches_from_the_pyg_loader():
    data, encoder = make_community_graph(), make_encoder("lstm")
    batch = next(iter(torch_geometric.loader.NeighborLoader(data, [-1, -1], batch_size=6)))
    torch.testing.assert_close(encoder.encode_batch(batch), encoder(data.x, data.edge_index)[:6])


def test_each_layer_computes_only_the_rows_needed():
    encoder, rows = make_encoder("mean"), []
    for conv in encoder.convs:
        conv.register_forward_hook(lambda module, inputs, out: rows.append(len(out)))
    batch = next(iter(NeighborLoader(make_community_graph(), [3, 3], batch_size=6)))
    encoder.encode_batch(batch)
    assert rows == [sum(batch.num_sampled_nodes[:2]), 6]
    assert rows[0] < batch.num_nodes


def test_the_loss_by_hand():
    anchor = torch.tensor([[1.0, 0]])
    positive = torch.tensor([[0.6, 0.8]])
    negatives = torch.tensor([[0, 1.0], [-1, 0]])
    attraction, repulsion = math.log(1 + math.exp(-0.6)), math.log(2) + math.log(1 + math.exp(-1))
    assert compute_walk_loss(anchor, positive, negatives).item() == pytest.approx(
        attraction + repulsion
    )
    sharper = math.log(1 + math.exp(-1.2)) + (math.log(2) + math.log(1 + math.exp(-2))) / 2
    assert compute_walk_loss(anchor, positive, negatives, 0.5, 1).item() == pytest.approx(sharper)
    assert compute_reciprocal_ranks(
        anchor, positive, torch.cat([negatives, anchor, positive])
    ).item() == pytest.approx(1 / 2.5)


def test_scaling_by_hand():
    # Continuous far from zero, an indicator, rare counts, a constant.
    x = torch.tensor(
        [[1e6 + 1, 1, 0, 7], [1e6 - 1, 1, 0, 7], [1e6 + 1, 1, 0, 7], [1e6 - 1, 0, 8, 7]]
    )
    scaler = FeatureScaler(4, keep_indicators=True)
    scaler.fit(FeatureView(x))
    assert scaler(x)[-1].tolist() == [-1, -0.75, 0.75, 0]


def make_cycles(*lengths):
    starts = [sum(lengths[:i]) for i in range(len(lengths))]
    return [
        (s + i, s + (i + 1) % n) for s, n in zip(starts, lengths, strict=True) for i in range(n)
    ]


def can_distinguish(aggregator, first, second, by_degree, num_layers=3):
    encoder, sums = make_encoder(aggregator, 4, num_layers=num_layers).double(), []
    for edges in (first, second):
        edge_index = torch_geometric.utils.to_undirected(torch.tensor(edges).t())
        degree = edge_index[0].bincount()
        sums.append(encoder(F.one_hot(degree * by_degree, 4).double(), edge_index).sum(0))
    return not torch.allclose(*sums, atol=1e-10, rtol=0)


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_weisfeiler_lehman(aggregator):
    # Two trees with the same degrees, which the test tells apart in its second round.
    path = [(i, i + 1) for i in range(5)]
    trees = [*path, (1, 6)], [*path, (2, 6)]
    assert can_distinguish(aggregator, *trees, by_degree=True)
    # On equal features only the LSTM can count neighbours.
    assert can_distinguish(aggregator, *trees, by_degree=False) == (aggregator == "lstm")
    # What the test cannot separate, no aggregator can.
    assert not can_distinguish(aggregator, make_cycles(6), make_cycles(3, 3), by_degree=True)


def test_features_changed_before_backward_are_noticed(backend):
    batch = next(iter(NeighborLoader(make_community_graph(), [3, 3], batch_size=6)))
    out = GraphSAGE(8, 5).encode_batch(batch)
    batch.x.mul_(5)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


def test_a_hook_sees_the_true_gradient_of_a_hidden_layer(backend):
    data, encoder, grads, seen = make_community_graph(), GraphSAGE(8, 5), [], []
    encoder.convs[1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for fuse in True, False:
        encoder.convs[0].fuse = fuse
        out = encoder(data.x, data.edge_index).sum()
        grads.append(torch.autograd.grad(out, [seen[-1], encoder.convs[0].lin_l.weight]))
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-3)


def test_self_loops_on_a_sparse_adjacency():
    data, encoder = make_community_graph(), GraphSAGE(8, 5, self_loops=True)
    adjacency = torch.sparse_coo_tensor(
        data.edge_index.flip(0), torch.ones(data.num_edges), (200, 200)
    )
    torch.testing.assert_close(encoder(data.x, adjacency), encoder(data.x, data.edge_index))
