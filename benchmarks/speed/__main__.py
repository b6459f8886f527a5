"""Time every job for each installed implementation, then write JSON, a table and a chart."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.speed.chart import OUR_NAMES, draw_chart, format_table
from benchmarks.speed.meter import PAUSE_MESSAGE, PAUSE_VARIABLE
from benchmarks.speed.workloads import Job, load_graph, load_links

SAMPLED = ("reddit-sized", "products-like")
JOBS = [
    *(
        Job("step", shape, aggregator)
        for shape in SAMPLED
        for aggregator in ("mean", "pool", "lstm")
    ),
    *(Job("layer", "arxiv-sized", aggregator) for aggregator in ("mean", "pool", "lstm")),
    Job("unsupervised", "reddit-sized"),
    Job("embed", "reddit-sized"),
    Job("embed", "arxiv-sized"),
    Job("embed", "arxiv-sized", "pool"),
    *(Job("sample", shape) for shape in SAMPLED),
    *(Job(kind, "narrow") for kind in ("loader", "link-loader", "hetero-loader")),
    Job("loader", "narrow", workers=2),
    *(
        Job("layer", shape, aggregator)
        for shape in ("cora-sized", "32-small-graphs")
        for aggregator in ("mean", "pool", "gcn")
    ),
    Job("layer", "32-small-graphs", "lstm"),
    *(
        Job("step", shape, aggregator)
        for shape in ("narrow", "wide")
        for aggregator in ("mean", "pool")
    ),
    *(Job(kind, "catalogue") for kind in ("link", "pinsage", "top-k", "query")),
    Job("step", "products-like", threads=1),
    Job("step", "reddit-sized", workers=2),
    Job("step", "reddit-sized", precision="bf16-mixed"),
]
GPU_JOBS = [
    replace(job, device="cuda")
    for job in JOBS
    if job.kind in ("step", "unsupervised", "link", "layer", "embed")
    and not (job.threads or job.workers)
]


def list_implementations(job: Job, pyg: str, dgl: str | None) -> dict[str, tuple[str, str, str]]:
    """Return the (interpreter, module, variant) of each implementation, by name."""
    found = {"ours": (sys.executable, "ours", "")}
    if job.device == "cuda":
        return _list_gpu_implementations(job)
    if job.shape == "catalogue":
        peer = {
            "link": ("PyG, tuned", pyg),
            "pinsage": ("DGL", dgl),
            "top-k": ("faiss", sys.executable),
        }
        name, python = peer.get(job.kind, (None, None))
        found = {"ours": (sys.executable, "links", "ours")}
        return found | ({name: (python, "links", "peer")} if python else {})
    if job.precision != "32-true" or (job.workers and job.kind == "step"):
        return found
    is_small = job.shape in ("cora-sized", "32-small-graphs")
    is_step = job.kind in ("step", "unsupervised")
    if is_step:
        found["ours, independent"] = sys.executable, "ours", "independent"
        found["ours, products"] = sys.executable, "ours", "products"
    if job.kind == "layer" or job == Job("step", "reddit-sized"):
        found["SAGEConv"] = sys.executable, "peer_pyg", "tutorial"
    if is_small:
        return found
    found["PyG, tuned"] = pyg, "peer_pyg", "tuned"
    if dgl and "loader" not in job.kind:
        found["DGL"] = dgl, "peer_dgl", "classic"
        if job.kind in ("step", "unsupervised", "sample"):
            found["GraphBolt"] = dgl, "peer_dgl", "graphbolt"
        if is_step:
            found["GraphBolt, LABOR"] = dgl, "peer_dgl", "labor"
    return found


def _list_gpu_implementations(job: Job) -> dict[str, tuple[str, str, str]]:
    module, peers = "ours", {"SAGEConv": ("peer_pyg", "tutorial")}
    if job.kind == "link":
        module, peers = "links", {"SAGEConv": ("links", "peer")}
    elif job.kind in ("layer", "embed") and job.aggregator != "lstm":
        peers["PyG, tuned"] = "peer_pyg", "tuned"
    found = {"ours": (module, "ours"), "ours, no Triton": (module, "reference")}
    found |= peers if job.precision == "32-true" else {}
    return {name: (sys.executable, *arguments) for name, arguments in found.items()}


def can_interleave(job: Job, names: Iterable[str]) -> bool:
    """Two peers' large LSTMs do not fit in the host's memory side by side."""
    is_large = job.aggregator == "lstm" and "small" not in job.shape and job.device == "cpu"
    return not is_large or len(set(names) - set(OUR_NAMES)) < 2


def start_worker(
    job: Job,
    python: str,
    module: str,
    variant: str,
    seconds: float,
    is_interleaved: bool,
    stack: ExitStack,
) -> Any:
    arguments = module, variant, json.dumps(asdict(job)), str(seconds)
    environment = {"DGLBACKEND": "pytorch", "THP_MEM_ALLOC_ENABLE": "1", "PYTHONWARNINGS": "ignore"}
    environment |= {"OMP_NUM_THREADS": str(job.threads)} if job.threads else {}
    environment |= {PAUSE_VARIABLE: "1"} if is_interleaved else {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [python, "-m", "benchmarks.speed.worker", *arguments]
    process = subprocess.Popen(
        command, text=True, env=os.environ | environment, cwd=Path(__file__).parents[2], **pipes
    )
    return stack.enter_context(process)


def run_turn(worker: Any) -> dict[str, Any] | None:
    """Wait until `worker` pauses or exits, and in that case return its result."""
    last_line = ""
    for line in worker.stdout:
        if line.strip() == PAUSE_MESSAGE:
            return None
        last_line = line.strip() if line.strip() and not last_line.startswith("{") else last_line
    return {"failed": last_line or "killed"} if worker.wait() else json.loads(last_line)


def measure_job(
    job: Job, implementations: dict[str, tuple[str, str, str]], seconds: float
) -> dict[str, Any]:
    """Run the implementations in turns, so that a change in the machine's speed affects all."""
    workers, results, is_interleaved = {}, {}, can_interleave(job, implementations)
    with ExitStack() as stack:
        for name, implementation in implementations.items():
            workers[name] = start_worker(job, *implementation, seconds, is_interleaved, stack)
            if not is_interleaved:
                results[name] = run_turn(workers[name])
        # Interleaved workers start side by side, as each pauses before it times anything.
        results = results or {name: run_turn(worker) for name, worker in workers.items()}
        while pending := [name for name, result in results.items() if result is None]:
            for name in pending:
                print(file=workers[name].stdin, flush=True)
                results[name] = run_turn(workers[name])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pyg", default=sys.executable, help="a Python that has PyG with pyg-lib")
    parser.add_argument("--dgl", help="a Python that has DGL")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--jobs", default="", help="a regular expression for the jobs to run")
    parser.add_argument(
        "--implementations", default="", help="a regular expression for their names"
    )
    parser.add_argument("--seconds", type=float, default=3, help="how long to repeat each job")
    parser.add_argument(
        "--out", type=Path, default=Path("speed.json"), help="results are merged into it"
    )
    args = parser.parse_args()

    results = json.loads(args.out.read_text()) if args.out.exists() else {}
    jobs = JOBS if args.device == "cpu" else GPU_JOBS
    for job in (job for job in jobs if re.search(args.jobs, str(job))):
        load_links() if job.shape == "catalogue" else load_graph.__wrapped__(job.shape)
        implementations = list_implementations(job, args.pyg, args.dgl).items()
        selected = {
            name: value for name, value in implementations if re.search(args.implementations, name)
        }
        for name, result in measure_job(job, selected, args.seconds).items():
            results.setdefault(str(job), {})[name] = result
            summary = result.get("failed") or f"{result['ms']:.2f} ms, {result['mb']:.0f} MB"
            print(f"{job!s:40} {name:18} {summary}", file=sys.stderr, flush=True)
        args.out.write_text(json.dumps(results, indent=1))
    print(format_table(results))
    draw_chart(results, args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
