"""Each layer against the paper's formula, and against `SAGEConv`."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.nn import SAGEConv

from pyg_sage_ext import GCNSAGEConv, LSTMSAGEConv, MeanSAGEConv, PoolSAGEConv
from tests.helpers import (
    LAYERS,
    assert_same_function,
    compute_reference,
    draw_graph,
    make_community_graph,
    make_random_edges,
)

STOCK = [(MeanSAGEConv, {}), (PoolSAGEConv, {"aggr": "max", "project": True})]


@pytest.mark.parametrize("name", LAYERS)
@given(graph=draw_graph(), flags=st.tuples(*[st.booleans()] * 5), width=st.sampled_from([2, 40]))
def test_outputs_and_gradients_follow_the_formula(name, backend, graph, flags, width):
    (count, edge_index), (message_path, weighted, attributed, normalize, constant) = graph, flags
    conv = LAYERS[name](width, 3, edge_dim=2 if attributed else None, normalize=normalize).double()
    conv.fuse = not message_path
    x = torch.randn(count, width, dtype=torch.double, requires_grad=not constant)
    edges = edge_index.size(1)
    weight = (torch.rand(edges, dtype=torch.double) + 0.1).requires_grad_() if weighted else None
    attr = torch.randn(edges, 2, dtype=torch.double, requires_grad=True) if attributed else None
    inputs = [t for t in (x, weight, attr, *conv.parameters()) if t is not None and t.requires_grad]

    actual = conv(x, edge_index, edge_weight=weight, edge_attr=attr)
    assert_same_function(actual, compute_reference(conv, x, x, edge_index, weight, attr), inputs)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("constant", [False, True])
def test_float32_with_many_more_sources_than_targets(name, backend, constant):
    conv = LAYERS[name](6, 4)
    x, x_dst = torch.randn(200, 6, requires_grad=not constant), torch.randn(40, 6)
    edge_index = make_random_edges(200, 39, 300)
    inputs = [*conv.parameters()] + [x] * (not constant)
    expected = compute_reference(conv, x, x_dst, edge_index)
    assert_same_function(conv((x, x_dst), edge_index), expected, inputs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("fuse", [True, False])
def test_gradcheck(name, fuse):
    conv = LAYERS[name](3, 2, edge_dim=1).double()
    conv.fuse = fuse
    edge_index, names = make_random_edges(5, 4, 9), [name for name, _ in conv.named_parameters()]

    def call(x, weight, attr, *parameters):
        state = dict(zip(names, parameters, strict=True))
        options = {"edge_weight": weight, "edge_attr": attr}
        return torch.func.functional_call(conv, state, (x, edge_index), options)

    inputs = [torch.randn(5, 3), torch.rand(9) + 0.5, torch.randn(9, 1), *conv.parameters()]
    inputs = [value.detach().double().requires_grad_() for value in inputs]
    assert torch.autograd.gradcheck(call, inputs)
    if fuse and name == "lstm":
        with pytest.raises(RuntimeError, match=r"conv\.fuse = False"):
            torch.autograd.gradgradcheck(call, inputs)
    else:
        assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize(("layer", "options"), STOCK)
def test_training_curve_equals_sageconvs(layer, options):
    data = make_community_graph()
    stock = torch.nn.ModuleList([SAGEConv(8, 16, **options), SAGEConv(16, 3, **options)]).double()
    ours = torch.nn.ModuleList([layer(8, 16), layer(16, 3)]).double()
    ours.load_state_dict(stock.state_dict())

    def compute_losses(convs):
        optimizer, losses = torch.optim.Adam(convs.parameters(), 0.01), []
        for _ in range(60):
            out = convs[1](convs[0](data.x.double(), data.edge_index).tanh(), data.edge_index)
            loss = torch.nn.functional.cross_entropy(out, data.y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    losses = compute_losses(ours)
    assert losses == pytest.approx(compute_losses(stock), rel=1e-6)
    assert losses[-1] < losses[0] / 5


def test_lstm_equals_sageconvs_where_degrees_are_equal():
    stock, ours = SAGEConv(4, 3, aggr="lstm"), LSTMSAGEConv(4, 3, permute=False)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(6, 4, requires_grad=True)
    edge_index = torch.stack([torch.randint(6, (18,)), torch.arange(18) // 3])
    assert_same_function(ours(x, edge_index), stock(x, edge_index), [x])


@pytest.mark.parametrize("fuse", [True, False])
def test_lstm_orders_are_uniform_fresh_and_independent(fuse):
    conv = LSTMSAGEConv(2, 4, root_weight=False).double()
    conv.fuse = fuse
    fixed, x = copy.deepcopy(conv), torch.randn(3, 2, dtype=torch.double)
    fixed.permute = False

    def make_star(sources):
        return torch.stack([sources, torch.arange(len(sources)) // 3])

    outcomes = fixed(
        (x, None), make_star(torch.tensor([*itertools.permutations(range(3))]).flatten()), (3, 6)
    )
    calls = [conv((x, None), make_star(torch.arange(3).repeat(3000)), (3, 3000)) for _ in range(2)]
    first, second = (torch.cdist(out, outcomes).argmin(1) for out in calls)
    assert chisquare(torch.bincount(6 * first + second, minlength=36)).pvalue > 1e-3


def test_lstm_order_in_eval_depends_on_the_two_ids_alone():
    conv, x, edge_index = LSTMSAGEConv(4, 3).eval(), torch.randn(9, 4), make_random_edges(9, 9, 50)
    expected = conv(x, edge_index)
    torch.testing.assert_close(conv(x, edge_index[:, torch.randperm(50)]), expected)
    n_id = torch.randperm(9)
    torch.testing.assert_close(conv(x[n_id], n_id.argsort()[edge_index], n_id=n_id), expected[n_id])
    torch.testing.assert_close(conv(x, edge_index[:, edge_index[1] == 2])[2], expected[2])
    assert not torch.allclose(conv(x, edge_index, n_id=n_id), expected)


@pytest.mark.parametrize("fuse", [True, False])
def test_edge_data_follows_its_edge_through_the_shuffle(fuse):
    conv = LSTMSAGEConv(3, 3, edge_dim=2)
    plain = LSTMSAGEConv(3, 3)
    plain.load_state_dict(conv.state_dict(), strict=False)
    conv.fuse = fuse
    x = torch.randn(12, 3)
    x_dst = torch.randn(2, 3)
    weight = torch.rand(12)
    attr = torch.randn(12, 2)
    edge_index = torch.stack([torch.arange(12), torch.arange(12) % 2])
    torch.manual_seed(1)
    actual = conv((x, x_dst), edge_index, edge_weight=weight, edge_attr=attr)
    torch.manual_seed(1)
    torch.testing.assert_close(
        actual, plain(((x + conv.lin_edge(attr)) * weight[:, None], x_dst), edge_index)
    )


@pytest.mark.parametrize("fuse", [True, False])
def test_lstm_reads_only_the_last_neighbours(fuse):
    conv, x = LSTMSAGEConv(3, 3, permute=False, max_neighbors=2), torch.randn(5, 3)
    conv.fuse = fuse
    edge_index = torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0]])
    torch.testing.assert_close(
        conv(x, edge_index), compute_reference(conv, x, x, edge_index[:, 2:])
    )


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(("weights", "mean"), [([3, 1], 1), ([0, 0], 0)])
def test_weighted_mean_by_hand(fuse, weights, mean):
    conv = MeanSAGEConv(1, 1, root_weight=False, bias=False)
    conv.fuse = fuse
    torch.nn.init.ones_(conv.lin_l.weight)
    weight = torch.tensor(weights, dtype=torch.float, requires_grad=True)
    out = conv(
        torch.tensor([[0.0], [4.0], [9.0]]), torch.tensor([[0, 1], [2, 2]]), edge_weight=weight
    )
    assert out[2].item() == mean
    assert torch.autograd.grad(out.sum(), weight)[0].isfinite().all()


@pytest.mark.parametrize("layer", [MeanSAGEConv, PoolSAGEConv, GCNSAGEConv])
def test_no_tensor_of_edges_by_features(layer):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    conv, sizes = layer(16, 16), {}
    for conv.fuse in (True, False):
        with Largest() as largest:
            conv(
                torch.randn(50, 16, requires_grad=True), make_random_edges(50, 50, 5000)
            ).sum().backward()
        sizes[conv.fuse] = largest.size
    assert sizes[True] <= 2 * 5000 < 16 * 5000 <= sizes[False]


@pytest.mark.parametrize("name", LAYERS)
def test_two_forward_passes_and_two_backward_passes(name, backend):
    conv, (a, b), edge_index = (
        LAYERS[name](4, 3),
        torch.randn(2, 30, 4),
        make_random_edges(30, 30, 90),
    )
    actual = conv(a, edge_index) * conv(b, edge_index)
    expected = compute_reference(conv, a, a, edge_index) * compute_reference(conv, b, b, edge_index)
    for _ in range(2):
        assert_same_function(actual, expected, [*conv.parameters()], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_inplace_changes_affect_the_next_call(name):
    conv, x, edge_index = LAYERS[name](4, 3), torch.randn(9, 4), make_random_edges(9, 9, 30)
    conv(x, edge_index)
    edge_index.numpy()[:] = make_random_edges(9, 9, 30).numpy()
    conv.lin_l.weight.data.mul_(2)
    torch.testing.assert_close(conv(x, edge_index), compute_reference(conv, x, x, edge_index))


@pytest.mark.parametrize("name", LAYERS)
def test_nan_propagates(name):
    x = torch.randn(4, 3)
    x[1] = torch.nan
    assert LAYERS[name](3, 2)(x, torch.tensor([[0, 1, 2], [3, 3, 3]]))[3].isnan().all()


@pytest.mark.parametrize("fuse", [True, False])
def test_tiny_weights_give_the_plain_mean_and_finite_gradients(fuse):
    conv, x, edge_index = LAYERS["mean"](4, 3), torch.randn(9, 4), torch.randint(9, (2, 30))
    conv.fuse, weight = fuse, torch.full((30,), 1e-25, requires_grad=True)
    out = conv(x, edge_index, edge_weight=weight)
    torch.testing.assert_close(out, conv(x, edge_index))
    assert torch.autograd.grad(out.sum(), weight)[0].isfinite().all()
