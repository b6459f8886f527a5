"""Every format gives the graph of the plain CSV files."""

import bz2
import json
import lzma
import zipfile

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest
import scipy.io
import scipy.sparse

from pyg_sage_ext import read_tables
from pyg_sage_ext.cli import main
from pyg_sage_ext.io.tables import delimited
from tests.helpers import assert_same_graph, make_edge_table

PATH_EDGES = {("1", "2"), ("2", "3")}


def list_edges(graph):
    return {tuple(graph.node_ids[row] for row in edge) for edge in graph.data.edge_index.t()}


def read_text(tmp_path, text, name="edges.txt", **options):
    (path := tmp_path / name).write_text(text)
    return read_tables(path, **{"directed": True} | options)


def write_parts(frame, path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    frame[:50].to_parquet(path / "part-0.parquet", index=False)
    frame[50:].to_parquet(path / "part-1.parquet", index=False)


def write_zip(frame, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("table.csv", frame.to_csv(index=False))


WRITERS = {
    ".jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    ".jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    ".json": lambda frame, path: frame.to_json(path, orient="records"),
    ".xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2),
    ".feather": lambda frame, path: frame.to_feather(path),
    ".parts": write_parts,
    ".csv.bz2": lambda f, path: path.write_bytes(bz2.compress(f.to_csv(index=False).encode())),
    ".csv.xz": lambda f, path: path.write_bytes(lzma.compress(f.to_csv(index=False).encode())),
    ".csv.zst": lambda f, path: path.write_bytes(
        pa.compress(f.to_csv(index=False).encode(), "zstd")
    ),
    ".zip": write_zip,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_table_formats(suffix, tables):
    paths = [path.with_suffix(suffix) for path in tables]
    for source, path in zip(tables, paths, strict=True):
        WRITERS[suffix](pd.read_csv(source), path)
    assert_same_graph(read_tables(*paths, "team"), read_tables(*tables, "team"))
    damaged = paths[0] / "part-0.parquet" if paths[0].is_dir() else paths[0]
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"edges\."):
        read_tables(*paths)


def test_json_ids_are_text(tmp_path):
    ids = ["2020-1-2", "2020-01-02"], [2**63 + 1, "007"]
    lines = [
        json.dumps({"source": source, "target": target})
        for source, target in zip(*ids, strict=True)
    ]
    graph = read_text(tmp_path, "\n".join(lines), "edges.jsonl")
    assert list_edges(graph) == {("2020-1-2", str(2**63 + 1)), ("2020-01-02", "007")}


def test_one_workbook_holds_both_tables(tables, tmp_path):
    edges, nodes = map(pd.read_csv, tables)
    with pd.ExcelWriter(path := tmp_path / "graph.xlsx") as writer:
        nodes.to_excel(writer, sheet_name="Nodes", index=False)
        edges.assign(id=range(len(edges))).to_excel(writer, sheet_name="links", index=False)
    assert_same_graph(read_tables(path, path, "team"), read_tables(*tables, "team"))
    with pd.ExcelWriter(path) as writer:
        for name in "2020", "2021":
            edges.to_excel(writer, sheet_name=name, index=False)
    with pytest.raises(ValueError, match="has the sheets '2020', '2021'"):
        read_tables(path)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "text",
    [
        "#Drug\tGene\n1\t2\n2\t3\n",
        "% sym positive\n% 2 3 3\n1 2 1\n2 3 1\n",
        "1 2\n# part 2\n#more\n2 3\n",
        "1 2 {'weight': 3, 'kind': 'a b'}\n2 3 {}\n",
        "# graph\n#\n1 2\n2 3\n",
        "1 2\n2\t3\n",
        "1\t2\n2 3\n",
        "1 2 \n2 3\n",
        "  1  2\n  2  3",
        "% sym\n1 2\t1\t100\n2 3\t1\t200\n",
        "1\t2 0.5\n2\t3 0.5\n",
        "# one edge per line: source and target\n1 2 5\n2 3 5\n",
        "1::2::5\n2::3::4\n",
    ],
)
def test_edge_lists(text, header, tmp_path):
    assert list_edges(read_text(tmp_path, text, header=header)) == PATH_EDGES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#a\t#b\n#b\tc\nc\td\n", {("#a", "#b"), ("#b", "c"), ("c", "d")}),
        ("Smith, J\tDoe, A\n", {("Smith, J", "Doe, A")}),
        ("Smith, J;Doe, A\n", {("Smith, J", "Doe, A")}),
        ("#ai,ml\nml,nlp\n", {("#ai", "ml"), ("ml", "nlp")}),
        ("#Drug\tGene\nd1\tg1\n", {("d1", "g1")}),
        (
            "New York\tBoston\nParis\tRome, Italy\n",
            {("New York", "Boston"), ("Paris", "Rome, Italy")},
        ),
        ('"New  York" Boston\n', {("New  York", "Boston")}),
    ],
)
def test_ids_that_look_like_comments_or_delimiters(text, expected, tmp_path):
    assert list_edges(read_text(tmp_path, text, header=False)) == expected


