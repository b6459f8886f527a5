"""The layers inside PyG's containers, explainers and hooks, and `convert`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import prune
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import GraphSAGE as StockSAGE
from torch_geometric.nn import HeteroConv, SAGEConv, Sequential, to_hetero
from torch_geometric.nn.models.basic_gnn import BasicGNN
from torch_geometric.utils import k_hop_subgraph

from pyg_sage_ext import GraphSAGE, MeanSAGEConv, NeighborLoader, convert, fit
from tests.helpers import (
    LAYERS,
    QUICK,
    assert_same_function,
    compute_reference,
    make_community_graph,
    make_random_edges,
)

BUYS, SOLD, EMPTY = ("user", "buys", "item"), ("item", "sold", "user"), ("user", "knows", "user")
METADATA = ["user", "item"], [BUYS, SOLD, EMPTY]


def make_hetero_graph(item_width):
    x = {"user": torch.randn(6, 4), "item": torch.randn(9, item_width)}
    return x, {
        BUYS: make_random_edges(6, 9, 20),
        SOLD: make_random_edges(9, 6, 20),
        EMPTY: make_random_edges(6, 6, 0),
    }


class OneLayer(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


@pytest.mark.parametrize("name", LAYERS)
def test_sequential(name):
    conv, x, edge_index = LAYERS[name](4, 3), torch.randn(6, 4), make_random_edges(6, 6, 20)
    model = Sequential("x, edge_index", [(conv, "x, edge_index -> x"), torch.nn.ReLU()])
    torch.testing.assert_close(
        model(x, edge_index), compute_reference(conv, x, x, edge_index).relu()
    )


def make_model(build, channels=8):
    class Network(BasicGNN):
        supports_edge_weight, supports_edge_attr = True, False

        def init_conv(self, in_channels, out_channels):
            return build(in_channels, out_channels)

    return Network(channels, 5, 2)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("container", ["HeteroConv", "to_hetero"])
def test_heterogeneous_containers(name, container):
    x, edges = make_hetero_graph(4 if name == "gcn" else 7)
    if container == "HeteroConv":
        model = HeteroConv({kind: LAYERS[name]((-1, -1), 3) for kind in edges})
    else:
        model = to_hetero(OneLayer(LAYERS[name]((-1, -1), 3)), METADATA)
    out = model(x, edges)
    convs = dict(zip(edges, (m for m in model.modules() if hasattr(m, "lin_l")), strict=True))
    parts = {
        kind: compute_reference(conv, x[kind[0]], x[kind[2]], edges[kind])
        for kind, conv in convs.items()
    }
    torch.testing.assert_close(out, {"item": parts[BUYS], "user": parts[SOLD] + parts[EMPTY]})


@pytest.mark.parametrize(
    "options",
    [{}, {"root_scale": 0.3}, {"self_loops": True}, {"input_dropout": 0.5, "dropout": 0.5}],
    ids=str,
)
def test_the_encoder_in_to_hetero(options):
    x, edges = make_hetero_graph(7)
    edges[EMPTY] = make_random_edges(6, 6, 9)
    model = to_hetero(GraphSAGE(-1, 5, **options), METADATA).eval()
    out, h = model(x, edges), x
    if options.get("self_loops"):  # Only between nodes of one type.
        edges[EMPTY] = torch.cat([edges[EMPTY], torch.arange(6).repeat(2, 1)], 1)
    for index, convs in enumerate(model.convs):
        root = {name: values * options.get("root_scale", 1) for name, values in h.items()}
        parts = {
            key: compute_reference(convs["__".join(key)], h[key[0]], root[key[2]], edges[key])
            for key in edges
        }
        h = {"item": parts[BUYS], "user": parts[SOLD] + parts[EMPTY]}
        h = {name: F.normalize(values if index else values.relu()) for name, values in h.items()}
    torch.testing.assert_close(out, h)
    if "dropout" in options:
        assert not torch.allclose(model.train()(x, edges)["item"], out["item"])


def test_to_hetero_with_every_option_of_the_encoder():
    options = {"scaling": "auto", "batch_norm": True, "shortcut_channels": (2, 1)}
    out = to_hetero(GraphSAGE(4, 8, **options), METADATA)(*make_hetero_graph(4))
    torch.testing.assert_close(out["item"].norm(dim=1), torch.ones(9))


@pytest.mark.parametrize("name", LAYERS)
def test_basic_gnn_with_trim_to_layer(name):
    model, data = make_model(LAYERS[name]), make_community_graph()
    data.edge_weight = torch.rand(data.num_edges)
    batch = next(iter(NeighborLoader(data, [3, 3], batch_size=7)))
    counts = {
        "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
        "num_sampled_edges_per_hop": batch.num_sampled_edges,
    }
    inputs = batch.x, batch.edge_index, batch.edge_weight
    torch.testing.assert_close(model(*inputs, **counts)[:7], model(*inputs)[:7])


@pytest.mark.parametrize("name", LAYERS)
def test_masks_scale_messages_in_the_callers_order(name):
    class Subclass(type(LAYERS[name](4, 3))): ...

    conv = LAYERS[name](4, 3)
    x = torch.randn(6, 4)
    edge_index = make_random_edges(6, 6, 20)
    mask = torch.rand(20)
    conv.__class__ = Subclass
    hooked = copy.deepcopy(conv)
    hooked.register_message_forward_hook(lambda module, inputs, messages: messages * mask[:, None])
    set_masks(conv, mask, edge_index, apply_sigmoid=False)
    masked = conv(x, edge_index)
    torch.testing.assert_close(masked, hooked(x, edge_index))
    clear_masks(conv)
    assert not torch.allclose(conv(x, edge_index), masked)


def compute_explanation(model, x, edge_index):
    torch.manual_seed(0)
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(model, GNNExplainer(epochs=5), "model", config, "attributes", "object")
    return explainer(x, edge_index, index=0).edge_mask


def test_gnn_explainer_finds_what_it_finds_with_sageconv():
    data, stock = make_community_graph(40), StockSAGE(8, 5, 2)
    expected = compute_explanation(copy.deepcopy(stock), data.x, data.edge_index)
    torch.testing.assert_close(
        compute_explanation(convert(stock), data.x, data.edge_index), expected
    )


def test_gnn_explainer_on_an_encoder_with_self_loops_and_shortcuts():
    edge_index = torch.tensor([[0, 1, 2, 4], [0, 0, 1, 3]])
    encoder = GraphSAGE(4, 16, self_loops=True, shortcut_channels=(4, 2))
    assert (compute_explanation(encoder, torch.randn(5, 4), edge_index) > 0).tolist() == [
        True,
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("supervised", [True, False])
def test_a_fitted_model_is_called_and_explained_as_any_pyg_model(supervised):
    data = make_community_graph(60, degree=3)
    model = fit(data, supervised, **QUICK | {"shortcut_share": 0.5} if supervised else QUICK)
    out = model(data.x, data.edge_index)
    torch.testing.assert_close(
        out.softmax(1) if supervised else out,
        model.predict(data) if supervised else model.embed(data),
    )
    first_hop = k_hop_subgraph(0, 1, data.edge_index)[0]
    expected = torch.isin(data.edge_index[1], first_hop)
    assert torch.equal(compute_explanation(model, data.x, data.edge_index) > 0, expected)


def test_submodules_hooks_still_run():
    conv, x, edge_index = MeanSAGEConv(4, 3), torch.randn(6, 4), make_random_edges(6, 6, 20)
    prune.l1_unstructured(conv.lin_l, "weight", 0.5)
    conv.lin_l.weight_orig.data.mul_(2)
    torch.testing.assert_close(conv(x, edge_index), compute_reference(conv, x, x, edge_index))


@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize("project", [False, True])
@pytest.mark.parametrize("hetero", [False, True])
def test_convert_keeps_outputs_parameters_and_checkpoints(aggr, project, hetero):
    model, inputs = (
        StockSAGE(4, 5, 2, aggr=aggr, project=project, normalize=True),
        make_hetero_graph(4),
    )
    model, inputs = (
        (to_hetero(model, METADATA), inputs)
        if hetero
        else (model, (inputs[0]["item"], inputs[1][SOLD]))
    )

    def output():
        return model(*inputs)["item"] if hetero else model(*inputs)

    expected, parameters, state = output(), list(model.named_parameters()), torch.get_rng_state()
    assert convert(model) is model
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(isinstance(module, SAGEConv) for module in model.modules())
    assert [(name, id(p)) for name, p in model.named_parameters()] == [
        (name, id(p)) for name, p in parameters
    ]
    assert_same_function(output(), expected, list(model.parameters()), atol=1e-5, rtol=1e-4)


def test_convert_takes_lazy_shared_and_hooked_layers_and_leaves_the_rest():
    shared, calls = SAGEConv(-1, 3, bias=False), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = convert(
        torch.nn.ModuleList([shared, shared, SAGEConv(3, 3, "lstm"), SAGEConv(3, 3, "sum")])
    )
    assert model[0] is model[1]
    assert [type(conv) for conv in model[1:]] == [
        MeanSAGEConv,
        SAGEConv,
        SAGEConv,
    ]
    x, edge_index = torch.randn(6, 4), make_random_edges(6, 6, 20)
    torch.testing.assert_close(model[0](x, edge_index), shared(x, edge_index))
    assert len(calls) == 2
