"""Two nodes in network namespaces of their own, joined by a link that is cut during training."""

import json
import re
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

from pyg_sage_ext import load, read_tables
from pyg_sage_ext.training.checkpoints import find_checkpoints
from tests.processes import ForkedPython

ADDRESSES = "10.0.0.1", "10.0.0.2"
FILES = ["--edges", "edges.csv", "--nodes", "nodes.csv"]
CLUSTER = [
    "--trainer.num_nodes",
    "2",
    "--trainer.devices",
    "1",
    "--trainer.accelerator",
    "cpu",
    "--timeout",
    "25",
]
TRAIN = [
    "train",
    *FILES,
    *CLUSTER,
    "--label",
    "team",
    "--model.hidden_channels",
    "16",
    "--data.steps_per_epoch",
    "50",
    "--trainer.max_epochs",
    "40",
]


@pytest.fixture
def nodes():
    """For each node, the pid of a process in its namespace, which is off the host's network."""
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    if (
        not tools
        or subprocess.run(["unshare", "-rn", "ip", "link", "add", "type", "veth"]).returncode
    ):
        pytest.skip("needs unshare, nsenter, ip and permission to create network namespaces")
    with ExitStack() as stack:
        pids, command = [], ["unshare", "-rn"]
        for _ in ADDRESSES:  # `cat` holds the namespace until its input is closed.
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(
                subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], **pipes)
            )
            holder.stdout.readline()
            pids.append(holder.pid)
            command = [*build_nsenter_command(pids[0]), "unshare", "-n"]
        run_ip(pids[0], f"link add eth0 type veth peer name eth0 netns {holder.pid}")
        for pid, address in zip(pids, ADDRESSES, strict=True):
            for command in f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up":
                run_ip(pid, command)
        yield pids


def build_nsenter_command(pid):
    return ["nsenter", "-t", str(pid), "-U", "-n", "--preserve-credentials"]


def run_ip(pid, command):
    subprocess.run([*build_nsenter_command(pid), "ip", *command.split()], check=True)


def start_ranks(nodes, port, arguments):
    environment = {
        "MASTER_ADDR": ADDRESSES[0],
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    return [
        ForkedPython(
            "-m",
            "pyg_sage_ext",
            *arguments,
            env=environment | {"NODE_RANK": str(rank)},
            namespace_pid=pid,
        )
        for rank, pid in enumerate(nodes)
    ]


def wait_for_ranks(ranks):
    """Return each rank's exit status and output."""
    try:
        results = [rank.wait_for_exit(timeout=150) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [result.returncode for result in results], [result.stdout for result in results]


def test_a_cut_link_ends_with_an_error_and_the_run_resumes(nodes, tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ranks = start_ranks(nodes, 29500, [*TRAIN, "--out", "run"])
    while not find_checkpoints(tmp_path / "run" / "checkpoints") and ranks[0].is_alive():
        time.sleep(0.005)
    run_ip(nodes[1], "link set eth0 down")
    statuses, outputs = wait_for_ranks(ranks)
    assert statuses == [1, 1], outputs
    assert all(re.search("Timed out|timeout", output) for output in outputs), outputs
    assert not Path("run/config.json").exists()

    run_ip(nodes[1], "link set eth0 up")
    for port, arguments in enumerate(
        [
            [*TRAIN, "--out", "run", "--resume"],
            ["embed", "run", *FILES, *CLUSTER, "--out", "z.npy"],
        ],
        29501,
    ):
        statuses, outputs = wait_for_ranks(start_ranks(nodes, port, arguments))
        assert statuses == [0, 0], outputs
    model = load("run")
    assert json.loads(Path("run/metrics.json").read_text())["test_micro_f1"] > 0.9
    expected = model.embed(read_tables(*tables, schema=model.schema))
    torch.testing.assert_close(torch.tensor(np.load("z.npy")), expected)
