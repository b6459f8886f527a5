import pytest
import torch
import torch_geometric.loader
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE as StockSAGE
from torch_geometric.testing import MyFeatureStore, MyGraphStore

from pyg_sage_ext import LinkNeighborLoader, NeighborLoader, NeighborSampler
from pyg_sage_ext.backends import use_backend
from pyg_sage_ext.sampling.neighbor import sample_neighbors
from tests.helpers import draw_graph, make_community_graph, make_random_edges

FANOUTS = st.lists(st.integers(-1, 4), min_size=1, max_size=3)


def to_lists(batch):
    return {
        key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in batch
    }


@given(
    draw_graph().filter(lambda g: g[0]),
    FANOUTS,
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 10**6]),
    st.data(),
)
def test_batches_follow_the_pyg_contract_on_both_backends(
    graph, fanouts, replace, disjoint, spare, choose
):
    count, edge_index = graph
    data = Data(
        edge_index=edge_index, edge_attr=torch.rand(edge_index.size(1), 2), num_nodes=count + spare
    )
    seeds = torch.tensor(choose.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=5)))

    def sample():
        torch.manual_seed(0)
        return next(
            iter(
                NeighborLoader(
                    data, fanouts, seeds, replace=replace, disjoint=disjoint, batch_size=9
                )
            )
        )

    batch = sample()
    with use_backend("reference"):
        assert to_lists(sample()) == to_lists(batch)

    assert batch.n_id[: batch.batch_size].tolist() == seeds.tolist()
    assert torch.equal(batch.n_id[batch.edge_index], edge_index[:, batch.e_id])
    assert torch.equal(batch.edge_attr, data.edge_attr[batch.e_id])
    assert sum(batch.num_sampled_nodes) == batch.num_nodes
    tree = batch.batch if disjoint else torch.zeros_like(batch.n_id)
    assert torch.equal(*tree[batch.edge_index])
    names = (tree * count + batch.n_id).tolist()
    assert len(set(names)) == len(set(names[: len(seeds)])) + len(names) - len(seeds)

    frontiers = torch.arange(batch.num_nodes).split(batch.num_sampled_nodes)
    hops = torch.stack([batch.edge_index[1], batch.e_id]).split(batch.num_sampled_edges, 1)
    for fanout, frontier, (targets, edges) in zip(fanouts, frontiers, hops, strict=False):
        assert torch.isin(targets, frontier).all()
        for node in frontier:
            degree, taken = int((edge_index[1] == batch.n_id[node]).sum()), edges[targets == node]
            assert len(taken) == (
                degree if fanout < 0 else fanout * (degree > 0) if replace else min(fanout, degree)
            )
            assert replace or len(taken.unique()) == len(taken)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
)
def test_samples_do_not_depend_on_workers_and_change_each_epoch(options):
    data = make_community_graph()

    def run_epochs(**options):
        loader = LinkNeighborLoader(
            data, [2, 2], batch_size=400, shuffle=True, neg_sampling_ratio=1, **options
        )
        torch.manual_seed(0)
        return [[to_lists(batch) for batch in loader] for _ in range(3)]

    expected = run_epochs()
    assert expected[0] != expected[1]
    assert run_epochs(**options) == expected


@pytest.mark.parametrize("on_edges", [False, True])
@pytest.mark.parametrize(
    ("strategy", "fanout", "sources"), [("uniform", -1, [1, 2, 4]), ("last", 2, [1, 4])]
)
def test_temporal_sampling_excludes_later_edges(on_edges, strategy, fanout, sources):
    data = Data(edge_index=torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0]]), num_nodes=5)
    data.time = torch.tensor([5, 1, 6, 4]) if on_edges else torch.tensor([5, 5, 1, 6, 4])
    when = torch.tensor([5]) if on_edges else None
    loader = NeighborLoader(
        data, [fanout], torch.tensor([0]), when, time_attr="time", temporal_strategy=strategy
    )
    assert sorted(next(iter(loader)).n_id[1:].tolist()) == sources


def test_induced_and_bidirectional_batches():
    data = make_community_graph()
    induced = next(iter(NeighborLoader(data, [2, 2], batch_size=9, subgraph_type="induced")))
    assert (
        sorted(induced.e_id.tolist())
        == torch.isin(data.edge_index, induced.n_id).all(0).nonzero()[:, 0].tolist()
    )
    assert next(
        iter(NeighborLoader(data, [2], batch_size=9, subgraph_type="bidirectional"))
    ).is_undirected()


def make_hetero_graph():
    data = HeteroData()
    data["user"].x, data["item"].x = torch.arange(20.0)[:, None], torch.arange(30.0)[:, None]
    data["user", "buys", "item"].edge_index = make_random_edges(20, 30, 200)
    data["item", "rev_buys", "user"].edge_index = data["buys"].edge_index.flip(0)
    data["buys"].weight = (torch.arange(200) % 2).float()
    return data


