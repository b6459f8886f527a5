"""Every draw against its exact distribution."""

import itertools

import pytest
import scipy.stats
import torch
from scipy.stats import chisquare

from pyg_sage_ext import NodeDataModule
from pyg_sage_ext.backends.formulas import hash_counter
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.random import derive_seed
from pyg_sage_ext.sampling.neighbor import sample_neighbors
from pyg_sage_ext.sampling.walks import (
    build_negative_distribution,
    sample_negatives,
    sample_random_walks,
    sample_walk_positives,
)
from tests.helpers import make_community_graph

COUNT = 20_000

# A triangle with a tail, and an isolated node.
PAIRS = torch.tensor([[0, 1, 2, 2], [1, 2, 0, 3]])
KITE = CSR.from_edges(*torch.cat([PAIRS, PAIRS.flip(0)], 1), (5, 5))


def assert_distributed(outcomes, expected):
    """`expected` maps each possible outcome, a tuple, to a weight."""
    found = [tuple(row) for row in outcomes.view(len(outcomes), -1).tolist()]
    assert set(found) <= set(expected)
    total = sum(expected.values())
    counts = [found.count(outcome) for outcome in expected]
    assert (
        chisquare(counts, [len(found) * weight / total for weight in expected.values()]).pvalue
        > 1e-3
    )


def sample_offsets(degree, fanout, replace, weight=None):
    start = torch.full((COUNT,), 1)
    weight = None if weight is None else torch.tensor([9, *weight], dtype=torch.double)
    return (
        sample_neighbors(start, start + degree, fanout, replace, 7, weight)[1].view(COUNT, -1) - 1
    )


@pytest.mark.parametrize("backend", ["cpu", "reference"], indirect=True)
def test_neighbours(backend):
    assert_distributed(
        sample_offsets(6, 3, False).sort().values,
        dict.fromkeys(itertools.combinations(range(6), 3), 1),
    )
    assert_distributed(
        sample_offsets(3, 3, True), dict.fromkeys(itertools.product(range(3), repeat=3), 1)
    )


def test_weighted_neighbours():
    weight = [1, 0, 2, 5, 3]
    pairs = [(a, b) for a, b in itertools.product(range(5), repeat=2) if weight[a] and weight[b]]
    assert_distributed(
        sample_offsets(5, 2, True, weight), {(a, b): weight[a] * weight[b] for a, b in pairs}
    )
    successive = {(a, b): weight[a] * weight[b] / (11 - weight[a]) for a, b in pairs if a != b}
    assert_distributed(sample_offsets(5, 2, False, weight), successive)
    assert sample_offsets(5, 9, False, weight).sort().values.unique(dim=0).tolist() == [
        [0, 2, 3, 4]
    ]


def test_walks():
    expected = {(0, 1, 0): 3, (0, 1, 2): 3, (0, 2, 0): 2, (0, 2, 1): 2, (0, 2, 3): 2}
    assert_distributed(
        sample_random_walks(KITE, torch.zeros(COUNT, dtype=torch.long), 2, 1), expected
    )
    assert sample_random_walks(KITE, torch.tensor([4]), 2, 1).tolist() == [[4, 4, 4]]


def test_positives_are_other_nodes_of_the_walk():
    partners = sample_walk_positives(KITE, torch.zeros(COUNT, dtype=torch.long), 2, 1)
    assert_distributed(partners, {(1,): 3 + 1.5 + 1, (2,): 1.5 + 2 + 1 + 1, (3,): 1})


def test_negatives():
    expected = {(node,): degree**0.75 for node, degree in enumerate([2, 2, 3, 1])}
    assert_distributed(sample_negatives(build_negative_distribution(KITE), COUNT, 3), expected)


def test_the_hash_is_splitmix64_in_torch_and_in_kernels():
    first_output = 0xE220A8397B1DCDAF  # Of SplitMix64 from the seed 0.
    assert hash_counter(0, torch.tensor(0)).item() == derive_seed(0, 0) == first_output % 2**63
    counters = torch.randint(-(2**62), 2**62, (50,))
    assert hash_counter(5, counters).tolist() == [
        derive_seed(5, counter) for counter in counters.tolist()
    ]


@pytest.mark.parametrize("max_degree", [3, 100])
def test_layer_sampling_is_uniform_for_each_node(max_degree, backend, monkeypatch):
    """All 10 pairs of five neighbours are equally likely, by keys or, for a hub, without them."""
    monkeypatch.setattr("pyg_sage_ext.sampling.neighbor._MAX_KEYED_DEGREE", max_degree)
    col = torch.tensor([0, 1, 2, 3, 4, 7, 1 << 20, 2, 1 << 21, 3, 5], dtype=torch.int32)
    start, stop = torch.tensor([0, 5, 10]), torch.tensor([5, 10, 11])
    samples = torch.stack(
        [
            sample_neighbors(start, stop, 2, False, derive_seed(0, n), col=col)[1]
            for n in range(1500)
        ]
    )
    assert (samples[:, 4] == 10).all()
    for pairs in samples[:, :2], samples[:, 2:4]:
        counts = pairs.sort().values.unique(dim=0, return_counts=True)[1]
        assert len(counts) == 10
        assert scipy.stats.chisquare(counts).pvalue > 1e-3


def test_layer_sampling_shrinks_a_batch():
    data, sizes = make_community_graph(3000, degree=100), []
    for layer_sampling in False, None:
        batch = next(
            iter(NodeDataModule(data, [5], 200, layer_sampling=layer_sampling).train_dataloader())
        )
        assert len(batch.blocks[0].edges[None].col) == 1000
        sizes.append(len(batch.n_id))
    assert sizes[1] < 0.6 * sizes[0]
