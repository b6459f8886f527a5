"""A generated citation graph that grows year by year."""

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from pyg_sage_ext.graph.splits import build_split_masks


def growing_citations(
    papers_a_year: int = 400, years: int = 8, fields: int = 6, words: int = 200, seed: int = 0
) -> Data:
    """Return a graph in which papers mostly cite well-cited earlier ones in their field.

    A field biases its papers' words. The last year tests, and the one before it validates.
    """
    rng = np.random.default_rng(seed)
    count = papers_a_year * years
    year, field = np.arange(count) // papers_a_year, rng.integers(fields, size=count)
    vocabulary = 0.75 / words + 0.25 * rng.dirichlet(np.full(words, 0.3), fields)
    x = torch.from_numpy(rng.multinomial(20, vocabulary[field]) > 0).float()

    citing, cited, citations = [], [], np.ones(count)
    for current_year in range(1, years):
        earlier = year < current_year
        for current_field in range(fields):
            weights = citations * earlier * np.where(field == current_field, 15, 1)
            papers = np.flatnonzero((year == current_year) & (field == current_field)).repeat(4)
            citing.append(papers)
            cited.append(rng.choice(count, len(papers), p=weights / weights.sum()))
        citations = 1 + np.bincount(np.concatenate(cited), minlength=count) ** 0.8

    edges = torch.from_numpy(np.stack([np.concatenate(citing), np.concatenate(cited)]))
    split = torch.from_numpy(year - (years - 3)).clamp(min=0)
    edge_index = to_undirected(edges, num_nodes=count)
    return Data(x, edge_index, y=torch.from_numpy(field), **build_split_masks(split))
