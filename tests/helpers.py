"""Graphs and per-node reference formulas that several test files share."""

import math
from pathlib import Path

import lightning
import pandas as pd
import torch
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import to_undirected

from pyg_sage_ext import GCNSAGEConv, LSTMSAGEConv, MeanSAGEConv, PoolSAGEConv, read_tables
from pyg_sage_ext.graph.splits import build_split_masks

V1_DIRECTORY = Path(__file__).parent / "data" / "v1"

# Options for a `fit` that takes a fraction of a second.
QUICK = {"hidden_channels": 16, "max_epochs": 2}

SHORT = {"hidden_channels": 16, "id_channels": 16, "max_epochs": 1, "steps_per_epoch": 5}
RATES = ("user", "rates", "item")
CAST, MADE = ("movie", "has", "actor"), ("studio", "made", "movie")
AGGREGATORS = ["mean", "pool", "lstm", "gcn"]

# This tuning sends tiny graphs down the code paths of large inputs.
_LARGE_INPUT_TUNING = {
    "tile_rows": 3,
    "min_parallel_work": 1,
    "max_thread_count": 3,
    "min_pooled_bytes": 1,
    "min_tiled_linear_work": 0,
    "min_fused_normalize_size": 0,
    "min_fused_layer_norm_size": 0,
    "min_shared_grad_size": 0,
    "max_lstm_saved_size": 0,
    "lstm_group_size": 200,
    "min_gemm_rows": math.inf,
    "max_gemm_weight_size": math.inf,
}
BACKEND_CONFIGS = {
    "cpu": ("cpu", {}),
    "cpu-tiled": ("cpu", _LARGE_INPUT_TUNING),
    "cpu-gemm": ("cpu", _LARGE_INPUT_TUNING | {"tile_rows": 19, "min_gemm_rows": 1}),
    "reference": ("reference", {}),
}

LAYERS = {
    "mean": MeanSAGEConv,
    "gcn": GCNSAGEConv,
    "pool": PoolSAGEConv,
    "mean-pool": lambda *a, **k: PoolSAGEConv(*a, reduce="mean", aggr_channels=5, **k),
    "raw-max": lambda *a, **k: PoolSAGEConv(*a, project=False, **k),
    "lstm": lambda *a, **k: LSTMSAGEConv(*a, **{"permute": False, "aggr_channels": 2, **k}),
}


@st.composite
def draw_graph(draw, max_nodes=9):
    """(Nodes, unsorted edges): may be empty, with isolated nodes, a hub, loops and repeats."""
    count = draw(st.integers(0, max_nodes))
    if count == 0:
        return 0, torch.empty(2, 0, dtype=torch.long)
    node = st.integers(0, count - 1)
    edges = draw(st.lists(st.tuples(node, node), max_size=2 * max_nodes))
    hub = draw(node)
    edges += [(source, hub) for source in draw(st.lists(node, max_size=12))]
    edges = draw(st.permutations(edges))
    return count, torch.tensor(edges, dtype=torch.long).view(-1, 2).t()


def make_random_edges(sources, targets, count):
    return torch.stack([torch.randint(sources, (count,)), torch.randint(targets, (count,))])


def compute_reference(conv, x_src, x_dst, edge_index, weight=None, attr=None):
    """The paper's formula, one node at a time."""
    rows = [x_src.new_zeros(0, conv.out_channels)]
    for node in range(len(x_dst)):
        edges = (edge_index[1] == node).nonzero()[:, 0]
        h = x_src[edge_index[0, edges]]
        if isinstance(conv, PoolSAGEConv) and conv.project:
            h = (h @ conv.lin.weight.t() + conv.lin.bias).relu()
        if attr is not None:
            h = h + attr[edges] @ conv.lin_edge.weight.t()
        w = h.new_ones(len(edges)) if weight is None else weight[edges]
        h = h * w[:, None]

        if isinstance(conv, GCNSAGEConv):
            summary = (h.sum(0) + x_dst[node]) / (w.sum() + 1)
        elif len(edges) == 0:
            summary = h.new_zeros(conv.lin_l.weight.size(1))
        elif isinstance(conv, LSTMSAGEConv):
            lstm = torch.nn.LSTM(h.size(1), conv.lin_l.weight.size(1), dtype=h.dtype)
            weights = dict(conv.lstm.named_parameters())
            summary = torch.func.functional_call(lstm, weights, h)[0][-1]
        else:
            summary = h.amax(0) if conv.aggr == "max" else h.sum(0) / w.sum()

        out = conv.lin_l(summary) + (conv.lin_r(x_dst[node]) if conv.root_weight else 0)
        rows.append((out / out.norm() if conv.normalize else out)[None])
    return torch.cat(rows)


