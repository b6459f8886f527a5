"""The CUDA path against the CPU's. Its logic also runs on the CPU, under the `backend` fixture."""

import lightning
import pytest
import torch
from hypothesis import given

from pyg_sage_ext import (
    LinkNeighborLoader,
    NeighborLoader,
    NodeDataModule,
    SupervisedSAGE,
    fit,
    fit_links,
    load,
    open_graph,
    read_tables,
)
from pyg_sage_ext.backends import get_backend, load_backend
from tests.helpers import (
    AGGREGATORS,
    LAYERS,
    assert_same_function,
    assert_same_weights,
    compute_reference,
    draw_graph,
    make_community_graph,
    make_ratings,
    make_trainer,
    make_typed_graph,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

QUICK = {"hidden_channels": 16, "max_epochs": 2, "accelerator": "cuda"}
CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture(autouse=True, params=["reference", "default"])
def cuda_backend(request, monkeypatch):
    backend = None if request.param == "default" else load_backend(request.param)
    monkeypatch.setattr("pyg_sage_ext.backends._selection.cuda", backend)
    return request.param


def test_the_default_is_triton(cuda_backend):
    expected = load_backend("cuda" if cuda_backend == "default" else "reference")
    assert get_backend(torch.empty(0, device="cuda")) is expected


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("has_data", [False, True])
@given(graph=draw_graph())
def test_layers_follow_the_formula(name, fuse, has_data, graph):
    count, edge_index = graph[0], graph[1].cuda()
    conv = LAYERS[name](3, 4, edge_dim=2 if has_data else None).double().cuda()
    conv.fuse = fuse
    like = {"dtype": torch.float64, "device": "cuda", "requires_grad": True}
    x, edges = torch.randn(count, 3, **like), edge_index.size(1)
    extra = [torch.rand(edges, **like), torch.randn(edges, 2, **like)] if has_data else []
    assert_same_function(
        conv(x, edge_index, None, *extra),
        compute_reference(conv, x, x, edge_index, *extra),
        [x, *extra, *conv.parameters()],
    )


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("form", ["sparse", "float16", "bfloat16", "compiled"])
def test_other_forms_of_a_call(name, form):
    data, conv = make_community_graph().cuda(), LAYERS[name](8, 4).cuda()
    expected = conv(data.x, data.edge_index)
    call = torch.compile(conv, fullgraph=True, backend="aot_eager") if form == "compiled" else conv
    is_mixed = "16" in form
    with torch.autocast("cuda", getattr(torch, form) if is_mixed else None, enabled=is_mixed):
        out = call(data.x.to_sparse() if form == "sparse" else data.x, data.edge_index)
    torch.testing.assert_close(out.float(), expected, atol=0.05 if is_mixed else 1e-4, rtol=0)
    grads = [torch.autograd.grad(z.square().sum(), conv.parameters()) for z in (out, expected)]
    for grad, expected_grad in zip(*grads, strict=True):
        assert (grad - expected_grad).norm() <= (0.1 if is_mixed else 1e-4) * expected_grad.norm()


@pytest.mark.parametrize("name", LAYERS)
def test_an_invalid_index_raises_without_a_device_assert(name):
    with pytest.raises(IndexError, match="the index 5"):
        LAYERS[name](3, 4).cuda()(torch.ones(2, 3).cuda(), torch.tensor([[5], [0]]).cuda())


@pytest.mark.parametrize("kind", [NeighborLoader, LinkNeighborLoader])
@pytest.mark.parametrize("is_hetero", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"replace": True},
        {"disjoint": True},
        {"subgraph_type": "induced"},
        {"subgraph_type": "bidirectional"},
        {"time_attr": "time"},
        {"weight_attr": "edge_weight"},
    ],
    ids=str,
)
def test_a_graph_on_the_gpu_gives_the_same_batches(kind, is_hetero, options):
    batches = []
    for device in "cpu", "cuda":
        torch.manual_seed(0)
        data, more = make_community_graph(), {}
        data.time, data.edge_weight = torch.randint(9, (200,)), torch.rand(data.num_edges)
        data = data.to(device)
        seeds = torch.arange(20, device=device)
        if kind is LinkNeighborLoader:
            seeds = data.edge_index[:, :20]
            more = {"neg_sampling": "binary"}
            if "time_attr" in options:
                more["edge_label_time"] = torch.full((20,), 8, device=device)
        if is_hetero:
            data = data.cpu().to_heterogeneous(None, None, ["a"], [("a", "to", "a")]).to(device)
            seeds = "a" if kind is NeighborLoader else ("a", "to", "a"), seeds
        more["input_nodes" if kind is NeighborLoader else "edge_label_index"] = seeds
        batch = next(iter(kind(data, [3, 2], batch_size=9, **options, **more)))
        if options.get("subgraph_type") == "bidirectional" and not is_hetero:
            # Where both directions of an edge were sampled, PyG keeps the id of either.
            store = batch.edge_stores[0]
            ends = data.edge_stores[0].edge_index[:, store.e_id]
            assert torch.equal(store.edge_weight, data.edge_stores[0].edge_weight[store.e_id])
            store.e_id, store.edge_weight = ends.sort(0).values, None
        batches.append([dict(store) for store in batch.stores])
    assert batch.edge_stores[0].edge_index.is_cuda
    torch.testing.assert_close(*batches, check_device=False)


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("supervised", [True, False])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_training_and_inference(aggregator, supervised, device, tmp_path):
    data = make_community_graph().to(device)
    model = fit(data, supervised, aggregator, **QUICK).cuda()
    model.save(tmp_path / "model")
    expected = load(tmp_path / "model").embed(make_community_graph())
    torch.testing.assert_close(model.embed(data), expected, **CLOSE)
    torch.testing.assert_close(model.embed(data, [7, 3]), expected[[7, 3]], **CLOSE)
    torch.testing.assert_close(model.cpu().embed(data), expected, **CLOSE)

    x, edges = torch.randn(1, 8, device=device), torch.tensor([[7, 200], [200, 7]], device=device)
    new = model.cuda().attach(data).add(x, edges)
    data.x, data.edge_index = torch.cat([data.x, x]), torch.cat([data.edge_index, edges], 1)
    torch.testing.assert_close(new, model.embed(data, 200), **CLOSE)


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_training_reaches_the_expected_accuracy(aggregator, precision):
    data = make_community_graph(600).cuda()
    model = fit(data, True, aggregator, precision=precision, **QUICK | {"max_epochs": 6})
    trainer = lightning.Trainer(accelerator="cuda", devices=1, logger=False)
    assert trainer.test(model, NodeDataModule(data), verbose=False)[0]["test_micro_f1"] > 0.85


