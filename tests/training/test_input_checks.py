"""Inputs that would give a wrong result without a word."""

import warnings

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GAT
from torch_geometric.utils import to_torch_csr_tensor

from pyg_sage_ext import NeighborLoader, SupervisedSAGE, fit, load
from pyg_sage_ext.graph.direction import EdgeDirectionWarning
from tests.helpers import QUICK, make_community_graph, make_trainer


@pytest.mark.parametrize("shape", [(200,), (200, 3)])
def test_labels_of_minus_one_and_one_are_refused(shape):
    data = make_community_graph()
    data.y = 2 * torch.randint(2, shape) - 1
    with pytest.raises(ValueError, match=r"single class.*y > 0"):
        fit(data, **QUICK)
    model = SupervisedSAGE(8, 3, multilabel=len(shape) == 2)
    with pytest.raises(ValueError, match="single class"):
        make_trainer().fit(model, NeighborLoader(data, [2, 2], batch_size=99))


def test_sparse_class_numbers_are_refused():
    data = make_community_graph()
    data.y = torch.tensor([0, 7, 80_331])[data.y]
    with pytest.raises(ValueError, match="3 classes, but numbers them up to 80,331"):
        fit(data)


def test_a_test_node_never_trains_even_when_it_is_visible():
    data = make_community_graph()
    data.train_mask[:] = True
    with pytest.raises(ValueError, match="and in `val_mask`"):
        fit(data, inductive=False)


@pytest.mark.parametrize("supervised", [True, False])
def test_edge_weights_are_required_after_training_with_them(supervised, tmp_path):
    plain, data = make_community_graph(), make_community_graph()
    data.edge_weight = torch.rand(data.num_edges)
    fit(data, supervised, **QUICK).save(tmp_path)
    model = load(tmp_path)
    batch = next(iter(NeighborLoader(plain, [2, 2])))
    for call in (
        model.embed,
        model.attach,
        lambda data: model(data.x, data.edge_index),
        lambda _: model(batch),
    ):
        with pytest.raises(ValueError, match="trained with `edge_weight`"):
            call(plain)
    adj_t = to_torch_csr_tensor(data.edge_index.flip(0), data.edge_weight, size=(200, 200))
    torch.testing.assert_close(model.embed(Data(data.x, adj_t=adj_t)), model.embed(data))


def test_a_users_encoder_requires_the_edge_attributes_that_it_trained_with():
    data, model = make_community_graph(), SupervisedSAGE(8, 3, encoder=GAT(8, 4, 2, edge_dim=2))
    data.edge_attr = torch.rand(data.num_edges, 2)
    make_trainer(1).fit(model, NeighborLoader(data, [2, 2], batch_size=99))
    with pytest.raises(ValueError, match="trained with `edge_attr`"):
        model.predict(make_community_graph())


def test_edges_in_one_direction_stay_as_given_with_a_warning(backend, tmp_path):
    data = make_community_graph()
    fit(data, **QUICK).save(tmp_path)
    model = load(tmp_path)
    ring = torch.stack([torch.arange(200), torch.arange(200).roll(1)])
    for edge_index in ring, torch.cat([data.edge_index, torch.tensor([[0], [199]])], 1):
        with pytest.warns(EdgeDirectionWarning, match="source to target.*to_undirected"):
            z = model.embed(Data(data.x, edge_index))
        torch.testing.assert_close(z, model.encoder(data.x, edge_index))
    with pytest.warns(EdgeDirectionWarning):
        model.attach(data).add(data.x[:1], torch.tensor([[200], [0]]))
    with warnings.catch_warnings(action="error", category=EdgeDirectionWarning):
        model.embed(data)
        fit(Data(data.x, ring), **QUICK).embed(Data(data.x, ring))


@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.float64, 1.7e9), (torch.float64, 1e15), (torch.float32, 1.6e7)]
)
@pytest.mark.parametrize("supervised", [True, False])
def test_a_large_offset_in_the_features_changes_nothing(dtype, offset, supervised, tmp_path):
    centered = make_community_graph()
    centered.x = (10 * centered.x).round()
    shifted = centered.clone()
    shifted.x = centered.x.to(dtype) + offset
    expected = fit(centered, supervised, **QUICK).embed(centered)
    fit(shifted, supervised, **QUICK).save(tmp_path)
    model = load(tmp_path)
    live = model.attach(shifted)
    live.update_features([3], shifted.x[3:4])
    for z in model.embed(shifted), model.encoder(shifted.x, shifted.edge_index), live.embed():
        torch.testing.assert_close(z, expected, atol=0.03, rtol=0)


def test_seeds_of_64_bits():
    data = make_community_graph()
    first, second = (fit(data, seed=seed, **QUICK).embed(data) for seed in (2**63 + 5, 2**63 + 6))
    assert not torch.allclose(first, second)
    with pytest.raises(ValueError, match="64 bits"):
        fit(data, seed=2**64)


def test_float32_features_are_refused_where_training_needed_float64():
    data = make_community_graph()
    data.x = data.x.double() + 1e9
    model = fit(data, **QUICK)
    data.x = data.x.float()
    with pytest.raises(ValueError, match="pass `x` in float64"):
        model.embed(data)
