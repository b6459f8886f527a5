"""Which parts of a graph lie on the device that trains."""

import math
from dataclasses import replace

import torch

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.memory import get_free_bytes
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.ops.features import FeatureView, is_sparse

# The graph may take this share of the free memory. The rest is for the steps.
_MAX_SHARE = 0.5
_MAX_DENSE_SIZE = 1 << 27


class GraphPlacement:
    """Moves the features to `device` if they fit, and then the edges if they fit too.

    What stays on the host is sampled or gathered there, and each batch's part is transferred.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._budget = device, _MAX_SHARE * get_free_bytes(device)
        # By their identity: the graphs of all splits share them. The originals are kept alive.
        self._features: dict[int, tuple[FeatureView, FeatureView]] = {}

    def move_graph(self, graph: IndexedGraph, with_edges: bool) -> IndexedGraph:
        graph = graph if graph.device == self.device else self._move_parts(graph, with_edges)
        return replace(graph, x_dict={key: self._densify(x) for key, x in graph.x_dict.items()})

    def _densify(self, x: FeatureView) -> FeatureView:
        """Return small sparse features as dense ones if steps are replayed, which needs that."""
        is_small = is_sparse(x) and math.prod(x.shape) <= _MAX_DENSE_SIZE
        if not (is_small and get_backend(x.values).TUNING.replays_steps):
            return x
        if id(x) not in self._features:
            has_room = self._reserve_bytes(math.prod(x.shape) * x.dtype.itemsize)
            self._features[id(x)] = x, FeatureView(x.to_dense()) if has_room else x
        return self._features[id(x)][1]

    def _move_parts(self, graph: IndexedGraph, with_edges: bool) -> IndexedGraph:
        new = {id(x): x for x in graph.x_dict.values() if id(x) not in self._features}
        if not self._reserve_bytes(sum(x.nbytes for x in new.values())):
            return graph
        self._features |= {key: (x, x.to(self.device)) for key, x in new.items()}
        graph = replace(
            graph, x_dict={key: self._features[id(x)][1] for key, x in graph.x_dict.items()}
        )
        if with_edges and self._reserve_bytes(graph.count_bytes()[1]):
            return graph.to(self.device)
        return graph

    def _reserve_bytes(self, size: int) -> bool:
        is_available = size <= self._budget
        self._budget -= size * is_available
        return is_available
