"""What a user waits for apart from training: `python -m benchmarks.latency`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch_geometric.data import Data

from benchmarks.speed.workloads import SHAPES, load_graph
from pyg_sage_ext import SupervisedSAGE, UnsupervisedSAGE

FIRST_BATCH = """
import torch
from torch_geometric.data import Data
from pyg_sage_ext import GraphSAGE, NeighborLoader
data = Data(torch.randn(1000, 8), torch.randint(1000, (2, 9000)))
batch = next(iter(NeighborLoader(data, [10, 25], batch_size=64)))
GraphSAGE(8).encode_batch(batch).sum().backward()
"""


def time_process(*arguments: str, cold: bool = False) -> float:
    """The median of three runs of Python. `cold` gives each an empty Numba cache."""
    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | ({"NUMBA_CACHE_DIR": cache} if cold else {})
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], env=env, check=True, capture_output=True)
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_live_add(name: str, model: SupervisedSAGE | UnsupervisedSAGE) -> float:
    """The median time for a new node with 20 undirected edges to random nodes."""
    x, edge_index, _ = load_graph(name)
    live, times = model.attach(Data(x, edge_index)), []
    for _ in range(200):
        edges = torch.stack([torch.randint(len(x), (20,)), torch.full((20,), live.num_nodes)])
        row, edges = torch.randn(1, x.size(1)), torch.cat([edges, edges.flip(0)], 1)
        start = time.perf_counter()
        live.add(row, edges)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    for name, seconds in {
        "pyg-sage --help": time_process("-m", "pyg_sage_ext", "--help"),
        "import SAGEConv": time_process("-c", "from torch_geometric.nn import SAGEConv"),
        "import MeanSAGEConv": time_process("-c", "from pyg_sage_ext import MeanSAGEConv"),
        "import to first step, cold cache": time_process("-c", FIRST_BATCH, cold=True),
        "import to first step, warm cache": time_process("-c", FIRST_BATCH),
        "pyg-sage demo, cold cache": time_process("-m", "pyg_sage_ext", "demo", cold=True),
    }.items():
        print(f"{name:60} {seconds:.2f} s")
    for shape in "cora-sized", "reddit-sized", "products-like":
        width = SHAPES[shape].features
        shortcuts = {"out_channels": 512, "shortcut_channels": (320, 64), "self_loops": True}
        for name, model in (
            ("the plain encoder", SupervisedSAGE(width, 2)),
            ("with shortcuts", UnsupervisedSAGE(width, **shortcuts)),
        ):
            print(f"{f'live.add, {shape}, {name}':60} {1000 * time_live_add(shape, model):.2f} ms")


if __name__ == "__main__":
    main()
