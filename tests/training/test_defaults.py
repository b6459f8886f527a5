"""Each default of `fit` against an independent answer."""

import lightning
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_adj, to_undirected

from pyg_sage_ext import NodeDataModule, SupervisedSAGE, UnsupervisedSAGE, WalkDataModule, fit, load
from pyg_sage_ext.evaluation.baselines import reset_trained_weights
from pyg_sage_ext.evaluation.embeddings import score_embeddings
from pyg_sage_ext.evaluation.probe import Splits
from pyg_sage_ext.nn.dropout import FastDropout
from pyg_sage_ext.nn.loss import compute_softmax_loss
from pyg_sage_ext.training.metrics import choose_threshold, compute_classification_scores
from tests.helpers import AGGREGATORS, QUICK, make_community_graph, make_random_edges, make_trainer


def smooth_features(data, x):
    """Average `x` twice over each node and its neighbours, with a dense matrix."""
    step = to_dense_adj(data.edge_index, max_num_nodes=len(x))[0] + torch.eye(len(x))
    step /= step.sum(1, keepdim=True)
    return step @ step @ x


@pytest.fixture(params=[0, 1 << 27], ids=["projected first", "averaged first"])
def smoothing_order(request, monkeypatch):
    monkeypatch.setattr("pyg_sage_ext.training.calibration._MAX_SMOOTHED_SIZE", request.param)


def test_the_shortcuts_keep_the_principal_components(smoothing_order):
    graph = make_community_graph(400, degree=8)
    x = torch.randn(400, 2) @ torch.randn(2, 12) + 0.1 * torch.randn(400, 12)
    data = Data(x, graph.edge_index)
    options = {"shortcut_channels": (2, 2), "normalize": False, "num_val_edges": 0}
    z = fit(data, num_neighbors=[-1, -1], mix_shortcuts=False, **options, **QUICK).embed(data)
    x = (x - x.mean(0)) / x.std(0)
    for shortcut, features in (z[:, -4:-2], smooth_features(data, x)), (z[:, -2:], x):
        components = torch.linalg.svd(features - features.mean(0), full_matrices=False).U[:, :2]
        torch.testing.assert_close(
            components @ (components.t() @ shortcut), shortcut, atol=0.03, rtol=0
        )
        assert shortcut.var(0).sum().item() == pytest.approx(1, abs=0.03)


def test_the_logistic_shortcut_equals_sklearn(smoothing_order):
    data = make_community_graph(300, noise=4)
    model = fit(data, num_neighbors=[-1, -1], shortcut_share=1.0, **QUICK)
    seen = data.subgraph(data.train_mask)
    x = smooth_features(seen, (seen.x - seen.x.mean(0)) / seen.x.std(0, correction=0))
    x /= x.var(0, correction=0).sum().sqrt()
    expected = LogisticRegression(alpha=1 / 3, tol=1e-8).fit(x, seen.y).predict_proba(x)
    np.testing.assert_allclose(model.predict(seen), expected, atol=0.02)


class StepRecorder(lightning.Callback):
    def __init__(self):
        self.weights, self.batches = [], []

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        self.weights.append(model.encoder.convs[0].lin_l.weight.detach().clone())
        self.batches.append(batch)


def test_the_returned_weights_are_the_moving_average():
    recorder = StepRecorder()
    model = fit(
        make_community_graph(),
        False,
        callbacks=[recorder],
        limit_val_batches=0,
        hidden_channels=8,
        max_epochs=5,
        steps_per_epoch=5,
    )
    expected = torch.stack(recorder.weights[:5]).mean(0)
    for weight in recorder.weights[5:]:
        expected = 0.8 * expected + 0.2 * weight
    assert len(recorder.weights) == 25
    torch.testing.assert_close(model.encoder.convs[0].lin_l.weight, expected)


