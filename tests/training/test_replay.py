"""Padded, replayed steps against plain ones: as CUDA graphs on a GPU, and else as recordings."""

import lightning
import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from pyg_sage_ext import LSTMSAGEConv, NodeDataModule, SupervisedSAGE, fit, fit_links
from pyg_sage_ext.backends import use_backend
from pyg_sage_ext.nn.dropout import ColumnDropout
from pyg_sage_ext.nn.ids import IdEmbedding
from tests.capture import emulate_capture
from tests.helpers import (
    AGGREGATORS,
    make_community_graph,
    make_ratings,
    make_trainer,
    make_typed_graph,
)

DEVICE, BACKEND = ("cuda", "cuda") if torch.cuda.device_count() else ("cpu", "reference")
SAMPLED = {"batch_size": 24, "num_neighbors": [3, 4]}


@pytest.fixture(autouse=True)
def capture(monkeypatch):
    if DEVICE == "cpu":
        emulate_capture(monkeypatch)


class StepRecorder(lightning.Callback):
    """Records each loss and gradient, and counts the replays."""

    def __init__(self, is_random=False, change_state=None):
        self.is_random, self.change_state = is_random, change_state
        self.values, self.replay_count = [], 0

    def on_train_start(self, trainer, model):
        for module in () if self.is_random else model.modules():
            if isinstance(module, torch.nn.Dropout | ColumnDropout):
                module.p = 0.0
            elif isinstance(module, IdEmbedding):
                module.dropout = 0.0
            elif isinstance(module, LSTMSAGEConv):
                module.permute = False

    def on_train_batch_start(self, trainer, model, batch, index):
        if self.change_state and trainer.global_step >= 8:
            self.change_state(model, batch)

    def on_before_backward(self, trainer, model, loss):
        self.values.append(loss.detach().float().cpu())
        node = loss.grad_fn.next_functions[0][0]  # Lightning has divided the loss.
        self.replay_count += "Replayed" in node.name()

    def on_before_optimizer_step(self, trainer, model, optimizer):
        grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        self.values.append(torch.cat(grads).cpu())


def assert_replay_changes_nothing(train, tolerance=2e-3, min_replays=2, **options):
    recorders = [StepRecorder(**options) for _ in range(2)]
    for replays_steps, recorder in zip((False, True), recorders, strict=True):
        torch.manual_seed(0)
        with use_backend(BACKEND, replays_steps=replays_steps, prefers_layer_sampling=True):
            train(callbacks=[recorder], accelerator=DEVICE)
    assert recorders[0].replay_count == 0
    assert recorders[1].replay_count >= min_replays
    for expected, actual in zip(recorders[0].values, recorders[1].values, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-4
    return recorders[1]


def check_fit(function, data, *args, tolerance=2e-3, **options):
    # Adam amplifies rounding errors, which a low `lr` keeps out of the later steps.
    options = {"hidden_channels": 16, "max_epochs": 2, "steps_per_epoch": 8, "lr": 1e-5} | options
    return assert_replay_changes_nothing(
        lambda **more: function(data, *args, **options, **more), tolerance
    )


def build_training(model_class=SupervisedSAGE, lr=1e-2, **options):
    def train(**more):
        datamodule = NodeDataModule(make_community_graph(), steps_per_epoch=20, **SAMPLED)
        model = model_class(8, 3, lr=lr, hidden_channels=16, dropout=0.5)
        make_trainer(max_epochs=1, devices=1, **options, **more).fit(model, datamodule)

    return train


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("supervised", [True, False])
def test_sampled_steps(aggregator, supervised):
    check_fit(fit, make_community_graph(), supervised, aggregator, **SAMPLED)


@pytest.mark.parametrize("supervised", [True, False])
@pytest.mark.parametrize("features", ["dense", "sparse", "none", "edge data"])
def test_whole_neighborhoods(supervised, features):
    data = make_community_graph()
    if features == "edge data":
        data.edge_weight, data.edge_attr = (
            torch.rand(data.num_edges),
            torch.randn(data.num_edges, 2),
        )
    elif features != "dense":
        data.num_nodes = 200
        data.x = (torch.rand(200, 300) < 0.02).float() if features == "sparse" else None
    check_fit(fit, data, supervised, hidden_channels=64)


@pytest.mark.parametrize("options", [{"replace": True}, {"layer_sampling": False}], ids=str)
def test_independent_draws(options):
    check_fit(fit, make_community_graph(), **SAMPLED, **options)


@pytest.mark.parametrize("aggregator", ["mean", "lstm"])
def test_a_typed_graph(aggregator):
    data = make_typed_graph()
    data["movie", "remakes", "movie"].edge_index = torch.empty(2, 0, dtype=torch.long)
    check_fit(fit, data, True, aggregator, batch_size=8, num_neighbors=[3, 2])


@pytest.mark.parametrize("graph", ["timed", "untimed", "one type"])
@pytest.mark.parametrize("num_negatives", [12, 2048])
def test_links(graph, num_negatives):
    data = make_community_graph() if graph == "one type" else make_ratings(graph == "timed")
    check_fit(fit_links, data, batch_size=16, num_negatives=num_negatives)


@pytest.mark.parametrize("task", ["supervised", "unsupervised", "lstm", "link"])
def test_a_batch_beyond_the_capacities_is_sampled_again(task, monkeypatch):
    counts = []
    monkeypatch.setattr(
        "pyg_sage_ext.sampling.sizes._compute_capacity", lambda n: counts.append(n) or n + 1
    )
    options = {"steps_per_epoch": 40, "max_epochs": 1}
    if task == "link":
        check_fit(fit_links, make_ratings(False), batch_size=16, num_negatives=12, **options)
    else:
        aggregator = "lstm" if task == "lstm" else "mean"
        check_fit(
            fit, make_community_graph(), task != "unsupervised", aggregator, **SAMPLED, **options
        )
    assert len(counts) > 12


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_keeps_the_statistics_of_real_nodes(momentum):
    states = []

    def train(**options):
        model = fit(make_community_graph(), False, max_epochs=4, lr=1e-5, **SAMPLED, **options)
        states.append(model.encoder.norm.state_dict())

    def set_momentum(model, batch):
        model.encoder.norm.momentum = momentum

    assert_replay_changes_nothing(train, change_state=set_momentum)
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"accumulate_grad_batches": 3}, {"gradient_clip_val": 0.1}], ids=str
)
def test_trainer_options(options):
    assert_replay_changes_nothing(build_training(**options))


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a CUDA device")
@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_mixed_precision(aggregator):
    options = SAMPLED | {"precision": "bf16-mixed", "tolerance": 0.2}
    check_fit(fit, make_community_graph(), True, aggregator, **options)


