"""Checks of a module's settings against the encoder that it builds or is given."""

import inspect
from typing import Any

from torch.nn import Module

from pyg_sage_ext.nn.encoder import GraphSAGE
from pyg_sage_ext.nn.typed_encoder import TypedGraphSAGE


def build_typed_encoder(
    in_channels: dict[str, int], scaling: Any, arguments: dict[str, Any]
) -> Module:
    if unknown := arguments.keys() - inspect.signature(TypedGraphSAGE).parameters.keys():
        raise ValueError(f"`{min(unknown)}` is not an option for a typed graph")
    return TypedGraphSAGE(in_channels, scaling=scaling, **arguments)


def drop_encoder_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` without the arguments of our encoder, which must be at their defaults."""
    defaults = {name: p.default for name, p in inspect.signature(GraphSAGE).parameters.items()}
    defaults["scaling"] = "auto"
    names = (set(defaults) - {"in_channels", "edge_dim"}) & set(settings)
    if unused := sorted(name for name in names if settings[name] != defaults[name]):
        raise ValueError(f"{unused} would build our encoder, but `encoder=` was given")
    return {name: value for name, value in settings.items() if name not in names}
