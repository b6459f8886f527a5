"""Files as people save them give the clean file's graph, or a message that names the cause."""

import gzip

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyg_sage_ext import read_tables
from tests.helpers import assert_same_graph, write_tables


def as_csv(**options):
    return lambda frame: frame.to_csv(**{"index": False} | options).encode()


def with_edit(change):
    return lambda frame: change(frame.to_csv(index=False))


SAME = {
    "tabs": as_csv(sep="\t"),
    "semicolons": as_csv(sep=";"),
    "decimal commas": as_csv(sep=";", decimal=","),
    "two colons": lambda frame: as_csv(sep="\t")(frame).replace(b"\t", b"::"),
    "spaces as the delimiter": as_csv(sep=" "),
    "title as wide as the table": lambda f: (
        b"Report" + b"," * (f.shape[1] - 1) + b"\n" + as_csv()(f)
    ),
    "CRLF": as_csv(lineterminator="\r\n"),
    "CR": as_csv(lineterminator="\r"),
    "all quoted": as_csv(quoting=1),
    "pandas' index": as_csv(index=True),
    "BOM": with_edit(lambda text: text.encode("utf-8-sig")),
    "title": with_edit(lambda text: f"All rows by id from source to target\n\n{text}".encode()),
    "Excel's sep": with_edit(lambda text: f"sep=,\n{text}".encode()),
    "blank rows": with_edit(lambda text: text.replace("\n", "\n\n", 3).encode() + b"\n\n"),
    "rows of spaces": with_edit(lambda text: text.replace("\n", "\n \t\n  \n", 40).encode() + b" "),
    "empty cells": lambda f: as_csv()(f) + b"," * (f.shape[1] - 1) + b"\n",
    "capitals": lambda frame: as_csv()(frame.rename(columns=str.upper)),
    "other order": lambda frame: as_csv()(frame[frame.columns[::-1]]),
    "spaces": lambda f: as_csv()(f.map(lambda c: f" {c} ").rename(columns=lambda c: f" {c} ")),
    "tabs at line ends": with_edit(lambda text: text.replace("\n", "\t\n").encode()),
    "space after commas": lambda f: as_csv(quoting=1)(f).replace(b'","', b'", "'),
}

# The change, the option that settles it, and what the message says without it.
SETTLED = {
    "quoted decimal commas": (as_csv(decimal=","), {"decimal": ","}, "'age'.*decimal=','"),
    "UTF-16": (with_edit(lambda t: t.encode("utf-16")), {"encoding": "utf-16"}, "`encoding`"),
    "UTF-16-LE": (
        with_edit(lambda t: t.encode("utf-16-le")),
        {"encoding": "utf-16-le"},
        "`encoding`",
    ),
    "Windows": (with_edit(lambda t: t.encode("cp1252")), {"encoding": "cp1252"}, "`encoding`"),
}


def save_variant(paths, change):
    for path in paths:
        path.write_bytes(change(pd.read_csv(path)))


@pytest.mark.parametrize("name", SAME)
def test_file_variants_give_the_same_graph(name, tables):
    clean = read_tables(*tables, "team")
    save_variant(tables, SAME[name])
    assert_same_graph(read_tables(*tables, "team"), clean)


@pytest.mark.parametrize("name", SETTLED)
def test_differences_that_need_an_option(name, tables):
    (change, options, message), clean = SETTLED[name], read_tables(*tables, "team")
    save_variant(tables, change)
    with pytest.raises(ValueError, match=rf"\.csv.*{message}"):
        read_tables(*tables, "team")
    assert_same_graph(read_tables(*tables, "team", **options), clean)


def test_no_header(tables):
    clean = read_tables(*tables, "team")
    save_variant(tables[:1], as_csv(header=False))
    with pytest.raises(ValueError, match=r"edges.csv has no header.*header=False"):
        read_tables(*tables, "team")
    assert_same_graph(read_tables(*tables, "team", edge_header=False), clean)
    tables[0].write_text("# FromNodeId\tToNodeId\n" + tables[0].read_text())
    assert_same_graph(read_tables(*tables, "team", edge_header=False), clean)


def test_gzip_parquet_and_frames(tables, tmp_path):
    clean, frames = read_tables(*tables, "team"), [pd.read_csv(path) for path in tables]
    zipped = [path.with_suffix(".csv.gz") for path in tables]
    parquet = [tmp_path / f"it's [{number}]*.parquet" for number in range(2)]
    for path, frame, gz, pq in zip(tables, frames, zipped, parquet, strict=True):
        gz.write_bytes(gzip.compress(path.read_bytes()))
        frame.to_parquet(pq)
    for sources in frames, zipped, parquet, (frames[0], frames[1].set_index("id")):
        assert_same_graph(read_tables(*sources, "team"), clean)
    for path in zipped[0], parquet[0]:
        path.write_bytes(path.read_bytes()[:-40])
        with pytest.raises(ValueError, match=r"truncated|cannot be read"):
            read_tables(path, tables[1])


def test_a_ragged_line_is_named(tables):
    tables[0].write_text(tables[0].read_text().replace("\n", "\nn1,n2,n3\n", 1))
    with pytest.raises(ValueError, match=r"edges.csv cannot be read.*Line: 2"):
        read_tables(*tables)


def test_column_names_are_never_sql(tables):
    name = "x\"); DROP TABLE ids; --'"
    save_variant(tables[1:], lambda frame: as_csv()(frame.rename(columns={"team": name})))
    assert read_tables(*tables, name).class_names == ["blue", "green", "red"]


@given(st.data())
def test_a_damaged_file_gives_a_graph_or_a_clear_error(tmp_path_factory, data):
    paths = write_tables(tmp_path_factory.mktemp("damaged"), 12)
    path = data.draw(st.sampled_from(paths))
    content = path.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    junk = data.draw(st.lists(st.sampled_from([b'"', b",", b"\n", b"\0", b"\xff", b" ", b"1e999"])))
    path.write_bytes(
        content[:start] + b"".join(junk) + content[start + data.draw(st.integers(0, 99)) :]
    )
    try:
        assert read_tables(*paths, "team").data.validate()
    except ValueError as error:
        assert ".csv" in str(error)
