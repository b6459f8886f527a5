from functools import partial

import pytest
import torch

from pyg_sage_ext import GraphSAGE, LSTMSAGEConv
from tests.helpers import AGGREGATORS, LAYERS, make_random_edges

NODES, EDGES = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
DYNAMIC = ({0: NODES}, {1: EDGES})


def make_graph(nodes, edges):
    """Negative features and an isolated node show a maximum that starts from zero."""
    return -torch.rand(nodes, 4), make_random_edges(nodes, nodes - 1, edges)


@torch._dynamo.config.patch(error_on_recompile=True)
def assert_compiles_once(model, backend, weighted=False):
    torch._dynamo.reset()
    compiled = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    for nodes, edges in (11, 40), (23, 17), (3000, 9000):
        x, edge_index = make_graph(nodes, edges)
        extra = {"edge_weight": torch.rand(edges).add(0.5).requires_grad_()} if weighted else {}
        inputs = [x.requires_grad_(), *extra.values(), *model.parameters()]
        actual, expected = compiled(x, edge_index, **extra), model(x, edge_index, **extra)
        torch.testing.assert_close(actual, expected)
        direction = torch.randn_like(actual)
        grads = [torch.autograd.grad(out, inputs, direction) for out in (actual, expected)]
        torch.testing.assert_close(*grads, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("weighted", [False, True])
def test_layers_compile_once_without_a_break(name, weighted):
    assert_compiles_once(LAYERS[name](4, 3), "aot_eager", weighted)


def test_the_message_path_compiles():
    conv = LAYERS["pool"](4, 3)
    conv.fuse = False
    assert_compiles_once(conv, "aot_eager")


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_the_encoder_compiles(aggregator):
    encoder = GraphSAGE(4, 6, aggregator=aggregator, aggr_channels=None).eval()
    assert_compiles_once(encoder, "inductor" if aggregator == "pool" else "aot_eager")


def test_a_compiled_lstm_still_shuffles_and_checks_indices():
    compiled = torch.compile(LSTMSAGEConv(4, 3), backend="aot_eager", fullgraph=True)
    (x, edge_index) = make_graph(9, 60)
    assert not torch.allclose(compiled(x, edge_index), compiled(x, edge_index))
    with pytest.raises(IndexError, match="out of range"):
        compiled(x, edge_index + 5)


def test_custom_ops_pass_opcheck():
    ops, (x, edge_index) = torch.ops.pyg_sage_ext, make_graph(9, 30)
    ptr, col, _ = ops.coo_to_csr(*edge_index, 9, 9, False)
    weight, recurrent = torch.rand(30, requires_grad=True), torch.rand(4, 1, requires_grad=True)
    x.requires_grad_()
    for op, args in (
        (ops.coo_to_csr, (*edge_index, 9, 9, True)),
        (ops.apply_spmm, (x, ptr, col, weight, None)),
        (ops.apply_sddmm, (x, edge_index[0], torch.rand(9, 4, requires_grad=True), edge_index[1])),
        (ops.apply_segment_max, (x, ptr, col, False, True)),
        (ops.scatter_by_argmax, (x, torch.randint(-1, 9, (9, 4), dtype=torch.int), 9)),
        (ops.permute_edges, (col, ptr, None, None, None)),
        (ops.apply_lstm, (x, recurrent, ptr, col, 100, [])),
    ):
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


EXPORTED = {name: build for name, build in LAYERS.items() if name != "lstm"}
EXPORTED["encoder"] = lambda *_: GraphSAGE(
    4, 8, scaling="auto", self_loops=True, shortcut_channels=(2, 2)
)


@pytest.mark.parametrize("name", EXPORTED)
def test_export_holds_on_another_graph(name):
    model, other = EXPORTED[name](4, 3).eval(), make_graph(30, 70)
    program = torch.export.export(model, make_graph(9, 20), dynamic_shapes=DYNAMIC)
    torch.testing.assert_close(program.module()(*other), model(*other))


@pytest.mark.parametrize("name", EXPORTED)
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_holds_on_another_graph(name, dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = EXPORTED[name](4, 3).eval()
    (x, edge_index) = make_graph(30, 70)
    path = str(tmp_path / "model.onnx")
    sizes = (
        {"dynamic_shapes": DYNAMIC} if dynamo else {"dynamic_axes": {"x": [0], "edge_index": [1]}}
    )
    torch.onnx.export(
        model,
        make_graph(9, 20),
        path,
        input_names=["x", "edge_index"],
        opset_version=18,
        dynamo=dynamo,
        **sizes,
    )
    (out,) = onnxruntime.InferenceSession(path).run(
        None, {"x": x.numpy(), "edge_index": edge_index.numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(out), model(x, edge_index))


@pytest.mark.parametrize("export", [partial(torch.export.export, strict=False), torch.jit.trace])
def test_the_lstm_refuses_export(export):
    with pytest.raises(NotImplementedError, match="cannot be exported"):
        export(LSTMSAGEConv(4, 3).eval(), make_graph(9, 20))
