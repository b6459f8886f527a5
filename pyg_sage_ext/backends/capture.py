"""CUDA graphs: a function's kernels, recorded once and launched again without its Python."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pyg_sage_ext.backends.memory import get_side_stream


class CapturedCall[Output]:
    """Records `function` without running it. Each replay overwrites the tensors of `output`.

    `function` must read nothing from the device, and copy nothing to it. With a `sibling`, the two
    share their memory, so that a replay of one invalidates the `output` of the other.
    """

    def __init__(
        self,
        function: Callable[[], Output],
        device: torch.device,
        sibling: CapturedCall[Output] | None = None,
    ) -> None:
        self._graph, self._stream = torch.cuda.CUDAGraph(), get_side_stream(device)
        pool = None if sibling is None else sibling._graph.pool()
        # "thread_local" lets other threads, such as NCCL's watchdog, use CUDA meanwhile.
        recording = torch.cuda.graph(self._graph, pool, self._stream, "thread_local")
        with _isolate_capture(), torch.cuda.device(device), recording:
            self.output = function()

    def replay(self) -> None:
        """Queue the kernels on the current stream."""
        self._graph.replay()

    def start_replay(self) -> None:
        """Queue the kernels after those that are queued now, and beside any that follow."""
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            self._graph.replay()

    def finish_replay(self, values: Tensor) -> list[int]:
        """Wait for `start_replay` alone, and return `values`, which are a part of `output`."""
        with torch.cuda.stream(self._stream):
            return values.tolist()


@contextmanager
def _isolate_capture() -> Iterator[None]:
    """Keep the lifetimes of other graphs from affecting this one.

    The collector could destroy one, which is an error during a capture. And cuBLAS would reuse the
    workspace in one's pool, which is freed with it.
    """
    restore_collector = gc.enable if gc.isenabled() else gc.disable
    gc.disable()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        restore_collector()
