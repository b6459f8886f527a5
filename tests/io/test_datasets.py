"""PPI and Reddit, on small files in their formats."""

import json

import numpy as np
import pytest
import scipy.sparse

from pyg_sage_ext import fit
from pyg_sage_ext.io.datasets import load_dataset
from tests.helpers import make_community_graph


def write_ppi(directory):
    data = make_community_graph(30)
    links = [{"source": s, "target": t} for s, t in data.edge_index.t().tolist()]
    graph = {"directed": False, "multigraph": False, "graph": {}, "links": links}
    for split in "train", "valid", "test":
        nodes = [{"id": node} for node in range(30)]
        (directory / f"{split}_graph.json").write_text(json.dumps(graph | {"nodes": nodes}))
        np.save(directory / f"{split}_feats.npy", data.x.numpy())
        np.save(directory / f"{split}_labels.npy", np.eye(3)[data.y])
        np.save(directory / f"{split}_graph_id.npy", np.ones(30, int))


def write_reddit(directory):
    data = make_community_graph(90)
    entries = np.ones(data.num_edges), data.edge_index.numpy()
    scipy.sparse.save_npz(directory / "adj_full.npz", scipy.sparse.csr_matrix(entries, (90, 90)))
    np.save(directory / "feats.npy", data.x.numpy())
    (directory / "class_map.json").write_text(json.dumps(dict(enumerate(data.y.tolist()))))
    roles = dict(zip(("tr", "va", "te"), np.arange(90).reshape(3, 30).tolist(), strict=True))
    (directory / "role.json").write_text(json.dumps(roles))


@pytest.mark.parametrize(("name", "write"), [("ppi", write_ppi), ("reddit", write_reddit)])
def test_reads_and_trains(name, write, tmp_path):
    write(tmp_path)
    before, data = sorted(tmp_path.rglob("*")), load_dataset(name, tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
    assert data.test_mask.tolist() == [False] * 60 + [True] * 30
    assert data.num_edges > 300
    model = fit(data, hidden_channels=8, max_epochs=1)
    assert model.multilabel == (name == "ppi")
    assert model.predict(data).shape == (90, 3)
