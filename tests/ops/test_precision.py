"""The float32 kernels against float64, on sizes around their tiles, vectors and blocks."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_sage_ext import GraphSAGE, LSTMSAGEConv, PoolSAGEConv
from pyg_sage_ext.ops.features import FeatureView
from pyg_sage_ext.ops.linear import LinearGradAccumulator, multiply_tiles
from tests.helpers import AGGREGATORS, make_random_edges

SIZES = st.sampled_from([1, 5, 6, 15, 16, 17, 63, 64, 65, 95, 96, 97, 130, 301])


@given(count=SIZES, in_channels=SIZES, out_channels=SIZES, accumulate=st.booleans())
def test_tiled_products_are_exact(count, in_channels, out_channels, accumulate, backend):
    def make_integers(*shape):  # Sums of small integers are exact.
        return torch.randint(-4, 5, shape).float()

    index = torch.randint(40, (count,))
    x = FeatureView(make_integers(40, in_channels), index, *make_integers(2, in_channels))
    weight, bias = make_integers(out_channels, in_channels), make_integers(out_channels)
    padded = torch.ones(count + 2, out_channels)
    multiply_tiles(padded[1:-1], x, weight.t(), bias, accumulate)
    assert torch.equal(padded[1:-1], x.to_dense() @ weight.t() + bias + accumulate)
    assert (padded[[0, -1]] == 1).all()

    multiply_tiles(padded[:1], x[:1].to_dense(), weight.t())
    assert torch.equal(padded[:1], x[:1].to_dense() @ weight.t())

    accumulator, grad = LinearGradAccumulator(weight), make_integers(count, out_channels)
    for _ in range(2):
        accumulator.add_batch(x, grad)
    expected = 2 * grad.t() @ x.to_dense(), 2 * grad.sum(0)
    torch.testing.assert_close(accumulator.get_grads(), expected, rtol=0, atol=0)


def assert_like_float64(module, x, edge_index, tolerance, autocast=False):
    results = []
    for dtype in torch.float32, torch.float64:
        converted = copy.deepcopy(module).to(dtype)
        pair = x.to(dtype) if isinstance(module, GraphSAGE) else (x.to(dtype), x[:30].to(dtype))
        with torch.autocast("cpu", enabled=autocast):
            out = converted(pair, edge_index)
        results.append([out, *torch.autograd.grad(out.sin().sum(), list(converted.parameters()))])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("width", [16, 17, 100, 128, 129, 143, 300])
def test_the_pools_sparse_weight_gradient(width, backend):
    conv = PoolSAGEConv(width, 5, aggr_channels=21)
    assert_like_float64(conv, torch.randn(200, width), make_random_edges(200, 29, 150), 1e-5)


@pytest.mark.parametrize("std", [0.01, 1, 30])
def test_the_lstm_cell(std, backend):
    conv = LSTMSAGEConv(7, 5, aggr_channels=37).eval()
    assert_like_float64(conv, std * torch.randn(50, 7), make_random_edges(50, 29, 400), 2e-5)


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_autocast_error_is_bounded(aggregator, backend):
    encoder = GraphSAGE(21, 16, aggregator=aggregator, aggr_channels=None).eval()
    assert_like_float64(encoder, torch.randn(120, 21), make_random_edges(120, 120, 400), 0.2, True)
