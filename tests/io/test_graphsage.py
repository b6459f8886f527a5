import json

import numpy as np
import pytest

from pyg_sage_ext import read_graphsage


def write_files(directory, ids, links, classes, flagless=()):
    nodes = [{"id": name, "val": False, "test": quantile == 2} for quantile, name in enumerate(ids)]
    files = {
        "G": {
            "nodes": nodes + [{"id": name} for name in flagless],
            "links": [{"source": source, "target": target} for source, target in links],
        },
        "class_map": dict(zip(ids, classes, strict=True)),
        "id_map": {name: len(ids) - 1 - quantile for quantile, name in enumerate(ids)},
    }
    for name, content in files.items():
        (directory / f"g-{name}.json").write_text(json.dumps(content))
    np.save(directory / "g-feats.npy", np.arange(len(ids))[:, None])
    return directory / "g"


@pytest.mark.parametrize("links", [[(0, 1), (0, 3)], [("a", "b"), ("a", "d")]])
def test_links_by_position_and_by_id(links, tmp_path):
    graph = read_graphsage(write_files(tmp_path, "abc", links, [0, 1, 1], flagless="d"))
    data = graph.data
    assert graph.node_ids == ["a", "b", "c"]
    assert data.edge_index.tolist() == [[1, 0], [0, 1]]
    assert data.x[:, 0].tolist() == [2, 1, 0]
    assert data.y.tolist() == [0, 1, 1]
    assert data.test_mask.tolist() == [False, False, True]


def test_links_that_could_be_either_need_the_option(tmp_path):
    prefix = write_files(tmp_path, [2, 0, 1], [(0, 1)], [[0, 1], [1, 1], [1, 0]])
    with pytest.raises(ValueError, match="links='ids'"):
        read_graphsage(prefix)
    assert read_graphsage(prefix, links="ids").data.edge_index[0].tolist() == [2, 1]
    data = read_graphsage(prefix, links="positions").data
    assert data.edge_index[0].tolist() == [1, 0]
    assert data.y.tolist() == [[0, 1], [1, 1], [1, 0]]


def test_a_truncated_file_is_named(tmp_path):
    prefix = write_files(tmp_path, "abc", [], [0, 1, 1])
    (tmp_path / "g-class_map.json").write_text('{"a": 0, "b')
    with pytest.raises(ValueError, match=r"class_map\.json is not JSON"):
        read_graphsage(prefix)


def test_real_samples(shared_data):
    cora = read_graphsage(shared_data / "graphsage_format_cora" / "cora").data
    source, target = cora.y[cora.edge_index]
    assert cora.num_edges == 10_556
    assert (source == target).float().mean() > 0.8
    data = read_graphsage(shared_data / "graphsage_format_random" / "data").data
    assert (data.x.shape, data.y.shape) == ((1000, 100), (1000, 121))
    assert data.test_mask.sum() == 199
