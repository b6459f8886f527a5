"""PyG's `SAGEConv`, as the tutorials write it and tuned.

"tuned" hands each layer a bipartite CSR matrix of only the rows it needs. Without pyg-lib, the
batches come from our loader, so this also runs with nothing but our own install. On a GPU they come
from a sampler of plain torch ops, with replacement.
"""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.index import index2ptr
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import sort_edge_index

from benchmarks.speed import loaders
from benchmarks.speed.common import (
    apply_activation,
    compute_pair_loss,
    get_layer_widths,
    iter_endlessly,
    time_layer,
    time_training,
)
from benchmarks.speed.meter import time_calls
from benchmarks.speed.workloads import SHAPES, Job, load_graph

OPTIONS: dict[str, dict[str, Any]] = {
    "mean": {},
    "gcn": {},
    "pool": {"aggr": "max", "project": True},
    "lstm": {"aggr": "lstm"},
}


def build_adjacency(source: Tensor, target: Tensor, size: tuple[int, int]) -> Tensor:
    return torch.sparse_csr_tensor(
        index2ptr(target, size[0]), source, torch.ones(len(source), device=source.device), size
    )


def run_job(job: Job, variant: str, seconds: float) -> dict[str, float]:
    shape, (x, edge_index, y) = SHAPES[job.shape], load_graph(job.shape, job.device)
    convs = torch.nn.ModuleList(
        SAGEConv(*pair, **OPTIONS[job.aggregator]) for pair in get_layer_widths(shape)
    ).to(job.device)
    uses_csr = variant == "tuned" and job.aggregator != "lstm"
    if job.kind in ("layer", "embed"):
        edges = (
            sort_edge_index(edge_index, sort_by_row=False)
            if uses_csr or job.aggregator == "lstm"
            else edge_index
        )
        edges = build_adjacency(*edges, (shape.nodes, shape.nodes)) if uses_csr else edges
        if job.kind == "layer":
            return time_layer(convs[0], lambda x: convs[0](x, edges), x, seconds)
        return time_calls(lambda: _embed_nodes(convs, x, edges).cpu(), seconds)

    if torch_geometric.typing.WITH_PYG_LIB and job.device == "cpu":
        import torch_geometric.loader as package
    elif job.kind in loaders.KINDS:
        raise ImportError("pyg-lib is not installed")
    else:
        import pyg_sage_ext as package
    if job.kind in loaders.KINDS:
        return loaders.time_loader(package, job, seconds)
    loader = package.NeighborLoader(Data(x, edge_index, y=y), list(shape.fanout))
    seeds = iter_endlessly(torch.randperm(shape.nodes).split(shape.batch))

    def encode_nodes(nodes: Tensor) -> Tensor:
        batch = loader(nodes)
        h = batch.x
        for index, conv in enumerate(convs):
            hops = len(convs) - index
            if variant == "tuned":
                count = sum(batch.num_sampled_nodes[:hops])
                edges = batch.edge_index[:, : sum(batch.num_sampled_edges[:hops])]
                h = conv(
                    (h, h[:count]), build_adjacency(*edges, (count, len(h))) if uses_csr else edges
                )
            else:
                h = conv(h, batch.edge_index)
            h = apply_activation(h, hops == 1)
        return h[: len(nodes)]

    if job.device == "cuda":
        encode_nodes = _build_gpu_encoder(convs, x, edge_index, shape.fanout)
    head = torch.nn.Linear(shape.width, shape.classes, device=job.device)

    def compute_loss() -> Tensor:
        if job.kind == "unsupervised":
            return compute_pair_loss(encode_nodes, edge_index, shape.batch)
        nodes = next(seeds)
        return F.cross_entropy(head(encode_nodes(nodes)), y[nodes])

    return time_training(torch.nn.ModuleList([convs, head]), compute_loss, seconds)


def _build_gpu_encoder(convs: Any, x: Tensor, edge_index: Tensor, fanouts: tuple[int, ...]) -> Any:
    col, targets = sort_edge_index(edge_index, sort_by_row=False)
    ptr = index2ptr(targets, len(x))

    def encode_nodes(nodes: Tensor) -> Tensor:
        nodes, blocks = nodes.to(x.device), []
        for fanout in fanouts:
            start, count = ptr[nodes], len(nodes)
            offsets = torch.rand(count, fanout, device=x.device) * (ptr[nodes + 1] - start)[:, None]
            found = col[(start[:, None] + offsets.long()).clamp(max=len(col) - 1).flatten()]
            nodes, local = torch.cat([nodes, found]).unique(return_inverse=True)
            rows = torch.arange(len(found), device=x.device) // fanout
            blocks.insert(0, (local[:count], torch.stack([local[count:], rows])))
        h = x[nodes]
        for conv, (targets, edges) in zip(convs, blocks, strict=True):
            h = apply_activation(conv((h, h[targets]), edges), conv is convs[-1])
        return h

    return encode_nodes


@torch.no_grad()
def _embed_nodes(convs: Any, h: Tensor, edges: Tensor) -> Tensor:
    """Layer by layer on a ready CSR matrix: faster than `BasicGNN.inference` through a loader."""
    for conv in convs:
        h = apply_activation(conv(h, edges), conv is convs[-1])
    return h
