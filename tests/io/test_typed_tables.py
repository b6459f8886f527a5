"""Tables with one id space and one set of columns for each node type."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from pyg_sage_ext import NodeDataModule, fit, load, open_graph, prepare, read_tables
from pyg_sage_ext.cli import main
from tests.helpers import CAST, MADE, make_typed_graph


@pytest.fixture
def frames():
    """`make_typed_graph` as (edges, nodes). Movies, actors and studios all have the id 1."""
    data = make_typed_graph()
    movies = pd.DataFrame({"id": range(240), "length": data["movie"].x[:, 0].numpy()})
    movies["genre"] = np.array(["drama", "comedy", "horror"])[data["movie"].y]
    studios = pd.DataFrame({"studio": range(5), "country": list("ababa")})
    cast = pd.DataFrame(data[CAST].edge_index.t().numpy(), columns=["source", "target"])
    made = pd.DataFrame(data[MADE].edge_index.flip(0).t().numpy(), columns=["movie", "studio"])
    return {CAST: cast, MADE: made}, {"movie": movies, "studio": studios}


def list_id_pairs(graph, edge_type):
    sources, targets = (graph.node_ids[end] for end in edge_type[::2])
    return {(sources[a], targets[b]) for a, b in graph.data[edge_type].edge_index.t().tolist()}


def test_each_type_has_its_own_ids(frames):
    graph = read_tables(*frames, label="genre")
    assert {key: len(ids) for key, ids in graph.node_ids.items()} == {
        "movie": 240,
        "studio": 5,
        "actor": 30,
    }
    assert list_id_pairs(graph, CAST) == set(frames[0][CAST].astype(str).itertuples(False, None))
    assert list_id_pairs(graph, MADE) == {(str(n % 5), str(n)) for n in range(240)}
    assert [graph.class_names[y] for y in graph.data["movie"].y] == frames[1]["movie"][
        "genre"
    ].tolist()
    assert "x" not in graph.data["actor"]
    assert graph.data["movie"].x.shape == (240, 1)


def test_a_saved_model_reads_new_tables_in_any_order(frames, tmp_path):
    graph = read_tables(*frames, label={"movie": "genre"})
    fit(graph).save(tmp_path)
    model, (edges, nodes) = load(tmp_path), frames
    expected = model.predict(graph, ["7", "200"])
    assert model.decode_labels(expected) == ["comedy", "horror"]
    reordered = {
        key: table.drop(columns="genre", errors="ignore")[::-1] for key, table in nodes.items()
    }
    torch.testing.assert_close(
        model.predict(read_tables(edges, reordered, schema=model.schema), ["7", "200"]), expected
    )
    with pytest.raises(ValueError, match=r"schema=model\.schema"):
        model.predict(read_tables(edges, reordered))

    old_edges = {CAST: edges[CAST].query("source != 200"), MADE: edges[MADE].query("movie != 200")}
    old = read_tables(old_edges, nodes | {"movie": nodes["movie"].drop(200)}, schema=model.schema)
    live = model.attach(old)
    live.add_tables(edges, {"movie": nodes["movie"][200:201]})
    torch.testing.assert_close(live.predict(["7", "200"]), expected)
    with pytest.raises(ValueError, match=r"a table of 'studio'.*'9'"):
        live.add_tables({MADE: pd.DataFrame({"studio": [9], "movie": [1]})})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_graph_directory_and_the_commands(frames, dtype, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare(*frames, "graph", label="genre", dtype=dtype)
    graph, expected = open_graph("graph"), read_tables(*frames, label="genre")
    assert graph.schema == expected.schema
    assert {key: list(ids) for key, ids in graph.node_ids.items()} == expected.node_ids
    torch.testing.assert_close(
        graph.data.to_dict(), expected.data.to_dict(), check_dtype=False, atol=0.01, rtol=0
    )
    assert main(["train", "--graph", "graph", "--out", "run"]) == 0
    assert json.loads(Path("run/metrics.json").read_text())["test_micro_f1"] > 0.9
    assert main(["predict", "run", "--graph", "graph", "--only", "7", "--out", "p.csv"]) == 0
    assert "7,comedy" in Path("p.csv").read_text().replace('"', "")
    assert main(["embed", "run", "--graph", "graph", "--type", "actor", "--out", "z.npy"]) == 0
    torch.testing.assert_close(
        torch.tensor(np.load("z.npy")), load("run").embed(graph, node_type="actor")
    )
    prepare(*frames, "graph", overwrite=True)
    assert len(list(Path("graph").glob("type0-ids*"))) == 1


def test_edge_weights_lists_and_times(frames):
    movies = frames[1]["movie"].assign(year=range(240))
    cast = pd.DataFrame({"source": [0, 0, 1], "target": ["a; b", "a", "b"], "w": [1, 2, 4]})
    graph = read_tables({CAST: cast}, {"movie": movies}, weight="w", target_separator=";")
    assert graph.data[CAST].edge_index.tolist() == [[0, 0, 1], [0, 1, 1]]
    assert graph.data[CAST].edge_weight.tolist() == [3, 1, 4]
    graph = read_tables(
        {CAST: cast.assign(year=[0, 239, 0])}, {"movie": movies}, "genre", time="year"
    )
    assert len(NodeDataModule(graph).train_graph.relations[CAST].csr.col) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "rating"}, "No node table has the column 'rating'"),
        ({"exclude": "length"}, "as a dict by node type"),
        ({"weight": "w"}, "as a dict by edge type"),
        ({"label": {"film": "genre"}}, "got 'film'"),
        ({"weight": {"movie": "w"}}, "got 'movie'"),
        ({"directed": True}, "does not apply"),
        ({"source": {CAST: "film"}}, "no column 'film'"),
    ],
)
def test_bad_options(frames, options, message):
    with pytest.raises(ValueError, match=message):
        read_tables(*frames, **options)


def test_unknown_ids(frames):
    edges, nodes = frames
    nodes["studio"] = nodes["studio"][1:]
    with pytest.raises(ValueError, match=r"48 rows .* 'studio', such as '0'"):
        read_tables(edges, nodes)
    assert read_tables(edges, nodes, unknown="drop").data[MADE].num_edges == 192


def test_integer_ids_that_were_saved_as_floats(frames):
    (edges, nodes), expected = frames, read_tables(*frames)
    edges = {key: table.astype(float).astype(str) for key, table in edges.items()}
    graph = read_tables(edges, nodes)
    assert graph.node_ids == expected.node_ids
    assert list_id_pairs(graph, CAST) == list_id_pairs(expected, CAST)
    with pytest.raises(ValueError, match="no rows"):
        read_tables({CAST: edges[CAST][:0]})
