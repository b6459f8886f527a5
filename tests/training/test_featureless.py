"""Graphs without features, which get learned id embeddings."""

import pandas as pd
import pytest
import torch
from torch_geometric.data import Data

from pyg_sage_ext import fit, load, open_graph, read_tables
from pyg_sage_ext.training.encoder_model import UnrelatedGraphWarning
from tests.helpers import AGGREGATORS, QUICK, assert_same_weights, make_community_graph


def make_featureless_graph(**options):
    data = make_community_graph(**{"count": 300, "degree": 10} | options)
    del data.x
    return data


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_new_nodes_are_classified_by_their_neighbors(aggregator):
    data = make_featureless_graph()
    model = fit(data, aggregator=aggregator, hidden_channels=32, max_epochs=12)
    hits = model.predict_labels(data, data.test_mask) == data.y[data.test_mask]
    assert hits.float().mean() > 0.9


@pytest.mark.parametrize("supervised", [True, False])
def test_weights_are_independent_of_test_nodes(supervised):
    data = make_featureless_graph()
    other = data.clone()
    other.y[data.test_mask] = 0
    other.edge_index = data.edge_index[:, ~data.test_mask[data.edge_index].any(0)]
    assert_same_weights(fit(data, supervised, **QUICK), fit(other, supervised, **QUICK))


@pytest.mark.parametrize("supervised", [True, False])
def test_every_interface_agrees_on_a_grown_graph(supervised, tmp_path):
    data = make_featureless_graph()
    fit(data, supervised, **QUICK).save(tmp_path / "model")
    model, edges = load(tmp_path / "model"), torch.tensor([[3, 300, 6, 300], [300, 3, 300, 6]])
    grown = Data(edge_index=torch.cat([data.edge_index, edges], 1), num_nodes=301)
    expected, live = model.embed(grown), model.attach(data)
    torch.testing.assert_close(live.add(1, edges), expected[300:])
    torch.testing.assert_close(model.embed(grown, [300, 2]), expected[[300, 2]])
    live.save(tmp_path / "graph")
    for z in live.embed(), model.embed(open_graph(tmp_path / "graph")):
        torch.testing.assert_close(z, expected)
    out = model(None, grown.edge_index)
    torch.testing.assert_close(out, model.head(expected) if supervised else expected)


def test_ids_do_not_apply_to_an_unrelated_graph():
    model, other = fit(make_featureless_graph(), **QUICK), make_featureless_graph(seed=1)
    renumbered = Data(edge_index=other.edge_index + 1000, num_nodes=1300)
    with pytest.warns(UnrelatedGraphWarning, match="treated as new"):
        outputs = model.embed(other), model.attach(other).embed()
    for z in outputs:
        torch.testing.assert_close(z, model.embed(renumbered)[1000:])


def test_a_graphs_embeddings_follow_its_ids_and_not_its_rows(tables):
    edges, nodes = (pd.read_csv(path) for path in tables)
    graph = read_tables(edges, nodes[["id", "team"]], "team")
    model = fit(graph, **QUICK)
    backwards = read_tables(edges, nodes[::-1], schema=model.schema)
    torch.testing.assert_close(model.embed(backwards, graph.node_ids), model.embed(graph))


def test_a_model_of_features_refuses_a_graph_without():
    model = fit(make_community_graph(channels=17), **QUICK)
    with pytest.raises(ValueError, match="trained with features"):
        model.embed(make_featureless_graph())
