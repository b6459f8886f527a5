"""What the loaders accept: masks, sparse adjacencies, direct calls, and one-way edges."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import ToSparseTensor

from pyg_sage_ext import LinkNeighborLoader, NeighborLoader, NeighborSampler, NodeDataModule
from pyg_sage_ext.graph.direction import EdgeDirectionWarning
from tests.helpers import make_community_graph

MASK = np.arange(200) % 50 == 7


@pytest.mark.parametrize(
    "convert",
    [np.array, list, pd.Series, torch.tensor, np.ndarray.tolist, lambda mask: mask.astype(object)],
)
@pytest.mark.parametrize("is_hetero", [False, True])
def test_any_bool_mask_selects_its_nodes(convert, is_hetero):
    data, mask = make_community_graph(), convert(MASK)
    if is_hetero:
        data, mask = data.to_heterogeneous(None, None, ["a"], [("a", "to", "a")]), ("a", mask)
    (batch,) = NeighborLoader(data, [0], mask, batch_size=200)
    assert batch.node_stores[0].n_id.tolist() == [7, 57, 107, 157]


@pytest.mark.parametrize(
    "mask",
    [
        MASK.astype(int),
        MASK.astype(np.uint8),
        MASK.astype(float),
        torch.tensor(MASK).long(),
        MASK[:-1],
    ],
)
def test_an_ambiguous_or_short_mask_is_refused(mask):
    with pytest.raises(ValueError, match="input nodes"):
        NeighborLoader(make_community_graph(), [2], mask)


@pytest.mark.parametrize("cls", [NeighborLoader, LinkNeighborLoader])
def test_each_direct_call_of_collate_fn_samples_afresh(cls):
    options = {"neg_sampling_ratio": 1} if cls is LinkNeighborLoader else {}
    loader = cls(make_community_graph(), [2, 2], filter_per_worker=True, **options)
    next(iter(loader))
    outer = torch.utils.data.DataLoader(range(30), batch_size=30, collate_fn=loader.collate_fn)
    assert len({tuple(batch.n_id.tolist()) for _ in range(3) for batch in outer}) == 3


@pytest.mark.parametrize("remove_edge_index", [False, True])
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
@pytest.mark.parametrize("is_hetero", [False, True])
def test_a_torch_sparse_adjacency_is_sliced(remove_edge_index, layout, is_hetero):
    data, seeds = make_community_graph(), None
    data.edge_weight = torch.rand(data.num_edges)
    dense = torch.zeros(200, 200).index_put(tuple(data.edge_index.flip(0)), data.edge_weight)
    if is_hetero:
        data, seeds = data.to_heterogeneous(None, None, ["a"], [("a", "to", "a")]), "a"
    data = ToSparseTensor(remove_edge_index=remove_edge_index, layout=layout)(data)
    batch = next(iter(NeighborLoader(data, [-1], seeds, batch_size=5)))
    store, n_id = batch.edge_stores[0], batch.node_stores[0].n_id
    assert store.adj_t.layout == layout
    assert ("edge_index" in store) != remove_edge_index
    torch.testing.assert_close(store.adj_t.to_dense()[:5], dense[:5, n_id])
    assert "adj_t" in data.edge_stores[0]


def test_sample_direction():
    assert NeighborSampler(
        make_community_graph(), [2], sample_direction="forward"
    ).num_neighbors.values == [2]
    with pytest.raises(ValueError, match=r"sample_direction.*flip"):
        NeighborSampler(make_community_graph(), [2], sample_direction="backward")


def test_seeds_that_no_edge_points_to_get_a_warning():
    edge_index = torch.tensor([[0, 1, 2], [3, 3, 4]])
    data, hetero = (
        Data(torch.randn(5, 2), edge_index, y=torch.tensor([0, 1, 0, -1, -1])),
        HeteroData(),
    )
    hetero["user"].x = hetero["item"].x = data.x
    hetero["user", "buys", "item"].edge_index = edge_index
    for build in (
        lambda: NeighborLoader(data, [2], torch.arange(3)),
        lambda: NeighborLoader(hetero, [2], "user"),
        lambda: LinkNeighborLoader(hetero, [2], ("user", "buys", "item")),
        lambda: NodeDataModule(data),
    ):
        with pytest.warns(EdgeDirectionWarning, match="source to target.*to_undirected"):
            build()
    with warnings.catch_warnings(action="error", category=EdgeDirectionWarning):
        assert next(iter(NeighborLoader(data, [2], torch.tensor([3])))).num_edges == 2
