"""The live graph equals the model on the edited graph."""

import multiprocessing
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pandas as pd
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch_geometric.data import Data

from pyg_sage_ext import SupervisedSAGE, UnsupervisedSAGE, fit, open_graph, read_tables
from pyg_sage_ext.graph import dynamic_csr
from pyg_sage_ext.inference import cache
from tests.helpers import AGGREGATORS, QUICK, draw_graph, make_community_graph, make_edge_table

CHANNELS = 3
TOLERANCE = {"atol": 1e-4, "rtol": 0}


class LiveGraphMachine(RuleBasedStateMachine):
    """Applies each edit to a live graph and to a plain `Data`."""

    def __init__(self, aggregator):
        super().__init__()
        self.aggregator, self.directory = aggregator, tempfile.TemporaryDirectory()

    @initialize(graph=draw_graph(8), num_layers=st.integers(1, 3), has_extras=st.booleans())
    def attach(self, graph, num_layers, has_extras):
        torch.manual_seed(0)
        options = {
            "self_loops": True,
            "root_scale": 0.5,
            "shortcut_channels": (2, 1),
            "shortcut_share": 0.5,
            "edge_dim": 2,
        }
        self.model = SupervisedSAGE(
            CHANNELS,
            4,
            hidden_channels=6,
            num_layers=num_layers,
            aggregator=self.aggregator,
            aggr_channels=4 if self.aggregator in ("pool", "lstm") else None,
            **options if has_extras else {},
        )
        self.has_extras, self.alive = has_extras, list(range(graph[0]))
        self.data = Data(torch.randn(graph[0], CHANNELS), graph[1], **self.make_edge_data(graph[1]))
        self.live = self.model.attach(self.data)

    def make_edge_data(self, edge_index):
        count = edge_index.size(1)
        values = {"edge_weight": torch.rand(count) + 0.5, "edge_attr": torch.randn(count, 2)}
        return values if self.has_extras else {}

    def draw_nodes(self, data, nodes, **options):
        return data.draw(st.lists(st.sampled_from(nodes), max_size=3, **options)) if nodes else []

    def draw_addition(self, data):
        count, start = data.draw(st.integers(0, 2)), len(self.data.x)
        nodes = self.alive + list(range(start, start + count))
        pairs = [
            (source, target)
            for source in self.draw_nodes(data, nodes)
            for target in self.draw_nodes(data, nodes)
        ]
        edge_index = torch.tensor(pairs, dtype=torch.long).view(-1, 2).t()
        return Data(torch.randn(count, CHANNELS), edge_index, **self.make_edge_data(edge_index))

    def keep_edges(self, mask):
        for name in set(self.data.keys()) - {"x"}:
            self.data[name] = (
                self.data[name][:, mask] if name == "edge_index" else self.data[name][mask]
            )

    @rule(data=st.data())
    def add(self, data):
        addition, start = self.draw_addition(data), len(self.data.x)
        embeddings = self.live.add(**addition.to_dict())
        for name, values in addition:
            self.data[name] = torch.cat([self.data[name], values], int(name == "edge_index"))
        self.alive += range(start, len(self.data.x))
        torch.testing.assert_close(embeddings, self.model.embed(self.data)[start:], **TOLERANCE)

    @rule(data=st.data())
    def remove_edges(self, data):
        removed = self.data.edge_index[:, self.draw_nodes(data, range(self.data.num_edges))]
        self.live.remove_edges(removed)
        self.keep_edges(~(self.data.edge_index[:, :, None] == removed[:, None]).all(0).any(1))

    @rule(data=st.data())
    def remove_nodes(self, data):
        nodes = self.draw_nodes(data, self.alive)
        self.live.remove_nodes(nodes)
        self.alive = [node for node in self.alive if node not in nodes]
        self.data.x[nodes] = 0
        self.keep_edges(~torch.isin(self.data.edge_index, torch.tensor(nodes)).any(0))

    @rule(data=st.data())
    def update_features(self, data):
        nodes = self.draw_nodes(data, self.alive, unique=True)
        self.data.x[nodes] = x = torch.randn(len(nodes), CHANNELS)
        self.live.update_features(nodes, x)

    @precondition(lambda self: self.alive)
    @rule(choice=st.integers(0, 7))
    def pass_bad_input(self, choice):
        node, x = self.alive[0], torch.zeros(1, CHANNELS)
        loop, outside = torch.tensor([[node], [node]]), len(self.data.x) + 1
        edge_data = self.make_edge_data(loop)
        calls = [
            lambda: self.live.add(x + torch.nan, loop, **edge_data),
            lambda: self.live.add(x, loop + outside, **edge_data),
            lambda: self.live.add(x, loop, edge_weight=torch.ones(2)),
            lambda: self.live.add(x, loop, ids=[3], **edge_data),
            lambda: self.live.remove_edges(torch.cat([self.data.edge_index, loop + outside], 1)),
            lambda: self.live.remove_nodes([node, outside]),
            lambda: self.live.update_features([node, node], x.repeat(2, 1)),
            lambda: self.live.update_features([node], x[:, :2]),
        ]
        with pytest.raises((ValueError, IndexError)):
            calls[choice]()

    @rule(data=st.data(), choice=st.integers(0, 3))
    def fail_after_the_graph_has_changed(self, data, choice):
        nodes = self.draw_nodes(data, self.alive, unique=True)
        method, call = [
            ("compute_outputs", lambda: self.live.add(**self.draw_addition(data).to_dict())),
            ("invalidate_nodes", lambda: self.live.remove_edges(self.data.edge_index[:, -2:])),
            ("invalidate_nodes", lambda: self.live.remove_nodes(nodes)),
            ("invalidate_nodes", lambda: self.live.update_features(nodes, self.data.x[nodes] + 1)),
        ][choice]
        original = getattr(cache.ActivationCache, method)

        def call_then_fail(*arguments):
            original(*arguments)
            raise MemoryError

        with (
            mock.patch.object(cache.ActivationCache, method, call_then_fail),
            pytest.raises(MemoryError),
        ):
            call()

    @rule()
    def save_and_reopen(self):
        self.live.save(self.directory.name, overwrite=True)
        self.live = self.model.attach(open_graph(self.directory.name))

    @rule(data=st.data())
    def query_some_nodes(self, data):
        nodes = self.draw_nodes(data, self.alive)
        torch.testing.assert_close(
            self.live.predict(nodes), self.model.predict(self.data)[nodes], **TOLERANCE
        )

    def teardown(self):
        # Not an invariant: a full query after each step would leave no stale entry to build on.
        if hasattr(self, "live"):
            torch.testing.assert_close(self.live.embed(), self.model.embed(self.data), **TOLERANCE)
            torch.testing.assert_close(
                self.live.predict(), self.model.predict(self.data), **TOLERANCE
            )
        self.directory.cleanup()


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_any_sequence_of_calls_equals_the_model_on_the_edited_graph(aggregator, monkeypatch):
    monkeypatch.setattr(dynamic_csr, "_MIN_SPARE_ROWS", 1)
    run_state_machine_as_test(
        lambda: LiveGraphMachine(aggregator),
        settings=settings(max_examples=30, stateful_step_count=15),
    )


