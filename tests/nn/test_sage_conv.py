"""Our `SAGEConv` against PyG's, and every layer under torch's hooks and autograd modes."""

import inspect
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.utils import sort_edge_index, to_torch_csr_tensor

from pyg_sage_ext import GraphSAGE, SAGEConv
from tests.helpers import AGGREGATORS, LAYERS, assert_same_function, make_random_edges

FUSED = ["mean", "sum", "add", "max", "min"]
OTHERS = ["lstm", "std", "median", "softmax", ["mean", "max"]]
ALL_LAYERS = LAYERS | {"SAGEConv": lambda *args: SAGEConv(*args, "max", project=True)}


def make_pair(*args, **kwargs):
    """Return our layer and PyG's, each built from the same seed."""
    layers = []
    for cls in SAGEConv, pyg.SAGEConv:
        torch.manual_seed(0)
        layers.append(cls(*args, **kwargs))
    return layers


def test_the_signatures_are_pygs():
    for name in "__init__", "forward":
        ours, stock = (
            [
                (p.name, p.kind, p.default)
                for p in inspect.signature(getattr(cls, name)).parameters.values()
            ]
            for cls in (SAGEConv, pyg.SAGEConv)
        )
        assert ours == stock


@pytest.mark.parametrize("aggr", FUSED + OTHERS, ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"project": True, "normalize": True}, {"root_weight": False, "bias": False}],
    ids=str,
)
def test_outputs_and_gradients_equal_pygs(aggr, options):
    ours, stock = make_pair((4, 5), 3, aggr, **options)
    assert repr(ours) == repr(stock)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    x = torch.randn(9, 4, requires_grad=True), torch.randn(7, 5, requires_grad=True)
    edge_index = sort_edge_index(make_random_edges(9, 6, 20).unique(dim=1), sort_by_row=False)
    with mock.patch.object(ours, "propagate", wraps=ours.propagate) as propagate:
        out = ours(x, edge_index)
    assert propagate.called == (aggr not in FUSED)
    assert_same_function(out, stock(x, edge_index), list(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("aggr", FUSED)
@pytest.mark.parametrize("project", [False, True])
def test_other_inputs_equal_pygs(aggr, project):
    x, other, edge_index = torch.randn(7, 4), torch.randn(7, 4), make_random_edges(7, 7, 20)
    adj_t = to_torch_csr_tensor(edge_index, torch.rand(20), size=(7, 7))
    ours, stock = make_pair(4, 3, aggr, project=project)
    for inputs in (
        (x, adj_t),
        ((x, None), edge_index, (7, 7)),
        (torch.stack([x, other]), edge_index),
    ):
        torch.testing.assert_close(ours(*inputs), stock(*inputs))
    ours, stock = make_pair(4, 3, aggr, project=project, flow="target_to_source")
    for features in x, (x, other):
        torch.testing.assert_close(ours(features, edge_index), stock(features, edge_index))


def test_explainer_masks_and_torchscript_equal_pygs():
    (ours, stock), x, edge_index = make_pair(4, 3), torch.randn(7, 4), make_random_edges(7, 7, 20)
    torch.testing.assert_close(torch.jit.script(ours)(x, edge_index), stock(x, edge_index))
    mask = torch.rand(20)
    for conv in ours, stock:
        set_masks(conv, mask, edge_index)
    torch.testing.assert_close(ours(x, edge_index), stock(x, edge_index))


def test_a_subclass_that_overrides_message_is_not_fused():
    class DoubledConv(SAGEConv):
        def message(self, x_j):
            return 2 * x_j

    conv, stock, x, edge_index = (
        DoubledConv(4, 3),
        pyg.SAGEConv(4, 3),
        torch.randn(7, 4),
        make_random_edges(7, 7, 20),
    )
    stock.load_state_dict(conv.state_dict())
    torch.testing.assert_close(conv(x, edge_index), stock((2 * x, x), edge_index))


@pytest.mark.parametrize("name", ALL_LAYERS)
@pytest.mark.parametrize(
    "register", ["register_full_backward_hook", "register_full_backward_pre_hook"]
)
def test_backward_hooks_on_a_submodule_run(name, register):
    conv, hook = ALL_LAYERS[name](4, 3), mock.Mock(return_value=None)
    getattr(conv.lin_l, register)(hook)
    conv(torch.randn(7, 4, requires_grad=True), make_random_edges(7, 7, 20)).sum().backward()
    assert hook.call_count == 1


def test_hooks_on_the_encoder_see_unchanged_outputs(backend):
    encoder, x, edge_index = GraphSAGE(4, 6), torch.randn(7, 4), make_random_edges(7, 7, 20)
    expected, outputs = encoder.convs[0](x, edge_index), {}
    with torch_module.register_module_forward_hook(
        lambda module, _, out: outputs.update({module: out})
    ):
        z = encoder(x, edge_index)
    torch.testing.assert_close(outputs[encoder.convs[0]], expected)
    assert encoder.convs[0].lin_l in outputs

    encoder.convs[0].register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],))
    weight = encoder.convs[0].lin_r.weight
    plain, doubled = (
        torch.autograd.grad(out.sum(), weight)[0] for out in (z, encoder(x, edge_index))
    )
    torch.testing.assert_close(doubled, 2 * plain, atol=1e-4, rtol=1e-4)