def test_weights_in_a_networkx_edge_list(tmp_path):
    graph = read_text(
        tmp_path, "a b {'kind': 'x', 'weight': 3}\nb c {'weight': 0.5}\n", weight="weight"
    )
    assert graph.data.edge_weight.tolist() == [3, 0.5]


@pytest.mark.parametrize("header", ["# From\tTo", "#From\tTo", "# From To"])
def test_a_commented_header(header, tmp_path):
    text = f"# Edges from one node to another\n{header}\n1\t2\n# part 2\n2\t3\n"
    assert list_edges(read_text(tmp_path, text, source="From", target="To")) == PATH_EDGES


def test_a_header_is_never_read_as_data(tmp_path):
    (nodes := tmp_path / "labels.txt").write_text("vertex group\n1 0\n2 0\n3 1\n")
    with pytest.raises(ValueError, match=r"looks like a header.*edge_header"):
        read_text(tmp_path, "1 2\n2 3\n", nodes=nodes, header=False)
    for text in "from,to\n1,2\n2,3\n", "source,target\na,b\n":
        with pytest.raises(ValueError, match=r"looks like a header.*edge_header"):
            read_text(tmp_path, text, header=False)
    with pytest.raises(ValueError, match="has no header"):  # pandas' default column names.
        read_text(tmp_path, "0\t1\n1\t2\n", "edges.tsv")


def test_a_ragged_last_line_drops_no_row(tmp_path):
    with pytest.raises(ValueError, match="Line: 4"):
        read_text(tmp_path, "source,target\na,b\nc,d\ne,f,g\n")


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("header", ["source,target\n", ""])
def test_a_long_line(quote, header, tmp_path, monkeypatch):
    targets = ";".join(f"{index:099}" for index in range(30_000))
    text, options = f"{header}hub,{quote}{targets}{quote}\n", {"header": bool(header)}
    assert len(read_text(tmp_path, text, target_separator=";", **options).node_ids) == 30_001
    monkeypatch.setattr(delimited, "MAX_LINE_LENGTH", 1 << 20)
    with pytest.raises(ValueError, match="a line of over 1,048,576 characters"):
        read_text(tmp_path, text, target_separator=";", **options)


def test_too_many_columns(tmp_path):
    with pytest.raises(ValueError, match="20,002 columns, and the limit is 20,000"):
        read_text(tmp_path, "source,target" + ",x" * 20_000 + "\n")


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("suffix", ["gml", "graphml", "gexf", "graphml.gz"])
def test_graph_files(suffix, directed, tables, tmp_path):
    edges, nodes = map(pd.read_csv, tables)
    graph = nx.DiGraph() if directed else nx.Graph()
    graph.add_nodes_from(nodes.set_index("id").to_dict("index").items())
    graph.add_edges_from(edges.to_numpy().tolist())
    getattr(nx, f"write_{suffix.split('.')[0]}")(graph, path := tmp_path / f"graph.{suffix}")
    expected = read_tables(*tables, "team", directed=directed)
    assert_same_graph(read_tables(path, label="team"), expected)
    assert_same_graph(read_tables(path, schema=expected.schema), expected)
    assert_same_graph(read_tables(path, label="team", directed=False), read_tables(*tables, "team"))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"graph\..*(not a valid|truncated)"):
        read_tables(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("g.adjlist", "# comment\n1 2\n\n2 1 3\n4\n"),
        ("g.mtx", "%%MatrixMarket matrix coordinate pattern symmetric\n4 4 2\n2 1\n3 2\n"),
        (
            "g.gml",
            "graph\n["
            + "node [ id %d ] " * 4 % (1, 2, 3, 4)
            + "edge [ source 2 target %d ] " * 3 % (1, 3, 3)
            + "]",
        ),
    ],
)
def test_graph_files_keep_isolated_nodes(name, text, tmp_path):
    graph = read_text(tmp_path, text, name, directed=None)
    assert list(graph.node_ids) == ["1", "2", "3", "4"]
    assert list_edges(graph) == PATH_EDGES | {edge[::-1] for edge in PATH_EDGES}


def test_an_asymmetric_matrix_is_directed(tmp_path):
    scipy.io.mmwrite(path := tmp_path / "g.mtx", scipy.sparse.coo_array([[0, 2.5], [0, 0]]))
    graph = read_tables(path, weight="weight")
    assert (list_edges(graph), graph.data.edge_weight.tolist()) == ({("1", "2")}, [2.5])
    for size, message in ("2 3 0", "square"), ("2000000000 2000000000 0", "the limit"):
        with pytest.raises(ValueError, match=message):
            read_text(
                tmp_path, f"%%MatrixMarket matrix coordinate pattern general\n{size}\n", "g.mtx"
            )


