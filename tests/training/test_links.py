"""Link prediction: no leaks, exact rankings, and tables to recommendations."""

import io
import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected
from torch_geometric.utils import to_undirected

from pyg_sage_ext import LinkDataModule, fit_links, load, read_interactions
from pyg_sage_ext.cli import main
from pyg_sage_ext.graph.indexed import get_end_types
from pyg_sage_ext.ops.csr import concat_ranges
from pyg_sage_ext.sampling.batch_loader import MiniBatchLoader
from pyg_sage_ext.training.encoder_model import UnrelatedGraphWarning
from pyg_sage_ext.training.tasks.pinsage_data import PinSAGEDataModule
from tests.helpers import (
    AGGREGATORS,
    RATES,
    SHORT,
    assert_same_weights,
    make_community_graph,
    make_random_edges,
    make_ratings,
    make_trainer,
)
from tests.processes import run_forked_python

HISTORY, RECENT = ("item", "rev_rates", "user"), ("item", "recent_rates", "user")


def list_block_edges(batch, edge_type):
    src_type, dst_type = get_end_types(edge_type)
    csr = batch.blocks[0].edges[edge_type]
    ends = batch.node_ids[src_type][csr.col], batch.node_ids[dst_type][csr.get_targets()]
    return set(zip(*(end.tolist() for end in ends), strict=True))


def list_step_links(batch, src_type, dst_type):
    sources, anchors, positives, *_ = batch.pairs
    ends = batch.node_ids[src_type][sources[anchors]], batch.node_ids[dst_type][positives]
    return set(zip(*(end.tolist() for end in ends), strict=True))


@pytest.mark.parametrize("with_time", [True, False])
@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_new_users_and_items_are_recommended_for(aggregator, with_time):
    options = SHORT | {"max_epochs": 3, "steps_per_epoch": 20}
    model = fit_links(make_ratings(with_time), aggregator=aggregator, **options)
    grown, users = make_ratings(with_time), torch.arange(120, 123)
    grown["user"].num_nodes = 123
    links = torch.stack([users, torch.arange(3)]).repeat_interleave(4, 1) + torch.tensor(
        [[0], [3]]
    ) * torch.arange(4).repeat(3)
    grown[RATES].edge_index = torch.cat([grown[RATES].edge_index, links], 1)
    grown[RATES].time = torch.cat([grown[RATES].time, torch.arange(12)]) if with_time else None
    assert torch.equal(
        model.recommend(grown, users, 5)[1] % 3, torch.arange(3)[:, None].expand(3, 5)
    )
    assert model.recommend(grown, users, 1, candidates=[57, 58, 59])[1].flatten().tolist() == [
        57,
        58,
        59,
    ]


@pytest.mark.parametrize("with_time", [True, False])
def test_no_target_or_later_link_carries_a_message(with_time):
    data = ToUndirected()(make_ratings(with_time))
    datamodule = LinkDataModule(data, [-1], 50)
    held_out = set(map(tuple, datamodule.val_edges.t().tolist()))
    for batch in datamodule.train_dataloader():
        assert set(batch.blocks[0].edges) == {HISTORY, RECENT} - (
            {RECENT} if not with_time else set()
        )
        links = list_step_links(batch, "user", "item")
        shown = {
            edge[::-1] for key in batch.blocks[0].edges for edge in list_block_edges(batch, key)
        }
        assert links
        assert shown.isdisjoint(links)
        assert held_out.isdisjoint(shown | links)
        if with_time:
            times = dict(
                zip(
                    map(tuple, data[RATES].edge_index.t().tolist()),
                    data[RATES].time.tolist(),
                    strict=True,
                )
            )
            assert all(times[a] < times[b] for a in shown for b in links if a[0] == b[0])
            assert all(times[a] < times[b] for a in links for b in held_out if a[0] == b[0])


@pytest.mark.parametrize("with_time", [True, False])
def test_no_leak_in_a_graph_of_one_type(with_time):
    data = make_community_graph()
    data.time = (data.edge_index.prod(0) * 31 % 997) if with_time else None
    datamodule = LinkDataModule(data, [-1, -1], 20)
    held_out = set(map(tuple, datamodule.val_edges.t().tolist()))
    for batch in datamodule.train_dataloader():
        links, shown = list_step_links(batch, None, None), list_block_edges(batch, None)
        assert shown.isdisjoint(links | held_out | {pair[::-1] for pair in links | held_out})
        if with_time:
            assert max(a * b * 31 % 997 for a, b in shown) <= min(
                a * b * 31 % 997 for a, b in links
            )
    model = fit_links(data, max_epochs=2)
    indices = model.recommend(data, k=3)[1]
    assert (data.y[indices] == data.y[:, None]).float().mean() > 0.9
    assert not (indices == torch.arange(200)[:, None]).any()


