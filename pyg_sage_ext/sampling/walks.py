"""The samples of the unsupervised loss: positives from random walks, and negatives by degree."""

import functools

import torch
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.formulas import Seed
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.random import derive_seed, generate_random_bits


def sample_random_walks(csr: CSR, start: Tensor, length: int, seed: Seed) -> Tensor:
    """Return uniform walks `[len(start), length + 1]`. A node without neighbours repeats."""
    walks = start[:, None].repeat(1, length + 1)
    if csr.col.size(0) == 0:
        return walks
    take_step = functools.partial(
        get_backend(start).sample_walk_step, csr.ptr[:-1], csr.ptr[1:], csr.col
    )
    for step in range(length):
        walks[:, step + 1] = take_step(walks[:, step], seed, step)
    return walks


def sample_walk_positives(csr: CSR, start: Tensor, length: int, seed: Seed) -> Tensor:
    """Return a uniform other node of a new walk from each of `start`, or if none, itself."""
    visited = sample_random_walks(csr, start, length, derive_seed(seed, 0))[:, 1:]
    ranks = generate_random_bits(derive_seed(seed, 1), visited.numel(), start.device)
    ranks = ranks.view_as(visited)
    chosen = ranks.masked_fill_(visited == start[:, None], -1).argmax(1, keepdim=True)
    return visited.gather(1, chosen)[:, 0]


def build_negative_distribution(csr: CSR) -> Tensor:
    """Return the cumulative weights of the nodes: their degree to the power of 0.75."""
    # An edge's two ends both count, so that a directed graph's sources can be negatives.
    degree = csr.degree + torch.bincount(csr.col, minlength=csr.num_dst)
    # Summed on the CPU, as CUDA's floating-point `cumsum` is not deterministic.
    return degree.cpu().double().pow_(0.75).cumsum_(0).to(degree.device)


def sample_negatives(cumulative: Tensor, count: int, seed: Seed) -> Tensor:
    """Return `count` independent nodes, given their `cumulative` weights."""
    return get_backend(cumulative).sample_cumulative(cumulative, count, seed)
