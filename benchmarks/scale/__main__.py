"""Generate tables, then run each step in a process of its own and measure its private memory."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.scale.generate import write_tables

PROBE = "benchmarks.scale.probes"
STEPS = {
    "read": f"{PROBE} read @",
    "prepare": "pyg_sage_ext prepare --edges @/edges.csv --nodes @/nodes.csv --label topic "
    "--features @/features.npy --dtype float16 --out @/graph --overwrite",
    "train": "pyg_sage_ext train --graph @/graph --trainer.max_epochs 2 --out @/run --overwrite",
    "embed": "pyg_sage_ext embed @/run --graph @/graph --out @/z.npy --overwrite",
    "uncached": f"{PROBE} uncached @",
    "long_run": f"{PROBE} long_run @",
}


def run_and_measure(arguments: list[str]) -> tuple[float, float, str]:
    """(Seconds, the peak of anonymous memory in GB, the output)."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=log, stderr=log)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
            time.sleep(0.02)
        log.seek(0)
        if process.returncode:
            sys.exit(log.read()[-2000:])
        return time.perf_counter() - start, peak / 2**20, log.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, required=True, help="needs 4 kB for each node")
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=["prepare", "train", "embed"])
    args = parser.parse_args()

    directory = args.directory / str(args.nodes)
    if not directory.exists():
        write_tables(directory, args.nodes)
    for step in args.steps:
        seconds, peak, output = run_and_measure(
            [w.replace("@", str(directory)) for w in STEPS[step].split()]
        )
        notes = (
            output.splitlines()[-1:] if PROBE in STEPS[step] else re.findall("test_mi.*", output)
        )
        print(
            f"{args.nodes:,} nodes, {step}: {seconds:.0f} s, {peak:.2f} GB",
            *notes,
            sep="; ",
            flush=True,
        )


if __name__ == "__main__":
    main()
