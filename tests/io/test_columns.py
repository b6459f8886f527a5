"""Dates, formatted numbers, text in any script, and lists of categories."""

import numpy as np
import pandas as pd
import pytest
import torch

from pyg_sage_ext import fit, load, read_tables
from pyg_sage_ext.io.tables.text import split_words
from tests.helpers import QUICK, make_edge_table, make_node_table, read_columns

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    "pattern",
    [
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y %H:%M",
        "%Y/%m/%d",
        "%d-%b-%y",
        "%B %d, %Y",
        "%m/%d/%Y %I:%M:%S %p",
    ],
)
def test_date_formats(pattern):
    days = pd.to_datetime(["2021-05-25", "2021-06-01", "2020-02-03"])
    expected = read_columns({"day": days})
    graph = read_columns({"day": days.strftime(pattern)})
    assert graph.data.x.equal(expected.data.x)
    later = read_columns({"day": days[1:].strftime(pattern)}, schema=graph.schema)
    assert later.data.x.equal(expected.data.x[1:])


def test_ambiguous_dates_need_the_option():
    columns = {"day": ["01/02/2024", "02/01/2024"]}
    with pytest.raises(ValueError, match=r"'01/02/2024'.*day_first=True"):
        read_columns(columns)
    assert read_columns(columns, day_first=True).data.x.tolist() == [[1], [-1]]
    assert read_columns(columns, day_first=False).data.x.tolist() == [[-1], [1]]


@pytest.mark.parametrize(
    ("cell", "message"), [("21/08/17", "day or year"), ("1.2.10", "plain numbers")]
)
def test_cells_that_may_not_be_day_first_dates(cell, message):
    with pytest.raises(ValueError, match=message):
        read_columns({"day": [cell, cell]})


def test_edge_times_in_a_local_format():
    nodes = make_node_table(t=["13/01/2020", "01/02/2020", "01/03/2020"])
    edges = make_edge_table(("n0", "n1"), ("n0", "n2"), t=["14/01/2020", "02/03/2020"])
    graph = read_tables(
        edges, nodes, time="t", val_from="2020-02", test_from="2020-03", directed=True
    )
    assert graph.data.edge_split.tolist() == [0, 2]


@pytest.mark.parametrize(("mark", "decimal"), [(",", "."), (".", ","), ("'", "."), ("\u202f", ".")])
def test_thousands(mark, decimal):
    cells = [f"49{mark}578{decimal}5", f"1{mark}065{mark}556", "7"]
    with pytest.raises(ValueError, match="thousands="):
        read_columns({"n": cells})
    graph = read_columns({"n": cells}, thousands=mark.strip() or " ")
    assert graph.data.x.equal(read_columns({"n": [49_578.5, 1_065_556, 7]}).data.x)


def test_a_semicolon_file_that_does_not_show_its_decimal_mark(tmp_path):
    (path := tmp_path / "nodes.csv").write_text("id;n\na;1,234\nb;5,678\n")
    with pytest.raises(ValueError, match=r"thousands=','.*decimal=','"):
        read_tables(make_edge_table(("a", "b")), path)
    path.write_text("id;n;m\na;1.234;0,5\nb;5.678;1,5\n")
    with pytest.raises(ValueError, match="decimal=','"):
        read_tables(make_edge_table(("a", "b")), path)


def test_words_in_any_script():
    assert split_words("मुझे किताबें पसंद हैं") == ["मुझे", "किताबें", "पसंद", "हैं"]
    assert split_words("a喜欢猫") == ["a", "喜", "欢", "猫", "喜欢", "欢猫"]
    texts = [f"我很喜欢{'猫狗'[row % 2]}也喜欢{chr(0x4E00 + row)}和音乐" for row in range(30)]
    graph = read_columns({"about": texts})
    (column,) = graph.schema.columns
    assert column.kind == "text"
    assert (graph.data.x[:, column.values.index("猫")] > 0).tolist() == [True, False] * 15


@pytest.mark.parametrize("join", ["|".join, "; ".join, ", ".join, list, str])
def test_several_categories_in_a_cell(join):
    cells = [["Action", "Comedy"], ["Comedy"], ["Drama", "Action"], ["Drama"]]
    graph = read_columns({"genres": list(map(join, cells))})
    assert graph.schema.columns[0].values == ["Action", "Comedy", "Drama"]
    assert graph.data.x.tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 1], [0, 0, 1]]
    later = read_columns({"genres": [join(["drama", "Noir", "Comedy"]), None]}, schema=graph.schema)
    assert later.data.x.tolist() == [[0, 1, 1], [0, 0, 0]]


def test_a_category_with_a_separator_stays_whole():
    assert (
        read_columns(
            {"city": ["Salem, OR", "Salem, ME", "Troy, OR", "Troy, ME", "Rye, ME"]}
        ).data.x.size(1)
        == 5
    )
    assert read_columns({"c": ["a|b", "a", "b"]}, category_separator="").data.x.size(1) == 3


@pytest.mark.parametrize("form", ["frame", "parquet", "feather"])
def test_a_categorical_of_numbers(form, tmp_path):
    nodes = source = make_node_table(zone=pd.Categorical([10, 20, 90, 10]))
    if form != "frame":
        getattr(nodes, f"to_{form}")(source := tmp_path / f"nodes.{form}")
    graph = read_tables(make_edge_table(("n0", "n1")), source)
    assert graph.data.x.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0]]


def test_a_column_that_is_left_out_is_a_warning(caplog):
    read_columns({"mail": [f"user{row}@x" for row in range(30)], "age": range(30)})
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "numeric: age (1 features)\nleft out: mail (it looks like an identifier" in caplog.text


def test_a_wide_table(tmp_path):
    x = (np.random.default_rng(0).random((100, 5000)) < 0.3).astype(int)
    pd.DataFrame(x).rename_axis("id").to_csv(path := tmp_path / "nodes.csv")
    assert np.array_equal(read_tables(make_edge_table((0, 1)), path).data.x, x)


def test_a_pretrained_text_encoder(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    try:
        encoder = library.SentenceTransformer(ENCODER)
    except OSError as error:
        pytest.skip(f"{ENCODER} cannot be downloaded: {error}")
    texts = ["the cat sat on the mat", "stocks fell sharply on Monday", None]
    graph = read_columns({"about": texts}, text_encoder=ENCODER)
    expected = torch.cat([torch.from_numpy(encoder.encode(texts[:2])), torch.zeros(1, 384)])
    torch.testing.assert_close(graph.data.x, expected, atol=1e-4, rtol=0)

    fit(graph, **QUICK).save(tmp_path / "run")
    schema, columns = load(tmp_path / "run").schema, {"about": texts[1::-1]}
    encoder.save(str(tmp_path / "copy"))
    for location in None, tmp_path / "copy":
        later = read_columns(columns, schema=schema, text_encoder=location)
        torch.testing.assert_close(later.data.x, expected[[1, 0]], atol=1e-4, rtol=0)
    next(encoder.parameters()).data.neg_()
    encoder.save(str(tmp_path / "other"))
    with pytest.raises(ValueError, match="is not the one that encoded it"):
        read_columns(columns, schema=schema, text_encoder=tmp_path / "other")
