"""Real processes: kills, full disks and a read-only install."""

import os
import re
import signal
import time

import pytest
import torch

from pyg_sage_ext import load, open_graph, prepare
from pyg_sage_ext.cli import main
from tests.processes import ForkedPython, run_forked_python, run_python

FILES = ["--edges", "edges.csv", "--nodes", "nodes.csv"]
TRAIN = ["train", *FILES, "--label", "team", "--model.hidden_channels", "16", "--out"]

# Gets SIGKILL at the nth `fsync`, in the middle of a write.
KILLED = """
import itertools, os, signal, sys
from pyg_sage_ext.cli import main
calls = itertools.count(1)
os.fsync = lambda _: next(calls) == int(sys.argv[1]) and os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[2:])
"""

# A test run in the background ignores SIGINT, and its children would inherit that.
INTERRUPTIBLE = """
import signal, sys
from pyg_sage_ext.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main(sys.argv[1:]))
"""

DISK_FULL = """
import resource, sys
from pyg_sage_ext.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (7000, 7000))
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(autouse=True)
def here(tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_kill_during_a_checkpoint_then_resume():
    short = ["--trainer.max_epochs", "4"]
    assert run_forked_python("-m", "pyg_sage_ext", *TRAIN, "unbroken", *short).returncode == 0
    assert run_forked_python("-c", KILLED, 3, *TRAIN, "run", *short).returncode == -signal.SIGKILL
    resumed = run_python("-m", "pyg_sage_ext", *TRAIN, "run", *short, "--resume")
    assert resumed.returncode == 0, resumed.stdout
    assert "torch.jit" not in resumed.stdout
    torch.testing.assert_close(
        load("run").state_dict(), load("unbroken").state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("signal_number", "devices"), [(signal.SIGINT, 1), (signal.SIGTERM, 1), (signal.SIGTERM, 2)]
)
def test_a_signal_saves_the_best_model(signal_number, devices, tmp_path, capsys):
    options = [
        "--data.steps_per_epoch",
        100,
        "--trainer.accelerator",
        "cpu",
        "--trainer.devices",
        devices,
    ]
    (tmp_path / "script.py").write_text(INTERRUPTIBLE)
    process = ForkedPython("script.py", *TRAIN, "run", *options)
    while not any(tmp_path.rglob("*.ckpt")) and process.is_alive():
        time.sleep(0.05)
    assert main([*TRAIN, "run", "--overwrite"]) == 1
    assert "another run is writing" in capsys.readouterr().err
    os.kill(process.pid, signal_number)
    result = process.wait_for_exit(timeout=60)
    assert result.returncode == 128 + signal_number, result.stdout
    assert devices > 1 or "Traceback" not in result.stdout
    assert load("run").class_names == ["blue", "green", "red"]


def test_a_dead_worker_ends_the_run():
    process = run_forked_python("-c", """
import lightning, multiprocessing
from pyg_sage_ext import fit
from pyg_sage_ext.cli import main
from tests.helpers import make_community_graph

class Kill(lightning.Callback):
    def on_train_batch_end(self, *_):
        for worker in multiprocessing.active_children():
            worker.kill()
            print("killed", worker.pid)

fit(make_community_graph(), num_workers=1, batch_size=9, steps_per_epoch=50, callbacks=[Kill()])
""", timeout=120)  # fmt: skip
    # Which error torch raises depends on what the worker was doing.
    assert process.returncode == 1
    assert re.search(r"killed \d", process.stdout)


@pytest.mark.parametrize("fault", [(KILLED, 2), (DISK_FULL,)], ids=["kill", "full disk"])
def test_a_failed_prepare_preserves_the_existing_directory(fault, tables):
    prepare(tables[0], None, "graph")
    process = run_forked_python("-c", *fault, "prepare", *FILES, "--out", "graph", "--overwrite")
    assert process.returncode != 0
    assert "Traceback" not in process.stdout
    assert open_graph("graph").schema.is_structural


def test_it_runs_with_no_writable_cache_and_under_spawn(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing
from pyg_sage_ext import NeighborLoader, fit
from pyg_sage_ext.cli import main
from tests.helpers import make_community_graph

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    data = make_community_graph()
    assert len(list(NeighborLoader(data, [3], batch_size=100, num_workers=1))) == 2
    print("rows:", len(fit(data, False, hidden_channels=8, max_epochs=1).embed(data)))
""")
    # A superuser may write anywhere, so Numba is left only a cache directory that cannot exist.
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), "/dev/null/cache")
    nowhere["NUMBA_CACHE_LOCATOR_CLASSES"] = "UserWideCacheLocator"
    assert "rows: 200" in run_python("script.py", env=nowhere).stdout


def test_imports_are_lazy():
    process = run_python("-c", """
import sys
import pyg_sage_ext.cli
assert "torch" not in sys.modules
from pyg_sage_ext import GraphSAGE, LinkNeighborLoader, convert
print("loaded:", {"lightning", "duckdb", "sklearn", "matplotlib"} & set(sys.modules))
""")  # fmt: skip
    assert "loaded: set()" in process.stdout
