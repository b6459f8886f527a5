import importlib.util
import shutil

import pytest
import torch

from pyg_sage_ext import backends


@pytest.mark.parametrize("missing", [None, "triton", "compiler", "capability", "nvidia"])
def test_a_gpu_takes_triton_only_where_it_can_run(monkeypatch, missing):
    pytest.importorskip("triton")
    capability = (7, 5) if missing == "capability" else (8, 0)
    monkeypatch.setattr(backends, "load_backend", lambda name: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", "7.0" if missing == "nvidia" else None)
    monkeypatch.setattr(shutil, "which", lambda name: None if missing == "compiler" else name)
    if missing == "triton":
        monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    backend = backends._load_cuda_default.__wrapped__(torch.device("cuda", 0))
    assert backend == ("cuda" if missing is None else backends._REFERENCE)
