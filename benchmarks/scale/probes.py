"""Measurements from inside a process: `python -m benchmarks.scale.probes NAME DIRECTORY`."""

import ctypes
import json
import mmap
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import lightning
import numpy as np

from benchmarks.scale.generate import CLASSES, FEATURES
from benchmarks.speed.meter import read_memory_mb
from pyg_sage_ext import NodeDataModule, SupervisedSAGE, fit, open_graph, read_tables


def time_read(directory: Path) -> str:
    start = time.perf_counter()
    graph = read_tables(
        directory / "edges.csv",
        directory / "nodes.csv",
        "topic",
        features=directory / "features.npy",
    )
    return f"{time.perf_counter() - start:.1f} s for {graph.data.x.nbytes >> 20} MB of features"


def time_uncached_step(directory: Path) -> str:
    """Time a step with the features cached, then with none of them, and the disk on its own."""
    graph, (path,) = open_graph(directory / "graph"), (directory / "graph").glob("x-*.bin")
    model, batches, x = (
        SupervisedSAGE(FEATURES, CLASSES),
        iter(NodeDataModule(graph).train_dataloader()),
        graph.data.x,
    )

    def time_step(evict: bool) -> tuple[float, Any]:
        if evict:
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(x.nbytes), mmap.MADV_DONTNEED
            )
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        model(batch := next(batches)).sum().backward()
        return time.perf_counter() - start, batch.n_id.numpy()

    cached = np.median([time_step(False)[0] for _ in range(50)])
    pairs = []
    for _ in range(7):
        seconds, rows = time_step(True)
        pages = np.unique(rows * x[0].nbytes // mmap.PAGESIZE)
        pairs.append((seconds, time_direct_reads(path, len(pages)), len(pages)))
    uncached, disk, page_count = np.median(pairs, 0)
    report = f"a step takes {cached:.3f} s cached and {uncached:.3f} s uncached; "
    return report + f"the disk reads its {page_count:,.0f} pages in {disk:.3f} s"


def time_direct_reads(path: Path, page_count: int) -> float:
    """Return the seconds in which fio reads random pages, 128 at a time, past the cache."""
    options = "--rw=randread --bs=4k --direct=1 --ioengine=libaio --iodepth=128"
    options += f" --io_size={4 * page_count}k"
    command = [
        "fio",
        "--name=disk",
        "--readonly",
        f"--filename={path}",
        "--output-format=json",
        *options.split(),
    ]
    return json.loads(subprocess.check_output(command))["jobs"][0]["read"]["runtime"] / 1000


def track_memory(directory: Path) -> str:
    samples = {}

    class MemoryRecorder(lightning.Callback):
        def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
            if trainer.global_step in (1000, 5000, 10_000):
                samples[trainer.global_step] = read_memory_mb("RssAnon")

    fit(
        open_graph(directory / "graph"),
        batch_size=64,
        steps_per_epoch=2500,
        max_epochs=4,
        callbacks=[MemoryRecorder()],
    )
    return ", ".join(f"{mb:.0f} MB at step {step:,}" for step, mb in samples.items())


PROBES = {"read": time_read, "uncached": time_uncached_step, "long_run": track_memory}

if __name__ == "__main__":
    print(PROBES[sys.argv[1]](Path(sys.argv[2])))
