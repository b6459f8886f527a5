import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from pyg_sage_ext import SupervisedSAGE, load, open_graph, read_tables
from pyg_sage_ext.cli import main
from pyg_sage_ext.cli.parser import parse_arguments
from tests.helpers import write_tables

FILES = "--edges edges.csv --nodes nodes.csv"
QUICK = "--model.hidden_channels 16 --trainer.max_epochs 4"


def run(line):
    return main(line.split())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    write_tables(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        assert run(f"train {FILES} --label team {QUICK} --out run") == 0
    return directory / "run"


@pytest.fixture(autouse=True)
def here(tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_holds_its_scores_and_report(trained):
    metrics = json.loads((trained / "metrics.json").read_text())
    assert metrics["test_micro_f1"] > 0.9 > metrics["baselines"]["constant"]["micro_f1"]
    assert (trained / "report.png").read_bytes().startswith(b"\x89PNG")
    assert any(trained.rglob("*.ckpt"))
    assert any(trained.rglob("metrics.csv"))


def test_predict_needs_no_labels(trained):
    nodes = pd.read_csv("nodes.csv")
    nodes.drop(columns="team").to_csv("nodes.csv", index=False)
    assert run(f"predict {trained} {FILES} --out labels.csv") == 0
    out = pd.read_csv("labels.csv")
    assert list(out) == ["id", "label", "p_blue", "p_green", "p_red"]
    assert out["id"].equals(nodes["id"])
    assert (out["label"] == nodes["team"]).mean() > 0.9


@pytest.mark.parametrize(
    "content", [None, "n9\nn3\n", "\ufeffName,ID\r\nx,n9\r\n\r\ny, n3\r\n", "name;id\nx;n9\ny;n3\n"]
)
def test_embed_selected_nodes(content, trained, tables, tmp_path):
    (tmp_path / "only.csv").write_text(content or "")
    only = "only.csv" if content else "n9,n3"
    assert run(f"embed {trained} {FILES} --only {only} --out z.npy") == 0
    model = load(trained)
    expected = model.embed(read_tables(*tables, schema=model.schema))[[9, 3]]
    torch.testing.assert_close(torch.from_numpy(np.load("z.npy")), expected)
    assert (tmp_path / "z.txt").read_text() == "n9\nn3\n"


def test_a_prepared_graph_embeds_as_its_tables_do(trained):
    assert run(f"prepare {FILES} --like {trained} --out graph") == 0
    assert run(f"embed {trained} --graph graph --out a.parquet") == 0
    assert run(f"embed {trained} {FILES} --out b.parquet") == 0
    pd.testing.assert_frame_equal(pd.read_parquet("a.parquet"), pd.read_parquet("b.parquet"))


def test_a_config_file_and_unsupervised_training(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "edges: edges.csv\nnodes: nodes.csv\nexclude: [team]\naggregator: pool\n"
        "model:\n  hidden_channels: 16\n  lr: 1e-2\ndata:\n  num_neighbors: [3, 3, 3]\n"
        "trainer:\n  max_epochs: 2\n"
    )
    assert run("train --config run.yaml --model.aggr_channels 4 --out run") == 0
    settings = load("run").settings
    assert [settings[name] for name in ("lr", "num_layers", "aggr_channels")] == [0.01, 3, 4]
    assert set(json.loads((tmp_path / "run" / "metrics.json").read_text())) == {
        "val_mrr",
        "val_mrr_untrained",
        "val_encoder_mrr",
        "behind",
    }
    assert run(f"predict run {FILES} --out labels.csv") == 1


def test_overwrite_deletes_only_checkpoints_and_only_when_training_starts(trained, tmp_path):
    checkpoints = shutil.copytree(trained, tmp_path / "run") / "checkpoints"
    (checkpoints / "mine.ckpt").touch()
    assert run(f"train {FILES} --aggregator meen --overwrite --out run") == 1
    assert (checkpoints / "residual.ckpt").exists()
    assert run(f"train {FILES} {QUICK} --overwrite --out run") == 0
    assert {path.stem for path in checkpoints.glob("*.ckpt")} == {"mine", "contrastive"}


def test_a_model_of_a_bare_matrix_refuses_columns(capsys):
    SupervisedSAGE(1, 2).save("run")
    pd.read_csv("nodes.csv")[["id", "age"]].to_csv("nodes.csv", index=False)
    assert run(f"embed run {FILES} --out z.csv") == 1
    assert "--features" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --out x", "exactly one of --edges"),
        ("train --edges no.csv --out x", "no.csv does not exist"),
        (f"train {FILES} --label colour --out x", "nodes.csv has no column 'colour'"),
        (f"train {FILES} --aggregator sum --out x", "got 'sum'"),
        (f"train {FILES} --model.width 3 --out x", "unrecognized arguments: --model.width"),
        (f"train {FILES} --model.num_classes 3 --out x", "num_classes"),
        (f"train {FILES} --label team --data.walk_length 3 --out x", "walk_length"),
        (f"train {FILES} --trainer.max_epochs many --out x", "max_epochs"),
        (f"train {FILES} --trainer.devices 0 --out x", "devices"),
        (
            f"train {FILES} --data.num_neighbors [1000,1000,1000] --data.replace true --out x",
            "limit",
        ),
        (f"train {FILES} --out RUN", "exists: choose"),
        (f"embed RUN {FILES} --out nodes.csv", "exists: choose"),
        (f"embed RUN {FILES} --out z.xlsx", ".parquet"),
        (f"embed RUN {FILES} --only n1,nobody --out z.csv", "nobody"),
        ("embed RUN --edges edges.csv --out z.csv", "pass --nodes"),
        (f"train {FILES} --label team --model.num_classes 5 --out x", "has 3 classes"),
        (f"train {FILES} --label team --unsupervised --resume --out RUN", "another task"),
        (f"train {FILES} --label city --exclude team {QUICK} --resume --out RUN", "labels"),
        (f"embed . {FILES} --out z.csv", "holds no saved model"),
    ],
)
def test_errors_name_the_cause_without_a_traceback(line, message, trained, capsys):
    assert run(line.replace("RUN", str(trained))) == 1
    assert message in capsys.readouterr().err