def test_weights_are_independent_of_the_held_out_links():
    data, other = make_ratings(), make_ratings()
    held_out = LinkDataModule(data).val_edges
    is_held_out = torch.isin(
        data[RATES].edge_index[0] * 60 + data[RATES].edge_index[1], held_out[0] * 60 + held_out[1]
    )
    items = other[RATES].edge_index[1]
    items[is_held_out] = (items[is_held_out] + 1) % 57
    assert_same_weights(
        *(fit_links(graph, limit_val_batches=0, **SHORT) for graph in (data, other))
    )


def test_sampled_negatives_estimate_the_full_sum():
    datamodule, values = LinkDataModule(make_ratings(), num_negatives=10), torch.rand(60)
    samples = map(datamodule._sample_negatives, range(3000))
    estimates = torch.stack(
        [(values[nodes] / log_probability.exp()).sum() for nodes, log_probability in samples]
    )
    assert estimates.mean() == pytest.approx(float(values[:57].sum()), rel=0.02)


def test_recommend_equals_a_full_sort_of_score_links(tmp_path):
    data = make_ratings()
    fit_links(data, **SHORT).save(tmp_path)
    model = load(tmp_path)
    scores = model.score_links(
        data, torch.cartesian_prod(torch.arange(120), torch.arange(60)).t()
    ).view(120, 60)
    torch.testing.assert_close(
        model.recommend(data, k=4, exclude_seen=False)[0], scores.topk(4).values
    )
    scores[tuple(data[RATES].edge_index)] = -torch.inf
    actual, indices = model.recommend(data, [7, 2], 999)
    torch.testing.assert_close(actual, scores[[7, 2]].sort(descending=True).values)
    assert (indices[:, 48:] == -1).all()
    actual, indices = model.recommend(data, [7], 9, candidates=torch.arange(60) >= 57)
    torch.testing.assert_close(actual[0], scores[7, indices[0]])
    assert sorted(indices[0].tolist()) == [57, 58, 59]

    is_user_link = data[RATES].edge_index[0] == 7
    history = data[RATES].edge_index[1, is_user_link][data[RATES].time[is_user_link].argsort()]
    torch.testing.assert_close(model.recommend(data, history=history), model.recommend(data, [7]))
    assert model.recommend(data, history=[])[0].isfinite().all()


def test_bad_input():
    data = make_ratings()
    model = fit_links(data, **SHORT)
    with pytest.raises(IndexError, match="120"):
        model.recommend(data, [120])
    with pytest.raises(ValueError, match="trained with the edges' `time`"):
        model.recommend(make_ratings(False))
    with pytest.raises(ValueError, match="has no edge type"):
        fit_links(data, ("user", "buys", "item"))
    data["item", "like", "item"].edge_index = to_undirected(torch.tensor([[0, 1], [3, 4]]))
    with pytest.raises(ValueError, match="Pass `edge_type`"):
        fit_links(data)
    assert fit_links(data, RATES, **SHORT).recommend(data, [0])[1].shape == (1, 10)


def test_resuming(tmp_path):
    fit_links(make_ratings(), checkpoints=tmp_path, **SHORT)
    options = SHORT | {"max_epochs": 2}
    assert_same_weights(
        fit_links(make_ratings(), checkpoints=tmp_path, resume=True, **options),
        fit_links(make_ratings(), **options),
    )


def test_two_ranks():
    script = """
from pyg_sage_ext import fit_links
from tests.training.test_links import SHORT, make_ratings
options = SHORT | {"max_epochs": 10, "devices": 2, "strategy": "ddp_fork", "accelerator": "cpu"}
assert (fit_links(make_ratings(), **options).recommend(make_ratings(), [0], 3)[1] % 3 == 0).all()
"""
    process = run_forked_python("-c", script)
    assert process.returncode == 0, process.stdout


