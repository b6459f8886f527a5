"""Tables of a generated graph, written in chunks."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

CLASSES = 20
FEATURES = 128
CHUNK_NODES = 100_000


def write_tables(directory: Path, count: int) -> None:
    """`edges.csv` with ten rows a node, `nodes.csv` with a label, and `features.npy`.

    Degrees are heavy-tailed, and 75% of the edges stay within a class.
    """
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    name, centers = rng.permutation(count), 0.1 * rng.standard_normal((CLASSES, FEATURES))
    y = name.argsort() % CLASSES
    pyarrow.csv.write_csv(pa.table({"id": np.arange(count), "topic": y}), directory / "nodes.csv")

    x = np.lib.format.open_memmap(directory / "features.npy", "w+", np.float16, (count, FEATURES))
    schema = pa.schema({"source": pa.int64(), "target": pa.int64()})
    with pyarrow.csv.CSVWriter(directory / "edges.csv", schema) as edges:
        for start in range(0, count, CHUNK_NODES):
            labels = y[start : start + CHUNK_NODES]
            noise = rng.standard_normal((len(labels), FEATURES), np.float32)
            x[start : start + CHUNK_NODES] = centers[labels] + noise
            source = rng.integers(count, size=10 * len(labels))
            other = (rng.random(len(source)) ** 2 * (count - CLASSES)).astype(np.int64)
            same_class = other - other % CLASSES + source % CLASSES
            target = np.where(rng.random(len(source)) < 0.75, same_class, other)
            edges.write(pa.table([name[source], name[target]], schema=schema))
    x.flush()
