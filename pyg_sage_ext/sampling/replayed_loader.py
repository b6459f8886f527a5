"""The loader that samples by replaying CUDA graphs, one batch ahead of the step."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.backends import capture
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.sampling.batch import MiniBatch
from pyg_sage_ext.sampling.sizes import PaddedSizes, Sizes

# From the rows of a step, its random seed and its sizes to its batch.
type BatchSampler = Callable[[Tensor, Tensor, Sizes], MiniBatch]


class ReplayedBatchLoader:
    """Yields a padded batch for each of the `count` (rows, seed) of `iter_steps()`.

    A batch is overwritten once the next one has been requested.
    """

    def __init__(
        self,
        graph: IndexedGraph,
        sample_batch: BatchSampler,
        iter_steps: Callable[[], Iterable[tuple[Tensor, int]]],
        count: int,
    ) -> None:
        self.graph, self.sample_batch = graph, sample_batch
        self.iter_steps, self.count = iter_steps, count
        # By the number of rows, which is smaller in the last step of a pass.
        self._samplers: dict[int, _ReplayedSampler] = {}

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[MiniBatch]:
        pending: _ReplayedSampler | None = None
        for nodes, seed in self.iter_steps():
            ready = [] if pending is None else [pending.finish_batch()]
            if len(nodes) not in self._samplers:
                self._samplers[len(nodes)] = _ReplayedSampler(self.sample_batch, nodes)
            pending = self._samplers[len(nodes)]
            pending.start_batch(nodes, seed)
            try:
                yield from ready
            except GeneratorExit:  # No replay may outlive the tensors that it reads.
                pending.finish_batch()
                raise
        if pending is not None:
            yield pending.finish_batch()


class _ReplayedSampler:
    """Two captures of `sample_batch` in turn: one fills its batch while the other's is read."""

    def __init__(self, sample_batch: BatchSampler, nodes: Tensor) -> None:
        self._sample_batch = sample_batch
        self._nodes, self._seed = torch.empty_like(nodes), nodes.new_empty((), dtype=torch.long)
        self._capacities: list[int] = []
        self._calls: deque[capture.CapturedCall[tuple[MiniBatch, Tensor]]] = deque()
        self._step_captures: dict[int, Any] = {}

    def start_batch(self, nodes: Tensor, seed: int) -> None:
        self._nodes.copy_(nodes)
        self._seed.fill_(seed)
        if not self._capacities:
            return
        if len(self._calls) < 2:
            self._calls.append(capture.CapturedCall(self._sample_padded, nodes.device))
        self._calls.rotate()
        self._calls[0].start_replay()

    def finish_batch(self) -> MiniBatch:
        """Return the batch that was started. If it did not fit, grow the capacities for it."""
        if self._calls:
            batch, counts = self._calls[0].output
            sizes = zip(self._calls[0].finish_replay(counts), self._capacities, strict=True)
            if all(count <= capacity for count, capacity in sizes):
                return batch.copy_containers()  # A callback may replace its parts.
        self._calls, self._step_captures = deque(), {}
        return self._sample_batch(
            self._nodes.clone(), self._seed, PaddedSizes(self._capacities, True)
        )

    def _sample_padded(self) -> tuple[MiniBatch, Tensor]:
        sizes = PaddedSizes(self._capacities, False)
        batch = self._sample_batch(self._nodes.clone(), self._seed, sizes)
        batch.captures = self._step_captures
        return batch, torch.stack(sizes.counts)
