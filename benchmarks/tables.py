"""Time and memory of `read_tables` as a table grows: `python -m benchmarks.tables`.

Each case runs in a new process. The stated limits are timed under a cap on the data segment.
"""

import argparse
import logging
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.speed.meter import read_memory_mb

MEMORY_CAP = 3 << 30

# Rows, numeric columns, and words in a text column.
SHAPES = [
    (100_000, 10, 0), (1_000_000, 10, 0), (300, 300, 0), (300, 3000, 0), (3000, 500, 0),
    (3000, 5000, 0), (5000, 1, 50), (5000, 1, 500),
]  # fmt: skip
LIMITS = {
    "line.csv": lambda: "source,target\na," + "b" * (1 << 28),
    "columns.csv": lambda: "source,target" + ",x" * 1_000_000 + "\n",
    "nodes.mtx": lambda: f"%%MatrixMarket matrix coordinate pattern general\n{2**31} {2**31} 0\n",
}


def write_tables(directory: Path, row_count: int, column_count: int, word_count: int) -> None:
    rng = np.random.default_rng(0)
    nodes = pd.DataFrame(rng.normal(size=(row_count, column_count)).round(3)).add_prefix("x")
    if word_count:
        words = rng.zipf(1.3, (row_count, word_count)) % 20_000
        nodes["about"] = [" ".join(f"w{word}" for word in row) for row in words]
    nodes.rename_axis("id").to_csv(directory / "nodes.csv")
    edges = pd.DataFrame(rng.integers(row_count, size=(row_count, 2)), columns=["source", "target"])
    edges.to_csv(directory / "edges.csv", index=False)


def measure_read(paths: list[Path], memory_cap: int | None = None) -> tuple[float, float, str]:
    """Return the seconds, the peak megabytes beyond the imports, and any error."""
    from pyg_sage_ext import read_tables

    logging.disable(logging.WARNING)
    read_tables(pd.DataFrame({"source": ["a"], "target": ["b"]}))  # Loads the libraries.
    if memory_cap:
        resource.setrlimit(resource.RLIMIT_DATA, (memory_cap, memory_cap))
    base, start, message = read_memory_mb("VmRSS"), time.perf_counter(), ""
    try:
        read_tables(*paths)
    except ValueError as error:
        if not memory_cap:
            raise
        message = str(error).removeprefix(str(paths[0]))[:80]
    return time.perf_counter() - start, read_memory_mb("VmHWM") - base, message


def measure_in_subprocess(*arguments: Any) -> tuple[float, float, str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_read, *arguments).result()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(
        "| Rows | Columns | Words | Seconds | MB | `pandas.read_csv`, seconds |\n"
        + "|--:" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for shape in SHAPES:
            write_tables(directory, *shape)
            seconds, megabytes, _ = measure_in_subprocess(
                [directory / "edges.csv", directory / "nodes.csv"]
            )
            start = time.perf_counter()
            pd.read_csv(directory / "nodes.csv")
            cells = [f"{count:,}" for count in shape] + [f"{seconds:.2f}", f"{megabytes:.0f}"]
            print("|", " | ".join(cells), f"| {time.perf_counter() - start:.2f} |", flush=True)
        for file_name, build_text in LIMITS.items():
            (path := directory / file_name).write_text(build_text())
            seconds, megabytes, message = measure_in_subprocess([path], MEMORY_CAP)
            print(f"{file_name}: {seconds:.2f} s, {megabytes:.0f} MB:{message or ' not refused'}")


if __name__ == "__main__":
    main()
