"""The links that a training step predicts, and the sampling options that hide them from it."""

import functools
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.formulas import Seed
from pyg_sage_ext.graph.indexed import EdgeType
from pyg_sage_ext.graph.links import RECENT_COUNT, is_bipartite, list_history_types
from pyg_sage_ext.graph.typed import get_reverse_type
from pyg_sage_ext.ops.csr import CSR, build_ptr, move_tensors
from pyg_sage_ext.ops.random import derive_seed, generate_random_bits
from pyg_sage_ext.sampling.neighbor import sample_neighbors
from pyg_sage_ext.sampling.sizes import EXACT, Sizes

# The links of one user that a step predicts, at most.
_TARGETS_PER_USER = 16


class StepLinks(NamedTuple):
    """Distinct `sources`, their links' positions grouped by `ptr`, and `SamplingConfig` fields.

    Padding at the end of `positions` repeats the last link.
    """

    sources: Tensor
    ptr: Tensor
    positions: Tensor
    sampling: dict[str, Any]


class LinkSampler:
    """Chooses among `links`, whose rows are sorted by `time`. A subclass implements a method."""

    # Whether `sample_links` takes padded sizes, and a seed on the device.
    supports_padding = False

    def __init__(self, links: CSR, time: Tensor | None, edge_type: EdgeType) -> None:
        self.links, self.time, self.edge_type = links, time, edge_type

    def sample_links(self, nodes: Tensor, seed: Seed, sizes: Sizes) -> StepLinks:
        """Return the links of a step for about as many sources as `nodes`, or for these."""
        raise NotImplementedError

    def to(self, device: torch.device) -> Self:
        return type(self)(self.links.to(device), move_tensors(self.time, device), self.edge_type)

    @functools.cached_property
    def time_order(self) -> Tensor:
        assert self.time is not None
        return self.time.argsort(stable=True)

    def _sample_window(self, count: int, seed: int) -> tuple[int, Tensor, Tensor]:
        """Return a random rank in time, and up to `count` links of the tenth that follows it.

        The links are in random order, and come with their sources.
        """
        total = len(self.links.col)
        first = total // 5 + derive_seed(seed, 0) % (total - total // 5)
        ranks = generate_random_bits(derive_seed(seed, 1), count, self.links.ptr.device)
        positions = self.time_order[first + ranks % min(total // 10 + 1, total - first)]
        return first, positions, torch.searchsorted(self.links.ptr, positions, right=True) - 1

    def _exclude_links(
        self, sources: Tensor, ptr: Tensor, positions: Tensor, sizes: Sizes
    ) -> StepLinks:
        pairs = torch.stack(
            [sources[sizes.list_owners(ptr, len(positions))], self.links.col[positions]]
        )
        if is_bipartite(self.edge_type):
            excluded: dict[EdgeType, Tensor] = {get_reverse_type(self.edge_type): pairs.flip(0)}
        else:
            excluded = {self.edge_type: torch.cat([pairs, pairs.flip(0)], 1)}
        return StepLinks(sources, ptr, positions, {"excluded_edges": excluded})


class RandomLinkSampler(LinkSampler):
    """Without times: one link of each node, or a third of a user's."""

    supports_padding = True

    def sample_links(self, nodes: Tensor, seed: Seed, sizes: Sizes) -> StepLinks:
        start, stop = self.links.ptr[nodes], self.links.ptr[nodes + 1]
        limit = _TARGETS_PER_USER if is_bipartite(self.edge_type) else 1
        ptr, size = sizes.build_ptr(((stop - start) // 3).clamp(1, limit))
        positions = ptr.new_zeros(size)
        get_backend(ptr).sample_uniform(positions, start, stop, ptr, False, seed, limit)
        return self._exclude_links(nodes, ptr, sizes.fill_padding(positions, ptr), sizes)


class WindowLinkSampler(LinkSampler):
    """In one node type: the links that follow a random time, which no message is later than."""

    def sample_links(self, nodes: Tensor, seed: Seed, sizes: Sizes) -> StepLinks:
        assert self.time is not None
        first, positions, _ = self._sample_window(len(nodes), int(seed))
        positions = positions.unique()
        owners = torch.searchsorted(self.links.ptr, positions, right=True) - 1
        sources, counts = owners.unique_consecutive(return_counts=True)
        step = self._exclude_links(sources, build_ptr(counts), positions, sizes)
        step.sampling["max_time"] = self.time[self.time_order[first : first + 1]]
        return step


class HistoryLinkSampler(LinkSampler):
    """Cuts each user's history at a random link, and takes some of the links that follow."""

    targets_per_user = _TARGETS_PER_USER
    supports_padding = True

    def sample_links(self, nodes: Tensor, seed: Seed, sizes: Sizes) -> StepLinks:
        start, stop = self.links.ptr[nodes], self.links.ptr[nodes + 1]
        bits = generate_random_bits(derive_seed(seed, 0), len(nodes), nodes.device)
        return self._cut_histories(nodes, start + 1 + bits % (stop - start - 1), seed, sizes)

    def _cut_histories(
        self, users: Tensor, boundary: Tensor, seed: Seed, sizes: Sizes
    ) -> StepLinks:
        start, stop = self.links.ptr[users], self.links.ptr[users + 1]
        # The next links: as many as a quarter of the history, and at least as many as are recent.
        end = torch.minimum(stop, boundary + ((stop - start) // 4).clamp(min=RECENT_COUNT))
        ranges = (start, boundary), (torch.maximum(start, boundary - RECENT_COUNT), boundary)
        histories = dict(zip(list_history_types(self.edge_type, True), ranges, strict=True))
        ptr, positions = sample_neighbors(
            boundary, end, self.targets_per_user, False, seed, sizes=sizes
        )
        return StepLinks(users, ptr, sizes.fill_padding(positions, ptr), {"seed_ranges": histories})


class WindowHistoryLinkSampler(HistoryLinkSampler):
    """Cuts all histories after one random time, as the users share other edges that have times."""

    supports_padding = False

    def sample_links(self, nodes: Tensor, seed: Seed, sizes: Sizes) -> StepLinks:
        return self.sample_after_rank(len(nodes), int(seed))[1]

    def sample_after_rank(self, count: int, seed: int) -> tuple[int, StepLinks]:
        """Return a rank in time that no link of the step precedes, and the step."""
        assert self.time is not None
        ptr = self.links.ptr
        first, positions, owners = self._sample_window(count, seed)
        has_history = ptr[owners + 1] - ptr[owners] > 1
        if not has_history.any():  # The window holds only users of one link.
            first, owners = 0, (self.links.degree > 1).nonzero()[:count, 0]
            positions, has_history = ptr[owners], owners >= 0
        index = torch.from_numpy(np.unique(owners[has_history].cpu(), return_index=True)[1])
        users = owners[has_history][index]
        step = self._cut_histories(
            users, positions[has_history][index].maximum(ptr[users] + 1), seed, EXACT
        )
        step.sampling["max_time"] = self.time[self.time_order[first : first + 1]]
        return first, step
