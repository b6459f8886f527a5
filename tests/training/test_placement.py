"""What is placed on a device, with the meta device in the role of a GPU."""

import pytest
import torch

from pyg_sage_ext import NodeDataModule
from pyg_sage_ext.training.placement import GraphPlacement
from tests.helpers import make_community_graph


@pytest.mark.parametrize("spare_bytes", [-1, 0, 10**6])
def test_features_and_then_edges_move_if_they_fit(spare_bytes, monkeypatch):
    data = NodeDataModule(make_community_graph())
    free_bytes = 2 * (data.graph.x.nbytes + spare_bytes)
    monkeypatch.setattr("pyg_sage_ext.training.placement.get_free_bytes", lambda _: free_bytes)
    placement = GraphPlacement(torch.device("meta"))
    train, val = (placement.move_graph(graph, True) for graph in (data.train_graph, data.val_graph))
    assert train.x.values.is_meta == (spare_bytes >= 0)
    assert train.csr.col.is_meta == val.csr.col.is_meta == (spare_bytes > 0)
    assert train.x.values is val.x.values
    assert not placement.move_graph(data.train_graph, False).csr.col.is_meta
