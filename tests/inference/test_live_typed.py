"""A live typed graph against the model on the edited graph."""

import pandas as pd
import pytest
import torch

from pyg_sage_ext import fit, fit_links, open_graph, read_interactions
from pyg_sage_ext.nn.encoder import AGGREGATORS
from pyg_sage_ext.ops.csr import take_rows
from tests.helpers import (
    CAST,
    MADE,
    QUICK,
    RATES,
    SHORT,
    make_community_graph,
    make_random_edges,
    make_ratings,
    make_typed_graph,
)


def append_edges(store, edge_index):
    store.edge_index = torch.cat([store.edge_index, edge_index], 1)
    if "time" in store:
        store.time = torch.cat(
            [store.time, store.time.max() + 1 + torch.arange(edge_index.size(1))]
        )


def keep_edges(store, is_kept):
    store.edge_index, store.time = (
        store.edge_index[:, is_kept],
        take_rows(store.get("time"), is_kept),
    )


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("supervised", [True, False])
def test_edits_of_each_type(aggregator, supervised, tmp_path):
    data = make_typed_graph()
    model = fit(data, supervised, aggregator, **QUICK)
    live = model.attach(data)

    def check_results():
        for name in data.node_types:
            torch.testing.assert_close(live.embed(None, name), model.embed(data, None, name))
        torch.testing.assert_close(
            live.find_similar([2], 4, "actor")[0], model.find_similar(data, [2], 4, "actor")[0]
        )
        if supervised:
            torch.testing.assert_close(live.predict([5, 0]), model.predict(data, [5, 0]))

    check_results()
    x, cast = torch.randn(1, 3), torch.tensor([[240, 240, 5], [2, 30, 30]])
    added = live.add({"movie": x, "actor": 1}, {CAST: cast})
    data["movie"].x, data["actor"].num_nodes = torch.cat([data["movie"].x, x]), 31
    append_edges(data[CAST], cast)
    torch.testing.assert_close(added["actor"], model.embed(data, [30], "actor"))
    assert live.node_counts == {"movie": 241, "actor": 31, "studio": 5}
    check_results()

    live.update_features([1], torch.ones(1, 2), "studio")
    data["studio"].x[1] = 1
    check_results()
    live.remove_edges({MADE: data[MADE].edge_index[:, :3]})
    keep_edges(data[MADE], slice(3, None))
    check_results()
    live.remove_nodes([4], "studio")
    keep_edges(data[MADE], data[MADE].edge_index[0] != 4)
    data["studio"].x[4] = 0
    check_results()
    live.save(tmp_path)
    live = model.attach(open_graph(tmp_path))
    check_results()


@pytest.mark.parametrize("with_time", [True, False])
@pytest.mark.parametrize("aggregator", ["mean", "lstm"])
def test_live_recommendations(aggregator, with_time, tmp_path):
    data = make_ratings(with_time)
    data["item"].x += 0.1 * torch.randn(60, 3)
    model = fit_links(data, aggregator=aggregator, **SHORT)
    live, pairs = model.attach(data), make_random_edges(120, 60, 50)

    def check_results():
        for options in (
            {},
            {"nodes": [7], "candidates": [1, 2, 59]},
            {"history": [4, 1, 4]},
            {"history": []},
        ):
            torch.testing.assert_close(
                live.recommend(k=3, **options), model.recommend(data, k=3, **options)
            )
        torch.testing.assert_close(live.score_links(pairs), model.score_links(data, pairs))
        assert live.node_counts["user"] == data["user"].num_nodes

    check_results()
    repeated = data[RATES].edge_index[:, :1]
    x, links = (
        torch.randn(1, 3),
        torch.cat([torch.tensor([[120, 120, 7, 120], [60, 3, 59, 60]]), repeated], 1),
    )
    live.add({"user": 1, "item": x}, {RATES: links})
    data["user"].num_nodes, data["item"].x = 121, torch.cat([data["item"].x, x])
    append_edges(data[RATES], links)
    check_results()
    live.remove_edges({RATES: links[:, 2:3]})
    keep_edges(data[RATES], (data[RATES].edge_index != links[:, 2:3]).any(0))
    check_results()
    live.save(tmp_path)
    live = model.attach(open_graph(tmp_path))
    check_results()
    best = live.recommend([7], 1)[1][0]
    live.remove_nodes(best, "item")
    live.save(tmp_path, overwrite=True)
    assert best not in live.recommend([7], 99)[1]
    assert best not in model.recommend(open_graph(tmp_path), [7], 99)[1]