class SharedWeightEncoder(torch.nn.Module):
    """Two modules share a weight, and each training step replaces a buffer by its number."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("step_count", torch.tensor(0.0))

    def forward(self, x, edge_index):
        self.step_count = self.step_count + self.training
        return self.second(self.first(x))


def test_the_average_includes_shared_weights_and_replaced_buffers():
    weights = []
    recorder = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, model, *args: weights.append(model.encoder.first.weight + 0)
    )
    options = {"limit_val_batches": 0, "max_epochs": 1, "steps_per_epoch": 3}
    data, encoder = make_community_graph(), SharedWeightEncoder()
    model = fit(data, False, encoder=encoder, callbacks=[recorder], **options)
    torch.testing.assert_close(model.encoder.second.weight, torch.stack(weights).mean(0))
    assert model.encoder.step_count.item() == pytest.approx((1 + 2 + 3) / 3)


def test_weight_decay_shrinks_a_weight_that_has_no_gradient():
    data = make_community_graph()
    data.x[:, 0] = 0
    model = SupervisedSAGE(8, 3, lr=0.1, weight_decay=0.5, hidden_channels=4)
    weight = model.encoder.convs[0].lin_l.weight
    expected = weight[:, 0].detach() * (1 - 0.1 * 0.5) ** 3
    make_trainer(3).fit(model, NodeDataModule(data))
    torch.testing.assert_close(weight[:, 0], expected)


@pytest.mark.parametrize("supervised", [True, False])
def test_the_papers_preset_samples_as_the_paper_does(supervised):
    recorder = StepRecorder()
    options = {"callbacks": [recorder], "hidden_channels": 4, "max_steps": 1}
    model = fit(make_community_graph(1200, degree=8), supervised, preset="paper", **options)
    (batch,) = recorder.batches
    assert len(batch.y if supervised else batch.pairs[0]) == 512
    assert supervised or len(batch.pairs[2]) == 20
    # With replacement, every node that has a neighbour gets the full fan-out.
    degrees = batch.to_pyg().edge_index[1].bincount()
    assert set(degrees[: batch.batch_size].tolist()) - {0} == {10}
    assert set(degrees[batch.batch_size :].tolist()) - {0} == {25}
    torch.testing.assert_close(model.encoder.convs[0].lin_l.weight, recorder.weights[0])


@pytest.mark.parametrize("multilabel", [False, True])
def test_the_threshold_is_the_best_of_all(multilabel):
    probabilities = (torch.rand(40, 2) * 0.4).round(decimals=2)
    y = (torch.rand(40, 2) < probabilities).long()
    y, values = (y, probabilities) if multilabel else (y[:, 1], probabilities[:, 1])

    def compute_f1(threshold):
        return f1_score(y, values.double() > threshold, average="micro" if multilabel else "macro")

    best = max(map(compute_f1, values.unique().tolist()))
    assert compute_f1(choose_threshold(probabilities, y)) == pytest.approx(best)


@pytest.mark.parametrize("multilabel", [False, True])
def test_rare_positives_are_predicted_and_the_threshold_is_saved(multilabel, tmp_path):
    data = make_community_graph(3000)
    is_positive = torch.rand(3000, 2) < 0.3 * (data.x[:, :2] > data.x[:, :2].quantile(0.9, 0))
    data.y = is_positive.long() if multilabel else is_positive[:, 0].long()
    model = fit(data, hidden_channels=16, max_epochs=8, lr=0.03, shortcut_share=0.0)
    model.save(tmp_path)
    model = load(tmp_path)
    truth, probabilities = data.y[data.test_mask], model.predict(data, data.test_mask)
    predicted = model.predict_labels(data, data.test_mask)
    positives = probabilities if multilabel else probabilities[:, 1]
    assert model.threshold < 0.4
    assert torch.equal(predicted, (positives > model.threshold).long())
    assert f1_score(truth.flatten(), predicted.flatten()) > 0.2


def test_scores_of_many_classes_need_no_confusion_matrix():
    y = torch.arange(20_000) % 1000
    torch.use_deterministic_algorithms(True)
    try:
        scores = compute_classification_scores(torch.eye(1000)[y], y)
    finally:
        torch.use_deterministic_algorithms(False)
    assert scores == {"micro_f1": 1, "macro_f1": 1, "roc_auc": 1}


def test_the_softmax_loss_equals_a_loop():
    z, anchors, candidates = (
        torch.randn(9, 6),
        torch.tensor([0, 1, 2]),
        torch.tensor([1, 3, 3, 0, 8]),
    )
    terms = []
    for part, temperature in (z[:, :3], 0.5), (z[:, 3:], 0.1):
        part = part / part.norm(dim=1, keepdim=True)
        for anchor, positive in zip(anchors, candidates, strict=False):
            others = [node for node in candidates if node not in (anchor, positive)]
            logits = part[torch.stack([positive, *others])] @ part[anchor] / temperature
            terms.append(-logits.log_softmax(0)[0])
    actual = compute_softmax_loss(z, anchors, candidates, (0.5, 0.1))
    torch.testing.assert_close(actual, torch.stack(terms).mean())


def test_only_the_edges_of_the_pairs_are_hidden():
    options = {"num_neighbors": [-1, -1], "batch_size": 30, "walk_length": 1}
    edge_sets = []
    for hide_pairs in False, True:
        datamodule = WalkDataModule(make_community_graph(), hide_pairs=hide_pairs, **options)
        torch.manual_seed(0)
        batch = next(iter(datamodule.train_dataloader()))
        blocks = [block.edges[None] for block in batch.blocks]
        edge_sets.append(
            [set(zip(b.col.tolist(), b.get_targets().tolist(), strict=True)) for b in blocks]
        )
    pairs = set(zip(batch.pairs[0].tolist(), batch.pairs[1].tolist(), strict=True))
    pairs |= {pair[::-1] for pair in pairs}
    for shown, hidden in zip(*edge_sets, strict=True):
        assert pairs <= shown
        assert hidden == shown - pairs


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("input_layer", [False, True])
def test_a_residual_encoder_equals_its_formula(aggregator, input_layer):
    data = make_community_graph(40)
    options = {"aggregator": aggregator, "residual": True, "input_layer": input_layer}
    model = UnsupervisedSAGE(8, hidden_channels=6, num_layers=3, **options).eval()
    encoder, h = model.encoder, data.x
    if input_layer:
        h = torch.nn.functional.layer_norm(encoder.input_lin(h).relu(), [6])
    for conv in encoder.convs:
        out = conv(h, data.edge_index).relu()
        h = torch.nn.functional.layer_norm(out + h if h.size(1) == 6 else out, [6])
    for z in model.embed(data), model(data.x, data.edge_index), model.attach(data).embed():
        torch.testing.assert_close(z, h / 6**0.5, atol=0.01, rtol=0)


def test_fast_dropout_keeps_the_mean():
    out = FastDropout(0.3)(torch.ones(1001, 99))
    assert (out == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert out.mean() == pytest.approx(1, abs=0.01)


def test_depth_and_batches_follow_the_graph():
    data, recorder = make_community_graph(), StepRecorder()
    assert fit(data, callbacks=[recorder], **QUICK).encoder.num_layers == 2
    assert {batch.batch_size for batch in recorder.batches} == {int(data.train_mask.sum())}
    data.edge_index = to_undirected(make_random_edges(200, 200, 900))
    assert fit(data, **QUICK).encoder.num_layers == 4


def test_the_chosen_shortcut_share_is_saved(tmp_path):
    data = make_community_graph()
    data.y = (data.x[:, 0] > data.x[:, 0].median()) ^ (data.x[:, 1] > data.x[:, 1].median())
    model = fit(data, num_layers=2)
    model.shortcut_share, chosen = 0.123, model.shortcut_share
    assert chosen == model.history[model.best_epoch]["shortcut_share"]
    model.save(tmp_path)
    assert torch.equal(load(tmp_path).predict(data), model.predict(data))


def test_unsupervised_training_adds_to_the_untrained_model_on_cora(shared_data):
    from benchmarks.accuracy.graphs import load_graph

    data = load_graph("cora", shared_data, split=0)
    model, splits = fit(data, False), Splits.from_data(data)
    trained, untrained = (
        score_embeddings(splits, m.embed, "val") for m in (model, reset_trained_weights(model))
    )
    assert trained["few_shot"] > untrained["few_shot"] + 0.01
