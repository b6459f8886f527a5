import csv
import errno

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyg_sage_ext import read_tables
from pyg_sage_ext.io.writers import write_rows

ROWS = np.array([[0.1, -2], [3, 1e-9]], np.float32)
IDS = st.text("=+-@'\",;\t\n7aé", min_size=1, max_size=5).filter(lambda id: id == id.strip("\t"))


@given(st.lists(IDS, min_size=1, max_size=6, unique=True))
def test_ids_round_trip_and_formulas_are_escaped(tmp_path_factory, ids):
    path = tmp_path_factory.mktemp("ids") / "z.csv"
    write_rows(path, ids, [np.ones((len(ids), 1), np.float32)], ["z0"])
    edges = pd.DataFrame({"source": ids[:1], "target": ids[:1]})
    assert read_tables(edges, path).node_ids == ids
    with path.open(newline="", encoding="utf-8") as file:
        for cell, _ in csv.reader(file):
            assert cell[0] not in "=+-@\t" or cell[1:].isdigit()


def test_the_three_formats(tmp_path):
    for suffix, read in (".csv", pd.read_csv), (".parquet", pd.read_parquet):
        write_rows(path := tmp_path / f"z{suffix}", ["a", "b"], [ROWS[:1], ROWS[1:]], ["p", "q"])
        table = read(path)
        assert list(table) == ["id", "p", "q"]
        assert list(table["id"]) == ["a", "b"]
        assert np.array_equal(table[["p", "q"]].to_numpy(np.float32), ROWS)
    write_rows(tmp_path / "val.npy", ["007", "b"], [ROWS], ["p", "q"])
    assert np.array_equal(np.load(tmp_path / "val.npy"), ROWS)
    assert (tmp_path / "val.txt").read_text() == "007\nb\n"


@pytest.mark.parametrize("name", ["z.csv", "z.parquet", "z.npy"])
def test_a_failed_write_preserves_existing_output(name, tmp_path):
    def iter_chunks():
        yield ROWS[:1]
        raise OSError(errno.ENOSPC, "No space left on device")

    write_rows(tmp_path / name, ["a", "b"], [ROWS], ["p", "q"])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_rows(tmp_path / name, ["c", "d"], [ROWS], ["p", "q"])
    with pytest.raises(OSError, match="No space"):
        write_rows(tmp_path / name, ["c", "d"], iter_chunks(), ["p", "q"], overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_only_csv_is_escaped_and_only_by_default(tmp_path):
    ids, options = ["@ann", "=1"], {"decode_labels": lambda rows: ["+", "-"]}
    write_rows(tmp_path / "z.npy", ids, [ROWS], ["p", "q"])
    assert (tmp_path / "z.txt").read_text() == "@ann\n=1\n"
    for name, escape, read, expected in (
        ("a.parquet", True, pd.read_parquet, [["@ann", "+"], ["=1", "-"]]),
        ("b.csv", True, pd.read_csv, [["'@ann", "'+"], ["'=1", "'-"]]),
        ("c.csv", False, pd.read_csv, [["@ann", "+"], ["=1", "-"]]),
    ):
        write_rows(tmp_path / name, ids, [ROWS], ["p", "q"], escape_formulas=escape, **options)
        assert read(tmp_path / name)[["id", "label"]].to_numpy().tolist() == expected