@pytest.mark.parametrize("supervised", [True, False])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sparse_features_and_edge_data(supervised, device):
    data = make_community_graph()
    data.x = (torch.rand(200, 300) < 0.02).float()
    data.edge_weight, data.edge_attr = torch.rand(data.num_edges), torch.randn(data.num_edges, 2)
    model = fit(data.clone().to(device), supervised, **QUICK)
    torch.testing.assert_close(model.cuda().embed(data), model.cpu().embed(data), **CLOSE)


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("supervised", [True, False])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_deterministic_mode_repeats_its_weights(aggregator, supervised, device):
    data = make_community_graph().to(device)
    assert_same_weights(
        *(fit(data, supervised, aggregator, deterministic=True, **QUICK) for _ in range(2))
    )


def test_a_users_trainer_with_shortcuts():
    data, model = make_community_graph(), SupervisedSAGE(8, 3, shortcut_share=0.7)
    make_trainer(accelerator="cuda", devices=1).fit(model, NodeDataModule(data))
    assert (model.predict_labels(data) == data.y).float().mean() > 0.8


def test_live_edits(tmp_path):
    data, model, results = make_community_graph(), SupervisedSAGE(8, 3, num_layers=3), []
    for device in "cpu", "cuda":
        live = model.to(device).attach(data)
        live.remove_edges(data.edge_index[:, -5:])
        live.remove_nodes([3])
        live.update_features([7], data.x[:1])
        live.add(data.x[:1], torch.tensor([[7, 200], [200, 7]]))
        live.save(tmp_path / device)
        results.append([live.predict(), model.predict(open_graph(tmp_path / device))])
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize("aggregator", ["mean", "lstm"])
def test_tables(aggregator, tables):
    graph = read_tables(*tables, label="team")
    model = fit(graph, True, aggregator, **QUICK)
    expected = model.cpu().predict(graph, ["n5", "n1"])
    torch.testing.assert_close(model.cuda().predict(graph, ["n5", "n1"]), expected, **CLOSE)
    torch.testing.assert_close(model.attach(graph).embed("n5"), model.embed(graph, "n5"), **CLOSE)


@pytest.mark.parametrize("supervised", [True, False])
def test_a_graph_that_does_not_fit(supervised, monkeypatch):
    for module in "training.placement", "inference.model":
        monkeypatch.setattr(f"pyg_sage_ext.{module}.get_free_bytes", lambda _: 1)
    data = make_community_graph()
    model = fit(data, supervised, batch_size=32, **QUICK).cuda()
    assert model.index(data).x.values.is_cpu
    torch.testing.assert_close(model.embed(data), model.cpu().embed(data), **CLOSE)


@pytest.mark.parametrize("supervised", [True, False])
def test_typed_graphs(supervised):
    data = make_typed_graph()
    model = fit(data, supervised, **QUICK).cuda()
    actual = model.embed(data), model.attach(data).embed()
    torch.testing.assert_close(actual, (model.cpu().embed(data),) * 2, **CLOSE)


@pytest.mark.parametrize("preset", ["default", "pinsage"])
@pytest.mark.parametrize("with_time", [True, False])
def test_recommendation(preset, with_time):
    data = make_ratings(with_time)
    model = fit_links(data, preset=preset, **QUICK).cuda()
    torch.testing.assert_close(
        model.recommend(data)[0], model.cpu().recommend(data)[0], atol=1e-3, rtol=0
    )