def assert_same_function(actual, expected, inputs, **tolerance):
    """Equal outputs, and equal gradients of all `inputs` along a random direction."""
    torch.testing.assert_close(actual, expected, **tolerance)
    direction = torch.randn_like(actual)

    def compute_gradients(out):
        if not out.requires_grad:
            return [torch.zeros_like(value) for value in inputs]
        return torch.autograd.grad(out, inputs, direction, True, materialize_grads=True)

    torch.testing.assert_close(
        list(compute_gradients(actual)), list(compute_gradients(expected)), **tolerance
    )


def make_community_graph(count=200, classes=3, channels=8, degree=6, seed=0, noise=1.5):
    """An undirected graph whose edges and features both tell of the class, split 60/20/20."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(count) % classes
    x = torch.randn(classes, channels, generator=generator)[y]
    x += noise * torch.randn(count, channels, generator=generator)
    source, other = torch.randint(count, (2, count * degree // 2), generator=generator)
    same = (other - other % classes + y[source]).clamp(max=count - 1)
    target = torch.where(torch.rand(len(source), generator=generator) < 0.9, same, other)
    edge_index = to_undirected(torch.stack([source, target]), num_nodes=count)
    quantile = torch.randperm(count, generator=generator) / count
    masks = {
        "train": quantile < 0.6,
        "val": (quantile >= 0.6) & (quantile < 0.8),
        "test": quantile >= 0.8,
    }
    return Data(x=x, edge_index=edge_index, y=y, **{f"{k}_mask": v for k, v in masks.items()})


def write_tables(directory, count=120):
    """`edges.csv` and `nodes.csv` of `make_community_graph`, with a column of each kind."""
    data, names = make_community_graph(count, channels=2, noise=0.5), ["red", "green", "blue"]
    nodes = pd.DataFrame(
        {
            "id": [f"n{row}" for row in range(count)],
            "age": (data.x[:, 0].double() * 10 + 40).round(decimals=2),
            "city": [["Köln", "Oslo", "San Juan"][row % 7 % 3] for row in range(count)],
            "about": [f"likes {names[y]} things, and {row % 5}" for row, y in enumerate(data.y)],
            "team": [names[y] for y in data.y],
        }
    )
    source, target = data.edge_index[:, data.edge_index[0] < data.edge_index[1]].numpy()
    edges = pd.DataFrame(
        {"source": nodes["id"].values[source], "target": nodes["id"].values[target]}
    )
    edges.to_csv(directory / "edges.csv", index=False)
    nodes.to_csv(directory / "nodes.csv", index=False)
    return directory / "edges.csv", directory / "nodes.csv"


def assert_same_graph(first, second):
    assert list(first.node_ids) == list(second.node_ids)
    assert first.class_names == second.class_names
    torch.testing.assert_close(first.data.to_dict(), second.data.to_dict())


def make_edge_table(*pairs, **columns):
    return pd.DataFrame(list(pairs), columns=["source", "target"], dtype=object).assign(**columns)


def make_node_table(**columns):
    count = len(next(iter(columns.values())))
    return pd.DataFrame({"id": [f"n{row}" for row in range(count)], **columns})


def read_columns(columns, **options):
    """Read a node table with these columns, and one edge."""
    return read_tables(make_edge_table(("n0", "n1")), make_node_table(**columns), **options)


def make_trainer(max_epochs=3, **options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(max_epochs=max_epochs, **defaults | options)


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def make_ratings(with_time=True, user_count=120):
    """Each user rates 12 of the 20 items of their group, but never the last."""
    generator, data = torch.Generator().manual_seed(0), HeteroData()
    users = torch.arange(user_count)
    items = (
        3 * torch.rand(user_count, 19, generator=generator).argsort()[:, :12] + users[:, None] % 3
    )
    data["user"].num_nodes, data["item"].x = user_count, torch.eye(3).repeat(20, 1)
    data[RATES].edge_index = torch.stack([users.repeat_interleave(12), items.flatten()])
    data[RATES].time = torch.randperm(12 * user_count, generator=generator) if with_time else None
    return data


def make_typed_graph(count=240):
    """Movies whose class shows in their actors' ids, and slightly in their features."""
    generator = torch.Generator().manual_seed(0)
    data, movies = HeteroData(), torch.arange(count)
    y = data["movie"].y = movies % 3
    data["movie"].x = torch.eye(3)[y] + 2 * torch.randn(count, 3, generator=generator)
    data["movie"].update(build_split_masks((movies >= 150).long() + (movies >= 195)))
    data["actor"].num_nodes, data["studio"].x = 30, torch.randn(5, 2, generator=generator)
    actors = 3 * torch.randint(10, (3 * count,), generator=generator) + y.repeat(3)
    data[CAST].edge_index = torch.stack([movies.repeat(3), actors])
    data[MADE].edge_index = torch.stack([movies % 5, movies])
    return data
