"""Swapping `SAGEConv` for our layers inside an existing model."""

from typing import Any

import torch
from torch.nn import Module
from torch_geometric.nn import MaxAggregation, MeanAggregation, SAGEConv

from pyg_sage_ext.nn.conv.mean import MeanSAGEConv
from pyg_sage_ext.nn.conv.pool import PoolSAGEConv

_REDUCTIONS = {MeanAggregation: "mean", MaxAggregation: "max"}


def convert[Model: Module](model: Model) -> Model:
    """Swap each `SAGEConv` that we compute identically, in place, and return the model.

    Those are the ones with mean or max aggregation. Parameters stay the same objects under the
    same names, so optimisers and checkpoints keep working, and hooks are kept. Subclasses of
    `SAGEConv` stay as they are. A bare `SAGEConv` returns its replacement.
    """
    replacements = {module: _convert_conv(module) for module in model.modules()}
    for parent in replacements:
        for name, child in parent._modules.items():
            if child is not None:
                parent._modules[name] = replacements[child]
    return replacements[model]


def _convert_conv(conv: Any) -> Any:
    reduce: Any = _REDUCTIONS.get(type(conv.aggr_module)) if type(conv) is SAGEConv else None
    if reduce is None:
        return conv
    if conv.project and conv.flow == "target_to_source":
        return conv  # There `SAGEConv` projects one end and takes its messages from the other.

    names = "in_channels", "out_channels", "normalize", "root_weight", "flow", "node_dim"
    kwargs = {name: getattr(conv, name) for name in names}
    with torch.device("meta"):  # Allocates no weights and draws no random numbers.
        if reduce == "mean" and not conv.project:
            layer: Any = MeanSAGEConv(**kwargs)
        else:
            layer = PoolSAGEConv(project=conv.project, reduce=reduce, **kwargs)
    layer._modules.update(conv._modules)
    vars(layer).update({name: value for name, value in vars(conv).items() if "hook" in name})
    layer.training = conv.training
    layer.explain = conv.explain
    return layer
