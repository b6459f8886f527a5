"""Lets PyG 2.8 build layers on Python 3.15, where `typing._eval_type` needs one more argument."""

import typing
import warnings
from typing import Any

from torch_geometric import inspector
from torch_geometric.nn import sequential


def _evaluate_type(value: Any, namespace: dict[str, Any]) -> Any:
    value = typing.ForwardRef(value) if isinstance(value, str) else value
    return typing._eval_type(value, namespace, None, ())  # type: ignore[attr-defined]


def patch_type_evaluation() -> None:
    """Replace PyG's `eval_type`, only if it fails."""
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            inspector.eval_type(int, {})
    except TypeError:
        inspector.eval_type = sequential.eval_type = _evaluate_type
