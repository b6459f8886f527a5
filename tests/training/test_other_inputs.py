"""The modules with loaders, encoders and arguments that are not ours."""

import lightning
import numpy as np
import pytest
import torch
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, SGConv

from pyg_sage_ext import NeighborLoader, NodeDataModule, SupervisedSAGE, fit, load
from pyg_sage_ext.training import external_encoder
from tests.helpers import make_community_graph


def train_model(model, data, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet, **options).fit(model, data)
    return model


def test_a_whole_graph_as_a_batch_trains_on_its_train_mask_alone():
    data, weights = make_community_graph(), []
    for shift in range(2):
        torch.manual_seed(0)
        data.y[~data.train_mask] = shift
        weights.append(train_model(SupervisedSAGE(8, 3), DataLoader([data])).state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("option", [{"shortcut_share": 0.5}, {"class_weight": "balanced"}])
def test_fitted_options_require_our_data_module(option):
    with pytest.raises(ValueError, match="our data module"):
        train_model(
            SupervisedSAGE(8, 3, **option),
            NeighborLoader(make_community_graph(), [2, 2], batch_size=99),
        )


def test_further_training_is_in_training_mode_and_keeps_the_scaling():
    data = make_community_graph()
    model = train_model(SupervisedSAGE(8, 3), NeighborLoader(data, [2, 2], batch_size=99)).eval()
    scale = 1 / data.x[data.train_mask].std(0, correction=0)
    data.x = 2 * data.x
    train_model(model, NodeDataModule(data))
    assert model.encoder.training
    torch.testing.assert_close(model.encoder.scaler.scale, scale)


@pytest.mark.parametrize("max_edges", [0, 10**6])
def test_a_layer_of_several_hops_embeds_exactly(max_edges, monkeypatch):
    monkeypatch.setattr(external_encoder, "_MAX_SINGLE_BATCH_EDGES", max_edges)
    data, encoder = make_community_graph(degree=3), SGConv(8, 4, K=4).double()
    expected = encoder(data.x.double(), data.edge_index)[[7, 2]]
    torch.testing.assert_close(SupervisedSAGE(8, 3, encoder=encoder).embed(data, [7, 2]), expected)


def test_a_cached_layer_is_refused():
    with pytest.raises(ValueError, match="cached=True"):
        SupervisedSAGE(8, 3, encoder=GCN(8, 4, 2, cached=True))


def test_numpy_scalars_as_arguments(tmp_path):
    model = SupervisedSAGE(8, 3, hidden_channels=np.int64(4), dropout=np.float32(0.5))
    model.save(tmp_path)
    data = make_community_graph()
    assert torch.equal(load(tmp_path).embed(data, np.int64(3)), model.embed(data, [3]))


@pytest.mark.parametrize("precision", ["64-true", "bf16-true", "bf16-mixed"])
def test_fit_in_other_precisions(precision):
    data = make_community_graph()
    model = fit(data, hidden_channels=16, max_epochs=6, precision=precision, callbacks=None)
    assert (model.predict(data).argmax(1) == data.y).float().mean() > 0.8


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_live_graph_is_independent_of_the_autograd_mode(mode):
    data, model, edges = (
        make_community_graph(),
        SupervisedSAGE(8, 3),
        torch.tensor([[0, 200], [200, 0]]),
    )
    with mode():
        live = model.attach(data)
    expected = model.attach(data).add(data.x[:1], edges)
    torch.testing.assert_close(live.add(data.x[:1], edges), expected)
