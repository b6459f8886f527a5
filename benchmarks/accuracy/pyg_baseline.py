"""The script that a capable PyG user writes: residual `SAGEConv` blocks on the whole graph."""

import copy
import functools
import time

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import SAGEConv

from pyg_sage_ext.evaluation.probe import Splits
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.training.metrics import compute_classification_scores

STEPS, VALIDATION_INTERVAL, WIDTH, DROPOUT = 150, 5, 128, 0.3


class ResidualSAGE(torch.nn.Module):
    def __init__(self, in_channels: int, num_classes: int, num_blocks: int) -> None:
        super().__init__()
        self.lin, self.head = (
            torch.nn.Linear(in_channels, WIDTH),
            torch.nn.Linear(WIDTH, num_classes),
        )
        self.convs = torch.nn.ModuleList(SAGEConv(WIDTH, WIDTH) for _ in range(num_blocks))
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(WIDTH) for _ in range(num_blocks + 1))

    def forward(self, x: Tensor, adjacency: Tensor) -> Tensor:
        h = F.dropout(x @ self.lin.weight.t() + self.lin.bias, DROPOUT, self.training)
        for conv, norm in zip(self.convs, self.norms, strict=False):
            h = h + F.dropout(F.gelu(conv(norm(h), adjacency)), DROPOUT, self.training)
        return self.head(self.norms[-1](h))


def run_residual_script(splits: Splits, num_blocks: int) -> dict[str, float]:
    """Return the test scores of the best weights on validation, and the seconds of training."""
    start, x, nodes = time.perf_counter(), splits.graphs["test"].x.to_dense(), splits.nodes["train"]
    is_sparse = x.count_nonzero() < 0.1 * x.numel()
    if not ((x == 0) | (x == 1)).all():
        x, is_sparse = (x - x[nodes].mean(0)) / x[nodes].std(0).clamp(min=1e-6), False
    y, multilabel = splits.y[nodes], splits.y.dim() == 2
    model = ResidualSAGE(x.size(1), y.size(1) if multilabel else int(y.max()) + 1, num_blocks)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, fused=True)

    @functools.cache
    def get_inputs(split: str) -> tuple[Tensor, Tensor, Tensor]:
        features, adjacency, rows = _extract_inputs(x, splits.graphs[split], splits.nodes[split])
        return features.to_sparse_csr() if is_sparse else features, adjacency, rows

    def compute_logits(split: str) -> Tensor:
        features, adjacency, rows = get_inputs(split)
        return model(features, adjacency)[rows]

    @torch.no_grad()
    def predict_split(split: str) -> Tensor:
        model.eval()
        out = compute_logits(split)
        return out.sigmoid() if multilabel else out.softmax(1)

    best, weights, y_val = -1.0, model.state_dict(), splits.y[splits.nodes["val"]]
    is_ranked = multilabel or model.head.out_features == 2
    for step in range(1, STEPS + 1):
        model.train().zero_grad()
        loss = F.binary_cross_entropy_with_logits if multilabel else F.cross_entropy
        loss(compute_logits("train"), y.float() if multilabel else y).backward()
        optimizer.step()
        if step % VALIDATION_INTERVAL == 0:
            scores = compute_classification_scores(predict_split("val"), y_val)
            if (score := scores["roc_auc" if is_ranked else "micro_f1"]) > best:
                best, weights = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    timing = {"seconds": time.perf_counter() - start}
    return splits.score_with_threshold(functools.cache(predict_split)) | timing


def _extract_inputs(x: Tensor, graph: IndexedGraph, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Features, edges and the rows of `nodes`, without the other nodes that have no edge."""
    csr = graph.csr
    is_kept = (csr.degree > 0).index_fill(0, nodes, True)
    row = is_kept.cumsum(0) - 1
    csr = csr.select_targets(is_kept.nonzero()[:, 0])
    return x[is_kept], _to_adjacency(csr.with_sources(row[csr.col], csr.num_dst)), row[nodes]


def _to_adjacency(csr: CSR) -> Tensor:
    size = csr.num_dst, csr.num_src
    return torch.sparse_csr_tensor(csr.ptr, csr.col.long(), torch.ones(len(csr.col)), size)
