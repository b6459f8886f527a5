import json
import zlib

import numpy as np
import pandas as pd
import pytest
import torch

from pyg_sage_ext import fit, open_graph, prepare, read_tables
from pyg_sage_ext.backends import load_backend
from pyg_sage_ext.graph.indexed import IndexedGraph, Relation
from pyg_sage_ext.graph.summary import summarize_graph
from pyg_sage_ext.io.tables import edge_table
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.sampling.neighbor import SamplingConfig, sample_subgraph

QUICK = {"hidden_channels": 8, "max_epochs": 1}


@pytest.mark.parametrize("options", [{}, {"columns": []}, {"weight": "w", "directed": True}])
@pytest.mark.parametrize("supervised", [True, False])
def test_a_graph_directory_equals_its_tables(options, supervised, tables, tmp_path, monkeypatch):
    monkeypatch.setattr(edge_table, "_BATCH", 50)
    edges = pd.read_csv(tables[0]).assign(w=lambda frame: frame.index % 3 + 1)
    prepare(edges, tables[1], tmp_path / "graph", label="team", **options)
    on_disk, in_memory = (
        open_graph(tmp_path / "graph"),
        read_tables(edges, tables[1], "team", **options),
    )
    assert list(on_disk.node_ids) == in_memory.node_ids
    expected = fit(in_memory, supervised, **QUICK).embed(in_memory)
    model = fit(on_disk, supervised, **QUICK)
    monkeypatch.setattr(load_backend("cpu").TUNING, "max_buffer_bytes", 100)
    torch.testing.assert_close(model.embed(on_disk), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("aggregator", ["mean", "pool"])
def test_features_in_16_bits(dtype, aggregator, tables, tmp_path):
    prepare(*tables, tmp_path / "graph", label="team", dtype=dtype)
    graph = open_graph(tmp_path / "graph")
    model = fit(graph, aggregator=aggregator, **QUICK)
    assert graph.data.x.dtype == getattr(torch, dtype)
    rounded = read_tables(*tables, "team")
    rounded.data.x = rounded.data.x.to(graph.data.x.dtype).float()
    torch.testing.assert_close(model.embed(graph), model.embed(rounded), atol=1e-3, rtol=0)


def test_any_damaged_file_is_refused(tables, tmp_path):
    prepare(*tables, directory := tmp_path / "graph", label="team")
    for path in directory.iterdir():
        content = path.read_bytes()
        for damaged in content[:-1], bytes([content[0] ^ 1]) + content[1:]:
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="is damaged"):
                open_graph(directory)
        path.write_bytes(content)


@pytest.mark.parametrize("name", ["col.bin", "ptr.bin"])
def test_bad_indices_are_refused_even_with_a_good_checksum(name, tables, tmp_path):
    prepare(*tables, directory := tmp_path / "graph")
    manifest = json.loads((directory / "graph.json").read_text())
    path = directory / manifest["files"][name]["file"]
    values = np.fromfile(path, np.int32)
    values[10] = 10**6
    values.tofile(path)
    manifest["files"][name]["crc32"] = zlib.crc32(path.read_bytes())
    (directory / "graph.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="is damaged"):
        open_graph(directory)


def test_edge_offsets_past_two_to_the_31(tmp_path):
    """Node 0 has 2**31 edges in a sparse file, so those of node 1 lie beyond them."""
    col = torch.from_numpy(np.memmap(tmp_path / "col", np.int32, "w+", shape=2**31 + 3))
    col[-3:] = torch.tensor([2, 3, 2])
    csr = CSR(torch.tensor([0, 2**31, 2**31 + 3, 2**31 + 3, 2**31 + 3]), col, 4)
    assert csr.select_targets(slice(1, 3)).col.tolist() == [2, 3, 2]
    graph = IndexedGraph({None: 4}, {None: Relation(csr)})
    out = sample_subgraph(graph, SamplingConfig({None: [2]}), {None: torch.tensor([1])}, 0)
    assert len(out.positions[None]) == 2
    assert out.positions[None].min() >= 2**31
    assert torch.equal(out.nodes[None][out.edges[None].col], col[out.positions[None]].long())


def test_the_summary_counts_a_self_loop_as_one_edge(tmp_path, monkeypatch):
    monkeypatch.setattr("pyg_sage_ext.graph.summary.CHUNK_EDGES", 2)
    (edges := tmp_path / "edges.csv").write_text("source,target\na,a\nb,b\nc,c\na,b\nb,c\n")
    prepare(edges, None, out=tmp_path / "graph")
    for graph in open_graph(tmp_path / "graph"), read_tables(edges):
        assert summarize_graph(graph).startswith("3 nodes, 5 undirected edges")
