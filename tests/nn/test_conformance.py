"""Every layer through every input form that `SAGEConv` takes, on both paths."""

import copy
import pickle

import pytest
import torch
import torch_geometric.typing
from torch_geometric import EdgeIndex
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import to_torch_coo_tensor

from pyg_sage_ext import GCNSAGEConv, MeanSAGEConv, PoolSAGEConv
from tests.helpers import LAYERS, compute_reference, make_random_edges


def adjacency(edge_index, size=(7, 7)):
    return to_torch_coo_tensor(edge_index.flip(0), size=size[::-1])


def rebuild_layer(build, conv, *args, **kwargs):
    other = build(*args, **kwargs)
    other.load_state_dict(conv.state_dict())
    other.fuse = conv.fuse
    return other


def to_sparse_tensor(edge_index):
    module = pytest.importorskip("torch_sparse")
    return module.SparseTensor.from_edge_index(
        edge_index, torch.rand(edge_index.size(1)), (7, 7)
    ).t()


def run_with_autocast(conv, x, edge_index):
    with torch.autocast("cpu", torch.bfloat16):
        out = conv(x, edge_index)
    assert out.dtype == torch.bfloat16
    return out


def run_in_dtype(dtype):
    def call(build, conv, x, edge_index):
        out = conv.to(dtype)(x.to(dtype), edge_index)
        assert out.dtype == dtype
        return out

    return call