def test_from_tables_to_titles(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    store = make_ratings()[RATES]
    ratings = pd.DataFrame(
        {"who": store.edge_index[0], "film": store.edge_index[1], "at": store.time}
    )
    films = pd.DataFrame(
        {
            "film": range(60),
            "title": [f"=Film, no. {n}" for n in range(60)],
            "genre": ["a", "b", "c"] * 20,
        }
    )
    ratings.to_csv("ratings.csv", index=False)
    films[::-1].to_csv("films.csv", index=False)
    files = ["--interactions", "ratings.csv", "--items", "films.csv"]
    options = ["--user", "who", "--item", "film", "--time", "at", "--trainer.max_epochs", "2"]
    assert main(["train", *files, *options, "--out", "run"]) == 0
    assert "60 item, 120 user\nedges: 1,440 user-interacts-item" in capsys.readouterr().out
    assert set(json.loads(Path("run/metrics.json").read_text())["ndcg"]["warm users"]) == {
        "popularity",
        "item-kNN",
        "content ridge",
        "GraphSAGE",
    }

    def run_command(*arguments):
        assert main([arguments[0], "run", *files, *arguments[1:], "--k", "3"]) == 0
        return pd.read_csv(io.StringIO(capsys.readouterr().out))

    table, model = run_command("recommend", "--only", "1"), load("run")
    graph = read_interactions(ratings, films, schema=model.schema)
    assert table["item"].tolist() == model.recommend(graph, ["1"], 3)[1][0].tolist()
    assert table["title"].tolist() == [f"'=Film, no. {item}" for item in table["item"]]
    assert (run_command("recommend", "--history", "2,5,8")["item"] % 3 == 2).all()
    assert (run_command("similar", "--only", "4")["similar"] % 3 == 1).all()
    Path("users.csv").write_text("who\n1\n")
    assert run_command("recommend", "--only", "users.csv").equals(table)
    assert main(["recommend", "run", *files, "--only", "nobody"]) == 1
    with pytest.raises(ValueError, match=r"table of 'item'.*unknown='drop'"):
        read_interactions(ratings, films[1:], schema=model.schema)
    with pytest.raises(ValueError, match="needs a table of 'item'"):
        read_interactions(ratings, schema=model.schema)
    assert (
        read_interactions(ratings, films.rename(columns={"film": "id"}), user="who", item="film")
        .data["item"]
        .num_nodes
        == 60
    )


def test_a_reverse_edge_type_on_one_node_type_carries_no_message():
    data, cites = HeteroData(), ("paper", "cites", "paper")
    data["paper"].x, data[cites].edge_index = torch.randn(100, 4), make_random_edges(100, 100, 500)
    data["paper", "cited_by", "paper"].edge_index = data[cites].edge_index.flip(0)
    assert list(LinkDataModule(data).train_graph.relations) == [cites]
    assert fit_links(data, **SHORT).recommend(data, [0])[1].shape == (1, 10)


def test_other_edges_into_users_carry_messages():
    data, sold_by = make_ratings(), ("item", "sold_by", "user")
    data[sold_by].edge_index = torch.tensor([[57, 58], [0, 1]])
    model = fit_links(data, RATES, **SHORT)
    assert set(model.encoder.edge_types) == {HISTORY, RECENT, sold_by}
    assert model.recommend(data, history=[1])[1].shape == (1, 10)


def test_times_with_edge_data():
    data = make_community_graph()
    data.time, data.edge_weight = torch.arange(data.num_edges), torch.rand(data.num_edges)
    data.edge_attr = torch.rand(data.num_edges, 2)
    assert fit_links(data, max_epochs=1).recommend(data, [0])[0].isfinite().all()


def test_item_embeddings_apply_to_new_users_but_not_to_renumbered_items():
    data = make_ratings()
    model, new_users = fit_links(data, **SHORT), make_ratings(user_count=2)
    new_users[RATES].edge_index[0] = 1 - new_users[RATES].edge_index[0]
    assert model.index(new_users).has_known_ids
    data[RATES].edge_index[1] = (data[RATES].edge_index[1] + 1) % 60
    with pytest.warns(UnrelatedGraphWarning):
        model.recommend(data, [0])


@pytest.mark.parametrize("with_time", [True, False])
def test_pinsage_learns_and_resumes(with_time, tmp_path):
    data, options = make_ratings(with_time), SHORT | {"preset": "pinsage", "steps_per_epoch": 10}
    fit_links(data, checkpoints=tmp_path / "run", **options | {"max_epochs": 2})
    options |= {"max_epochs": 4}
    model = fit_links(data, checkpoints=tmp_path / "run", resume=True, **options)
    assert_same_weights(model, fit_links(data, **options))
    model.save(tmp_path / "model")
    indices = load(tmp_path / "model").recommend(data, k=3)[1]
    assert torch.equal(indices, model.recommend(data, k=3)[1])
    assert (indices % 3 == torch.arange(120)[:, None] % 3).float().mean() > 0.9
    assert (model.recommend(data, history=[1, 4, 7], k=3)[1] % 3 == 1).all()
    with pytest.raises(TypeError, match="pinsage"):
        model.attach(data)


def test_pinsage_walks_take_only_earlier_links():
    data = make_ratings()
    datamodule, time = PinSAGEDataModule(data, [-1], 10), data[RATES].time
    times = dict(zip(map(tuple, data[RATES].edge_index.t().tolist()), time.tolist(), strict=True))
    for batch in datamodule.train_dataloader():
        first = min(map(times.get, list_step_links(batch, "user", "item")))
        earlier = torch.zeros(120, 60).index_put_(
            tuple(data[RATES].edge_index), (time < first).float()
        )
        visits = torch.tensor(list(list_block_edges(batch, ("item", "visited_from", "item"))))
        assert (earlier.t() @ earlier).matrix_power(2)[tuple(visits.t())].min() > 0
        counter = replace(datamodule._counter, walk_length=1, max_time=torch.tensor([40]))
    known = torch.zeros(120, 60)
    known[tuple(datamodule.links.get_pairs()[:, datamodule._time.argsort()[:41]])] = 1
    pairs = counter.find_neighbors(torch.arange(60), 60, 0).get_pairs()
    assert torch.equal(pairs.unique(dim=1), (known.t() @ known).fill_diagonal_(0).nonzero().t())


def test_pinsage_adds_a_hard_negative_in_each_epoch():
    data = HeteroData()
    data["user"].num_nodes, data["item"].num_nodes = 300, 400
    data[RATES].edge_index = make_random_edges(300, 400, 6000)
    datamodule = PinSAGEDataModule(data, num_negatives=1)
    for epoch in range(3):
        datamodule.trainer = make_trainer()
        datamodule.trainer.fit_loop.epoch_progress.current.completed = epoch
        bias = next(iter(datamodule.train_dataloader())).negative_bias
        assert bias.isfinite().sum(1).max() == 1 + epoch


def test_no_later_edge_of_another_type_carries_a_message():
    data, sequel = make_ratings(), ("item", "sequel", "item")
    data[sequel].edge_index = torch.stack([torch.arange(59), torch.arange(1, 60)])
    data[sequel].time = 24 * torch.arange(59)
    times = dict(
        zip(map(tuple, data[RATES].edge_index.t().tolist()), data[RATES].time.tolist(), strict=True)
    )
    datamodule = LinkDataModule(data, [-1, -1], 20, edge_type=RATES)
    for batch in datamodule.train_dataloader():
        shown = list_block_edges(batch, sequel) | list_block_edges(
            batch, ("item", "rev_sequel", "item")
        )
        assert 24 * max(map(min, shown)) <= min(
            map(times.get, list_step_links(batch, "user", "item"))
        )


def test_a_target_link_does_not_change_its_own_training_score():
    data = make_ratings()
    model, datamodule = fit_links(data, **SHORT), LinkDataModule(data, [-1])
    seeds = datamodule._build_train_seeds(datamodule.seeds, 0)

    def compute_queries():
        batch = next(
            iter(MiniBatchLoader(datamodule.train_graph, datamodule.sampling, lambda: [seeds], 1))
        )
        return model.run_batch(batch, {})["user"]

    expected, links = compute_queries(), datamodule.links
    boundary = seeds.sampling["seed_ranges"][HISTORY][1]
    links.col[concat_ranges(boundary, links.ptr[1:])[1]] = 59
    assert torch.equal(compute_queries(), expected)
    links.col[boundary - 1] = 59
    assert not torch.equal(compute_queries(), expected)


def test_the_shortcut_ranks_before_any_training():
    data = make_ratings()
    for has_features in True, False:
        model = fit_links(data, lr=0.0, temperature=1e6, **SHORT)
        indices = model.recommend(data, k=3)[1]
        assert (indices % 3 == torch.arange(120)[:, None] % 3).float().mean() > 0.95
        assert model.shortcut.content.weight.any() == has_features
        data["item"].num_nodes, data["item"].x = 60, None
