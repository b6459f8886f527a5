import signal

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch_geometric.data import Data
from torch_geometric.nn import GCN

from pyg_sage_ext import fit
from pyg_sage_ext.evaluation.probe import Splits, run_probe
from pyg_sage_ext.training.fit import Interrupted
from tests.helpers import AGGREGATORS, QUICK, assert_same_weights, make_community_graph


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("supervised", [True, False])
def test_weights_are_independent_of_test_nodes(aggregator, supervised):
    data = make_community_graph()
    other, hidden = data.clone(), data.test_mask if supervised else data.test_mask | data.val_mask
    other.x[hidden] = 1000 * torch.randn(int(hidden.sum()), 8)
    other.y[hidden if supervised else slice(None)] = 77
    other.edge_index = other.edge_index[:, ~hidden[other.edge_index].any(0)]
    assert_same_weights(*(fit(graph, supervised, aggregator, **QUICK) for graph in (data, other)))


def test_sparse_weights_are_independent_of_test_nodes():
    data = make_community_graph()
    data.x = (torch.rand(200, 300) < 0.02).float()
    other = data.clone()
    other.x[data.test_mask] = 5
    assert_same_weights(fit(data, **QUICK), fit(other, **QUICK))


@pytest.mark.parametrize("supervised", [True, False])
def test_fit_is_deterministic_and_preserves_global_state(supervised, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = make_community_graph()

    def get_global_state():
        return (
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            signal.getsignal(signal.SIGINT),
            sorted(data.keys()),
        )

    before, model = get_global_state(), fit(data, supervised, "lstm", **QUICK)
    assert get_global_state() == before
    assert not any(tmp_path.iterdir())
    torch.manual_seed(99)
    assert_same_weights(model, fit(data, supervised, "lstm", num_workers=2, **QUICK))
    assert not torch.equal(
        model.embed(data), fit(data, supervised, "lstm", seed=1, **QUICK).embed(data)
    )


def test_the_best_epoch_is_returned():
    data = make_community_graph(300, noise=4)
    model = fit(data, hidden_channels=32, num_neighbors=[-1, -1], lr=0.03)
    scores = [epoch["val_micro_f1"] + epoch["val_roc_auc"] for epoch in model.history]
    assert model.best_epoch == scores.index(max(scores)) < len(scores) - 1
    seen = data.subgraph(~data.test_mask)
    hits = model.predict(seen, seen.val_mask).argmax(1) == seen.y[seen.val_mask]
    assert hits.float().mean().item() == pytest.approx(
        model.history[model.best_epoch]["val_micro_f1"]
    )


def test_partly_labelled_multilabel_without_masks():
    data = make_community_graph(300)
    truth = torch.stack([data.y == 0, data.y > 0, data.y == 2], 1).float()
    y = truth.masked_fill(torch.rand(300, 3) < 0.5, torch.nan)
    model = fit(Data(data.x, data.edge_index, y=y), hidden_channels=16, max_epochs=10)
    assert ((model.predict(data) > 0.5) == truth).float().mean() > 0.9
    assert "val_micro_f1" in model.history[0]


def test_class_weights_raise_a_rare_class():
    data = make_community_graph(400, classes=10, noise=4)
    data.y = (data.y == 0).long()
    plain, weighted = (
        fit(data, class_weight=weight, **QUICK).predict(data)[:, 1].mean()
        for weight in (None, "balanced")
    )
    assert weighted > plain + 0.1


@pytest.mark.parametrize("supervised", [True, False])
@pytest.mark.parametrize("count", [4, 100])
def test_tiny_graphs(supervised, count):
    data = make_community_graph(count, degree=12)
    z = fit(Data(data.x, data.edge_index, y=data.y), supervised, max_epochs=2).embed(data)
    torch.testing.assert_close(z.norm(dim=1), torch.ones(count))


@pytest.mark.parametrize("supervised", [True, False])
def test_the_papers_preset(supervised):
    model = fit(make_community_graph(), supervised, preset="paper", max_epochs=1)
    assert model.settings["lr"] == (1e-2 if supervised else 1e-5)
    assert model.encoder.smooth is None
    assert model.embed(make_community_graph()).min() < 0


def test_a_users_encoder():
    data = make_community_graph()
    model = fit(data, encoder=GCN(8, 16, 2), max_epochs=10)
    assert (model.predict(data).argmax(1) == data.y).float().mean() > 0.8


class StopAt(lightning.Callback):
    def __init__(self, step, error):
        self.left, self.error = step, error

    def on_train_batch_end(self, *_):
        self.left -= 1
        if self.left == 0:
            raise self.error


@pytest.mark.parametrize(("supervised", "step"), [(True, 3), (True, 12), (True, 17), (False, 12)])
def test_resuming_equals_an_uninterrupted_run(supervised, step, tmp_path):
    arguments = (make_community_graph(), supervised, "lstm")
    options = {"hidden_channels": 16, "max_epochs": 4}
    with pytest.raises(MemoryError):
        fit(*arguments, checkpoints=tmp_path, callbacks=[StopAt(step, MemoryError)], **options)
    unbroken = fit(*arguments, **options)
    for _ in range(2):  # The second time, there is nothing left to do.
        assert_same_weights(fit(*arguments, checkpoints=tmp_path, resume=True, **options), unbroken)
    with pytest.raises(ValueError, match="differs in seed"):
        fit(*arguments, seed=1, checkpoints=tmp_path, resume=True, **options)
    with pytest.raises(FileExistsError):
        fit(*arguments, checkpoints=tmp_path, **options)


def test_ctrl_c_keeps_the_best_model_so_far():
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(Interrupted) as stop:
        fit(make_community_graph(), callbacks=[StopAt(12, KeyboardInterrupt)], hidden_channels=16)
    assert len(stop.value.model.history) == 2
    assert signal.getsignal(signal.SIGINT) is handler


def test_sigterm_keeps_the_best_model_and_exits_with_143():
    def send_sigterm(trainer, model):
        if trainer.current_epoch == 2:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        fit(make_community_graph(), callbacks=[LambdaCallback(on_train_epoch_start=send_sigterm)])
    assert stop.value.code == 143
    assert len(stop.value.model.history) == 2
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(("supervised", "least"), [(True, 0.85), (False, 0.84)])
def test_defaults_on_cora(supervised, least, shared_data):
    from benchmarks.accuracy.graphs import load_graph

    data = load_graph("cora", shared_data, split=0)
    model, splits = fit(data, supervised), Splits.from_data(data)
    scores = (
        splits.score_predictions(model.predict(data, splits.nodes["test"]))
        if supervised
        else run_probe(splits, model.embed)
    )
    assert scores["micro_f1"] > least
