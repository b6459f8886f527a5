"""The two modules and their data modules, under a plain `Trainer`."""

import sys

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch_geometric.data import Data
from torch_geometric.nn import GAT, GCN

from pyg_sage_ext import (
    NeighborLoader,
    NodeDataModule,
    SupervisedSAGE,
    UnsupervisedSAGE,
    WalkDataModule,
)
from pyg_sage_ext.sampling.batch import MiniBatch
from pyg_sage_ext.training.metrics import compute_classification_scores
from pyg_sage_ext.training.tasks.walk import CollapseWarning
from tests.helpers import AGGREGATORS, make_community_graph, make_trainer


def compute_accuracy(model, data):
    return (
        (model.predict(data, data.test_mask).argmax(1) == data.y[data.test_mask])
        .float()
        .mean()
        .item()
    )


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_supervised_trains_logs_and_reloads(aggregator, precision, tmp_path):
    data = make_community_graph(400)
    model = SupervisedSAGE(8, 3, hidden_channels=16, aggregator=aggregator)
    datamodule = NodeDataModule(data, [5, 5], 32)
    run = make_trainer(5, precision=precision)
    run.fit(model, datamodule)
    assert {"train_loss", "val_micro_f1", "val_macro_f1"} <= set(run.callback_metrics)
    assert compute_accuracy(model, data) > 0.8
    assert make_trainer().test(model, datamodule, verbose=False)[0][
        "test_micro_f1"
    ] == pytest.approx(compute_accuracy(model, data))
    torch.testing.assert_close(
        torch.cat(make_trainer().predict(model, datamodule)), model.predict(data)
    )
    run.save_checkpoint(tmp_path / "last.ckpt")
    assert torch.equal(
        SupervisedSAGE.load_from_checkpoint(tmp_path / "last.ckpt").predict(data),
        model.predict(data),
    )


def test_unsupervised_training_raises_mrr_and_reloads(tmp_path):
    data, run = make_community_graph(600, classes=10, noise=1.5, degree=10), make_trainer(15)
    model = UnsupervisedSAGE(8, lr=1e-2, hidden_channels=16)
    run.fit(model, WalkDataModule(data, [5, 5], 128))
    assert run.callback_metrics["val_mrr"] > run.callback_metrics["val_mrr_untrained"] > 0
    run.save_checkpoint(tmp_path / "last.ckpt")
    assert torch.equal(
        UnsupervisedSAGE.load_from_checkpoint(tmp_path / "last.ckpt").embed(data), model.embed(data)
    )


def test_collapse_warns():
    data = make_community_graph(degree=30)
    data.x = torch.ones_like(data.x)
    with pytest.warns(CollapseWarning, match="collapsed"):
        make_trainer(1).fit(UnsupervisedSAGE(8, hidden_channels=8), WalkDataModule(data))


def test_each_stage_excludes_later_splits():
    data = make_community_graph()
    data.train_mask[:50] = False  # Context, unless they validate or test.

    def collect_nodes(batches):
        return torch.zeros(200, dtype=torch.bool).index_fill(
            0, torch.cat([b.n_id for b in batches]), True
        )

    nodes, walks = NodeDataModule(data, [-1, -1]), WalkDataModule(data, [-1, -1])
    held_out = data.val_mask | data.test_mask
    for batches in (nodes.train_dataloader(), walks.train_dataloader(), walks.val_dataloader()):
        assert not collect_nodes(batches)[held_out].any()
        assert collect_nodes(batches)[~held_out & ~data.train_mask].any()
    assert collect_nodes(nodes.val_dataloader())[data.val_mask].all()
    assert not collect_nodes(nodes.val_dataloader())[data.test_mask].any()
    assert collect_nodes(NodeDataModule(data, [-1, -1], inductive=False).train_dataloader())[
        data.test_mask
    ].any()


def test_validation_edges_are_in_no_walk_and_no_message():
    datamodule = WalkDataModule(make_community_graph(), [-1, -1], walk_length=1)
    held_out = {frozenset(pair) for pair in datamodule.val_edges.t().tolist()}
    (batch,) = datamodule.train_dataloader()
    used = batch.n_id[torch.cat([batch.to_pyg().edge_index, torch.stack(batch.pairs[:2])], 1)]
    assert len(held_out) > 5
    assert not held_out & {frozenset(pair) for pair in used.t().tolist()}


