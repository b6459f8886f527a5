import logging
import math

import numpy as np
import pandas as pd
import pytest
import torch

from pyg_sage_ext import fit, read_tables
from tests.helpers import assert_same_graph

QUICK = {"hidden_channels": 8, "max_epochs": 1}


def make_edges(*list_pairs, **columns):
    return pd.DataFrame(list(list_pairs), columns=["source", "target"], dtype=object).assign(
        **columns
    )


def make_nodes(**columns):
    count = len(next(iter(columns.values())))
    return pd.DataFrame({"id": list("abcdefghij"[:count]), **columns})


def features(schema=None, options=None, **columns):
    return read_tables(
        make_edges(("a", "b")), make_nodes(**columns), schema=schema, **options or {}
    )


def list_pairs(graph):
    return {tuple(graph.node_ids[row] for row in edge) for edge in graph.data.edge_index.t()}


def test_ids_are_text(tmp_path):
    (path := tmp_path / "edges.csv").write_text("source,target\n007,7\nNA,7\n7.0,null\n")
    graph = read_tables(path, directed=True)
    assert list_pairs(graph) == {("007", "7"), ("NA", "7"), ("7.0", "null")}


def test_repeated_edges_are_merged_with_a_notice(caplog):
    edges = make_edges(("a", "b"), ("b", "a"), ("c", "c"), w=[1, 2, 5])
    graph = read_tables(edges, weight="W")
    assert graph.data.edge_index.tolist() == [[1, 0, 2], [0, 1, 2]]
    assert graph.data.edge_weight.tolist() == [3, 3, 5]
    assert "1 repeated edges" in caplog.text
    assert read_tables(edges, weight="w", directed=True).data.edge_weight.tolist() == [2, 1, 5]
    with pytest.raises(ValueError, match="'w' is missing, negative"):
        read_tables(edges.assign(w=[1, -1, None]), weight="w")


def test_unknown_and_repeated_ids():
    edges, nodes = make_edges(("a", "b"), ("a", "x"), ("y", "b")), make_nodes(v=[1, 2])
    with pytest.raises(ValueError, match=r"2 of 3 edges.*'x', 'y'.*unknown='drop'"):
        read_tables(edges, nodes)
    assert list_pairs(read_tables(edges, nodes, unknown="drop")) == {("a", "b"), ("b", "a")}
    twice = pd.concat([nodes, nodes.assign(v=9)])
    with pytest.raises(ValueError, match=r"2 rows repeat an id.*'a', 'b'.*duplicates='first'"):
        read_tables(edges[:1], twice)
    assert_same_graph(
        read_tables(edges[:1], twice, duplicates="first"), read_tables(edges[:1], nodes)
    )


def test_each_kind_is_reported_and_no_role_is_a_feature(tables, caplog):
    nodes = pd.read_csv(tables[1]).assign(split="train", v="[1, 2]", key=lambda f: "k" + f["id"])
    with caplog.at_level(logging.INFO, "pyg_sage_ext"):
        schema = read_tables(tables[0], nodes, "team").schema
    kinds = {"v": "vector", "age": "numeric", "city": "categorical", "about": "text"}
    assert {column.name: column.kind for column in schema.columns} == kinds
    assert "numeric: age" in caplog.text
    assert "left out: key" in caplog.text
    with pytest.raises(ValueError, match="cannot be a feature"):
        read_tables(*tables, "team", columns=["age", "team"])


def test_missing_values_and_unseen_categories():
    graph = features(n=[1, 3, None], c=["x", "y", "x"], v=[[1, 2], [3, 4], None])
    assert graph.data.x.tolist() == [[1, 0, -1, 0, 1, 2], [0, 1, 1, 0, 3, 4], [1, 0, 0, 1, 2, 3]]
    later = features(graph.schema, n=["4", "n/a"], c=["z", None], v=["5 6", "[7,8]"])
    assert later.data.x.tolist() == [[0, 0, 2, 0, 5, 6], [0, 0, 0, 1, 7, 8]]


