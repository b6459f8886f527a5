from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data

from pyg_sage_ext import NodeDataModule, SupervisedSAGE, UnsupervisedSAGE, fit
from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.inference import layerwise
from pyg_sage_ext.inference.runner import ChunkRunner
from tests.helpers import AGGREGATORS, QUICK, draw_graph, make_community_graph, make_typed_graph


def make_model(aggregator, channels=3, num_layers=2, extras=False, **options):
    if extras:
        options |= {
            "self_loops": True,
            "root_scale": 0.5,
            "shortcut_channels": (2, 1),
            "edge_dim": 2,
        }
    width = 4 if aggregator in ("pool", "lstm") else None
    return UnsupervisedSAGE(
        channels,
        hidden_channels=6,
        num_layers=num_layers,
        aggregator=aggregator,
        aggr_channels=width,
        dropout=0.5,
        **options,
    )


def make_data(count, edge_index, extras, channels=3):
    data = Data(torch.randn(count, channels), edge_index)
    if extras:
        # Equal for repeated edges, whose order the LSTM's hash cannot settle.
        data.edge_weight, data.edge_attr = edge_index.sum(0) + 1.0, edge_index.t().sin()
    return data


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@given(draw_graph(12), st.integers(1, 3), st.booleans(), st.sampled_from([3, 90]), st.data())
def test_embed_equals_the_whole_graph_pass(
    aggregator, backend, monkeypatch, graph, num_layers, extras, channels, draws
):
    if backend != "cpu":
        monkeypatch.setattr(layerwise, "CHUNK_TARGETS", 2)
        monkeypatch.setattr(layerwise, "CHUNK_EDGES", 5)
        monkeypatch.setattr(get_backend(graph[1]).TUNING, "max_buffer_bytes", 0)
    model = make_model(aggregator, channels, num_layers, extras)
    data = make_data(*graph, extras, channels)
    nodes = draws.draw(st.lists(st.integers(0, graph[0] - 1), max_size=4)) if graph[0] else []
    all_rows, selected_rows = model.embed(data), model.embed(data, nodes)
    assert model.training
    assert not all_rows.requires_grad
    expected = model.encoder.eval()(data.x, data.edge_index, data.edge_weight, data.edge_attr)
    torch.testing.assert_close(all_rows, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(selected_rows, expected[nodes], atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("scaling", ["auto", None])
def test_stored_precision_does_not_change_the_arithmetic(dtype, scaling):
    model, data = make_model("mean", 8, scaling=scaling), make_community_graph()
    stored = data.x.to(dtype)
    expected = model.embed(Data(stored.float(), data.edge_index))
    torch.testing.assert_close(model.embed(Data(stored, data.edge_index)), expected)


def test_several_threads_call_one_model_that_is_in_training_mode():
    model, data = make_model("lstm", 8), make_community_graph()
    expected = model.embed(data)
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda start: model.embed(data, range(start, start + 10)), range(0, 200, 10))
        )
    torch.testing.assert_close(torch.cat(results), expected)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_a_node_with_a_million_neighbours(aggregator):
    count = 1_000_001
    edge_index = torch.stack([torch.arange(1, count), torch.zeros(count - 1, dtype=torch.long)])
    x = torch.tensor([1.0, -2, 0.5]).repeat(count, 1)
    data = Data(
        x, edge_index, y=torch.ones(count, dtype=torch.long), train_mask=torch.arange(count) < 1
    )
    width = 4 if aggregator in ("pool", "lstm") else None
    model = SupervisedSAGE(
        3, 2, hidden_channels=4, num_layers=1, aggregator=aggregator, aggr_channels=width
    )
    # Equal neighbours: a few hundred of them give the same as a million.
    torch.testing.assert_close(
        model.embed(data, [0]), model.embed(Data(x, edge_index[:, :500]), [0])
    )
    model(next(iter(NodeDataModule(data, [-1]).train_dataloader())))[0, 0].backward()
    assert all(p.grad.isfinite().all() for p in model.encoder.parameters())


@pytest.mark.parametrize(
    ("change", "nodes", "expected_message"),
    [
        (
            {"x": torch.zeros(4, 3).index_fill(0, torch.tensor(2), torch.inf)},
            None,
            "node 2 is not finite",
        ),
        ({"x": torch.zeros(4, 3, dtype=torch.long)}, None, "dtype"),
        ({"x": torch.zeros(4, 5)}, None, "3 features"),
        ({"edge_weight": torch.tensor([torch.nan])}, None, "edge_weight"),
        ({"edge_index": torch.tensor([[4], [0]])}, None, "out of range"),
        ({}, [-1], "negative"),
        ({}, torch.ones(3, dtype=torch.bool), "mask"),
        ({}, ["a"], "text ids"),
    ],
)
def test_invalid_input_raises_a_specific_error(change, nodes, expected_message):
    data = Data(**{"x": torch.zeros(4, 3), "edge_index": torch.tensor([[1], [0]]), **change})
    with pytest.raises((ValueError, IndexError), match=expected_message):
        make_model("mean").embed(data, nodes)


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("task", ["supervised", "unsupervised", "typed"])
def test_a_graph_beyond_the_device_is_transferred_in_chunks(aggregator, task, monkeypatch):
    data = make_typed_graph() if task == "typed" else make_community_graph()
    model = fit(data, task != "unsupervised", aggregator, **QUICK)
    infer = model.embed if task == "unsupervised" else model.predict
    expected, row_counts = infer(data), []

    def record_transfer(tensor, device, index):
        row_counts.append(len(index))
        return tensor[index]

    monkeypatch.setattr(ChunkRunner, "is_offloading", True)
    monkeypatch.setattr("pyg_sage_ext.inference.layerwise.transfer_tensor", record_transfer)
    monkeypatch.setattr("pyg_sage_ext.inference.layerwise.CHUNK_EDGES", 8 * 60)
    torch.testing.assert_close(infer(data), expected)
    torch.testing.assert_close(infer(data, [9, 3, 9]), expected[[9, 3, 9]])
    assert 0 < max(row_counts) <= 120
