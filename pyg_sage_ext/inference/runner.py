"""Where the chunks of layer-wise inference are computed, and where their results are kept."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pyg_sage_ext.nn.layer import FeatureDict
from pyg_sage_ext.ops.csr import move_tensors
from pyg_sage_ext.ops.memory import concat_chunk_dicts


@dataclass(frozen=True)
class ChunkRunner:
    """Computes on `device`, for a graph and activations on `storage`.

    With `is_distributed`, the ranks of the default process group take the chunks in turn.
    """

    device: torch.device
    storage: torch.device
    is_distributed: bool = False

    @property
    def is_offloading(self) -> bool:
        return self.device != self.storage

    def map_chunks[Chunk](
        self, compute: Callable[[Chunk], FeatureDict], chunks: Sequence[Chunk]
    ) -> Iterator[FeatureDict]:
        """Yield the result of each of `chunks` in order, on every rank."""
        if not self.is_distributed:
            yield from (move_tensors(compute(chunk), self.storage) for chunk in chunks)
            return
        rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        for batch in itertools.batched(chunks, world_size):
            result = compute(batch[rank]) if rank < len(batch) else {}
            results: list[Any] = [None] * world_size
            # A view would be sent with all the storage behind it.
            torch.distributed.all_gather_object(
                results, {k: v.to("cpu", copy=True) for k, v in result.items()}
            )
            yield from (move_tensors(result, self.storage) for result in results[: len(batch)])

    def concat_rows(
        self, compute: Callable[[slice], FeatureDict], row_count: int, step: int
    ) -> FeatureDict:
        """Return the results of `compute` for all rows, which it is given `step` at a time."""
        chunks = [slice(start, start + step) for start in range(0, max(row_count, 1), step)]
        return concat_chunk_dicts(self.map_chunks(compute, chunks), row_count)
