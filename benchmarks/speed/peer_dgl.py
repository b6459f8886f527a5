"""DGL's `SAGEConv`, on blocks from its own sampler or from GraphBolt's."""

from collections.abc import Callable
from typing import Any

import dgl
import torch
import torch.nn.functional as F
from dgl.nn import SAGEConv
from torch import Tensor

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


def run_job(job: Job, variant: str, seconds: float) -> dict[str, float]:
    shape, (x, edge_index, y) = SHAPES[job.shape], load_graph(job.shape)
    full_graph = dgl.graph(tuple(edge_index), num_nodes=shape.nodes)
    full_graph.create_formats_()
    convs = torch.nn.ModuleList(SAGEConv(*pair, job.aggregator) for pair in get_layer_widths(shape))
    if job.kind == "layer":
        return time_layer(convs[0], lambda x: convs[0](full_graph, x), x, seconds)

    def run_layers(graphs: list[Any], h: Tensor) -> Tensor:
        for conv, block in zip(convs, graphs, strict=True):
            h = apply_activation(conv(block, h), conv is convs[-1])
        return h

    if job.kind == "embed":
        return time_calls(
            torch.no_grad()(lambda: run_layers([full_graph] * len(convs), x)), seconds
        )
    if variant == "classic":
        sample = _build_classic_sampler(full_graph, list(shape.fanout))
    else:
        sample = _build_graphbolt_sampler(full_graph, list(shape.fanout), variant == "labor")
    seeds = iter_endlessly(torch.randperm(shape.nodes).split(shape.batch))
    if job.kind == "sample":
        return time_calls(lambda: sample(next(seeds)), seconds)

    def encode_nodes(nodes: Tensor) -> Tensor:
        inputs, blocks = sample(nodes)
        return run_layers(blocks, x.index_select(0, inputs))

    head = torch.nn.Linear(shape.width, shape.classes)

    def compute_loss() -> Tensor:
        if job.kind == "unsupervised":
            return compute_pair_loss(encode_nodes, edge_index, shape.batch)
        nodes = next(seeds)
        return F.cross_entropy(head(encode_nodes(nodes)), y[nodes])

    return time_training(torch.nn.ModuleList([convs, head]), compute_loss, seconds)


Sample = Callable[[Tensor], tuple[Tensor, list[Any]]]


def _build_classic_sampler(full_graph: Any, fanout: list[int]) -> Sample:
    sampler = dgl.dataloading.NeighborSampler(fanout[::-1])
    return lambda nodes: sampler.sample(full_graph, nodes)[::2]


def _build_graphbolt_sampler(full_graph: Any, fanout: list[int], use_labor: bool) -> Sample:
    import dgl.graphbolt as gb

    pending: list[Any] = []

    class Source(torch.utils.data.IterDataPipe):
        def __iter__(self) -> Any:
            while True:
                yield gb.MiniBatch(seeds=pending.pop())

    sampler = gb.LayerNeighborSampler if use_labor else gb.NeighborSampler
    batches = iter(
        sampler(Source(), gb.from_dglgraph(full_graph, is_homogeneous=True), fanout[::-1])
    )

    def sample_blocks(nodes: Tensor) -> tuple[Tensor, list[Any]]:
        pending.append(nodes)
        batch = next(batches)
        return batch.input_nodes, batch.blocks

    return sample_blocks
