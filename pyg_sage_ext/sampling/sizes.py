"""The operations of a sampler whose results have a size that depends on the data.

`Sizes` reads each size from the device. `PaddedSizes` pads each result to a fixed capacity instead,
so that sampling, and the step after it, can be replayed as CUDA graphs. Both draw the same sample.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.ops.csr import build_ptr, concat_ranges

# A capacity is this much larger than the count that set it. On the benchmark's graphs, a count's
# standard deviation is 0.3 to 1.6%.
_MARGIN = 0.05


class Sizes:
    """Every result has its exact size."""

    is_padded = False

    def resolve_size(self, count: Tensor) -> int:
        """Return the length of a result that has `count` elements."""
        return int(count)

    def build_ptr(self, counts: Tensor) -> tuple[Tensor, int]:
        """Return the offsets of segments of the sizes `counts`, and their total length."""
        ptr = build_ptr(counts)
        return ptr, int(ptr[-1])

    def list_owners(self, ptr: Tensor, size: int) -> Tensor:
        """Return the segment of each of the `size` values."""
        return torch.repeat_interleave(ptr.diff(), output_size=size)

    def concat_ranges(self, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
        """Return the offsets and the values of the ranges `[start[i], stop[i])`."""
        return concat_ranges(start, stop)

    def fill_padding(self, values: Tensor, ptr: Tensor) -> Tensor:
        """Return `values` with any padding, from `ptr[-1]` on, set to `values[ptr[-1] - 1]`."""
        return values

    def find_true(self, mask: Tensor) -> Tensor:
        """Return the indices at which `mask` is true."""
        return mask.nonzero()[:, 0]

    def find_unique(self, ids: Tensor, num_ids: int) -> tuple[Tensor, Tensor]:
        """Return the distinct `ids`, ascending, and each one's index among them."""
        return ids.unique(return_inverse=True)

    def relabel_nodes(self, known: Tensor, found: Tensor, num_ids: int) -> tuple[Tensor, Tensor]:
        """Append the new ids in `found` to `known`. Return all, and each found one's index."""
        return get_backend(found).relabel_nodes(known, found, num_ids)


EXACT = Sizes()


class PaddedSizes(Sizes):
    """The n-th result has the length `capacities[n]`, and ends with padding.

    The padding of node ids is `num_ids`, and that of an index is some valid index. With `can_grow`,
    each count is read, and `capacities` grows to fit. Without it, nothing is read, and a count
    beyond its capacity gives a truncated result, which the caller must detect in `counts`.
    """

    is_padded = True

    def __init__(self, capacities: list[int], can_grow: bool) -> None:
        self.capacities, self.can_grow, self.counts = capacities, can_grow, list[Tensor]()

    def resolve_size(self, count: Tensor) -> int:
        index = len(self.counts)
        self.counts.append(count)
        if self.can_grow:
            current = self.capacities[index : index + 1]
            self.capacities[index : index + 1] = [max([*current, _compute_capacity(int(count))])]
        return self.capacities[index]

    def build_ptr(self, counts: Tensor) -> tuple[Tensor, int]:
        ptr = build_ptr(counts)
        size = self.resolve_size(ptr[-1])
        return ptr.clamp(max=size), size

    def list_owners(self, ptr: Tensor, size: int) -> Tensor:
        """The padding belongs to the last segment."""
        return torch.searchsorted(ptr[1:-1], torch.arange(size, device=ptr.device), right=True)

    def concat_ranges(self, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
        """The padding repeats the last value of the last range, or is zero if that is empty."""
        ptr, size = self.build_ptr(stop - start)
        owners = self.list_owners(ptr, size)
        values = (start - ptr[:-1])[owners] + torch.arange(size, device=ptr.device)
        return ptr, torch.minimum(values, ((stop - 1) * (stop > start))[owners])

    def fill_padding(self, values: Tensor, ptr: Tensor) -> Tensor:
        return values[torch.arange(len(values), device=ptr.device).minimum(ptr[-1] - 1)]

    def find_true(self, mask: Tensor) -> Tensor:
        return self._find_ranks(mask.cumsum(0)).clamp_(max=len(mask) - 1)

    def find_unique(self, ids: Tensor, num_ids: int) -> tuple[Tensor, Tensor]:
        ordered = F.pad(ids.long().sort().values, (0, 1), value=num_ids)
        distinct = ordered[self._find_ranks((ordered[:-1] != ordered[1:]).cumsum(0))]
        return distinct, torch.searchsorted(distinct, ids).clamp_(max=len(distinct) - 1)

    def relabel_nodes(self, known: Tensor, found: Tensor, num_ids: int) -> tuple[Tensor, Tensor]:
        """The padding in `found` gets the last index."""
        if len(found) == 0:
            return known, found.long()
        ids, count = torch.cat([known, found.long()]), len(known)
        first = get_backend(ids).find_first_occurrences(ids, num_ids + 1)[count:]
        is_node = ids[count:] < num_ids
        is_new = (first == torch.arange(count, len(ids), device=ids.device)) & is_node
        ranks = is_new.cumsum(0)
        new = F.pad(ids[count:], (0, 1), value=num_ids)[self._find_ranks(ranks)]
        index = torch.where(
            first < count, first, ranks[(first - count).clamp_(min=0)] + (count - 1)
        )
        last = count + len(new) - 1
        return torch.cat([known, new]), torch.where(is_node, index.clamp_(max=last), last)

    def _find_ranks(self, ranks: Tensor) -> Tensor:
        """Return the true indices of a mask whose cumulative sum is `ranks`, then its length."""
        size = self.resolve_size(ranks[-1] + 1)
        return torch.searchsorted(ranks, torch.arange(size, device=ranks.device), right=True)


def _compute_capacity(count: int) -> int:
    """A multiple of 16, as Triton compiles a kernel again for a size that is not."""
    return 16 * math.ceil((count * (1 + _MARGIN) + 3 * math.sqrt(count) + 1) / 16)
