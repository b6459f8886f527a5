"""The jobs on loaders, which take the same arguments in this package and in PyG."""

from typing import Any

import torch
from torch_geometric.data import Data
from torch_geometric.sampler import NodeSamplerInput

from benchmarks.speed.common import iter_endlessly
from benchmarks.speed.meter import time_calls
from benchmarks.speed.workloads import SHAPES, Job, load_graph

KINDS = ("sample", "loader", "link-loader", "hetero-loader")


def time_loader(package: Any, job: Job, seconds: float) -> dict[str, float]:
    """A "sample" is the sampler alone. The others are whole batches, with their features."""
    shape, (x, edge_index, y) = SHAPES[job.shape], load_graph(job.shape, job.device)
    data, fanout = Data(x, edge_index, y=y), list(shape.fanout)
    options = {"batch_size": shape.batch, "shuffle": True, "num_workers": job.workers}
    if job.workers:  # The default depends on the interpreter, and the peer's is older.
        options["multiprocessing_context"] = "fork"
    if job.kind == "link-loader":
        options |= {"edge_label_index": edge_index[:, :100_000], "neg_sampling_ratio": 1}
    if job.kind == "hetero-loader":  # Two node types, and so four edge types.
        node_type = y % 2
        edge_type = 2 * node_type[edge_index[0]] + node_type[edge_index[1]]
        names = [(source, "to", target) for source in "ab" for target in "ab"]
        data = data.to_heterogeneous(node_type, edge_type, ["a", "b"], names)
        options["input_nodes"] = "a"
    kind = package.LinkNeighborLoader if job.kind == "link-loader" else package.NeighborLoader
    loader = kind(data, fanout, **options)
    if job.kind == "sample":
        seeds = iter_endlessly(torch.randperm(shape.nodes).split(shape.batch))
        sample = loader.node_sampler.sample_from_nodes
        return time_calls(lambda: sample(NodeSamplerInput(None, next(seeds))), seconds)
    # Workers deliver in bursts, so a repeat is several batches.
    batches = iter_endlessly(loader)
    result = time_calls(lambda: [next(batches).num_nodes for _ in range(8)], seconds)
    return result | {"ms": result["ms"] / 8}