# Each form must give the plain call's rows, or the first five of them.
FORMS = {
    "int32": lambda build, conv, x, e: conv(x, e.int()),
    "strided edges": lambda build, conv, x, e: conv(x, e.t().contiguous().t()),
    "pair": lambda build, conv, x, e: conv((x, x), e, size=(7, 7)),
    "bipartite": lambda build, conv, x, e: conv((x, x[:5]), e),
    "EdgeIndex": lambda build, conv, x, e: conv(
        x, EdgeIndex(e.contiguous(), sparse_size=(7, 7), sort_order="col")
    ),
    "coo": lambda build, conv, x, e: conv(x, adjacency(e)),
    "csr": lambda build, conv, x, e: conv((x, x[:5]), adjacency(e, (7, 5)).to_sparse_csr()),
    "csc": lambda build, conv, x, e: conv(x, adjacency(e).to_sparse_csc()),
    "SparseTensor": lambda build, conv, x, e: conv(x, to_sparse_tensor(e)),
    "sparse x": lambda build, conv, x, e: conv(x.detach().to_sparse_csr(), e),
    "strided x": lambda build, conv, x, e: conv(x.t().contiguous().t(), e),
    "3-D": lambda build, conv, x, e: conv(torch.stack([x * 2, x]), e)[1],
    "node_dim": lambda build, conv, x, e: rebuild_layer(build, conv, 4, 3, node_dim=0)(
        torch.stack([x * 2, x], 1), e
    )[:, 1],
    "flow": lambda build, conv, x, e: rebuild_layer(build, conv, 4, 3, flow="target_to_source")(
        (x[:5], x), e.flip(0)
    ),
    "lazy": lambda build, conv, x, e: rebuild_layer(build, conv, (-1, -1), 3)(x, e),
    "unit weights": lambda build, conv, x, e: conv(x, e, edge_weight=torch.ones(e.size(1))),
    "deepcopy": lambda build, conv, x, e: copy.deepcopy(conv)(x, e),
    "pickle": lambda build, conv, x, e: pickle.loads(pickle.dumps(conv))(x, e),
    "vmap": lambda build, conv, x, e: torch.vmap(lambda x: conv(x, e))(x[None])[0],
    "float64": run_in_dtype(torch.float64),
    "bfloat16": run_in_dtype(torch.bfloat16),
    "float16": run_in_dtype(torch.float16),
    "autocast": lambda build, conv, x, e: run_with_autocast(conv, x, e),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_input_form(name, fuse, form):
    assert_conforms(LAYERS[name], fuse, form)


@pytest.mark.parametrize("form", ["bfloat16", "float16", "autocast", "sparse x", "strided x"])
@pytest.mark.parametrize("name", LAYERS)
def test_input_form_on_every_backend(name, form, backend):
    assert_conforms(LAYERS[name], True, form)


def assert_conforms(build, fuse, form):
    conv, x = build(4, 3), torch.randn(7, 4, requires_grad=True)
    conv.fuse = fuse
    edge_index = make_random_edges(7, 5, 20).flip(0).unique(dim=1).flip(0)
    expected = compute_reference(conv, x, x, edge_index)
    out = FORMS[form](build, conv, x, edge_index).float()
    tolerance = 0.05 if form in ("bfloat16", "float16", "autocast") else 1e-5
    torch.testing.assert_close(out, expected[: max(len(out), 5)], atol=tolerance, rtol=0)
    out.sum().backward()
    assert form == "sparse x" or (x.grad.isfinite().all() and x.grad.any())


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("fuse", [True, False])
def test_no_target_features(name, fuse):
    conv, x, edge_index = LAYERS[name](4, 3), torch.randn(7, 4), make_random_edges(7, 5, 20)
    conv.fuse = fuse
    plain = rebuild_layer(MeanSAGEConv, conv, 4, 3, root_weight=False) if name == "gcn" else conv
    expected = compute_reference(plain, x, torch.zeros(5, 4), edge_index)
    torch.testing.assert_close(conv((x, None), edge_index, (7, 5)), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_lazy_layers_train_and_reset(name):
    conv = pickle.loads(pickle.dumps(copy.deepcopy(LAYERS[name](-1, 3, edge_dim=2))))
    conv.reset_parameters()
    conv.load_state_dict(conv.state_dict())
    parameters = list(conv.parameters())
    conv(
        torch.randn(7, 4), make_random_edges(7, 7, 20), edge_attr=torch.randn(20, 2)
    ).sum().backward()
    assert all(parameter.grad is not None for parameter in parameters)
    before = [parameter.clone() for parameter in parameters]
    conv.reset_parameters()
    assert not any(map(torch.equal, before, parameters))


@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize("fuse", [True, False])
def test_sparse_values_count_as_in_sageconv(aggr, fuse):
    stock = SAGEConv(4, 3, aggr=aggr)
    conv = MeanSAGEConv(4, 3) if aggr == "mean" else PoolSAGEConv(4, 3, project=False)
    conv.load_state_dict(stock.state_dict())
    conv.fuse = fuse
    x, adj_t = torch.randn(7, 4), (torch.rand(7, 7) * (torch.rand(7, 7) < 0.4)).to_sparse_csr()
    torch.testing.assert_close(conv(x, adj_t), stock(x, adj_t))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fuse", [True, False])
def test_half_precision_is_finite_with_hubs_and_zero_rows(dtype, fuse):
    conv = MeanSAGEConv(1, 1, root_weight=False, bias=False).to(dtype)
    conv.fuse = fuse
    torch.nn.init.ones_(conv.lin_l.weight)
    x, edge_index = torch.full((2, 1), 3, dtype=dtype), torch.zeros(2, 100_000, dtype=torch.long)
    assert conv(x, edge_index).flatten().tolist() == [3, 0]
    conv.normalize = True
    assert conv(x, edge_index).flatten().tolist() == [1, 0]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("change", "error", "expected_message"),
    [
        ({"edge_index": torch.tensor([[0], [-1]])}, IndexError, "negative index -1"),
        ({"edge_index": torch.tensor([[3], [0]])}, IndexError, "index 3 .* for 3 nodes"),
        ({"edge_index": torch.tensor([[0], [2**40]])}, IndexError, "targets"),
        ({"edge_index": torch.zeros(2, 1)}, ValueError, "integers"),
        ({"edge_index": torch.zeros(3, 2, dtype=torch.long)}, ValueError, r"\[2, num_edges\]"),
        ({"x": torch.zeros(3, 5)}, ValueError, "4 source channels"),
        ({"x": torch.zeros(3)}, ValueError, "shape"),
        ({"x": torch.zeros(3, 4, dtype=torch.long)}, ValueError, "dtype"),
        ({"size": (9, 3)}, ValueError, "9 source nodes"),
        ({"size": torch.ones(1)}, TypeError, "by name"),
        ({"edge_weight": torch.ones(2)}, ValueError, "edge_weight"),
        ({"edge_attr": torch.ones(1, 2)}, ValueError, "edge_dim=None"),
        ({"n_id": torch.arange(2)}, ValueError, "n_id"),
    ],
)
def test_invalid_input_raises_a_specific_error(name, fuse, change, error, expected_message):
    conv = LAYERS[name](4, 3)
    conv.fuse = fuse
    with pytest.raises(error, match=expected_message):
        conv(**{"x": torch.zeros(3, 4), "edge_index": torch.tensor([[0], [1]]), **change})


def test_unsupported_options_raise():
    with pytest.raises(TypeError, match="aggr"):
        MeanSAGEConv(4, 3, aggr="sum")
    with pytest.raises(ValueError, match="must be equal"):
        GCNSAGEConv((4, 5), 3)
    with pytest.raises(ValueError, match="project=True"):
        PoolSAGEConv(4, 3, project=False, aggr_channels=2)


@pytest.mark.skipif(
    not torch_geometric.typing.WITH_TORCH_SCATTER, reason="needs the extra `scatter`"
)
@pytest.mark.parametrize(("name", "reduction"), [("mean", "sum"), ("gcn", "sum"), ("pool", "max")])
def test_torch_scatter_serves_the_message_path(name, reduction):
    conv = LAYERS[name](4, 3)
    conv.fuse = False
    with torch.profiler.profile() as profile:
        conv(torch.randn(7, 4), make_random_edges(7, 7, 20))
    assert f"torch_scatter::segment_{reduction}_csr" in {event.name for event in profile.events()}
