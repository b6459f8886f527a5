"""The batches of `preset="pinsage"`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.arguments import check_positive
from pyg_sage_ext.backends.formulas import Seed, hash_counter
from pyg_sage_ext.graph.indexed import get_end_types
from pyg_sage_ext.graph.links import add_visit_edges, is_bipartite, sort_links
from pyg_sage_ext.graph.pyg import sort_relation_by_time
from pyg_sage_ext.graph.typed import get_reverse_type
from pyg_sage_ext.graph.visits import VisitCounter, get_visit_type
from pyg_sage_ext.ops.random import derive_seed
from pyg_sage_ext.sampling.batch_loader import SeedBatch
from pyg_sage_ext.sampling.links import LinkSampler, WindowHistoryLinkSampler
from pyg_sage_ext.sampling.neighbor import SamplingConfig, sample_neighbors
from pyg_sage_ext.sampling.sizes import EXACT, Sizes
from pyg_sage_ext.training.tasks.link_data import LinkDataModule

_MAX_HARD_NEGATIVES = 6
# A hard negative's rank in the visit counts is beyond the neighbours, up to this many times as far.
_HARD_RANK_FACTOR = 5


class PinSAGEDataModule(LinkDataModule):
    """Pairs of a user's consecutive items, with neighbourhoods from random walks among the items.

    A step's walks take only links that precede all of its own, by time or else in a fixed random
    order. Each pair has one hard negative more in each epoch. Besides those of `LinkDataModule`,
    the arguments are `num_visited`, the neighbours of an item, and those of `PinSAGESampler`.
    """

    def __init__(
        self,
        data: Any,
        *args: Any,
        num_visited: int = 10,
        num_walks: int = 50,
        walk_length: int = 2,
        **kwargs: Any,
    ) -> None:
        check_positive(num_visited=num_visited)
        self.visit_options = [num_visited, num_walks, walk_length]
        super().__init__(data, *args, **kwargs)

    @property
    def sampling(self) -> SamplingConfig:
        fanouts = {self._visit_type: [self.visit_options[0]] * len(self.num_neighbors)}
        config = super().sampling
        return replace(
            config,
            fanouts=config.fanouts | fanouts,
            visit_counters={self._visit_type: self._counter},
        )

    def compute_fingerprint(self) -> dict[str, Any]:
        return super().compute_fingerprint() | {"walks": self.visit_options}

    def _index_graph(self, data: Any) -> None:
        if not is_bipartite(self.edge_type):
            raise ValueError("`preset='pinsage'` needs links between two node types")
        super()._index_graph(data)
        item_type, links = get_end_types(self.edge_type)[1], self.links
        self._visit_type = get_visit_type(item_type)
        self.val_graph = add_visit_edges(self.val_graph, item_type, *self.visit_options)
        self.graph.relations[self._visit_type] = self.val_graph.relations[self._visit_type]

        # The negatives are uniform.
        weights = torch.zeros_like(self._cumulative).index_fill_(0, self._linked_nodes, 1)
        self._cumulative = weights.long().cumsum(0).double()

        # The walks compare ranks, as a link of the same time as a step's might be that link.
        pairs, ranks = links.get_pairs(), self._sampler.time_order.argsort()
        size = links.num_dst, links.num_src
        outward = sort_relation_by_time({"edge_index": pairs, "time": ranks}, size, slice(None))
        inward = sort_relation_by_time(
            {"edge_index": pairs.flip(0), "time": ranks}, size[::-1], slice(None)
        )
        self._counter = VisitCounter(outward, inward, self.visit_options[1], self.visit_options[2])
        self.train_graph.relations[self._visit_type] = self._counter.build_placeholder()

    def _build_sampler(self, has_timed_relations: bool) -> LinkSampler:
        if (time := self._time) is None:
            pairs, size = self.links.get_pairs(), (self.links.num_src, self.links.num_dst)
            self.links, time = sort_links(pairs, hash_counter(pairs[0], pairs[1]), size)
        self._share_histories()
        sampler = WindowHistoryLinkSampler(self.links, time, self.edge_type)
        sampler.targets_per_user = 4
        return sampler

    def _build_train_seeds(self, nodes: Tensor, seed: Seed, sizes: Sizes = EXACT) -> SeedBatch:
        seed = int(seed)
        assert isinstance(self._sampler, WindowHistoryLinkSampler)
        rank, step = self._sampler.sample_after_rank(len(nodes), derive_seed(seed, 0))
        counter = replace(self._counter, max_time=nodes.new_tensor([rank - 1]))
        step.sampling["visit_counters"] = {self._visit_type: counter}
        boundary = step.sampling["seed_ranges"][get_reverse_type(self.edge_type)][1]
        queries = self.links.col[boundary - 1].long()

        count = self.visit_options[0]
        visited = counter.find_neighbors(queries, _HARD_RANK_FACTOR * count, derive_seed(seed, 1))
        start = torch.minimum(visited.ptr[:-1] + count, visited.ptr[1:])
        epoch = 0 if self.trainer is None else self.trainer.current_epoch
        ptr, positions = sample_neighbors(
            start, visited.ptr[1:], min(epoch, _MAX_HARD_NEGATIVES), False, derive_seed(seed, 2)
        )
        shared, hard = self._sample_negatives(derive_seed(seed, 3))[0], visited.col[positions]
        negatives, columns = torch.cat([shared, hard]).unique(return_inverse=True)
        bias = torch.full((len(queries), len(negatives)), -torch.inf, device=nodes.device)
        bias[:, columns[: len(shared)]] = 0
        bias[torch.repeat_interleave(ptr.diff()), columns[len(shared) :]] = 0
        return self._build_link_seeds(step, negatives, bias, derive_seed(seed, 4), sizes, queries)
