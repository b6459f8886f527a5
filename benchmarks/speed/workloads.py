"""The generated graphs and the jobs on them. The peers' environments import this too."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch


@dataclass(frozen=True)
class Shape:
    nodes: int
    edges: int
    features: int
    max_degree: int
    classes: int = 41
    fanout: tuple[int, ...] = (25, 10)
    batch: int = 512
    width: int = 256


SHAPES = {
    "reddit-sized": Shape(232_965, 22_000_000, 602, 5_400),
    "products-like": Shape(600_000, 29_000_000, 100, 5_400, 47, (15, 10, 5)),
    "arxiv-sized": Shape(169_343, 2_300_000, 128, 1_100),
    "cora-sized": Shape(2_708, 10_556, 1_433, 170, 7),
    "32-small-graphs": Shape(640, 1_400, 64, 5, 32, width=64),
    # Nothing was tuned on these two.
    "narrow": Shape(1_000_000, 12_000_000, 48, 2_000, 10, (10, 10), 2048, 96),
    "wide": Shape(80_000, 5_000_000, 768, 3_000, 20, (15, 15), 128, 512),
}


@dataclass(frozen=True)
class Job:
    """`kind` is "step", "unsupervised", "layer", "embed", or one of `loaders` or `links`."""

    kind: str
    shape: str
    aggregator: str = "mean"
    threads: int = 0
    workers: int = 0
    precision: str = "32-true"
    device: str = "cpu"

    def __str__(self) -> str:
        has_model = (
            self.kind != "sample" and "loader" not in self.kind and self.shape != "catalogue"
        )
        words = [
            self.kind,
            self.shape,
            has_model and self.aggregator,
            self.threads and f"{self.threads} thread",
            self.workers and f"{self.workers} workers",
            "bf16" in self.precision and self.precision,
            self.device != "cpu" and self.device,
        ]
        return " ".join(filter(None, words))


def generate_edges(shape: Shape, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """(One direction of each edge, communities): heavy tails, 75% inside, shuffled ids."""
    count, pairs = shape.nodes, shape.edges // 2
    weight = rng.pareto(2.0, count) + 0.3
    weight = np.minimum(weight, 0.97 * shape.max_degree * weight.sum() / shape.edges)
    ends = np.concatenate([[0], weight.cumsum()])
    community = np.arange(count) * shape.classes // count
    bounds = ends[np.searchsorted(community, np.arange(shape.classes + 1))]
    source = np.repeat(np.arange(count), rng.multinomial(pairs, weight / weight.sum()))
    inside, source_community = rng.random(pairs) < 0.75, community[source]
    low, high = (
        np.where(inside, bounds[source_community], 0),
        np.where(inside, bounds[source_community + 1], ends[-1]),
    )
    target = np.searchsorted(ends, rng.uniform(low, high), "right").clip(1, count) - 1
    name = rng.permutation(count)
    return name[np.stack([source, target])][:, rng.permutation(pairs)], community[name.argsort()]


@functools.cache
def load_graph(name: str, device: str = "cpu") -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """(x, unsorted edge_index, y), kept in the temporary directory for all implementations."""
    path = Path(tempfile.gettempdir(), f"pyg-sage-benchmark-{name}.npz")
    if not path.exists():
        shape, rng = SHAPES[name], np.random.default_rng(0)
        edges, y = generate_edges(shape, rng)
        x = rng.standard_normal((shape.nodes, shape.features), np.float32)
        x += 0.1 * rng.standard_normal((shape.classes, shape.features), np.float32)[y]
        np.savez(path, x=x, edge_index=np.concatenate([edges, edges[::-1]], 1), y=y)
    with np.load(path) as arrays:
        # Copied into torch's own memory, where a data set's tensors would be.
        x, edge_index, y = (
            torch.tensor(arrays[key], device=device).contiguous()
            for key in ("x", "edge_index", "y")
        )
    return x, edge_index, y


USERS, ITEMS, LINKS, ITEM_FEATURES = 500_000, 1_000_000, 20_000_000, 32


def load_links() -> torch.Tensor:
    """The (user, item) links of the shape "catalogue", with heavy-tailed degrees at both ends."""
    path = Path(tempfile.gettempdir(), "pyg-sage-benchmark-catalogue.npy")
    if not path.exists():
        rng, ends = np.random.default_rng(0), []
        for count, limit in (USERS, 100), (ITEMS, 1000):
            weight = np.minimum(rng.pareto(1.5, count) + 0.3, limit)
            ends.append(np.repeat(np.arange(count), rng.multinomial(LINKS, weight / weight.sum())))
        np.save(path, np.stack([ends[0], rng.permutation(ends[1])]))
    return torch.from_numpy(np.load(path))
