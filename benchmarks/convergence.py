"""Time to a validation score on the Reddit-sized graph: `python -m benchmarks.convergence`.

The peer is PyG's `SAGEConv` on trimmed CSR blocks, with our loader, for one pass of the labels.
"""

import argparse
import itertools
import time
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import SAGEConv

from benchmarks.speed.peer_pyg import build_adjacency
from benchmarks.speed.workloads import SHAPES, load_graph
from pyg_sage_ext import NeighborLoader, fit
from pyg_sage_ext.graph.splits import build_split_masks

SHAPE, VALIDATION_STEPS = SHAPES["reddit-sized"], 50

# Seconds since the start, and validation accuracy.
Curve = list[tuple[float, float]]


def train_peer(data: Data) -> Curve:
    start, curve, widths = time.perf_counter(), [], [SHAPE.features, SHAPE.width, SHAPE.classes]
    convs = torch.nn.ModuleList(SAGEConv(*pair) for pair in itertools.pairwise(widths))
    optimizer = torch.optim.Adam(convs.parameters(), 1e-2, fused=True)

    def build_loader(visible: Tensor, nodes: Tensor) -> NeighborLoader:
        graph = Data(data.x, data.edge_index[:, visible[data.edge_index].all(0)], y=data.y)
        return NeighborLoader(graph, list(SHAPE.fanout), nodes, batch_size=1024, shuffle=True)

    def compute_logits(batch: Data) -> Tensor:
        h = batch.x
        for hops, conv in zip((2, 1), convs, strict=True):
            count = sum(batch.num_sampled_nodes[:hops])
            edges = batch.edge_index[:, : sum(batch.num_sampled_edges[:hops])]
            h = conv((h, h[:count]), build_adjacency(*edges, (count, len(h))))
            h = h.relu() if hops > 1 else h
        return h

    train_loader = build_loader(data.train_mask, data.train_mask)
    val_loader = build_loader(~data.test_mask, data.val_mask.nonzero()[:10_000, 0])
    for step, batch in enumerate(train_loader, 1):
        optimizer.zero_grad()
        F.cross_entropy(compute_logits(batch), batch.y[: batch.batch_size]).backward()
        optimizer.step()
        if step % VALIDATION_STEPS == 0 or step == len(train_loader):
            with torch.no_grad():
                hits = [compute_logits(b).argmax(1) == b.y[: b.batch_size] for b in val_loader]
            curve.append((time.perf_counter() - start, float(torch.cat(hits).float().mean())))
    return curve


def train_ours(data: Data) -> Curve:
    start, curve = time.perf_counter(), []

    def record_score(trainer: lightning.Trainer, model: Any) -> None:
        curve.append((time.perf_counter() - start, float(trainer.callback_metrics["val_micro_f1"])))

    fit(
        data, callbacks=[lightning.pytorch.callbacks.LambdaCallback(on_validation_end=record_score)]
    )
    return curve


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    x, edge_index, y = load_graph("reddit-sized")
    rank = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)) / len(x)
    data = Data(x, edge_index, y=y, **build_split_masks((rank >= 0.6).long() + (rank >= 0.8)))
    for name, train in ("tuned PyG", train_peer), ("fit", train_ours):
        print(
            f"{name}:",
            ", ".join(f"{score:.4f} at {seconds:.1f} s" for seconds, score in train(data)),
        )


if __name__ == "__main__":
    main()
