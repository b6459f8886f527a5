"""Ids, and the selection of nodes by id, row or mask."""

import functools
import logging

import numpy as np
import pandas as pd
import pytest
import torch

from pyg_sage_ext import NeighborLoader, UnsupervisedSAGE, fit, open_graph, prepare, read_tables
from tests.helpers import QUICK, make_edge_table


def read_numbered_graph(ids):
    nodes = pd.DataFrame({"id": ids, "age": [10, 20, 40]})
    return read_tables(make_edge_table(ids[:2]), nodes)


@pytest.mark.parametrize(
    "convert", [list, tuple, np.array, pd.Series, pd.Index, iter, lambda ids: ids[0]]
)
@pytest.mark.parametrize("ids", [["2", "0", "1"], ["002", "000", "001"]])
def test_integers_that_could_be_ids_or_rows_are_refused(convert, ids):
    graph, model = read_numbered_graph(ids), UnsupervisedSAGE(1)
    for embed in lambda nodes: model.embed(graph, nodes), model.attach(graph).embed:
        with pytest.raises(ValueError, match="ids or rows"):
            embed(convert([2, 0]))
        torch.testing.assert_close(embed(torch.tensor([2, 0])), model.embed(graph)[[2, 0]])


@pytest.mark.parametrize("ids", [["0", "1", "2"], ["7", "8", "9"], ["a", "b", "c"]])
def test_integers_that_can_only_mean_one_thing_are_rows(ids):
    graph, model = read_numbered_graph(ids), UnsupervisedSAGE(1)
    torch.testing.assert_close(model.embed(graph, np.array([2, 0])), model.embed(graph)[[2, 0]])


def test_ids_match_across_unicode_forms():
    composed, decomposed = "Jos\u00e9", "Jose\u0301"
    nodes = pd.DataFrame({"id": [decomposed, "b"], "age": [1, 2]})
    edges = make_edge_table((composed, "b"), ("b", decomposed))
    graph = read_tables(edges, nodes)
    assert graph.node_ids == [decomposed, "b"]
    assert graph.data.edge_index.tolist() == [[1, 0], [0, 1]]
    assert graph.get_node_indices([composed, decomposed]).tolist() == [0, 0]
    assert read_tables(edges, nodes.assign(id=[composed, "b"])).data.node_key.equal(
        graph.data.node_key
    )
    assert len(read_tables(edges).node_ids) == 2
    with pytest.raises(ValueError, match="repeat an id"):
        read_tables(edges, nodes.assign(id=[composed, decomposed]))


def test_an_lstm_embeds_a_graph_and_its_data_alike(tables, tmp_path):
    graph = read_tables(*tables, "team")
    prepare(*tables, tmp_path / "graph", label="team")
    model = fit(graph, aggregator="lstm", **QUICK)
    expected = model.embed(graph)
    assert torch.equal(model.embed(graph.data), expected)
    assert torch.equal(model.embed(open_graph(tmp_path / "graph")), expected)
    torch.testing.assert_close(model.attach(graph.data).embed(), expected)
    batch = next(iter(NeighborLoader(graph.data, [-1, -1], batch_size=9)))
    torch.testing.assert_close(model(batch), expected[:9])


def test_a_shared_id_space_is_logged(tmp_path, caplog):
    (path := tmp_path / "ratings.tsv").write_text("1\t2\t5\n2\t3\t3\n1\t4\t4\n2\t5\t1\n")
    with caplog.at_level(logging.WARNING):
        read_tables(path, header=False)
    assert "one set of ids" in caplog.text
    assert "prefix" in caplog.text
    with pytest.raises(ValueError, match="Most of '2' is unknown") as error:
        read_tables(path, pd.DataFrame({"id": [1, 2]}), edge_header=False)
    assert "drop" not in str(error.value)


def test_integers_of_which_only_some_are_ids_are_refused():
    nodes = pd.DataFrame({"id": [1, 2, 3, 4], "v": [0.0, 1.0, 2.0, 3.0]})
    graph = read_tables(make_edge_table((1, 2)), nodes)
    model = UnsupervisedSAGE(1)
    for embed in functools.partial(model.embed, graph), model.attach(graph).embed:
        with pytest.raises(ValueError, match="ids or rows"):
            embed([0, 1])
