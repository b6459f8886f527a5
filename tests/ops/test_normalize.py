"""The fused normalisations against torch's own ops."""

import pytest
import torch
import torch.nn.functional as F

from pyg_sage_ext.nn.dropout import FastDropout
from pyg_sage_ext.nn.residual import activate_residual
from pyg_sage_ext.nn.typed_encoder import TypedGraphSAGE
from pyg_sage_ext.ops.layer_norm import apply_relu_layer_norm
from pyg_sage_ext.ops.normalize import l2_normalize
from tests.helpers import RATES, assert_same_function

FUNCTIONS = {
    "l2": (lambda x, *_: l2_normalize(x), lambda x, *_: F.normalize(x)),
    "layer-norm": (
        lambda x, weight, bias: apply_relu_layer_norm(x, None, weight, bias, 1e-5),
        lambda x, weight, bias: F.layer_norm(x.relu(), weight.shape, weight, bias),
    ),
    "residual": (
        lambda x, weight, bias: apply_relu_layer_norm(x, x.sin(), weight, bias, 1e-5),
        lambda x, weight, bias: F.layer_norm(x.relu() + x.sin(), weight.shape, weight, bias),
    ),
}


def make_inputs(row_count, channels, dtype):
    x = torch.randn(channels, row_count, dtype=dtype).t()  # Not contiguous.
    return [value.requires_grad_() for value in (x, *torch.randn(2, channels, dtype=dtype))]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("shape", [(0, 4), (1, 1), (7, 17), (40, 130)], ids=str)
def test_outputs_and_gradients_equal_torchs(name, shape, backend):
    inputs = make_inputs(*shape, torch.float32)
    inputs[0].detach()[1:2] = 0
    actual, expected = (function(*inputs) for function in FUNCTIONS[name])
    assert_same_function(actual, expected, inputs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_and_batched_derivatives(name, backend):
    function, inputs = FUNCTIONS[name][0], make_inputs(3, 5, torch.float64)
    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_caller_may_overwrite_the_output(name, backend):
    inputs = make_inputs(4, 6, torch.float64)
    actual, expected = (function(*inputs).relu_() for function in FUNCTIONS[name])
    assert_same_function(actual, expected, inputs)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nan_stays_in_its_row(name, backend):
    inputs = make_inputs(3, 20, torch.float32)
    inputs[0].detach()[1, 2] = torch.nan
    assert FUNCTIONS[name][0](*inputs).isnan().sum(1).tolist() == [0, 20, 0]


def find_dropped_values(p):
    x, weight, bias = torch.ones(2000, 128), torch.ones(128), torch.zeros(128)
    return apply_relu_layer_norm(x, None, weight, bias, 1e-5, p) < 0


@pytest.mark.parametrize("p", [0.3, 0.5])
def test_dropout_is_independent_between_rows_columns_and_calls(p, backend):
    is_dropped = find_dropped_values(p)
    assert is_dropped.float().mean() == pytest.approx(p, abs=0.005)
    for other in is_dropped.roll(1, 0), is_dropped.roll(1, 1), find_dropped_values(p):
        assert (is_dropped & other).float().mean() == pytest.approx(p * p, abs=0.005)


def test_both_passes_use_the_dropout_mask_of_torchs_seed(backend):
    def apply_seeded(x, weight, bias):
        torch.manual_seed(0)
        return apply_relu_layer_norm(x, x.sin(), weight, bias, 1e-5, 0.5)

    inputs = make_inputs(3, 5, torch.float64)
    assert torch.autograd.gradcheck(apply_seeded, inputs)
    assert torch.autograd.gradgradcheck(apply_seeded, inputs)


def test_dropout_applies_only_in_training(backend):
    x, dropout, norm = torch.randn(9, 16), FastDropout(0.5), torch.nn.LayerNorm(16)
    expected = norm(x.relu() + x)
    assert not torch.allclose(activate_residual(x, x, dropout, norm), expected, atol=0.1)
    torch.testing.assert_close(activate_residual(x, x, dropout.eval(), norm), expected)


@pytest.mark.parametrize("dropout", [torch.nn.Identity(), torch.nn.Dropout(1.0), torch.nn.Tanh()])
def test_a_replaced_dropout_is_called(dropout, backend):
    x, norm = torch.randn(9, 16), torch.nn.LayerNorm(16)
    torch.testing.assert_close(activate_residual(x, x, dropout, norm), norm(dropout(x.relu()) + x))


def test_a_hook_on_the_dropout_is_called(backend):
    x, dropout, norm = torch.randn(9, 16), FastDropout(0.5), torch.nn.LayerNorm(16)
    dropout.register_forward_hook(lambda module, inputs, out: 0 * out)
    torch.testing.assert_close(activate_residual(x, x, dropout, norm), norm(x))


def test_a_hook_on_the_input_norm_is_called(backend):
    encoder, x = TypedGraphSAGE({"user": 3, "item": 3}, [RATES], "item"), torch.randn(5, 3)
    prepare_inputs = encoder.build_stack({}).prepare_inputs
    expected = -prepare_inputs("user", x, None)["user"]
    encoder.input_layers["user"].norm.register_forward_hook(lambda module, inputs, out: -out)
    torch.testing.assert_close(prepare_inputs("user", x, None)["user"], expected)
