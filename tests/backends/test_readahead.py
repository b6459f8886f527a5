"""Reading ahead in a mapped file."""

import mmap
import os
import sys
import time

import numpy as np
import pytest
import torch

from pyg_sage_ext.backends.cpu import readahead
from pyg_sage_ext.ops.memory import map_private


@pytest.mark.skipif(sys.platform != "linux", reason="reads ahead only on Linux")
def test_only_the_selected_rows_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(readahead, "_MIN_BYTES", 0)
    with (tmp_path / "x.bin").open("w+b") as file:
        file.write(bytes(1000 * mmap.PAGESIZE))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        x = map_private(file, torch.uint8).view(1000, -1)

    def list_resident_rows():
        addresses = x.data_ptr() + mmap.PAGESIZE * np.arange(1000)[:, None]
        return [row for row in range(1000) if readahead._are_resident(addresses[row])]

    if list_resident_rows():
        pytest.skip("the temporary directory is in memory")
    readahead.prefetch_rows(x, torch.tensor([900, 7, 8, 500]))
    deadline = time.monotonic() + 30
    while len(list_resident_rows()) < 4 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert list_resident_rows() == [7, 8, 500, 900]
