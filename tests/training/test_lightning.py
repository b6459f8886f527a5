"""`fit` and the modules under Lightning's options, callbacks and tools."""

from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch_geometric.nn import GCN

from pyg_sage_ext import (
    LinkNeighborLoader,
    NeighborLoader,
    NodeDataModule,
    SupervisedSAGE,
    UnsupervisedSAGE,
    WalkDataModule,
    fit,
)
from tests.helpers import (
    AGGREGATORS,
    QUICK,
    assert_same_weights,
    make_community_graph,
    make_trainer,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compute_accuracy(model, data):
    return (model.predict_labels(data) == data.y).float().mean()


class EpochCounter(lightning.Callback):
    def __init__(self):
        self.counts = []

    def on_train_end(self, trainer, model):
        self.counts.append(trainer.current_epoch)


def test_an_unusable_gpu_is_not_initialised():
    with (
        mock.patch("torch.cuda.device_count", return_value=1),
        mock.patch("torch.cuda.is_available", return_value=False),
        mock.patch("torch.cuda._lazy_init", side_effect=RuntimeError("no driver")),
    ):
        for options in {"accelerator": "cpu"}, {}:
            assert len(fit(make_community_graph(), **options, **QUICK).history) == 2


@pytest.mark.parametrize("supervised", [True, False])
def test_calibration_follows_the_weights_and_not_the_trainers_device(supervised):
    """On a GPU, Lightning sets `device` before `setup`, and moves the weights after it."""
    data = make_community_graph()
    model = (
        SupervisedSAGE(8, 3, shortcut_share=0.5)
        if supervised
        else UnsupervisedSAGE(8, shortcut_channels=(2, 2))
    )
    model._device = torch.device("meta")
    model.calibrate((NodeDataModule if supervised else WalkDataModule)(data))
    assert model.calibrated


def test_the_learning_rate_finders_result_is_used():
    model, datamodule, trainer = (
        SupervisedSAGE(8, 3, hidden_channels=8),
        NodeDataModule(make_community_graph(), steps_per_epoch=30),
        make_trainer(1),
    )
    suggestion = Tuner(trainer).lr_find(model, datamodule=datamodule, num_training=30).suggestion()
    trainer.fit(model, datamodule)
    assert suggestion != pytest.approx(3e-3)
    assert trainer.optimizers[0].param_groups[0]["lr"] == model.settings["lr"] == suggestion


def test_a_users_early_stopping_replaces_ours():
    counter, stopper = (
        EpochCounter(),
        callbacks.EarlyStopping("val_micro_f1", min_delta=2, patience=14, mode="max"),
    )
    fit(make_community_graph(), hidden_channels=4, callbacks=[stopper, counter])
    assert counter.counts == [15]


@pytest.mark.parametrize("options", [{}, {"checkpoints": "run"}])
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_users_model_checkpoint_ends_at_the_returned_model(options, seed):
    checkpoint = callbacks.ModelCheckpoint("own", monitor="selection_score", mode="max")
    model = fit(
        make_community_graph(noise=4),
        seed=seed,
        callbacks=[checkpoint],
        hidden_channels=16,
        max_epochs=4,
        **options,
    )
    assert_same_weights(SupervisedSAGE.load_from_checkpoint(checkpoint.best_model_path), model)


def test_other_callbacks_and_a_strategy_object():
    others = [
        callbacks.TQDMProgressBar(),
        callbacks.ModelSummary(),
        callbacks.LearningRateMonitor(),
    ]
    model = fit(
        make_community_graph(),
        callbacks=others,
        strategy=SingleDeviceStrategy("cpu"),
        checkpoints="run",
        **QUICK,
    )
    assert_same_weights(model, fit(make_community_graph(), **QUICK))


@pytest.mark.parametrize("supervised", [True, False])
def test_validating_less_often_trains_no_less(supervised):
    model = fit(
        make_community_graph(noise=4),
        supervised,
        hidden_channels=8,
        max_epochs=30,
        check_val_every_n_epoch=15,
    )
    validated = [index for index, epoch in enumerate(model.history) if "selection_score" in epoch]
    assert validated == [14, 29]
    assert model.best_epoch == max(
        validated, key=lambda index: model.history[index]["selection_score"]
    )


def test_validating_within_an_epoch_keeps_the_best_validation():
    data = make_community_graph(300, noise=4)
    model = fit(
        data, hidden_channels=16, max_epochs=4, val_check_interval=2, num_neighbors=[-1, -1]
    )
    seen = data.subgraph(~data.test_mask)
    accuracy = (model.predict_labels(seen) == seen.y)[seen.val_mask].float().mean()
    assert model.history[model.best_epoch]["val_micro_f1"] == pytest.approx(accuracy.item())


def test_accumulated_batches_report_the_same_loss():
    losses = [
        fit(make_community_graph(), False, lr=0.0, accumulate_grad_batches=count, **QUICK).history[
            0
        ]["train_loss"]
        for count in (1, 4)
    ]
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_true_half_precision(aggregator):
    data, options = (
        make_community_graph(),
        {"hidden_channels": 16, "max_epochs": 5, "precision": "16-true"},
    )
    options["aggr_channels"] = 8 if aggregator in ("pool", "lstm") else None
    assert compute_accuracy(fit(data, True, aggregator, **options), data) > 0.8
    assert fit(data, False, aggregator, **options).embed(data).isfinite().all()


@pytest.mark.parametrize("aggregator", ["mean", "pool"])
def test_deterministic_mode_trains_and_is_restored(aggregator, backend):
    data = make_community_graph(60)
    model = fit(
        data,
        True,
        aggregator,
        deterministic=True,
        hidden_channels=8,
        aggr_channels=None,
        max_epochs=1,
    )
    assert not torch.are_deterministic_algorithms_enabled()
    assert model.predict(data).isfinite().all()


def test_trainer_predict_takes_our_loaders():
    data = make_community_graph()
    model = fit(data, **QUICK)
    predictions = make_trainer().predict(
        model, NeighborLoader(data, [-1, -1], data.test_mask, batch_size=16)
    )
    torch.testing.assert_close(torch.cat(predictions), model.predict(data, data.test_mask))

    model = UnsupervisedSAGE(8)
    model.predict_step = lambda batch, *_: batch.edge_label
    labels = torch.rand(data.num_edges)
    loader = LinkNeighborLoader(data, [2, 2], data.edge_index, labels, batch_size=500)
    assert torch.equal(torch.cat(make_trainer().predict(model, loader)), labels)


@pytest.mark.parametrize("cls", [SupervisedSAGE, UnsupervisedSAGE])
def test_lightning_cli_takes_the_encoders_arguments(cls, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    arguments = ["--model.in_channels=8", "--model.aggregator=pool", "--model.hidden_channels=4"]
    arguments += ["--model.num_classes=3"] * (cls is SupervisedSAGE)
    cli = LightningCLI(
        cls, args=arguments, run=False, trainer_defaults={"max_epochs": 1, "accelerator": "cpu"}
    )
    cli.trainer.fit(
        cli.model,
        (NodeDataModule if cls is SupervisedSAGE else WalkDataModule)(make_community_graph()),
    )
    model = cls.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    assert type(model.encoder.convs[0]).__name__ == "PoolSAGEConv"
    assert model.encoder.scaler is not None
    assert_same_weights(model, cli.model)


def test_encoder_arguments_are_refused_beside_a_users_encoder():
    with pytest.raises(ValueError, match="hidden_channels"):
        SupervisedSAGE(8, 3, encoder=GCN(8, 4, 2), hidden_channels=5)


@pytest.mark.parametrize(
    "options",
    [{"save_last": True}, {"filename": "best"}, {"save_top_k": -1, "save_weights_only": True}],
)
def test_checkpoint_files_hold_the_returned_settings(options, tmp_path):
    callback = callbacks.ModelCheckpoint(tmp_path, **options)
    model = fit(make_community_graph(), callbacks=[callback], **QUICK)
    paths = list(tmp_path.iterdir())
    assert Path(callback.best_model_path) in paths
    for path in paths:
        assert SupervisedSAGE.load_from_checkpoint(path).settings == model.settings


def test_stochastic_weight_averaging():
    callback = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)
    model = fit(make_community_graph(), callbacks=[callback], hidden_channels=16, max_epochs=4)
    assert len(model.history) >= 4
