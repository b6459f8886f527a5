"""Weights and numbers arrive exactly."""

import numpy as np
import pandas as pd
import pytest
import torch

from pyg_sage_ext import fit, open_graph, prepare, read_tables
from tests.helpers import QUICK, make_edge_table, make_node_table, read_columns

BOTH_DIRECTIONS = ("a", "b"), ("b", "a"), ("b", "c"), ("c", "b")


def test_an_edge_listed_in_both_directions_has_its_weight_once():
    graph = read_tables(make_edge_table(*BOTH_DIRECTIONS, w=[1, 1, 4, 4]), weight="w")
    assert graph.data.edge_weight.tolist() == [1, 1, 4, 4]


def test_equal_and_unequal_reverse_weights_need_the_option():
    edges = make_edge_table(*BOTH_DIRECTIONS, w=[1, 1, 4, 2])
    with pytest.raises(ValueError, match="reverse_weights"):
        read_tables(edges, weight="w")
    assert read_tables(edges, weight="w", reverse_weights="max").data.edge_weight.tolist() == [
        1,
        1,
        4,
        4,
    ]
    summed = read_tables(edges, weight="w", reverse_weights="sum")
    assert summed.data.edge_weight.tolist() == [2, 2, 6, 6]
    assert read_tables(edges[:2], schema=summed.schema).data.edge_weight.tolist() == [2, 2]


@pytest.mark.parametrize("rare", [0.5, True])
def test_a_rare_value_in_an_object_column_is_exact(rare):
    values = [*range(5000)]
    values[1234] = rare
    graph = read_columns({"n": pd.Series(values, dtype=object)})
    assert graph.data.x.equal(read_columns({"n": np.array(values, float)}).data.x)


def test_a_rare_fraction_in_a_list_column_is_exact():
    vectors = [[row, 1] for row in range(5000)]
    vectors[1234] = [0.5, 1]
    assert read_columns({"v": vectors}).data.x.tolist() == vectors


@pytest.mark.parametrize("rare", ["A7", 0.5])
def test_a_rare_id_in_an_object_column_is_exact(rare):
    ids = [2**60 + row for row in range(5000)]
    ids[1234] = rare
    nodes = pd.DataFrame({"id": pd.Series(ids, dtype=object)})
    assert read_tables(make_edge_table((rare, ids[0])), nodes).node_ids == list(map(str, ids))


@pytest.mark.parametrize("form", ["matrix", "vector", "directory"])
def test_timestamps_in_a_matrix_keep_their_differences(form, tmp_path):
    y = np.arange(200) % 2
    x = 1.7e9 + 60.0 * y[:, None] + np.random.default_rng(0).normal(size=(200, 2))
    edges, nodes = make_edge_table(("n0", "n1")), make_node_table(y=y)
    if form == "directory":
        prepare(edges, nodes, tmp_path, label="y", features=x)
        graph = open_graph(tmp_path)
    elif form == "vector":
        graph = read_tables(edges, nodes.assign(v=x.tolist()), "y")
    else:
        graph = read_tables(edges, nodes, "y", features=x)
    assert graph.data.x.equal(torch.from_numpy(x))
    assert (fit(graph, **QUICK).predict_labels(graph).numpy() == y).mean() > 0.98


def test_prepare_refuses_a_dtype_that_erases_a_feature(tmp_path):
    x = np.random.default_rng(0).normal(1000, 1.5, (50, 1))
    with pytest.raises(ValueError, match="Feature 0 varies too little"):
        prepare(
            make_edge_table(("n0", "n1")),
            make_node_table(age=range(50))[["id"]],
            tmp_path,
            features=x,
            dtype="bfloat16",
        )
