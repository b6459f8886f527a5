"""Typed node classification on IMDB, beside `to_hetero`: `python -m benchmarks.typed`."""

import argparse
import time
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import ToUndirected

from benchmarks.accuracy.graphs import read_imdb
from pyg_sage_ext import fit
from pyg_sage_ext.evaluation.recommendation import build_matrix

STEPS = 100


def predict_to_hetero(data: HeteroData) -> Tensor:
    """Train PyG's two-layer model inductively, and return its best step's labels."""
    data, films = ToUndirected()(data.clone()), data["film"]
    for role in "director", "actor":
        data[role].x = torch.ones(data[role].num_nodes, 1)
    train, val = (data.subgraph({"film": mask}) for mask in (films.train_mask, ~films.test_mask))
    model = to_hetero(GraphSAGE(-1, 128, 2, 3, dropout=0.5), data.metadata())

    def compute_logits(graph: HeteroData) -> Tensor:
        return model(graph.x_dict, graph.edge_index_dict)["film"]

    compute_logits(train)  # Materialises the lazy weights.
    optimizer, best, labels = torch.optim.AdamW(model.parameters(), 5e-3), -1.0, films.y
    for _ in range(STEPS):
        model.train().zero_grad()
        F.cross_entropy(compute_logits(train), train["film"].y).backward()
        optimizer.step()
        with torch.no_grad():
            model.eval()
            hits = (compute_logits(val).argmax(1) == val["film"].y)[val["film"].val_mask]
            if hits.float().mean() > best:
                best, labels = float(hits.float().mean()), compute_logits(data).argmax(1)
    return labels


def predict_metapath(data: HeteroData) -> Tensor:
    """A logistic regression on features and one-hot ids along metapaths. It sees all films."""
    films = data["film"]
    x, y = scipy.sparse.csr_array(films.x.numpy()), films.y.numpy()
    blocks = [x]
    for role in "director", "actor":
        links = build_matrix(data["film", "has", role].edge_index, (len(y), data[role].num_nodes))
        two_hops = normalize(links, "l1") @ normalize(links.T, "l1")
        blocks += [normalize(links, "l1"), two_hops, two_hops @ x]
    x, is_train, is_val = (
        scipy.sparse.hstack(blocks).tocsr(),
        films.train_mask.numpy(),
        films.val_mask.numpy(),
    )
    models = [
        LogisticRegression(C=c, max_iter=500).fit(x[is_train], y[is_train]) for c in (0.3, 1, 3, 10)
    ]
    return torch.tensor(max(models, key=lambda model: model.score(x[is_val], y[is_val])).predict(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of real graphs")
    parser.add_argument("--seeds", type=int, default=3, help="each is also a random split")
    args = parser.parse_args()
    methods = {
        "metapath": predict_metapath,
        "to_hetero": predict_to_hetero,
        "fit": lambda data: fit(data).predict_labels(data),
    }
    for name, predict in methods.items():
        scores, start = [], time.perf_counter()
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            films = (data := read_imdb(args.data, seed))["film"]
            scores.append(float((predict(data) == films.y)[films.test_mask].float().mean()))
        seconds = (time.perf_counter() - start) / args.seeds
        print(
            f"{name}: {100 * np.mean(scores):.1f} ± {100 * np.std(scores):.1f} in {seconds:.0f} s"
        )


if __name__ == "__main__":
    main()
