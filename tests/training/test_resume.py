"""Resuming, and two runs in one directory."""

import shutil

import lightning
import numpy as np
import pytest
import torch

from pyg_sage_ext import fit, read_tables
from pyg_sage_ext.io.atomic import LockedError
from tests.helpers import QUICK, V1_DIRECTORY, assert_same_weights, make_community_graph


class StepCounter(lightning.Callback):
    count = 0

    def on_train_batch_end(self, *_):
        self.count += 1


def make_graph():
    data = make_community_graph(2400, degree=2)  # More seeds than a sample of them would cover.
    generator = torch.Generator().manual_seed(0)
    data.edge_weight = torch.rand(data.num_edges, generator=generator)
    data.edge_attr = torch.rand(data.num_edges, 2, generator=generator)
    return data


@pytest.mark.parametrize("supervised", [True, False])
def test_resume_refuses_any_other_data_or_setting(supervised, tmp_path):
    options = {"checkpoints": tmp_path, "hidden_channels": 4, "max_epochs": 1}
    fit(make_graph(), supervised, **options)
    for name in "edge_weight", "edge_attr", "x", *["y"] * supervised:
        data = make_graph()
        row = int(data.val_mask.nonzero()[0])
        data[name][row] = (data[name][row] + 1) % 3
        with pytest.raises(ValueError, match="differs in.*" + name.replace("y", "labels")):
            fit(data, supervised, resume=True, **options)
    changes = {"inductive": False, "accumulate_grad_batches": 2, "lr": 0.5}
    changes |= {} if supervised else {"walk_length": 4, "num_negatives": 3, "num_val_edges": 9}
    for name, value in changes.items():
        with pytest.raises(ValueError, match="Cannot resume"):
            fit(make_graph(), supervised, resume=True, **options, **{name: value})


def test_a_path_with_a_tilde_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model, counter = fit(make_community_graph(), checkpoints="~/run", **QUICK), StepCounter()
    resumed = fit(
        make_community_graph(), checkpoints="~/run", resume=True, callbacks=[counter], **QUICK
    )
    assert counter.count == 0
    assert_same_weights(resumed, model)


def test_resuming_after_early_stopping_takes_no_step(tmp_path):
    options, counter = {"checkpoints": tmp_path, "hidden_channels": 8}, StepCounter()
    model = fit(make_community_graph(), **options)
    resumed = fit(make_community_graph(), resume=True, callbacks=[counter], **options)
    assert model.best_epoch < len(model.history) < 60
    assert counter.count == 0
    assert_same_weights(resumed, model)


@pytest.mark.parametrize("name", ["supervised", "unsupervised"])
def test_a_version_1_run_resumes_to_the_result_of_version_1(name, tmp_path):
    """Version 1 wrote the checkpoint after two of four epochs, and the result of all four."""
    directory = shutil.copytree(V1_DIRECTORY / f"{name}-interrupted", tmp_path / "run")
    graph, counter = (
        read_tables(V1_DIRECTORY / "edges.csv", V1_DIRECTORY / "nodes.csv", "team"),
        StepCounter(),
    )
    options = {
        "hidden_channels": 8,
        "max_epochs": 4,
        "limit_val_batches": 0,
        "callbacks": [counter],
    }
    model = fit(graph, name == "supervised", checkpoints=directory, resume=True, **options)
    assert counter.count == 10
    expected = np.load(V1_DIRECTORY / f"{name}-resumed.npy")
    # A bias before batch norm has only rounding errors for a gradient, and Adam amplifies them.
    tolerance = 1e-4 if name == "supervised" else 1e-2
    assert np.abs(model.embed(graph).numpy() - expected).max() < tolerance
    (path,) = (V1_DIRECTORY / f"{name}-interrupted").iterdir()
    halfway = type(model).load_from_checkpoint(path)
    assert np.abs(halfway.embed(graph).numpy() - expected).max() > 2 * tolerance


def test_a_second_run_in_one_directory_is_refused(tmp_path):
    options = {"checkpoints": tmp_path, "overwrite": True, **QUICK}
    second_run = lightning.pytorch.callbacks.LambdaCallback(
        on_train_start=lambda *_: fit(make_community_graph(), **options)
    )
    with pytest.raises(LockedError, match="another run"):
        fit(make_community_graph(), callbacks=[second_run], **options)