def test_batches_do_not_copy_features(monkeypatch):
    data = make_community_graph()
    batch = next(iter(NodeDataModule(data).train_dataloader()))
    assert batch.x_dict[None].matrix.data_ptr() == data.x.data_ptr()
    assert torch.equal(batch.to_pyg().x, data.x[batch.n_id])
    monkeypatch.delattr(MiniBatch, "to_pyg")
    make_trainer(1).fit(SupervisedSAGE(8, 3), NodeDataModule(data))


@pytest.mark.parametrize("build", [lambda: GCN(-1, 16, 2), lambda: GAT(8, 16, 2, edge_dim=2)])
def test_an_external_encoder(build, tmp_path):
    data = make_community_graph(400)
    data.edge_attr = torch.randn(data.num_edges, 2)
    model = SupervisedSAGE(8, 3, lr=0.02, encoder=build())
    make_trainer(4).fit(model, NodeDataModule(data, [5, 5], 64))
    assert compute_accuracy(model, data) > 0.8
    unsupervised = UnsupervisedSAGE(8, encoder=build())
    make_trainer(1).fit(unsupervised, WalkDataModule(data))
    expected = unsupervised.encoder.eval()(data.x, data.edge_index, edge_attr=data.edge_attr)
    torch.testing.assert_close(unsupervised.embed(data, [7, 3]), expected[[7, 3]])
    for invalid_call in (lambda: model.save(tmp_path), lambda: model.attach(data)):
        with pytest.raises(TypeError, match="needs our encoder"):
            invalid_call()


@pytest.mark.parametrize(
    "kinds",
    [
        (lambda **k: SupervisedSAGE(8, 3, **k), NodeDataModule),
        (lambda **k: UnsupervisedSAGE(8, **k), WalkDataModule),
    ],
)
def test_edge_data_reaches_the_modules(kinds):
    data = make_community_graph()
    data.edge_weight, data.edge_attr = torch.rand(data.num_edges), torch.randn(data.num_edges, 2)
    model = kinds[0](edge_dim=2, hidden_channels=8)
    before = model.encoder.convs[0].lin_edge.weight.clone()
    make_trainer(1).fit(model, kinds[1](data))
    assert not torch.equal(model.encoder.convs[0].lin_edge.weight, before)
    batch = next(iter(kinds[1](data).train_dataloader())).to_pyg()
    weight = torch.zeros(200, 200).index_put(tuple(data.edge_index), data.edge_weight)
    assert torch.equal(batch.edge_weight, weight[tuple(batch.n_id[batch.edge_index])])


def test_a_plain_loader_trains_and_never_on_nan():
    data, model = make_community_graph(), SupervisedSAGE(8, 3, hidden_channels=16)
    make_trainer(5).fit(model, NeighborLoader(data, [5, 5], data.train_mask, batch_size=32))
    assert compute_accuracy(model, data) > 0.7
    data.x[0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        make_trainer().fit(model, NeighborLoader(data, [5, 5], batch_size=32))
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_scores_equal_sklearn():
    y, probabilities = torch.randint(4, (90,)), torch.rand(90, 4).softmax(1)
    flags = (torch.rand(90, 4) < 0.3).long()
    for truth, scores, guess in (
        (y, probabilities, probabilities.argmax(1)),
        (flags, 2 * probabilities, probabilities > 0.25),
    ):
        expected = {
            f"{mean}_f1": f1_score(truth, guess, average=mean) for mean in ("micro", "macro")
        }
        expected["roc_auc"] = roc_auc_score(truth, scores, multi_class="ovr")
        assert compute_classification_scores(scores, truth) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"train_mask": torch.zeros(200, dtype=torch.bool)}, "training set is empty"),
        ({"train_mask": torch.ones(200, dtype=torch.bool)}, "and in `val_mask`"),
        ({"val_mask": torch.arange(5)}, "val_mask"),
        ({"x": torch.full((200, 8), torch.nan)}, "not finite"),
        ({"x": torch.zeros(200, 9)}, "8 features"),
        ({"y": torch.rand(200)}, "not integers"),
        ({"y": torch.full((200,), 3)}, "label 3"),
        ({"y": torch.ones(200, 3)}, "multilabel=False"),
        ({"y": None}, "needs labels"),
    ],
)
def test_invalid_input_raises_a_specific_error(change, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        make_trainer().fit(
            SupervisedSAGE(8, 3),
            NodeDataModule(Data(**{**make_community_graph().to_dict(), **change})),
        )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks the workers")
def test_workers_do_not_copy_the_index():
    module = NodeDataModule(make_community_graph(), batch_size=50, num_workers=1)
    address = module.train_graph.csr.col.data_ptr()
    assert sum(batch.batch_size for batch in module.train_dataloader()) == len(module.seeds)
    assert module.train_graph.csr.col.data_ptr() == address
