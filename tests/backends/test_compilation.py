import shutil
from pathlib import Path

import pyg_sage_ext
from tests.processes import run_python

# `find_slot` inlines the hash, which another file defines.
SCRIPT = """
import numpy as np
from pyg_sage_ext.backends.cpu.sampling import find_slot
print("slot", find_slot(np.zeros(1 << 16, np.int32), np.zeros(1, np.int64), 5))
"""


def test_the_cache_lies_outside_the_package_and_follows_every_kernel_source(tmp_path):
    source = Path(pyg_sage_ext.__file__).parent
    package = shutil.copytree(
        source, tmp_path / "pyg_sage_ext", ignore=shutil.ignore_patterns("__pycache__")
    )
    environment = {
        "NUMBA_CACHE_DIR": "",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "HOME": str(tmp_path / "cache"),
    }

    def compute_slot():
        return int(run_python("-c", SCRIPT, cwd=tmp_path, env=environment).stdout.split("slot")[-1])

    before = compute_slot()
    assert any((tmp_path / "cache").rglob("*.nbi"))
    assert not any(package.rglob("*.nb[ic]"))
    path = next(package.rglob("formulas.py"))
    path.write_text(path.read_text().replace("(counter + 1)", "(counter + 2)"))
    assert compute_slot() != before
