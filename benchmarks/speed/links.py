"""The jobs on a catalogue of a million items, for this package and for one peer of each."""

from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.speed.common import iter_endlessly, time_training
from benchmarks.speed.meter import time_calls
from benchmarks.speed.workloads import ITEM_FEATURES, ITEMS, USERS, Job, load_links

RATES, REVERSE = ("user", "rates", "item"), ("item", "rev_rates", "user")
USERS_PER_STEP, LINKS_PER_USER, HISTORY, SHARED_NEGATIVES, WIDTH = 512, 16, 50, 2048, 128
NEIGHBORS, WALKS, WALK_LENGTH, WALK_SEEDS = 10, 50, 2, 4096
QUERIES, RANK = 1024, 20


def run_job(job: Job, variant: str, seconds: float) -> dict[str, float]:
    if job.kind == "top-k":
        return _time_top_k(variant, seconds)
    if job.kind == "pinsage":
        return _time_pinsage(variant, seconds)
    if variant == "peer":
        return _time_pyg_step(job.device, seconds)
    import pyg_sage_ext as sage
    from benchmarks.speed.ours import time_trainer

    data, has_shortcut = _build_data(), job.kind == "query"
    datamodule = sage.LinkDataModule(
        data, [HISTORY], USERS_PER_STEP, num_negatives=SHARED_NEGATIVES
    )
    encoder = {
        "edge_types": [REVERSE],
        "node_type": "user",
        "other_types": ["item"],
        "num_layers": 1,
    }
    encoder |= {"hidden_channels": WIDTH, "history_channels": 64 * has_shortcut}
    encoder |= {"num_ids": {"item": 1 << 17}} if has_shortcut else {}
    model = sage.LinkSAGE({"user": 1, "item": ITEM_FEATURES}, edge_type=RATES, **encoder)
    if job.kind == "link":
        return time_trainer(model, datamodule, job, seconds)
    model.calibrate(datamodule)
    live, users = model.attach(data), iter_endlessly(torch.randperm(USERS).split(1))
    return time_calls(lambda: live.recommend(next(users), RANK), seconds)


def _build_data() -> Any:
    from torch_geometric.data import HeteroData

    data = HeteroData()
    data["user"].num_nodes, data["item"].x = USERS, torch.randn(ITEMS, ITEM_FEATURES)
    data[RATES].edge_index = load_links()
    return data


def _time_pyg_step(device: str, seconds: float) -> dict[str, float]:
    """The same towers and shared negatives, on as many links of as many users.

    Unlike ours, it leaves those links among the messages, and masks no negative.
    """
    from torch_geometric.nn import SAGEConv

    data = _build_data().to(device)
    degree = data[RATES].edge_index[0].bincount(minlength=USERS)
    start, ranks = degree.cumsum(0) - degree, torch.arange(LINKS_PER_USER, device=device)
    batches = iter_endlessly(torch.randperm(USERS, device=device).split(USERS_PER_STEP))
    sample = (
        _build_pyg_sampler(data) if device == "cpu" else _build_gpu_sampler(data, start, degree)
    )
    inputs = torch.nn.Sequential(
        torch.nn.Linear(ITEM_FEATURES, WIDTH), torch.nn.ReLU(), torch.nn.LayerNorm(WIDTH)
    )
    conv, norm = SAGEConv(WIDTH, WIDTH, root_weight=False), torch.nn.LayerNorm(WIDTH)

    def compute_loss() -> torch.Tensor:
        users = next(batches)
        is_taken = ranks < (degree[users] // 3).clamp(min=1).minimum(degree[users])[:, None]
        x, edges, user_count, items, anchors = sample((start[users, None] + ranks)[is_taken])
        h = inputs(x)
        queries = F.normalize(norm(conv((h, None), edges, (len(h), user_count)).relu())) / 0.2
        rows = torch.randint(ITEMS, (SHARED_NEGATIVES,), device=device)
        negatives = F.normalize(inputs(data["item"].x[rows]))
        scores = (queries[anchors] * F.normalize(h[items])).sum(1)
        return F.softplus((queries @ negatives.t()).logsumexp(1)[anchors] - scores).mean()

    return time_training(
        torch.nn.ModuleList([inputs, conv, norm]).to(device), compute_loss, seconds
    )


def _build_pyg_sampler(data: Any) -> Any:
    """Map link positions to item features, edges, the user count, and the links' two ends."""
    from torch_geometric.loader import LinkNeighborLoader

    from benchmarks.speed.peer_pyg import build_adjacency

    data[REVERSE].edge_index = data[RATES].edge_index.flip(0)
    # pyg-lib returns invalid indices unless each node type is the target of some edge type.
    loader = LinkNeighborLoader(
        data, {RATES: [0], REVERSE: [HISTORY]}, (REVERSE, data[REVERSE].edge_index)
    )

    def sample_links(positions: torch.Tensor) -> tuple[Any, ...]:
        batch = loader(positions)
        x, count = batch["item"].x, batch["user"].num_nodes
        edges = build_adjacency(*batch[REVERSE].edge_index, (count, len(x)))
        return x, edges, count, *batch[REVERSE].edge_label_index

    return sample_links


def _build_gpu_sampler(data: Any, start: torch.Tensor, degree: torch.Tensor) -> Any:
    """`_build_pyg_sampler` in torch's ops, with replacement."""
    link_users, link_items = data[RATES].edge_index

    def sample_links(positions: torch.Tensor) -> tuple[Any, ...]:
        users, anchors = link_users[positions].unique_consecutive(return_inverse=True)
        offsets = torch.rand(len(users), HISTORY, device=users.device) * degree[users, None]
        history = (start[users, None] + offsets.long()).clamp(max=len(link_items) - 1).flatten()
        items, local = link_items[torch.cat([history, positions])].unique(return_inverse=True)
        rows = torch.arange(len(history), device=users.device) // HISTORY
        edges = torch.stack([local[: len(history)], rows])
        return data["item"].x[items], edges, len(users), local[len(history) :], anchors

    return sample_links


def _time_pinsage(variant: str, seconds: float) -> dict[str, float]:
    """One hop. Ours also renumbers the nodes, which DGL leaves to `to_block`."""
    seeds = iter_endlessly(torch.randperm(ITEMS).split(WALK_SEEDS))
    if variant == "peer":
        import dgl

        users, items = load_links()
        graph = dgl.heterograph(
            {RATES: (users, items), REVERSE: (items, users)}, {"user": USERS, "item": ITEMS}
        )
        sampler = dgl.sampling.PinSAGESampler(
            graph, "item", "user", WALK_LENGTH, 0.0, WALKS, NEIGHBORS
        )
        return time_calls(lambda: sampler(next(seeds)), seconds)
    from torch_geometric.sampler import NodeSamplerInput

    from pyg_sage_ext import PinSAGESampler

    sample = PinSAGESampler(_build_data(), RATES, NEIGHBORS, WALKS, WALK_LENGTH).sample_from_nodes
    return time_calls(
        lambda: sample(NodeSamplerInput(None, next(seeds), input_type="item")), seconds
    )


def _time_top_k(variant: str, seconds: float) -> dict[str, float]:
    queries, keys = torch.randn(QUERIES, WIDTH), torch.randn(ITEMS, WIDTH)
    if variant == "peer":
        import faiss

        index = faiss.IndexFlatIP(WIDTH)
        index.add(keys.numpy())
        return time_calls(lambda: index.search(queries.numpy(), RANK), seconds)
    from pyg_sage_ext.inference.top_k import find_top_k

    return time_calls(lambda: find_top_k(queries, keys.split(8192), RANK), seconds)
