import gc
import os
from pathlib import Path

# Kernels check no bounds in production. Here they do, with a cache of their own.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / "numba")

import pytest
import torch
from hypothesis import HealthCheck, settings

from pyg_sage_ext.backends import load_backend, use_backend
from tests import processes  # noqa: F401  Loader workers share its fork server.
from tests.helpers import BACKEND_CONFIGS, write_tables

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would traverse the libraries' million objects.


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports objects that are not collected at exit as leaks.


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture
def shared_data():
    if not os.environ.get("PYG_SAGE_DATA"):
        pytest.skip("set PYG_SAGE_DATA to the directory of real graphs")
    return Path(os.environ["PYG_SAGE_DATA"])


@pytest.fixture(params=BACKEND_CONFIGS)
def backend(request):
    name, tuning = BACKEND_CONFIGS[request.param]
    with use_backend(name, **tuning):
        yield request.param


@pytest.fixture
def file_buffers(monkeypatch):
    """Keep per-node buffers in temporary files, as for a large graph."""
    monkeypatch.setattr(load_backend("cpu").TUNING, "max_buffer_bytes", 0)


@pytest.fixture
def tables(tmp_path):
    return write_tables(tmp_path)