def link_nodes(first, second):
    return torch.tensor([[first, second], [second, first]])


def make_ring(count):
    edges = torch.stack([torch.arange(count), (torch.arange(count) + 1) % count])
    return Data(torch.randn(count, CHANNELS), torch.cat([edges, edges.flip(0)], 1))


@pytest.mark.parametrize(
    ("edit", "expected_rows"),
    [
        (lambda live: live.add(torch.ones(1, CHANNELS), link_nodes(7, 500)), 2),
        (lambda live: live.remove_edges(link_nodes(7, 8)), 2),
        (lambda live: live.remove_nodes([7]), 3),
        (lambda live: live.update_features([7], torch.ones(1, CHANNELS)), 3),
    ],
)
def test_an_edit_recomputes_only_what_it_reaches(edit, expected_rows):
    model = UnsupervisedSAGE(CHANNELS, hidden_channels=4)
    live, conv = model.attach(make_ring(500)), model.encoder.convs[0]
    with mock.patch.object(conv, "aggregate_fused", wraps=conv.aggregate_fused) as aggregate:
        edit(live)
        live.embed()
    assert sum(call.args[2].num_dst for call in aggregate.call_args_list) == expected_rows


def test_changed_weights_are_followed_and_changed_inputs_are_not():
    model, data = (
        UnsupervisedSAGE(8, aggregator="pool", hidden_channels=4),
        make_community_graph(50),
    )
    attached = data.clone()
    live = model.attach(attached)
    model.encoder.convs[0].lin.weight.data.neg_()
    attached.x.zero_()
    torch.testing.assert_close(live.embed(), model.embed(data))


