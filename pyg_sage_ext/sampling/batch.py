"""`MiniBatch` and `Block`: what a sampler hands to the layers."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.memory import transfer_tensor
from pyg_sage_ext.graph.graph import get_data
from pyg_sage_ext.graph.indexed import EdgeType, IndexedGraph, NodeType, get_end_types
from pyg_sage_ext.ops.coo import get_adjacency, to_coo
from pyg_sage_ext.ops.csr import CSR, move_tensors, take_rows
from pyg_sage_ext.ops.dispatch import is_transformed
from pyg_sage_ext.ops.features import Features, FeatureView, to_dense
from pyg_sage_ext.sampling.neighbor import SampledSubgraph
from pyg_sage_ext.sampling.sizes import Sizes


@dataclass(frozen=True)
class Block:
    """The input graph of one layer.

    Attributes:
        edges: A bipartite CSR for each edge type.
        dst_index: For each node type, the sources that are the targets, or if they are the first
            ones, their count.
        node_keys: For each node type, the value by which an LSTM orders each source.
    """

    edges: dict[EdgeType, CSR]
    dst_index: Mapping[NodeType, Tensor | int]
    node_keys: dict[NodeType, Tensor]


class MiniBatch:
    """Blocks from the outermost hop inwards, and lazy features for the sources of the first.

    Attributes:
        node_ids: For each node type, each node's row in the graph. The seeds come first.
        batch_size: The number of seeds.
        y: The seeds' labels.
        pairs: Indices into the seeds: (anchors, positives, negatives).
        negative_bias: For links, what is added to each source's scores of the negatives.
        pair_weight: For links, each one's weight in the loss.
        graph: In place of blocks, the whole graph, on which the seeds are inferred exactly.
        seed_masks: In a padded batch, for each node type, which of the outputs are seeds' own.
        captures: If the batch's tensors stay at their addresses, the steps captured for them.
    """

    def __init__(
        self,
        blocks: list[Block],
        x_dict: dict[NodeType, Features],
        node_ids: dict[NodeType, Tensor],
        batch_size: int,
    ) -> None:
        self.blocks, self.x_dict = blocks, x_dict
        self.node_ids, self.batch_size = node_ids, batch_size
        self.seed_type: NodeType = None
        self.y: Tensor | None = None
        self.pairs: tuple[Tensor, ...] | None = None
        self.negative_bias: Tensor | None = None
        self.pair_weight: Tensor | None = None
        self.graph: IndexedGraph | None = None
        self.seed_masks: dict[NodeType, Tensor] = {}
        self.captures: dict[int, Any] | None = None

    @property
    def n_id(self) -> Tensor:
        """The `node_ids` of the seeds' type."""
        return self.node_ids[self.seed_type]

    @staticmethod
    def from_subgraph(
        graph: IndexedGraph, subgraph: SampledSubgraph, is_padded: bool = False
    ) -> MiniBatch:
        """Each block is a prefix of the sampled edges, so nothing is sorted or validated again."""
        nodes, offsets = subgraph.nodes, subgraph.node_offsets
        seed_counts, masks = {key: counts[1] for key, counts in offsets.items()}, {}
        if is_padded:
            masks = {key: nodes[key][:n] < graph.node_counts[key] for key, n in seed_counts.items()}
            nodes = {key: ids.clamp(max=graph.node_counts[key] - 1) for key, ids in nodes.items()}
            seed_counts = {key: max(count - 1, 0) for key, count in seed_counts.items()}
        keys = {key: graph.get_node_keys(index, key) for key, index in nodes.items()}
        num_hops = len(next(iter(offsets.values()))) - 2
        hops = range(num_hops, 0, -1)
        blocks = [Block({}, {key: offsets[key][hop] for key in nodes}, keys) for hop in hops]
        for edge_type, sampled in subgraph.edges.items():
            (src_type, dst_type), stored = get_end_types(edge_type), graph.relations[edge_type].csr
            positions = subgraph.positions[edge_type]
            weight, attr = take_rows(stored.weight, positions), take_rows(stored.attr, positions)
            csr = CSR(sampled.ptr, sampled.col.int(), sampled.num_src, weight, attr)
            for block, hop in zip(blocks, hops, strict=True):
                ptr = csr.ptr[: offsets[dst_type][hop] + 1]
                edges = csr.take_edges(ptr, slice(subgraph.edge_offsets[edge_type][hop]))
                block.edges[edge_type] = edges.with_sources(edges.col, offsets[src_type][hop + 1])
        x_dict: dict[NodeType, Features] = {}
        for key, x in graph.x_dict.items():
            x_dict[key] = x[transfer_tensor(nodes[key], x.device)]
            if isinstance(x.matrix, Tensor) and x.index is None:
                get_backend(x.matrix).prefetch_rows(x.matrix, nodes[key])
        batch = MiniBatch(blocks, x_dict, nodes, sum(seed_counts.values()))
        batch.seed_type, batch.seed_masks = graph.seed_type, masks
        return batch

    @staticmethod
    def from_data(batch: Data, num_layers: int, with_attr: bool) -> MiniBatch:
        """Convert a PyG batch, whose nodes are in order of discovery, for `num_layers` layers.

        The blocks follow from the edges, not from `num_sampled_nodes`. So they are right for any
        depth, any `subgraph_type`, and a batch that a transform has changed.
        """
        if (x := get_data(batch).x) is None:
            raise ValueError("The batch has no node features `x`")
        if x.is_floating_point() and x.dim() == 2 and not (x.requires_grad or is_transformed()):
            x = FeatureView.from_tensor(x)
        attr = batch.edge_attr if with_attr else None
        size = x.shape[0], x.shape[0]
        csr = to_coo(get_adjacency(batch), None, size, batch.edge_weight, attr, False).to_csr()
        keys = batch.get("node_key", batch.get("n_id"))
        blocks: list[Block] = []
        count = batch_size = count_seeds(batch)
        for _ in range(num_layers):
            edges = csr.select_targets(slice(0, count))
            count = max(count, int(edges.col.max()) + 1 if edges.col.numel() else 0)
            edges = edges.with_sources(edges.col, count)
            blocks.insert(0, Block({None: edges}, {None: edges.num_dst}, {None: keys}))
        return MiniBatch(blocks, {None: x[:count]}, {None: batch.get("n_id")}, batch_size)

    def copy_containers(self) -> MiniBatch:
        """Return a copy that shares the tensors, but not the blocks and `x_dict` that hold them."""
        batch = copy.copy(self)
        batch.x_dict = dict(self.x_dict)
        batch.blocks = [Block(dict(b.edges), b.dst_index, dict(b.node_keys)) for b in self.blocks]
        return batch

    def list_inputs(self) -> list[Any]:
        """Return the objects that a training step reads."""
        inputs: list[Any] = [self.y, self.pairs, self.negative_bias, self.pair_weight]
        inputs += self.x_dict.values()
        for block in self.blocks:
            inputs += [*block.edges.values(), *block.node_keys.values()]
        return inputs

    def drop_node_keys(self) -> MiniBatch:
        """Return a copy in which every node is new to the id embeddings."""
        batch = copy.copy(self)
        batch.blocks = [replace(b, node_keys=dict.fromkeys(b.node_keys)) for b in self.blocks]  # type: ignore[arg-type]
        return batch

    def bound_degrees(self, sizes: Sizes, fanouts: Sequence[int]) -> None:
        """Give the blocks of a padded batch their `degree_bounds`."""
        for hops, block in enumerate(reversed(self.blocks), 1):
            for edge_type, csr in block.edges.items():
                degrees = torch.arange(max(1, *fanouts[:hops]), device=csr.ptr.device)
                counts = (csr.degree > degrees[:, None]).sum(1)
                bounds = (min(sizes.resolve_size(count), csr.num_dst) for count in counts)
                block.edges[edge_type] = replace(csr, degree_bounds=tuple(bounds))

    def to_pyg(self) -> Data:
        """Return a homogeneous batch as PyG's loader would, with the features gathered."""
        block = self.blocks[0]
        csr = block.edges[None]
        edge_index = torch.stack([csr.col.long(), csr.get_targets()])
        data = Data(to_dense(self.x_dict[None]), edge_index, csr.attr, self.y, n_id=self.n_id)
        data.edge_weight, data.node_key = csr.weight, block.node_keys[None]
        data.batch_size = self.batch_size
        return data

    def to(self, device: torch.device | str, non_blocking: bool = False) -> MiniBatch:
        """Return a copy on `device`. Of the features, only the batch's rows are transferred."""
        if self.captures is not None and self.n_id.device == torch.device(device):
            return self
        batch = copy.copy(self)
        batch.captures = None
        keys = move_tensors(self.blocks[0].node_keys, device) if self.blocks else {}
        batch.blocks = [
            Block(move_tensors(b.edges, device), b.dst_index, keys) for b in self.blocks
        ]
        batch.x_dict = move_tensors(self.x_dict, device) if self.blocks else {}
        for name in "y", "pairs", "negative_bias", "pair_weight", "seed_masks":
            setattr(batch, name, move_tensors(getattr(self, name), device))
        return batch


def count_seeds(batch: Data) -> int:
    """Return the number of seeds of a PyG batch: for a link batch, the ends of its edges."""
    if "batch_size" in batch:
        return int(batch["batch_size"])
    if "input_id" in batch:
        names = ("edge_label_index", "src_index", "dst_pos_index", "dst_neg_index")
        return max(int(batch[name].max()) + 1 for name in names if name in batch)
    return int(batch.num_nodes)