def test_cora_from_the_command_line(shared_data, tmp_path):
    cora = f"--dataset cora --root {shared_data / 'planetoid'}"
    assert run(f"train {cora} --out run") == 0
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["test_micro_f1"] >= 0.76
    assert run(f"predict run {cora} --out labels.csv") == 0
    assert len(pd.read_csv("labels.csv")) == 2708


def test_missing_labels_and_unescaped_output(capsys):
    nodes = pd.read_csv("nodes.csv").replace({"team": {"red": "+", "green": "-", "blue": "NA"}})
    nodes.to_csv("nodes.csv", index=False)
    assert run(f"train {FILES} --label team --out run") == 1
    assert "--missing-labels" in capsys.readouterr().err
    assert run(f"train {FILES} --label team --missing-labels NA {QUICK} --out run") == 0
    assert run(f"predict run {FILES} --escape-formulas false --out labels.csv") == 0
    assert set(pd.read_csv("labels.csv")["label"]) == {"+", "-"}
    assert run(f"prepare {FILES} --label team --missing-labels --out graph") == 0
    assert open_graph("graph").class_names == ["+", "-", "NA"]


def test_a_saved_live_graph_embeds_without_its_removed_nodes(trained, tables):
    model = load(trained)
    live = model.attach(read_tables(*tables, schema=model.schema))
    live.remove_nodes("n3")
    live.save("graph")
    assert run(f"embed {trained} --graph graph --out z.parquet") == 0
    z = pd.read_parquet("z.parquet").set_index("id")
    assert len(z) == 119
    torch.testing.assert_close(torch.tensor(z.to_numpy()), live.embed(z.index))


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("decimal", ","),
        ("edge-time", ""),
        ("id", "007"),
        ("delimiter", ";"),
        ("val-from", "2015-01"),
    ],
)
def test_text_options_are_not_parsed_as_yaml(flag, value):
    _, arguments = parse_arguments(["prepare", "--out", "graph", f"--{flag}", value])
    assert arguments[flag.replace("-", "_")] == value