def test_removed_nodes_and_missing_edges_are_named():
    live = UnsupervisedSAGE(CHANNELS).attach(make_ring(9))
    live.remove_nodes([4])
    with pytest.raises(ValueError, match="node 4, which has been removed"):
        live.embed([4])
    with pytest.raises(ValueError, match="node 4, which has been removed"):
        live.add(torch.ones(1, CHANNELS), link_nodes(4, 9))
    with pytest.raises(ValueError, match="no edge from node 0 to node 5"):
        live.remove_edges(link_nodes(0, 5))
    with pytest.raises(TypeError, match="supervised"):
        live.predict()


@pytest.mark.parametrize("columns", [None, []])
def test_a_graph_from_tables_is_edited_saved_and_resumed_by_id(columns, tables, tmp_path):
    edges, nodes = (pd.read_csv(path) for path in tables)
    graph = read_tables(edges, nodes, "team", columns=columns)
    model = fit(graph, aggregator="lstm", **QUICK)
    live = model.attach(graph)
    for ids in [3], ["n3"], "x", [""]:
        with pytest.raises(ValueError, match="`ids`"):
            live.add(graph.data.x[:1], link_nodes(0, 120), ids=ids)
    live.remove_nodes(["n3", "n4"])
    live.save(tmp_path / "graph")

    reopened = open_graph(tmp_path / "graph")
    assert reopened.data.y.tolist() == graph.data.y.index_fill(0, torch.tensor([3, 4]), -1).tolist()
    live, new_edge = model.attach(reopened), make_edge_table(("n3", "n9"))
    live.add_tables(new_edge, nodes[3:4])
    edges = pd.concat([edges[~edges.isin(["n3", "n4"]).any(axis=1)], new_edge])
    edited = read_tables(edges, nodes.drop(index=4), schema=model.schema)
    assert live.get_node_indices(["n3", "n5"]).tolist() == [120, 5]
    torch.testing.assert_close(live.predict(edited.node_ids), model.predict(edited))


def test_threads_add_nodes_under_the_lock():
    model, data, x = (
        UnsupervisedSAGE(CHANNELS, hidden_channels=4),
        make_ring(60),
        torch.randn(60, CHANNELS),
    )
    live = model.attach(data)

    def add_node(neighbor):
        with live.lock:
            row = live.num_nodes
            live.add(x[neighbor, None], link_nodes(neighbor, row))
        return row

    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(add_node, range(60)))
    edge_index = torch.cat(
        [data.edge_index, *(link_nodes(node, 60 + node) for node in range(60))], 1
    )
    torch.testing.assert_close(
        live.embed(rows), model.embed(Data(torch.cat([data.x, x]), edge_index))[60:]
    )


def test_a_row_that_another_thread_has_taken_is_refused():
    live, x = UnsupervisedSAGE(CHANNELS).attach(make_ring(9)), torch.ones(1, CHANNELS)
    row = live.num_nodes
    (thread := threading.Thread(target=live.add, args=(x, link_nodes(0, row)))).start()
    thread.join()
    with pytest.raises(ValueError, match=r"with live\.lock"):
        live.add(x, link_nodes(5, row))
    assert live.num_nodes == 10


def test_a_forked_process_has_an_independent_copy(file_buffers):
    model, data, x = UnsupervisedSAGE(CHANNELS), make_ring(9), torch.ones(1, CHANNELS)
    live, embeddings = model.attach(data), model.embed(data, torch.arange(9).repeat(1000))
    expected = embeddings.clone()

    def run_child_edits():
        live.update_features([3], x)
        live.embed()
        embeddings.zero_()

    (child := multiprocessing.get_context("fork").Process(target=run_child_edits)).start()
    child.join(60)
    assert child.exitcode == 0
    assert torch.equal(embeddings, expected)
    torch.testing.assert_close(live.embed(), expected[:9])


def test_edges_as_a_function_of_the_new_rows_need_no_lock():
    model, x = UnsupervisedSAGE(CHANNELS, hidden_channels=4), torch.ones(1, CHANNELS)
    live = model.attach(make_ring(9))
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(live.add, x, lambda rows: link_nodes(0, int(rows))) for _ in range(20)]
    assert all(call.exception() is None for call in calls)
    embeddings = live.embed(torch.arange(9, 29))
    torch.testing.assert_close(embeddings, embeddings[:1].expand(20, -1))