def test_gephi_direction():
    edges = make_edge_table(("1", "2"), ("2", "3"), Type="Directed")
    assert list_edges(graph := read_tables(edges)) == PATH_EDGES
    assert graph.schema.options["directed"]
    undirected = read_tables(edges, directed=False)
    assert (
        list_edges(read_tables(edges, schema=undirected.schema))
        == list_edges(undirected)
        > PATH_EDGES
    )
    with pytest.raises(ValueError, match="mixes directed and undirected"):
        read_tables(edges.assign(Type=["Directed", "Undirected"]))


def test_a_graph_file_is_the_whole_command(tmp_path, capsys):
    club = nx.karate_club_graph()
    nx.write_graphml(club, path := tmp_path / "club.graphml")
    assert (
        main(["train", "--edges", str(path), "--label", "club", "--out", str(tmp_path / "run")])
        == 0
    )
    out = capsys.readouterr().out
    assert "34 nodes, 78 undirected edges\n2 classes: Mr. Hi (17), Officer (17)" in out
    assert "left out: the edges' weight (pass --weight to use it)" in out


def test_float_ids_match_integer_ids(tmp_path):
    text, nodes = "source,target\n1,2.0\n2,3.0\n", pd.DataFrame({"id": ["1", "2", "3"]})
    assert list_edges(read_text(tmp_path, text)) == PATH_EDGES
    assert list_edges(read_text(tmp_path, text, nodes=nodes)) == PATH_EDGES
    graph = read_text(tmp_path, text, nodes=nodes + ".0")
    assert list_edges(graph) == {("1.0", "2.0"), ("2.0", "3.0")}


@pytest.mark.parametrize("form", ["frame", "csv", "parquet", "feather"])
@pytest.mark.parametrize(
    "index", [pd.Index(["a", "b"]), pd.RangeIndex(2), pd.RangeIndex(5, 9, 2, name="id")]
)
def test_a_pandas_index_holds_the_ids(form, index, tmp_path):
    nodes = source = pd.DataFrame({"age": [10, 30]}, index=index)
    if form != "frame":
        getattr(nodes, f"to_{form}")(source := tmp_path / f"nodes.{form}")
    graph = read_tables(make_edge_table(list(index)), source)
    assert list(graph.node_ids) == list(map(str, index))
    assert graph.data.x.tolist() == [[-1], [1]]


def test_row_numbers_do_not_replace_a_column_of_ids():
    with pytest.raises(ValueError, match="`id='user_id'`"):
        read_tables(make_edge_table((0, 1)), pd.DataFrame({"user_id": [1, 0]}))
    with pytest.raises(ValueError, match="`id='user'`"):
        read_tables(make_edge_table((1, 2)), pd.DataFrame({"user": [3, 1, 2]}, index=[1, 2, 3]))


@pytest.mark.parametrize(
    "text",
    [
        '"source" "target"\n"a" 1 2\n"b" 2 3\n',  # R's `write.table`.
        "source,target\n1,2\n\ufeffSource,Target\n2,3\n",
        "# source target\n1 2\n#old edge\n2 3\n",
    ],
)
def test_unusual_headers(text, tmp_path):
    assert list_edges(read_text(tmp_path, text)) == PATH_EDGES


def test_gml_numbers_with_an_exponent(tmp_path):
    text = 'graph [ node [ id 1 label "a 1e5" ] node [ id 2 label "b" ] '
    text += "edge [ source 1 target 2 weight 2e+06 ] ]"
    graph = read_text(tmp_path, text, "g.gml", weight="weight")
    assert (list(graph.node_ids), graph.data.edge_weight.tolist()) == (["a 1e5", "b"], [2e6])


def test_json_by_columns_is_refused(tmp_path):
    with pytest.raises(ValueError, match="orient='records'"):
        read_text(tmp_path, make_edge_table((1, 2), (2, 3)).to_json(), "edges.json")


def test_float16_columns(tmp_path):
    half = np.array([1, 3], np.float16)
    vectors = pa.FixedSizeListArray.from_arrays(np.tile(half, 2), 2)
    nodes = pa.table({"id": ["a", "b"], "n": half, "v": vectors})
    pyarrow.feather.write_feather(nodes, tmp_path / "nodes.feather")
    nodes.to_pandas().to_parquet(tmp_path / "nodes.parquet")
    for source in nodes, tmp_path / "nodes.feather", tmp_path / "nodes.parquet":
        assert read_tables(make_edge_table(("a", "b")), source).data.x.tolist() == [
            [-1, 1, 3],
            [1, 1, 3],
        ]
