"""Time and peak memory, the same for every implementation. Memory needs Linux."""

import ctypes
import gc
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

# With this variable set, a worker prints the message and waits for a line, several times in a job.
PAUSE_VARIABLE, PAUSE_MESSAGE = "BENCHMARK_INTERLEAVED", "paused"
_TURN_COUNT = 4
_GPU_WAIT_INTERVAL = 0.02


def read_memory_mb(field: str) -> float:
    line = next(
        line
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith(field)
    )
    return int(line.split()[1]) / 1024


class Meter:
    """Create it after indexing the graph, and call `record_iteration` until that returns true.

    If the graph is on a GPU, it measures the memory there instead, and waits for it every 20 ms,
    so that the host may run ahead as it does in training.
    """

    def __init__(self, seconds: float) -> None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
        self.base, self.seconds = read_memory_mb("VmRSS"), seconds
        self.gpu_base = torch.cuda.memory_allocated()
        if self.gpu_base:
            torch.cuda.reset_peak_memory_stats()
        self.times: list[float] = []
        self.elapsed, self.next_pause, self.pending_count = 0.0, 0.0, 0
        self.last, self.is_warm = time.perf_counter(), False

    def record_iteration(self) -> bool:
        self.pending_count += 1
        if self.gpu_base:
            if time.perf_counter() - self.last < _GPU_WAIT_INTERVAL:
                return False
            torch.cuda.synchronize()
        duration = time.perf_counter() - self.last
        if self.is_warm:
            self.elapsed += duration
            self.times.append(duration / self.pending_count)
        self.pending_count, self.is_warm = 0, True
        if self._is_finished():
            return True
        if self.elapsed >= self.next_pause and PAUSE_VARIABLE in os.environ:
            print(PAUSE_MESSAGE, flush=True)
            sys.stdin.readline()
            # A hypervisor may reclaim the pages that a paused worker has freed. The next iteration
            # is not timed, as its page faults can make it a quarter longer.
            self.next_pause, self.is_warm = self.elapsed + self.seconds / _TURN_COUNT, False
        self.last = time.perf_counter()
        return False

    def _is_finished(self) -> bool:
        if self.gpu_base:  # Kernels are compiled in the first few iterations.
            return self.elapsed > self.seconds and len(self.times) > 12
        # A job that takes many seconds is timed only once.
        return self.elapsed > self.seconds * (1 if len(self.times) > 3 else 2)

    def get_result(self) -> dict[str, float]:
        """The median, without the first quarter of the repeats, and the peak beyond the graph."""
        timed = self.times[len(self.times) // 4 :]
        peak = read_memory_mb("VmHWM") - self.base
        if self.gpu_base:
            peak = (torch.cuda.max_memory_allocated() - self.gpu_base) / 2**20
        return {"ms": 1000 * statistics.median(timed), "mb": peak, "repeats": len(timed)}


def time_calls(call: Callable[[], object], seconds: float) -> dict[str, float]:
    meter = Meter(seconds)
    while True:
        call()
        if meter.record_iteration():
            return meter.get_result()
