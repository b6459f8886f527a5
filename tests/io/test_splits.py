"""Splits: reading a table again, cutoffs, and edges that have times."""

import pandas as pd
import pytest
import torch

from pyg_sage_ext import NodeDataModule, WalkDataModule, fit, load, open_graph, prepare, read_tables
from pyg_sage_ext.evaluation.probe import Splits
from tests.helpers import (
    QUICK,
    V1_DIRECTORY,
    assert_same_weights,
    make_edge_table,
    make_node_table,
    read_columns,
)


def get_masks(graph):
    return torch.stack([graph.data.train_mask, graph.data.val_mask, graph.data.test_mask])


def make_columns(count):
    rows = range(count)
    return {"age": list(rows), "team": [f"t{row % 2}" for row in rows]}


SPLIT_COLUMN = ["train", "train", "train", "val", "test"] * 40
RULES = {
    "hash": ({}, {}),
    "seed": ({}, {"split_seed": 5}),
    "default column": ({"split": SPLIT_COLUMN}, {}),
    "named column": ({"part": SPLIT_COLUMN}, {"split": "part"}),
    "time": ({"year": list(range(1900, 2100))}, {"time": "year"}),
    "date": ({"day": pd.date_range("2020-01-01", periods=200)}, {"time": "day"}),
}


@pytest.mark.parametrize("name", RULES)
def test_a_saved_schema_reproduces_the_split_of_a_grown_table(name, tmp_path):
    columns, options = make_columns(200) | RULES[name][0], RULES[name][1]
    graph = read_columns(
        {key: values[:120] for key, values in columns.items()}, label="team", **options
    )
    fit(graph, **QUICK).save(tmp_path)
    grown = read_columns(columns, schema=load(tmp_path).schema)
    assert get_masks(graph).any(1).all()
    assert torch.equal(get_masks(grown)[:, :120], get_masks(graph))


def test_a_later_table_may_lack_the_split_column():
    schema = read_columns(make_columns(200) | {"split": SPLIT_COLUMN}, label="team").schema
    assert not read_columns(make_columns(200), schema=schema).data.test_mask.any()


def test_a_version_1_schema_holds_out_no_node_unless_asked():
    tables = V1_DIRECTORY / "edges.csv", V1_DIRECTORY / "nodes.csv"
    schema = load(V1_DIRECTORY / "supervised").schema
    assert read_tables(*tables, schema=schema).data.train_mask.all()
    repeated = read_tables(*tables, schema=schema, split_seed=0)
    assert torch.equal(get_masks(repeated), get_masks(open_graph(V1_DIRECTORY / "graph")))


DAYS = {"day": ["1960-01-01", "1990-01-01", "2014-12-31", "2015-01-01", "2015-06-01"]}


@pytest.mark.parametrize(
    ("cutoff", "test_count"), [("2015", 2), (2015, 2), ("2015-02", 1), ("2014-12-31", 3)]
)
def test_a_cutoff_among_dates_is_a_date(cutoff, test_count):
    assert read_columns(DAYS, time="day", test_from=cutoff).data.test_mask.sum() == test_count


@pytest.mark.parametrize(
    ("columns", "cutoff"), [(DAYS, "16436"), ({"day": [1, 20_000, 30_000]}, "2015-01-01")]
)
def test_a_cutoff_in_another_unit_is_refused(columns, cutoff):
    with pytest.raises(ValueError, match=r"test_from.*does not fit"):
        read_columns(columns, time="day", test_from=cutoff)


def test_dates_and_serial_numbers_do_not_replace_each_other():
    dates, serials = {"joined": ["2021-01-01", "2021-06-01"]}, {"joined": [44197, 44348]}
    for trained, later in (dates, serials), (serials, dates):
        schema = read_columns(trained).schema
        with pytest.raises(ValueError, match=r"'joined'.*in training"):
            read_columns(later, schema=schema)
    schema = read_columns(DAYS, time="day").schema
    with pytest.raises(ValueError, match="held dates in training"):
        read_columns({"day": [44197, 44348]}, schema=schema)


def list_edges(csr):
    columns = csr.col, csr.get_targets(), csr.weight
    return sorted(
        edge for edge in zip(*(c.tolist() for c in columns), strict=True) if edge[0] < edge[1]
    )


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("format_year", [int, "{}-01-01".format])
@pytest.mark.parametrize(
    ("column", "options"), [("year", {}), ("time", {}), ("at", {"edge_time": "at"})]
)
def test_an_edge_and_its_weight_are_hidden_until_their_time(
    column, options, format_year, on_disk, tmp_path
):
    years = [2000, 2000, 2000, 2010, 2020]
    nodes = make_node_table(year=list(map(format_year, years)), team=list("ababa"))
    pairs = ("n0", "n1"), ("n0", "n1"), ("n0", "n2"), ("n1", "n2")
    times = {column: list(map(format_year, [2000, 2020, 2010, 2020]))}
    edges = make_edge_table(*pairs, w=[1, 5, 2, 3], **times)
    options = options | {"label": "team", "time": "year", "weight": "w"}
    prepare(edges, nodes, tmp_path, **options)
    graph = open_graph(tmp_path) if on_disk else read_tables(edges, nodes, **options)

    expected = {
        "train": [(0, 1, 1)],
        "val": [(0, 1, 1), (0, 2, 2)],
        "test": [(0, 1, 6), (0, 2, 2), (1, 2, 3)],
    }
    assert {
        split: list_edges(g.csr) for split, g in Splits.from_data(graph).graphs.items()
    } == expected
    datamodule = NodeDataModule(graph)
    assert list_edges(datamodule.train_graph.csr) == expected["train"]
    assert list_edges(datamodule.val_dataloader().graph.csr) == expected["val"]
    assert list_edges(WalkDataModule(graph).train_graph.csr) == expected["train"]


@pytest.mark.parametrize("supervised", [True, False])
def test_future_edges_do_not_change_the_weights(supervised, tables):
    edges = pd.read_csv(tables[0]).assign(year=2000)
    nodes = pd.read_csv(tables[1]).assign(year=[2000] * 80 + [2010] * 20 + [2020] * 20)
    future = make_edge_table(*((f"n{row}", f"n{row + 1}") for row in range(60)), year=2020)
    graphs = (
        read_tables(table, nodes, "team", time="year")
        for table in (edges, pd.concat([edges, future]))
    )
    assert_same_weights(*(fit(graph, supervised, **QUICK) for graph in graphs))


def test_an_edge_time_of_another_kind_is_refused_unless_ignored():
    edges, nodes = make_edge_table(("n0", "n1"), day=2020), make_node_table(**DAYS)
    with pytest.raises(ValueError, match=r"should hold dates.*edge_time"):
        read_tables(edges, nodes, time="day")
    assert "edge_split" not in read_tables(edges, nodes, time="day", edge_time="").data


def test_repeating_the_time_option_keeps_the_stored_cutoffs():
    schema = read_columns({"t": list(range(20)), "v": [1, 2] * 10}, time="t").schema
    grown = read_columns({"t": list(range(40)), "v": [1, 2] * 20}, schema=schema, time="t")
    assert grown.data.train_mask.tolist() == [True] * 14 + [False] * 26
