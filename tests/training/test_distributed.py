"""Two real processes under Lightning's DDP."""

import json
import re
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch

from pyg_sage_ext import load, read_tables
from tests.processes import run_forked_python

SCRIPT = """
import sys, lightning, torch
from pyg_sage_ext import *
from tests.helpers import make_community_graph

class Record(lightning.Callback):
    seeds = []
    def on_train_batch_start(self, trainer, module, batch, _):
        self.seeds.append(batch.n_id[: batch.batch_size].tolist())
        if "die" in sys.argv and trainer.global_rank == 1 and trainer.global_step == 2:
            import os; print("rank 1 exits", flush=True); os._exit(9)

# With 129 seeds, one rank would have a batch more than the other.
data, out = make_community_graph(215), {}
for kind, module in ("node", NodeDataModule), ("walk", WalkDataModule):
    torch.manual_seed(0)
    model = SupervisedSAGE(8, 3) if kind == "node" else UnsupervisedSAGE(8)
    Record.seeds, datamodule = [], module(data, [3, 3], 32)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, callbacks=[Record()],
        logger=False, enable_checkpointing=False, enable_progress_bar=False,
    )
    trainer.fit(model, datamodule)
    out[kind] = {"weights": model.state_dict(), "seeds": Record.seeds}
    if kind == "node":
        out["tested"] = trainer.test(model, datamodule)[0]["test_micro_f1"]
        hits = model.predict(data, data.test_mask).argmax(1) == data.y[data.test_mask]
        out["exact"] = hits.float().mean().item()
torch.save(out, f"{trainer.global_rank}.pt")
"""

TWO = ["--trainer.accelerator", "cpu", "--trainer.devices", "2"]
FILES = ["--edges", "edges.csv", "--nodes", "nodes.csv"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)


def test_ranks_draw_differently_agree_and_count_each_node_once():
    process = run_forked_python("script.py")
    assert process.returncode == 0, process.stdout
    first, second = torch.load("0.pt"), torch.load("1.pt")
    for kind in "node", "walk":
        torch.testing.assert_close(first[kind]["weights"], second[kind]["weights"], rtol=0, atol=0)
        assert first[kind]["seeds"] != second[kind]["seeds"]
    assert (
        len({node for rank in (first, second) for b in rank["node"]["seeds"] for node in b}) == 129
    )
    assert first["tested"] == second["tested"] == pytest.approx(first["exact"])


def test_a_dead_rank_ends_the_run():
    process = run_forked_python("script.py", "die", timeout=120)
    assert "rank 1 exits" in process.stdout
    # Either Lightning's observer or gloo notices first.
    observed = process.returncode == -signal.SIGKILL and "terminated with code 9" in process.stdout
    disconnected = process.returncode == 1 and re.search(
        "Connection (closed|reset) by peer", process.stdout
    )
    assert observed or disconnected, process.stdout
    assert not Path("0.pt").exists()


FIT_SCRIPT = """
import sys, torch
from pyg_sage_ext import fit, read_tables

if __name__ == "__main__":
    torch.ones(1 << 22).sum()  # A notebook has used its OpenMP threads before it forks.
    graph = read_tables("edges.csv", "nodes.csv", label="team")
    options = {"hidden_channels": 16, "max_epochs": 3, "accelerator": "cpu", "devices": 2}
    model = fit(graph, strategy=sys.argv[1], **options)
    model.save(sys.argv[1])
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        torch.save((model.history, model.best_epoch), f"{sys.argv[1]}.pt")
"""


def test_forked_and_spawned_ranks_return_what_ddp_returns(tables, tmp_path):
    pd.read_csv(tables[1]).replace("green", "red").to_csv(tables[1], index=False)
    (tmp_path / "fit.py").write_text(FIT_SCRIPT)
    for strategy in "ddp", "ddp_fork", "ddp_spawn":
        process = run_forked_python(
            "fit.py", strategy, env={"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
        )
        assert process.returncode == 0, process.stdout
        model, expected = load(strategy), load("ddp")
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
        torch.testing.assert_close(torch.load(f"{strategy}.pt"), torch.load("ddp.pt"))
        assert model.class_names == ["blue", "red"]
        assert model.threshold == expected.threshold
    assert len(torch.load("ddp.pt")[0]) == 3


def test_the_command_line_trains_and_embeds_on_two_ranks(tables, tmp_path):
    quick = ["--model.hidden_channels", "16", "--trainer.max_epochs", "4"]
    for arguments in (
        ["train", *FILES, "--label", "team", *quick, "--out", "run"],
        ["embed", "run", *FILES, "--out", "z.parquet"],
    ):
        process = run_forked_python("-m", "pyg_sage_ext", *arguments, *TWO)
        assert process.returncode == 0, process.stdout
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["test_micro_f1"] > 0.9
    model, z = load("run"), pd.read_parquet("z.parquet").set_index("id")
    expected = model.embed(read_tables(*tables, schema=model.schema), z.index)
    torch.testing.assert_close(torch.tensor(z.to_numpy()), expected)


EMBED_SCRIPT = """
import lightning, torch
from pyg_sage_ext import SupervisedSAGE
from pyg_sage_ext.inference import layerwise
from pyg_sage_ext.nn.layer import EncoderLayer
from tests.helpers import make_community_graph

fabric = lightning.Fabric(accelerator="cpu", devices=2)
fabric.launch()
torch.manual_seed(0)
data, model, counts = make_community_graph(), SupervisedSAGE(8, 3, aggregator="pool"), []
expected, forward = model.embed(data), EncoderLayer.forward
layerwise.CHUNK_TARGETS = 30

def count_targets(layer, x_dict, block, messages):
    counts.append(block.edges[None].num_dst)
    return forward(layer, x_dict, block, messages)

EncoderLayer.forward = count_targets
torch.testing.assert_close(torch.cat(list(model.stream(data, distributed=True))), expected)
assert fabric.all_gather(sum(counts)).tolist() == [2 * 110, 2 * 90]
"""


def test_two_ranks_compute_each_layer_once(tmp_path):
    (tmp_path / "embed.py").write_text(EMBED_SCRIPT)
    process = run_forked_python("embed.py")
    assert process.returncode == 0, process.stdout
