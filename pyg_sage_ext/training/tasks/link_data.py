"""The batches of link prediction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.arguments import check_positive
from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.formulas import Seed
from pyg_sage_ext.graph.direction import is_symmetric
from pyg_sage_ext.graph.graph import unwrap_data
from pyg_sage_ext.graph.indexed import EdgeType, IndexedGraph, NodeType, Relation, get_end_types
from pyg_sage_ext.graph.links import (
    choose_edge_type,
    index_link_graph,
    is_bipartite,
    list_history_types,
    match_pairs,
    replace_links,
)
from pyg_sage_ext.graph.pyg import sort_relation_by_time
from pyg_sage_ext.graph.subgraph import extract_subgraph
from pyg_sage_ext.graph.typed import get_reverse_type
from pyg_sage_ext.ops.csr import CSR, concat_ranges, take_rows
from pyg_sage_ext.ops.memory import allocate_like, compute_checksum
from pyg_sage_ext.ops.random import derive_seed, subsample_nodes
from pyg_sage_ext.sampling.batch_loader import MiniBatchLoader, SeedBatch
from pyg_sage_ext.sampling.links import (
    HistoryLinkSampler,
    LinkSampler,
    RandomLinkSampler,
    StepLinks,
    WindowHistoryLinkSampler,
    WindowLinkSampler,
)
from pyg_sage_ext.sampling.neighbor import SamplingConfig
from pyg_sage_ext.sampling.sizes import EXACT, Sizes
from pyg_sage_ext.sampling.walks import sample_negatives
from pyg_sage_ext.training.data import GraphDataModule


class LinkDataModule(GraphDataModule):
    """Links and sampled negatives, for `LinkSAGE`.

    A step's links carry no message in that step, nor do their reverses. If the links have a `time`,
    no later link does either: each user's history is cut at a random link, and any other edges
    with a `time` at a random one. Besides those of `GraphDataModule`, the arguments are:

    Args:
        edge_type: The links to predict. It may be omitted where the graph has only one kind.
        num_negatives: The draws of the negatives that a batch shares, by degree. With at most
            twice as many nodes of the target type, all of them are negatives.
        num_val_nodes: This many source nodes, and a quarter of all at most, have a fifth of their
            links held out: the latest, or without times, random ones.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Sequence[int] = (50,),
        batch_size: int = 512,
        *,
        edge_type: Sequence[str] | None = None,
        num_negatives: int = 2048,
        num_val_nodes: int = 1000,
        **kwargs: Any,
    ) -> None:
        check_positive(num_negatives=num_negatives)
        self.edge_type = choose_edge_type(data, edge_type)
        self.num_negatives, self.num_val_nodes = num_negatives, num_val_nodes
        super().__init__(data, num_neighbors, batch_size, **kwargs)

    def val_dataloader(self) -> Any:
        """Return one batch without blocks, whose `pairs` are the held-out links."""
        if self.val_edges.size(1) == 0:
            return []
        attributes = {"pairs": tuple(self.val_edges), "graph": self.val_graph}
        seeds = SeedBatch(self.val_edges[0].unique(), 0, attributes)
        config = SamplingConfig(
            {key: [] for key in self.val_graph.relations}, max_time=torch.zeros(1)
        )
        return MiniBatchLoader(self.val_graph, config, lambda: [seeds], 1)

    def list_trained_nodes(self, node_type: NodeType = None) -> Tensor:
        counts = self.train_graph.count_incident_edges(node_type)
        return counts.argsort(descending=True, stable=True)[: int(counts.count_nonzero())]

    def compute_fingerprint(self) -> dict[str, Any]:
        links = compute_checksum(self.links.ptr, self.links.col, self._time, self.val_edges)
        return super().compute_fingerprint() | {"links": [links, self.num_negatives]}

    def _index_graph(self, data: Any) -> None:
        """Hold out the validation links, and build the graphs that training and validation read."""
        self.graph = graph = index_link_graph(data, self.edge_type, torch.get_default_dtype())
        links = graph.links
        assert links is not None
        self.has_time = graph.link_time is not None
        self.masks, self.is_symmetric = {}, self.edge_type is None and is_symmetric(links)
        self.visible = torch.ones(links.num_dst, dtype=torch.bool, device=links.ptr.device)
        pairs, is_held_out = links.get_pairs(), self._choose_val_links(links)
        self.val_edges = pairs[:, is_held_out]
        if not is_bipartite(self.edge_type):
            is_held_out = match_pairs(pairs, self.val_edges, links.num_src)
        self.links, self._time = (
            links.filter_edges(~is_held_out),
            take_rows(graph.link_time, ~is_held_out),
        )
        self.val_graph = self._build_val_graph()
        timed = self._sort_timed_relations()
        self.train_graph = replace(self.val_graph, relations=self.val_graph.relations | timed)
        self._sampler = self._build_sampler(bool(timed))
        self.seeds = (self.links.degree > is_bipartite(self.edge_type)).nonzero()[:, 0]
        if len(self.seeds) == 0:
            raise ValueError("The training set is empty: no source node has enough links")
        counts = self.links.col.bincount(minlength=links.num_src)
        self._linked_nodes, counts = counts.nonzero()[:, 0], counts.cpu()
        weights = (counts + 1).double() ** 0.75 * (counts > 0)
        self._cumulative = weights.cumsum(0).to(links.ptr.device)

    def _build_val_graph(self) -> IndexedGraph:
        graph = replace_links(replace(self.graph, link_time=self._time), self.edge_type, self.links)
        if is_bipartite(self.edge_type):
            return graph
        csr = extract_subgraph(graph.relations[self.edge_type].csr, None, self.val_edges)
        if self.edge_type is None:
            return graph.with_edges(csr)
        return replace(graph, relations=graph.relations | {self.edge_type: Relation(csr)})

    def _sort_timed_relations(self) -> dict[EdgeType, Relation]:
        """Return the edges that a step must cut by time, apart from the users' histories."""
        data, relations = unwrap_data(self.graph.source), {}
        for edge_type, relation in self.graph.relations.items() if self.has_time else ():
            store = data if edge_type is None else dict(data.edge_items()).get(edge_type, {})
            is_history = is_bipartite(self.edge_type) and edge_type == get_reverse_type(
                self.edge_type
            )
            if "time" in store and not is_history:
                size, is_shown = (relation.csr.num_src, relation.csr.num_dst), slice(None)
                if edge_type == self.edge_type:
                    is_shown = ~match_pairs(store.edge_index.long(), self.val_edges, size[0])  # type: ignore[assignment]
                relations[edge_type] = sort_relation_by_time(store, size, is_shown)
        return relations

    def _build_sampler(self, has_timed_relations: bool) -> LinkSampler:
        sampler_class: Any = RandomLinkSampler
        if self.has_time and is_bipartite(self.edge_type):
            sampler_class = WindowHistoryLinkSampler if has_timed_relations else HistoryLinkSampler
            self._share_histories()
        elif self.has_time:
            sampler_class = WindowLinkSampler
        return sampler_class(self.links, self._time, self.edge_type)

    def _share_histories(self) -> None:
        """Let a step take both its histories from its cut of all the links."""
        histories = list_history_types(self.edge_type, self.has_time)
        self.train_graph.relations.update(dict.fromkeys(histories, Relation(self.links)))

    def _choose_val_links(self, links: CSR) -> Tensor:
        nodes = (links.degree >= (5 if is_bipartite(self.edge_type) else 2)).nonzero()[:, 0]
        nodes = subsample_nodes(nodes, min(self.num_val_nodes, len(nodes) // 4))
        start, stop = links.ptr[nodes], links.ptr[nodes + 1]
        counts = ((stop - start) // 5).clamp(min=1)
        ptr, positions = concat_ranges(stop - counts, stop)
        if not self.has_time and len(nodes):
            get_backend(ptr).sample_uniform(
                positions, start, stop, ptr, False, 0, int(counts.max())
            )
        return torch.zeros_like(links.col, dtype=torch.bool).index_fill_(0, positions, True)

    def _build_node_seeds(self, nodes: Tensor, seed: Seed) -> SeedBatch:
        latest = None if self._time is None else self._time.max()[None]
        return SeedBatch(nodes, seed, sampling={"max_time": latest})

    def _get_seed_state(self, graph: IndexedGraph) -> dict[str, Any] | None:
        if not self._sampler.supports_padding:
            return None
        sampler = self._sampler.to(graph.device)
        state = {"_cumulative": self._cumulative, "_linked_nodes": self._linked_nodes}
        return state | {"links": sampler.links, "_sampler": sampler}

    def _build_train_seeds(self, nodes: Tensor, seed: Seed, sizes: Sizes = EXACT) -> SeedBatch:
        step = self._sampler.sample_links(nodes, derive_seed(seed, 0), sizes)
        negatives, log_probability = self._sample_negatives(derive_seed(seed, 1), sizes)
        bias = allocate_like(negatives, len(step.sources), len(negatives), dtype=torch.float32)
        bias.copy_(-log_probability.float())
        return self._build_link_seeds(step, negatives, bias, derive_seed(seed, 2), sizes)

    def _build_link_seeds(
        self,
        step: StepLinks,
        negatives: Tensor,
        bias: Tensor,
        seed: Seed,
        sizes: Sizes,
        *other_targets: Tensor,
    ) -> SeedBatch:
        """Return seeds whose `pairs` are the sources, each link's source, its target, `negatives`,
        and any `other_targets`. `bias` is `[num_sources, num_negatives]`.
        """
        (src_type, dst_type), sources = get_end_types(self.edge_type), step.sources
        start, stop, num_ids = (
            self.links.ptr[sources],
            self.links.ptr[sources + 1],
            self.links.num_src,
        )
        ptr, positions = sizes.concat_ranges(start, stop)
        owners, linked = sizes.list_owners(ptr, len(positions)), self.links.col[positions].long()
        groups = [self.links.col[step.positions], negatives, *other_targets]
        source_index, counts = torch.arange(len(sources), device=ptr.device), step.ptr.diff()
        if is_bipartite(self.edge_type):
            items, index = sizes.find_unique(torch.cat(groups), num_ids)
            seeds = {src_type: sources, dst_type: items}
            weights = (stop - start).sqrt()  # A long history has more to teach.
        else:
            owners, linked = torch.cat([owners, source_index]), torch.cat([linked, sources])
            distinct, index = sizes.find_unique(torch.cat([sources, *groups]), num_ids)
            source_index, index = index[: len(sources)], index[len(sources) :]
            seeds, weights = {src_type: distinct}, torch.ones_like(counts)
        # No node that a source is linked to is its negative.
        columns = torch.searchsorted(negatives, linked).clamp_(max=len(negatives) - 1)
        penalty = torch.where(negatives[columns] == linked, -torch.inf, 0).to(bias.dtype)
        bias.view(-1).scatter_add_(0, owners * len(negatives) + columns, penalty)
        anchors = sizes.list_owners(step.ptr, len(step.positions))
        is_link = torch.arange(len(anchors), device=ptr.device) < step.ptr[-1]
        attributes = {
            "pairs": (source_index, anchors, *index.split([len(group) for group in groups])),
            "negative_bias": bias,
            "pair_weight": (weights / weights.sum() / counts)[anchors] * is_link,
        }
        return SeedBatch(seeds, seed, attributes, sampling=step.sampling)

    def _sample_negatives(self, seed: Seed, sizes: Sizes = EXACT) -> tuple[Tensor, Tensor]:
        """Return ascending negatives, and the log of each one's inclusion probability.

        That of padding is infinite, which excludes it from the loss.
        """
        cumulative, count = self._cumulative, self.num_negatives
        if len(cumulative) <= 2 * count:
            return self._linked_nodes, cumulative.new_zeros(len(self._linked_nodes))
        negatives = sizes.find_unique(sample_negatives(cumulative, count, seed), len(cumulative))[0]
        rows = negatives.clamp(max=len(cumulative) - 1)
        weights = cumulative[rows] - cumulative[rows - 1] * (rows > 0)
        probability = -(count * (-weights / cumulative[-1]).log1p()).expm1()
        return negatives, probability.log().where(negatives == rows, torch.inf)
