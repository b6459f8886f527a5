"""Kernels, under the same names in each backend. They validate nothing and track no gradient."""

import functools
import importlib
import importlib.util
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.arguments import check_choice
from pyg_sage_ext.backends import reference


@functools.cache
def load_backend(name: str) -> Any:
    """Return "reference", "cpu" or "cuda". A kernel that it does not define is `reference`'s."""
    check_choice("name", name, ("reference", "cpu", "cuda"))
    module = importlib.import_module(f"{__name__}.{name}")
    kernels = {key: getattr(module, key) for key in getattr(module, "__all__", ())}
    return SimpleNamespace(**vars(reference) | kernels)


_REFERENCE = load_backend("reference")
# `None` is the default, which is chosen on first use because that initialises CUDA.
_selection = SimpleNamespace(cpu=load_backend("cpu"), cuda=None)


@functools.cache
def _load_cuda_default(device: torch.device) -> Any:
    """Return "cuda" where Triton can run, and else "reference". Triton needs a C compiler."""
    can_run_triton = (
        torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and importlib.util.find_spec("triton") is not None
        and any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]))
    )
    return load_backend("cuda") if can_run_triton else _REFERENCE


def get_backend(tensor: Tensor) -> Any:
    """Return the backend for the device of `tensor`."""
    if torch._C._are_functorch_transforms_active():
        return _REFERENCE
    if tensor.is_cpu:
        return _selection.cpu
    if not tensor.is_cuda or torch.compiler.is_compiling():
        return _REFERENCE
    return _selection.cuda or _load_cuda_default(tensor.device)


@contextmanager
def use_backend(name: str, **tuning: Any) -> Iterator[None]:
    """Use the backend `name` on its devices in all threads, with these `Tuning` fields replaced.

    With `TRITON_INTERPRET=1`, "cuda" runs on CPU tensors too.
    """
    backend, previous = load_backend(name), dict(vars(_selection))
    previous_tuning = {key: getattr(backend.TUNING, key) for key in tuning}
    is_portable = name == "reference" or (
        name == "cuda" and os.environ.get("TRITON_INTERPRET") == "1"
    )
    vars(_selection).update(dict.fromkeys(previous if is_portable else [name], backend))
    vars(backend.TUNING).update(tuning)
    try:
        yield
    finally:
        vars(_selection).update(previous)
        vars(backend.TUNING).update(previous_tuning)