@pytest.mark.parametrize(
    "change_state",
    [
        lambda model, batch: model.encoder.convs[0].requires_grad_(False),
        lambda model, batch: setattr(model.head, "scale", 2.0),
        lambda model, batch: setattr(batch, "y", (batch.y + 1) % 3),
        lambda model, batch: batch.x_dict.update({None: -batch.x_dict[None].to_dense()}),
        lambda model, batch: model.head.register_forward_hook(lambda *call: 0.9 * call[2]),
    ],
    ids=["frozen", "attribute", "labels", "features", "hook"],
)
def test_a_callbacks_change_takes_effect(change_state):
    assert_replay_changes_nothing(build_training(), min_replays=1, change_state=change_state)


def test_each_replay_draws_new_dropout_masks():
    recorder = StepRecorder(is_random=True)
    with use_backend(BACKEND, replays_steps=True):
        fit(make_community_graph(), lr=0.0, max_epochs=1, callbacks=[recorder], accelerator=DEVICE)
    losses = torch.stack(recorder.values[::2])
    assert recorder.replay_count == len(losses) - 1
    assert len(losses.unique()) == len(losses)


def test_a_subclass_gets_exact_batches():
    class Subclass(SupervisedSAGE):
        def training_step(self, batch, batch_idx):
            assert len(batch.n_id) == len(batch.n_id.unique())
            return super().training_step(batch, batch_idx)

    assert assert_replay_changes_nothing(build_training(Subclass), min_replays=0).replay_count == 0


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests run the kernels")
@pytest.mark.parametrize("aggregator", ["mean", "pool", "lstm"])
def test_the_triton_kernels_in_the_interpreter(aggregator, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setitem(globals(), "BACKEND", "cuda")
    options = {"batch_size": 4, "num_neighbors": [2], "num_layers": 1, "hidden_channels": 32}
    options |= {"max_epochs": 1, "limit_val_batches": 0, "shortcut_channels": None}
    options |= {"num_negatives": 2, "steps_per_epoch": 6, "input_layer": True}
    check_fit(fit, make_community_graph(30), False, aggregator, **options)


def test_a_logger_gets_the_loss_of_its_own_steps(tmp_path):
    recorder, logger = StepRecorder(), CSVLogger(tmp_path)
    with use_backend(BACKEND, replays_steps=True):
        train = build_training(logger=logger, log_every_n_steps=3)
        train(callbacks=[recorder], accelerator=DEVICE)
    rows = pd.read_csv(logger.experiment.metrics_file_path).dropna(subset="train_loss")
    assert rows["step"].tolist() == [2, 5, 8, 11, 14, 17]
    assert rows["train_loss"].tolist() == pytest.approx(torch.stack(recorder.values[4::6]).tolist())
