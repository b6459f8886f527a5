"""PinSAGE's neighbourhoods: the nodes that short random walks visit most."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.arguments import check_positive
from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.graph.indexed import EdgeType, Relation
from pyg_sage_ext.ops.csr import CSR, build_ptr
from pyg_sage_ext.ops.random import derive_seed

# The name of the edge type from each such node to the walks' start.
VISIT_EDGES = "visited_from"
MAX_VISITS = 1 << 20
# The walks of one chunk of nodes stay in the cache.
_CHUNK_VISITS = 1 << 17


@dataclass(frozen=True)
class VisitCounter:
    """Walks `walk_length` times over `outward` and back over `inward`, `num_walks` times a node."""

    outward: Relation
    inward: Relation
    num_walks: int
    walk_length: int
    max_time: Tensor | None = None

    def __post_init__(self) -> None:
        check_positive(num_walks=self.num_walks, walk_length=self.walk_length)
        if self.max_count > MAX_VISITS:
            raise ValueError(
                f"`num_walks` x `walk_length` is {self.max_count:,}; the limit is {MAX_VISITS:,}"
            )

    @property
    def max_count(self) -> int:
        return self.num_walks * self.walk_length

    def build_placeholder(self) -> Relation:
        """Return a relation without edges, in which the position `n` has the weight `n`.

        A sample's positions are its visit counts, so they select their own weights.
        """
        ptr = self.outward.csr.ptr
        counts = torch.arange(self.max_count + 1.0, device=ptr.device)
        return Relation(CSR(torch.zeros_like(ptr), ptr[:0].int(), len(ptr) - 1, counts))

    def find_neighbors(self, nodes: Tensor, count: int, seed: int) -> CSR:
        """Return the `count` other nodes that each of `nodes` visits most, the most visited first.

        The weights are the visit counts. No walk takes an edge that is later than `max_time`.
        """
        parts, time = [], self.max_time
        for index, chunk in enumerate(nodes.split(max(_CHUNK_VISITS // self.max_count, 1))):
            start, stop = self.outward.find_ranges(chunk, time)
            has_edges, backend, chunk_seed = (
                stop > start,
                get_backend(chunk),
                derive_seed(seed, index),
            )
            origins = chunk[has_edges]
            current, visits = origins.repeat_interleave(self.num_walks), []
            for step, relation in enumerate([self.outward, self.inward] * self.walk_length):
                if time is None:
                    start, stop = relation.csr.ptr[:-1], relation.csr.ptr[1:]
                else:
                    start, stop = relation.find_ranges(current, time)
                    current = torch.arange(len(current), device=current.device)
                current = backend.sample_walk_step(
                    start, stop, relation.csr.col, current, chunk_seed, step
                )
                visits += [current.view(len(origins), self.num_walks)] * (step % 2)
            values, counts = backend.select_most_frequent(
                torch.cat(visits, 1), origins, min(count, self.max_count)
            )
            is_visited = counts > 0
            degree = torch.zeros_like(chunk).masked_scatter_(has_edges, is_visited.sum(1))
            parts.append((degree, values[is_visited], counts[is_visited]))
        degree, col, counts = map(torch.cat, zip(*parts, strict=True))
        return CSR(build_ptr(degree), col.int(), self.outward.csr.num_dst, counts.float())


def get_visit_type(node_type: Any) -> EdgeType:
    return node_type, VISIT_EDGES, node_type