def test_heterogeneous_fanouts_and_weights():
    data = make_hetero_graph()
    fanouts = {("item", "rev_buys", "user"): [2, 0], ("user", "buys", "item"): [0, 3]}
    batch = next(
        iter(
            NeighborLoader(data, fanouts, "user", batch_size=4, weight_attr="weight", replace=True)
        )
    )
    assert batch["rev_buys"].num_sampled_edges == [8, 0]
    assert batch["buys"].num_edges > 0
    assert batch["buys"].weight.all()
    for kind, edges in batch.edge_items():
        ends = batch[kind[0]].n_id[edges.edge_index[0]], batch[kind[2]].n_id[edges.edge_index[1]]
        assert torch.equal(torch.stack(ends), data[kind].edge_index[:, edges.e_id])


def test_stores_give_the_batches_of_the_same_data():
    data, features, graph = make_hetero_graph(), MyFeatureStore(), MyGraphStore()
    for kind, store in data.node_items():
        features.put_tensor(store.x, group_name=kind, attr_name="x", index=None)
    for kind, store in data.edge_items():
        graph.put_edge_index(
            tuple(store.edge_index), edge_type=kind, layout="coo", size=store.size()
        )
    ours, stored = (
        next(iter(NeighborLoader(source, [-1, -1], "user", batch_size=2)))
        for source in (data, (features, graph))
    )
    torch.testing.assert_close(stored.x_dict, ours.x_dict)
    torch.testing.assert_close(stored.edge_index_dict, ours.edge_index_dict)


@pytest.mark.parametrize("disjoint", [False, True])
def test_link_batches_point_at_their_edges(disjoint):
    data, only_item_7 = make_hetero_graph(), torch.eye(30)[7]
    negatives = {"mode": "triplet", "amount": 2, "dst_weight": only_item_7}
    loader = LinkNeighborLoader(
        data, [2], ("user", "buys", "item"), neg_sampling=negatives, batch_size=6, disjoint=disjoint
    )
    user, item = (next(iter(loader))[kind] for kind in ("user", "item"))
    assert torch.equal(
        torch.stack([user.n_id[user.src_index], item.n_id[item.dst_pos_index]]),
        data["buys"].edge_index[:, :6],
    )
    assert item.n_id[item.dst_neg_index].tolist() == [[7, 7]] * 6


def test_works_inside_pygs_loader_and_inference():
    data, model = make_community_graph(), StockSAGE(8, 4, 2).eval()
    stock = torch_geometric.loader.NeighborLoader(
        data, [0], batch_size=50, neighbor_sampler=NeighborSampler(data, [-1])
    )
    for loader in (stock, NeighborLoader(data, [-1], batch_size=50)):
        torch.testing.assert_close(model.inference(loader), model(data.x, data.edge_index))


@pytest.mark.parametrize(
    ("edges", "options", "error", "expected_message"),
    [
        ([[0], [3]], {}, IndexError, "index 3"),
        ([[-1], [0]], {}, IndexError, "negative"),
        ([[0.0], [1.0]], {}, ValueError, "integers"),
        ([[0], [1]], {"input_nodes": torch.tensor([7])}, IndexError, "input nodes"),
        ([[0], [1]], {"num_neighbors": [-2]}, ValueError, "num_neighbors"),
        ([[0], [1]], {"weight_attr": "weight"}, ValueError, "non-negative"),
        ([[0], [1]], {"time_attr": "nothing"}, ValueError, "neither"),
        ([[0], [1]], {"temporal_strategy": "last"}, ValueError, "time_attr"),
        (
            [[0], [1]],
            {"num_neighbors": [1000] * 3, "replace": True},
            ValueError,
            "limit is 100,000,000",
        ),
    ],
)
def test_invalid_input_raises_a_specific_error(edges, options, error, expected_message):
    data = Data(edge_index=torch.tensor(edges), weight=torch.tensor([-1.0]), num_nodes=3)
    with pytest.raises(error, match=expected_message):
        next(iter(NeighborLoader(data, **{"num_neighbors": [2], **options})))


def test_a_hop_past_the_limit_is_refused_before_it_is_drawn():
    with pytest.raises(ValueError, match="Lower `num_neighbors` or `batch_size`"):
        next(iter(NeighborLoader(make_community_graph(), [10**7], replace=True, batch_size=200)))


@pytest.mark.parametrize("backend", ["cpu", "reference"], indirect=True)
def test_positions_past_two_to_the_31(backend):
    start = torch.tensor([2**33])
    positions = sample_neighbors(start, start + 10, 4, False, 0)[1]
    assert len(positions.unique()) == 4
    assert ((positions >= start) & (positions < start + 10)).all()


@given(fanout=st.integers(1, 70), replace=st.booleans())
def test_backends_agree_where_draws_collide(fanout, replace):
    start = torch.arange(500)
    stop = start + start % (2 * fanout + 2)  # Degrees near the fan-out collide most.
    with use_backend("reference"):
        expected = sample_neighbors(start, stop, fanout, replace, 3)
    torch.testing.assert_close(sample_neighbors(start, stop, fanout, replace, 3), expected)
