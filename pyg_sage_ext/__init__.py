"""GraphSAGE for PyTorch Geometric: train on the graph you have, embed nodes it has never seen."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyg_sage_ext.graph.graph import Graph as Graph
    from pyg_sage_ext.graph.graph import TypedGraph as TypedGraph
    from pyg_sage_ext.io.graphsage import read_graphsage as read_graphsage
    from pyg_sage_ext.io.prepare import prepare as prepare
    from pyg_sage_ext.io.storage.graph import open_graph as open_graph
    from pyg_sage_ext.io.tables.graph import read_tables as read_tables
    from pyg_sage_ext.io.tables.interactions import read_interactions as read_interactions
    from pyg_sage_ext.nn.conv.gcn import GCNSAGEConv as GCNSAGEConv
    from pyg_sage_ext.nn.conv.lstm import LSTMSAGEConv as LSTMSAGEConv
    from pyg_sage_ext.nn.conv.mean import MeanSAGEConv as MeanSAGEConv
    from pyg_sage_ext.nn.conv.pool import PoolSAGEConv as PoolSAGEConv
    from pyg_sage_ext.nn.conv.sage import SAGEConv as SAGEConv
    from pyg_sage_ext.nn.convert import convert as convert
    from pyg_sage_ext.nn.encoder import GraphSAGE as GraphSAGE
    from pyg_sage_ext.sampling.loaders import LinkNeighborLoader as LinkNeighborLoader
    from pyg_sage_ext.sampling.loaders import NeighborLoader as NeighborLoader
    from pyg_sage_ext.sampling.pinsage import PinSAGESampler as PinSAGESampler
    from pyg_sage_ext.sampling.sampler import NeighborSampler as NeighborSampler
    from pyg_sage_ext.training.fit import fit as fit
    from pyg_sage_ext.training.fit import fit_links as fit_links
    from pyg_sage_ext.training.load import load as load
    from pyg_sage_ext.training.tasks.link import LinkSAGE as LinkSAGE
    from pyg_sage_ext.training.tasks.link_data import LinkDataModule as LinkDataModule
    from pyg_sage_ext.training.tasks.node import SupervisedSAGE as SupervisedSAGE
    from pyg_sage_ext.training.tasks.node_data import NodeDataModule as NodeDataModule
    from pyg_sage_ext.training.tasks.walk import UnsupervisedSAGE as UnsupervisedSAGE
    from pyg_sage_ext.training.tasks.walk_data import WalkDataModule as WalkDataModule

__version__ = "0.1.0"

# Each name is imported on first use, so that a layer does not load Lightning or DuckDB, and
# `pyg-sage --help` does not load torch.
_MODULES = {
    "Graph": "graph.graph",
    "TypedGraph": "graph.graph",
    "read_graphsage": "io.graphsage",
    "prepare": "io.prepare",
    "open_graph": "io.storage.graph",
    "read_tables": "io.tables.graph",
    "GCNSAGEConv": "nn.conv.gcn",
    "LSTMSAGEConv": "nn.conv.lstm",
    "MeanSAGEConv": "nn.conv.mean",
    "PoolSAGEConv": "nn.conv.pool",
    "SAGEConv": "nn.conv.sage",
    "convert": "nn.convert",
    "GraphSAGE": "nn.encoder",
    "LinkNeighborLoader": "sampling.loaders",
    "NeighborLoader": "sampling.loaders",
    "NeighborSampler": "sampling.sampler",
    "PinSAGESampler": "sampling.pinsage",
    "fit": "training.fit",
    "fit_links": "training.fit",
    "LinkSAGE": "training.tasks.link",
    "LinkDataModule": "training.tasks.link_data",
    "read_interactions": "io.tables.interactions",
    "load": "training.load",
    "NodeDataModule": "training.tasks.node_data",
    "SupervisedSAGE": "training.tasks.node",
    "UnsupervisedSAGE": "training.tasks.walk",
    "WalkDataModule": "training.tasks.walk_data",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