@pytest.mark.parametrize("cell", ["twelve", "1,200", "12%", "31/31/2024"])
def test_text_in_a_numeric_column_is_an_error(cell):
    with pytest.raises(ValueError, match=f"column 'n' should hold plain numbers.*{cell}"):
        features(n=["1", "2", "3", cell])


def test_a_row_of_totals_is_refused_unless_it_has_an_edge():
    nodes = pd.DataFrame({"id": ["a", "b", "Total"], "sales": [1, 2, 3]})
    with pytest.raises(ValueError, match="last row, 'Total', has no edge"):
        read_tables(make_edges(("a", "b")), nodes)
    assert read_tables(make_edges(("a", "Total")), nodes).node_ids == ["a", "b", "Total"]


@pytest.mark.parametrize("cell", ["[1, x]", "1 2 3", "oops"])
def test_a_broken_vector_is_an_error(cell):
    with pytest.raises(ValueError, match="column 'v'"):
        features(v=["[1, 2]", "[3, 4]", "[5, 6]", cell])


def test_a_matrix_of_features(tmp_path):
    np.save(path := tmp_path / "x.npy", np.arange(6).reshape(2, 3))
    graph = features(options={"features": path}, c=["x", "x"])
    assert graph.data.x.tolist() == [[1, 0, 1, 2], [1, 3, 4, 5]]
    with pytest.raises(ValueError, match="has 2 rows"):
        features(options={"features": path}, c=["x", "x", "x"])
    with pytest.raises(ValueError, match=r"3 features from a \.npy"):
        features(graph.schema, c=["x", "x"])


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"label": "y", "label_separator": "|"}, {"y": ["p|q", "q", None]}),
        ({"label": "y"}, {"y": [["p", "q"], ["q"], None]}),
        ({"label": ["p", "q"]}, {"p": [1, 0, None], "q": [1, 1, None]}),
    ],
)
def test_several_labels(options, columns):
    graph = features(options=options, **columns)
    assert graph.class_names == ["p", "q"]
    assert graph.data.y.tolist() == [[1, 1], [0, 1], [-1, -1]]


def test_time_splits_past_from_future():
    days = [f"2020-01-{day:02}" for day in range(10, 0, -1)]
    data = features(options={"time": "t", "test_from": "2020-01-09"}, t=days).data
    assert data.test_mask.tolist() == [True] * 2 + [False] * 8
    assert data.val_mask.tolist() == [False] * 2 + [True] + [False] * 7


@pytest.mark.parametrize("columns", [None, []])
def test_the_model_is_independent_of_test_rows(columns, tables):
    edges, nodes = (pd.read_csv(path) for path in tables)
    graph = read_tables(edges, nodes, "team", columns=columns)
    hidden = graph.data.test_mask.numpy()
    nodes.loc[hidden, ["age", "city", "about", "team"]] = [1e6, "Mars", "secret words", "new"]
    edges = edges[~edges.isin(set(nodes["id"][hidden])).any(axis=1)]
    other = read_tables(edges, nodes, "team", columns=columns)
    assert other.schema == graph.schema
    first, second = (fit(each, **QUICK).state_dict() for each in (graph, other))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_row_order_changes_nothing(tables):
    edges, nodes = (pd.read_csv(path) for path in tables)
    graph, backwards = (
        read_tables(edges, nodes, "team"),
        read_tables(edges[::-1], nodes[::-1], "team"),
    )
    assert torch.equal(graph.data.test_mask, backwards.data.test_mask.flip(0))
    model = fit(graph, aggregator="lstm", **QUICK)
    torch.testing.assert_close(model.embed(graph), model.embed(backwards, graph.node_ids))


def test_a_model_refuses_another_schema(tables):
    model, nodes = fit(read_tables(*tables, "team"), **QUICK), pd.read_csv(tables[1])
    nodes["age"] += 1
    with pytest.raises(ValueError, match=r"schema=model\.schema"):
        model.embed(read_tables(tables[0], nodes, "team"))
    graph = read_tables(tables[0], nodes.drop(columns="team"), schema=model.schema)
    assert model.predict(graph).shape == (120, 3)


