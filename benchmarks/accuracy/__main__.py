"""Score every method on every graph, then write JSON and print Markdown tables."""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path

import torch

from benchmarks.accuracy import graphs
from benchmarks.accuracy.methods import METHODS, Scores
from pyg_sage_ext.evaluation.metrics import EMBEDDING_SCORES
from pyg_sage_ext.evaluation.probe import Splits

# By graph, by method and by seed.
Results = dict[str, dict[str, dict[str, Scores]]]


def format_table(results: Results, methods: list[str], metric: str) -> str:
    """The mean and standard deviation over seeds. Scores are in percent."""
    rows: dict[str, dict[str, list[float]]] = {}
    for method in methods:
        for graph, runs in results.items():
            for run in runs.get(method, {}).values():
                for name, scores in run.items():
                    if metric in scores:
                        rows.setdefault(name, {}).setdefault(graph, []).append(scores[metric])

    def format_cell(values: list[float] | None) -> str:
        if not values:
            return ""
        if metric == "seconds":
            return f"{statistics.mean(values):.1f}"
        deviation = f" ± {100 * statistics.stdev(values):.1f}" if len(values) > 1 else ""
        return f"{100 * statistics.mean(values):.1f}{deviation}"

    lines = [[metric, *results], ["---"] + ["--:"] * len(results)]
    lines += [
        [name, *(format_cell(row.get(graph)) for graph in results)] for name, row in rows.items()
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of real graphs")
    parser.add_argument(
        "--graphs", nargs="+", default=graphs.LOCAL, choices=graphs.LOCAL + graphs.DOWNLOADED
    )

    parser.add_argument("--methods", default="", help="a regular expression for those to run")
    parser.add_argument("--seeds", type=int, default=5, help="each is also a random split")
    parser.add_argument("--quick", action="store_true", help="three graphs and seeds, and the mean")
    parser.add_argument(
        "--out", type=Path, default=Path("accuracy.json"), help="runs in it are not repeated"
    )
    args = parser.parse_args(argv)
    if args.quick:
        args.graphs, args.seeds = graphs.LOCAL[:3], 3
        args.methods = "baselines|script 2|^mean (supervised|unsupervised$)"
    results: Results = json.loads(args.out.read_text()) if args.out.exists() else {}
    for seed in range(args.seeds):
        for graph in args.graphs:
            data = graphs.load_graph(graph, args.data, seed)
            splits = Splits.from_data(data, max_nodes=data.num_nodes)
            for name in filter(re.compile(args.methods).search, METHODS):
                runs = results.setdefault(graph, {}).setdefault(name, {})
                if str(seed) not in runs:
                    torch.manual_seed(seed)
                    runs[str(seed)] = METHODS[name](data, splits, seed)
                    args.out.write_text(json.dumps(results, indent=1))
                    print(f"{graph}, seed {seed}: {name}", file=sys.stderr, flush=True)
    for metric in (*EMBEDDING_SCORES, "roc_auc", "seconds"):
        print(format_table(results, list(METHODS), metric), end="\n\n")


if __name__ == "__main__":
    main()