MODELS = ALL_LAYERS | {
    f"{name} encoder": lambda *args, name=name: GraphSAGE(
        *args, aggregator=name, aggr_channels=None
    ).eval()
    for name in AGGREGATORS
}


@pytest.mark.parametrize("name", MODELS)
def test_vectorized_jacobians_and_forward_mode_equal_the_plain_jacobian(name, backend):
    model, edge_index = MODELS[name](4, 3).double(), make_random_edges(6, 6, 14)
    x, tangent = torch.randn(2, 6, 4, dtype=torch.double)
    expected = torch.autograd.functional.jacobian(lambda x: model(x, edge_index), x)
    vectorized = torch.autograd.functional.jacobian(
        lambda x: model(x, edge_index), x, vectorize=True
    )
    torch.testing.assert_close(vectorized, expected)
    with forward_ad.dual_level():
        out = forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent), edge_index))
    torch.testing.assert_close(out.tangent, (expected * tangent).sum((2, 3)))


def test_batched_and_second_gradients_of_the_pooling_weight_equal_pygs():
    x, edge_index, results = (
        (torch.randn(40, 16), torch.randn(5, 16)),
        make_random_edges(40, 5, 30),
        [],
    )
    directions = torch.randn(2, 5, 3)
    for conv in make_pair(16, 3, "max", project=True):
        out, weight = conv(x, edge_index), conv.lin.weight
        batched = torch.autograd.grad(
            out, weight, directions, retain_graph=True, is_grads_batched=True
        )
        (first,) = torch.autograd.grad(out.square().sum(), weight, create_graph=True)
        results.append([*batched, *torch.autograd.grad(first.square().sum(), weight)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_inputs_can_be_resized(name, backend):
    x, edge_index = torch.randn(30, 4), make_random_edges(30, 30, 90)
    with torch.no_grad():
        out = MODELS[name](4, 3)(x, edge_index)
    for tensor in out, x, edge_index:
        expected = tensor.flatten().clone()
        assert torch.equal(tensor.resize_(10_000)[: len(expected)], expected)


def test_weighted_means_use_no_float64_on_mps():
    conv, x, edge_index = LAYERS["mean"](4, 3), torch.randn(7, 4), make_random_edges(7, 7, 20)
    weight = torch.rand(20)
    expected = conv(x, edge_index, edge_weight=weight)
    with (
        mock.patch.object(torch.Tensor, "is_mps", True),
        mock.patch.object(torch.Tensor, "double", side_effect=TypeError),
    ):
        out = conv(x, edge_index, edge_weight=weight)
    torch.testing.assert_close(out, expected)
