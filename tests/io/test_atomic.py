"""Two writers of one path, and what a killed one leaves behind."""

import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch

from pyg_sage_ext import SupervisedSAGE, load, open_graph, prepare, read_tables
from pyg_sage_ext.io.atomic import LockedError, create_temporary_directory, open_atomic_file
from tests.helpers import assert_same_weights
from tests.processes import run_forked_python


def test_a_second_save_to_one_directory_is_refused(tmp_path, monkeypatch):
    first, second, serialize = SupervisedSAGE(8, 3), SupervisedSAGE(8, 3), safetensors.torch.save
    errors = []

    def serialize_during_another_save(tensors):
        with ThreadPoolExecutor(1) as pool:
            errors.append(pool.submit(second.save, tmp_path, overwrite=True).exception())
        return serialize(tensors)

    monkeypatch.setattr(safetensors.torch, "save", serialize_during_another_save)
    first.save(tmp_path)
    assert [type(error) for error in errors] == [LockedError]
    assert_same_weights(load(tmp_path), first)


def test_a_second_writer_of_one_file_is_refused(tmp_path):
    with open_atomic_file(tmp_path / "z.csv") as path:
        path.write_text("first")
        with pytest.raises(LockedError, match="another run"), open_atomic_file(tmp_path / "z.csv"):
            pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]


KILLED_WRITER = """
import os, signal, sys
from pyg_sage_ext import prepare
from pyg_sage_ext.io import atomic
from pyg_sage_ext.io.tables import edge_table
edge_table.EdgeTable.iter_batches = lambda _: os.kill(os.getpid(), signal.SIGKILL)
with atomic.open_atomic_file("out/z.csv") as path:
    path.touch()
    prepare("edges.csv", "nodes.csv", "out", overwrite=True)
"""


def test_stale_temporary_files_are_deleted(tables, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    prepare(*tables, "out")
    (tmp_path / "out" / "notes-0123456789ab.bin").touch()
    file_count = len(list((tmp_path / "out").iterdir()))

    process = run_forked_python("-c", KILLED_WRITER, env={"TMPDIR": str(temporary)})
    assert process.returncode == -signal.SIGKILL
    assert len(list(temporary.glob("pyg-sage-*"))) == 1
    assert len(list((tmp_path / "out").iterdir())) > file_count

    with create_temporary_directory() as running:
        prepare(*tables, "out", overwrite=True)
        assert list(temporary.glob("pyg-sage-*")) == [running]
    with open_atomic_file("out/z.csv") as path:
        path.touch()
    assert len(list((tmp_path / "out").iterdir())) == file_count + 1


def test_every_path_may_start_with_a_tilde(tables, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    prepare("~/edges.csv", "~/nodes.csv", "~/graph")
    assert (
        list(open_graph("~/graph").node_ids) == read_tables("~/edges.csv", "~/nodes.csv").node_ids
    )
    SupervisedSAGE(8, 3).save("~/model")
    assert load("~/model").num_classes == 3
    assert not any((tmp_path / "cwd").iterdir())


def test_a_lock_file_that_appears_during_cleanup_is_no_error(tmp_path, monkeypatch):
    remove_directory = os.rmdir

    def remove_after_another_lock(*args, **kwargs):
        (directory / "other.lock").touch()
        remove_directory(*args, **kwargs)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(os, "rmdir", remove_after_another_lock)
    with create_temporary_directory() as directory:
        (directory / "data").touch()
    assert [path.name for path in directory.iterdir()] == ["other.lock"]
