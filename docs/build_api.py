"""Write api.md from the package's signatures and docstrings: `python docs/build_api.py`."""

import inspect
import re
import textwrap
from pathlib import Path

import torch_geometric.loader

import pyg_sage_ext as sage
from pyg_sage_ext.evaluation.demo import growing_citations
from pyg_sage_ext.io.live import PersistentLiveGraph
from pyg_sage_ext.io.tables.options import TableOptions
from pyg_sage_ext.nn.conv.base import SAGELayer
from pyg_sage_ext.training.data import GraphDataModule
from pyg_sage_ext.training.module import SAGEModule

INTRODUCTION = """# API reference

Import these names from `pyg_sage_ext`, except the last five. Those are three classes with shared
arguments or methods, the return type of `attach`, and `evaluation.demo.growing_citations`.
"""
OBJECTS = {name: getattr(sage, name) for name in sage.__all__} | {
    value.__name__: value
    for value in (TableOptions, GraphDataModule, SAGEModule, PersistentLiveGraph, growing_citations)
}
# The class to which each one passes its `*args` and `**kwargs`.
FORWARDING_TARGETS = {
    **dict.fromkeys(["GCNSAGEConv", "LSTMSAGEConv", "MeanSAGEConv", "PoolSAGEConv"], SAGELayer),
    **dict.fromkeys(["LinkDataModule", "NodeDataModule", "WalkDataModule"], GraphDataModule),
    "NeighborLoader": torch_geometric.loader.NeighborLoader,
    "LinkNeighborLoader": torch_geometric.loader.LinkNeighborLoader,
}
METHODS = {
    "Graph": "get_node_indices",
    "MeanSAGEConv": "forward",
    "GraphSAGE": "forward encode_batch reset_parameters",
    "SAGEModule": "forward embed find_similar stream index attach save",
    "LinkSAGE": "recommend score_links",
    "SupervisedSAGE": "predict predict_labels decode_labels class_names",
    "PersistentLiveGraph": "num_nodes embed predict find_similar add add_tables remove_edges "
    "remove_nodes "
    "update_features get_node_indices save",
}


def get_parameters(value):
    function = value.__init__ if inspect.isclass(value) else value
    return [p for p in inspect.signature(function).parameters.values() if p.name != "self"]


def format_signature(name, value):
    """Return the signature with its defaults, including those of forwarded arguments."""
    parameters = get_parameters(value)
    if name in FORWARDING_TARGETS:
        declared = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        excluded_names = {p.name for p in declared} | (
            {"root_weight"} if name == "GCNSAGEConv" else set()
        )
        inherited = [
            p for p in get_parameters(FORWARDING_TARGETS[name]) if p.name not in excluded_names
        ]
        inherited = [p for p in inherited if p.default is not p.empty]
        parameters = sorted(declared + inherited, key=lambda p: p.kind)
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return f"```\n{textwrap.fill(f'{name}{signature}', 100, subsequent_indent='    ')}\n```"


def format_docstring(value):
    """Return a Google-style docstring as Markdown."""
    text = re.sub(r"\.\. math::\n\s+(.*)", r"$$\1$$", inspect.getdoc(value))
    text = re.sub(r":math:`(.*?)`", r"$\1$", text)
    text = re.sub(r"^    (\S[^:\n]*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)
    return text.replace("Args:\n", "").replace("Attributes:\n", "Attributes:\n\n")


def build_reference():
    sections = [INTRODUCTION.strip()]
    for name, value in OBJECTS.items():
        sections.append(f"## {name}")
        if value not in (SAGEModule, PersistentLiveGraph):  # Users do not construct these.
            sections.append(format_signature(name, value))
        sections.append(format_docstring(value))
        for method_name in METHODS.get(name, "").split():
            method = getattr(value, method_name)
            sections.append(f"### {name}.{method_name}")
            if callable(method):
                sections.append(format_signature(method_name, method))
            sections.append(format_docstring(method))
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(build_reference(), encoding="utf-8")