def test_live_links_of_one_type(tmp_path):
    data = make_community_graph()
    model = fit_links(data, max_epochs=1)
    live, edges = model.attach(data), torch.tensor([[3, 100], [100, 3]])
    live.add(data.x[:0], edges)
    live.save(tmp_path)
    append_edges(data, edges)
    for actual in live.recommend([3, 9]), model.recommend(open_graph(tmp_path), [3, 9]):
        torch.testing.assert_close(actual, model.recommend(data, [3, 9]))


def test_a_refused_edit_changes_nothing():
    data = make_typed_graph()
    live = fit(data, **QUICK).attach(data)
    expected, edges = live.predict(), torch.tensor([[0], [30]])
    with pytest.raises(TypeError, match="a dict by type"):
        live.add(torch.zeros(1, 3), edges)
    with pytest.raises(ValueError, match="has no edge type"):
        live.add({"actor": 1}, {("movie", "by", "actor"): edges})
    with pytest.raises(IndexError, match="30"):
        live.add({"movie": torch.zeros(1, 3)}, {CAST: edges})
    with pytest.raises(ValueError, match="no features"):
        live.update_features([0], torch.zeros(1, 1), "actor")
    with pytest.raises(ValueError, match="has no edge of type"):
        live.remove_edges({CAST: data[CAST].edge_index[:, :1], MADE: torch.tensor([[1], [0]])})
    with pytest.raises(TypeError, match="fit_links"):
        live.recommend([0])
    assert torch.equal(live.predict(), expected)


def test_saving_keeps_what_the_model_does_not_read(tmp_path):
    data, follows, lives = make_ratings(), ("user", "follows", "user"), ("user", "in", "city")
    data[follows].edge_index, data[follows].time = (
        torch.tensor([[0, 1], [1, 2]]),
        torch.tensor([5, 6]),
    )
    data[RATES].edge_weight, data["city"].num_nodes = torch.rand(1440), 4
    data[lives].edge_index = torch.stack([torch.arange(120), torch.arange(120) % 4])
    model = fit_links(data, RATES, **SHORT)
    live, pair = model.attach(data), torch.tensor([[0], [1]])
    live.remove_edges({follows: pair})
    live.add(
        {},
        {follows: pair, RATES: pair},
        edge_weight={RATES: torch.tensor([4.0])},
        time={RATES: torch.tensor([-1])},
    )
    live.recommend(history=[3])
    live.save(tmp_path)
    saved = open_graph(tmp_path)
    assert saved.data[follows].edge_index.tolist() == [[1, 0], [2, 1]]
    assert saved.data[follows].time.tolist() == [6, 1440]
    assert saved.data[RATES].time.tolist() == [*data[RATES].time.tolist(), -1]
    assert saved.data[RATES].edge_weight.tolist() == [*data[RATES].edge_weight.tolist(), 4]
    torch.testing.assert_close(live.recommend([0])[0], model.recommend(saved, torch.tensor([0]))[0])
    with pytest.raises(ValueError, match="`edge_index` does not"):
        live.add({}, {RATES: pair}, edge_weight={follows: torch.ones(1)})


def test_added_interactions_keep_their_times_and_titles(tmp_path):
    store = make_ratings()[RATES]
    ratings = pd.DataFrame(
        {"user": store.edge_index[0], "item": store.edge_index[1], "at": store.time}
    )
    items = pd.DataFrame(
        {"item": range(61), "title": [f"Film {n}" for n in range(61)], "size": range(61)}
    )
    graph = read_interactions(ratings, items[:60], time="at")
    model = fit_links(graph, **SHORT)
    new = pd.DataFrame({"user": [7, *[120] * 9], "item": [60, *range(9)], "at": 3})
    live = model.attach(graph)
    live.add_tables(new, {"item": items[60:]})
    expected = read_interactions(pd.concat([ratings, new]), items, schema=model.schema)
    torch.testing.assert_close(
        live.recommend(["7", "120"]), model.recommend(expected, ["7", "120"])
    )
    live.save(tmp_path)
    assert open_graph(tmp_path).titles["item"][60] == "Film 60"
