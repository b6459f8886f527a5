import json
from pathlib import Path

import numpy as np
import pytest
import torch

from pyg_sage_ext import SupervisedSAGE, fit, load, open_graph, read_tables
from tests.helpers import AGGREGATORS, make_community_graph

STORED = Path(__file__).parents[1] / "data"
STORED_TABLES = STORED / "v1" / "edges.csv", STORED / "v1" / "nodes.csv"


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("supervised", [True, False])
def test_a_loaded_model_reads_and_embeds_as_before(aggregator, supervised, tables, tmp_path):
    graph = read_tables(*tables, "team")
    model = fit(graph, supervised, aggregator, hidden_channels=16, max_epochs=1)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    repeated = read_tables(*tables, schema=loaded.schema)
    assert type(loaded) is type(model)
    assert torch.equal(loaded.embed(repeated), model.embed(graph))
    assert {path.suffix for path in (tmp_path / "model").iterdir()} == {".json", ".safetensors"}


def test_nothing_is_overwritten_unless_asked(tmp_path):
    first, second, data = SupervisedSAGE(8, 3), SupervisedSAGE(8, 3), make_community_graph()
    first.save(tmp_path)
    with pytest.raises(FileExistsError):
        second.save(tmp_path)
    assert torch.equal(load(tmp_path).predict(data), first.predict(data))
    second.save(tmp_path, overwrite=True)
    assert torch.equal(load(tmp_path).predict(data), second.predict(data))
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("pattern", ["config.json", "*.safetensors"])
def test_a_truncated_model_is_refused(pattern, tmp_path):
    SupervisedSAGE(8, 3).save(tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is damaged"):
        load(tmp_path)


def test_a_newer_model_is_refused(tmp_path):
    SupervisedSAGE(8, 3).save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 3}))
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        load(tmp_path)


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("name", ["supervised", "unsupervised"])
def test_every_format_version_opens(version, name):
    """Never regenerate these files: they represent what users have stored."""
    directory = STORED / version
    model, expected = load(directory / name), np.load(directory / f"{name}.npy")
    checkpoint = type(model).load_from_checkpoint(directory / f"{name}.ckpt")
    assert checkpoint.schema == model.schema
    for graph in open_graph(directory / "graph"), read_tables(*STORED_TABLES, schema=model.schema):
        out = model.predict(graph) if name == "supervised" else model.embed(graph)
        torch.testing.assert_close(out, torch.from_numpy(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("aggregator", ["gcn", "pool", "lstm"])
def test_version_1_aggregators_give_the_same_embeddings(aggregator):
    model = load(STORED / "v1" / aggregator)
    expected = torch.from_numpy(np.load(STORED / "v1" / f"{aggregator}.npy"))
    graph = read_tables(*STORED_TABLES, schema=model.schema)
    for actual in model.embed(graph), model.attach(graph).embed():
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
