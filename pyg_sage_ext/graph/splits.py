"""The train, validation and test masks, and the part of a graph that each split sees."""

from dataclasses import replace

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.graph.indexed import IndexedGraph, Relation, get_end_types
from pyg_sage_ext.graph.subgraph import extract_subgraph

SPLITS = ("train", "val", "test")


def build_split_masks(codes: Tensor) -> dict[str, Tensor]:
    """Return `train_mask`, `val_mask` and `test_mask`, from each node's index into `SPLITS`."""
    return {f"{split}_mask": codes == code for code, split in enumerate(SPLITS)}


def read_masks(data: Data, num_nodes: int, exclusive: bool) -> dict[str, Tensor]:
    """Return a bool mask `[num_nodes]` for each split. By default, nodes in no other mask train.

    With `exclusive`, a training node must be in no other mask.
    """
    devices = [
        value.device
        for name in ("x", "edge_index", "y")
        if isinstance(value := data.get(name), Tensor)
    ]
    masks, device = {}, next(iter(devices), None)
    for split in SPLITS:
        mask = data.get(f"{split}_mask")
        mask = torch.zeros(num_nodes, dtype=torch.bool) if mask is None else mask
        masks[split] = mask = torch.as_tensor(mask, device=device)
        if mask.dtype != torch.bool or mask.shape != (num_nodes,):
            raise ValueError(
                f"`{split}_mask` must hold one bool for each of the {num_nodes} nodes, "
                f"not {mask.dtype} of shape {list(mask.shape)}"
            )
    held_out = masks["val"] | masks["test"]
    if "train_mask" not in data:
        masks["train"] = ~held_out
    if exclusive and (overlap := int((masks["train"] & held_out).sum())):
        raise ValueError(f"{overlap} nodes are in `train_mask` and in `val_mask` or `test_mask`")
    return masks


def restrict_to_split(graph: IndexedGraph, split: str, visible: Tensor) -> IndexedGraph:
    """Return what "train" or "val" sees: the edges among `visible` nodes, less any later ones."""
    if graph.is_typed:  # `visible` is a mask of the labelled type, and all other nodes are visible.
        relations = {}
        for edge_type, relation in graph.relations.items():
            masks = [
                visible if end == graph.seed_type else None for end in get_end_types(edge_type)
            ]
            edge_mask = None if relation.split is None else relation.split <= SPLITS.index(split)
            relations[edge_type] = Relation(
                extract_subgraph(relation.csr, tuple(masks), None, edge_mask)
            )
        return replace(graph, relations=relations)
    relation, code = graph.relations[None], SPLITS.index(split)
    csr, edge_mask = relation.csr, None if relation.split is None else relation.split <= code
    if relation.split_weight is not None and csr.weight is not None:
        csr = replace(csr, weight=relation.split_weight[:, code])
    return graph.with_edges(extract_subgraph(csr, visible, edge_mask=edge_mask))