def test_structural_features_follow_the_degree():
    graph = read_tables(make_edges(("a", "b"), ("a", "c"), ("a", "d")))
    assert graph.data.x[:, 0].tolist() == pytest.approx([math.log2(4), 1, 1, 1])


@pytest.mark.parametrize("columns", [None, []])
@pytest.mark.parametrize("aggregator", ["mean", "lstm"])
def test_a_live_graph_takes_tables(columns, aggregator, tables):
    edges, nodes = (pd.read_csv(path) for path in tables)
    is_old = edges.isin(set(nodes["id"][:100])).all(axis=1)
    old = read_tables(edges[is_old], nodes[:100], "team", columns=columns)
    model = fit(old, aggregator=aggregator, **QUICK)
    live = model.attach(old)
    added = live.add_tables(pd.concat([edges[~is_old], edges[is_old][:5]]), nodes[100:])
    expected = model.embed(read_tables(edges, nodes, schema=model.schema))
    torch.testing.assert_close(added, expected[100:])
    torch.testing.assert_close(live.embed(nodes["id"]), expected)
    with pytest.raises(ValueError, match="in the graph already"):
        live.add_tables(edges[:1], nodes[:1])

    node, edge = nodes[:1].assign(id="loner"), make_edges(("loner", "n5"))
    assert len(live.add_tables(None, node)) == 1
    assert len(live.add_tables(edge)) == 0
    grown = read_tables(pd.concat([edges, edge]), pd.concat([nodes, node]), schema=model.schema)
    torch.testing.assert_close(live.embed(), model.embed(grown))


def test_a_frame_and_its_csv_file_give_the_same_categories(tmp_path, caplog):
    nodes = make_nodes(code=[101, 102, None, 101, 101] * 2, ok=[True, False] * 5)
    graph = read_tables(edges := make_edges(("a", "b")), nodes, categorical=["code", "ok"])
    nodes.to_csv(tmp_path / "nodes.csv", index=False)
    assert_same_graph(read_tables(edges, tmp_path / "nodes.csv", schema=graph.schema), graph)
    read_tables(edges, nodes.assign(code=5), schema=graph.schema)
    assert "'code' has no value that the model was trained on" in caplog.text


def test_pandas_extension_dtypes():
    graph = features(
        a=pd.period_range("2020", periods=2, freq="Q"),
        b=pd.to_timedelta([1, 3], "D"),
        c=pd.arrays.SparseArray([0, 1]),
    )
    assert graph.data.x.tolist() == [[1, 0, -1, 0], [0, 1, 1, 1]]


def test_vectors_with_decimal_commas():
    graph = features(options={"decimal": ","}, v=["[0,5 1,25]", "[2; 3,5]"])
    assert graph.data.x.tolist() == [[0.5, 1.25], [2, 3.5]]


def test_times_of_two_kinds_are_an_error():
    with pytest.raises(ValueError, match="mixes dates with plain numbers such as 2024"):
        features(options={"time": "t"}, t=["2015-01-01", "2016-01-01", "2024"])
    with pytest.raises(ValueError, match="no time is as late"):
        features(options={"time": "t", "test_from": 2030}, t=[2019, 2020, 2021])


def test_serial_numbers_are_left_out_and_other_numbers_are_not_categories(tables):
    nodes = pd.read_csv(tables[1])[["id"]].assign(customer_no=range(120), size=range(120))
    assert [column.name for column in read_tables(tables[0], nodes).schema.columns] == ["size"]
    for cells in ["?"] * 80 + [*map(str, range(40))], [f"{n} kg" for n in range(120)]:
        with pytest.raises(ValueError, match="should hold plain numbers"):
            read_tables(tables[0], nodes.assign(size=cells))


def test_a_repeated_header_is_not_an_edge(tmp_path):
    (path := tmp_path / "edges.csv").write_text("source,target\na,b\nsource,target\nb,c\n")
    for edges in path, pd.read_csv(path):
        assert read_tables(edges).node_ids == ["a", "b", "c"]


def test_integer_ids_with_and_without_a_fraction_are_refused():
    with pytest.raises(ValueError, match=r"both ids '2' and '2\.0'"):
        read_tables(make_edges(("1", "2.0"), ("2", "3")))
