"""The results as a Markdown table and as the README's chart."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

OUR_NAMES = ("ours", "ours, no Triton", "ours, independent", "ours, products")

Results = dict[str, dict[str, dict[str, Any]]]


def find_best_peer(row: dict[str, dict[str, Any]], metric: str) -> str | None:
    peers = [name for name, result in row.items() if name not in OUR_NAMES and metric in result]
    return min(peers, key=lambda name: row[name][metric], default=None)


def format_table(results: Results) -> str:
    names = [name for name in OUR_NAMES if any(name in row for row in results.values())]
    lines = [["Job", *names, "Fastest peer", "", "Speed-up", "MB, ours / lowest peer"]]
    lines.append(["---", *["--:"] * (len(names) + 1), "---", "--:", "--:"])
    for job, row in results.items():
        ours, peer, lowest = (
            row.get("ours", {}),
            find_best_peer(row, "ms"),
            find_best_peer(row, "mb"),
        )
        ratio = f"**{row[peer]['ms'] / ours['ms']:.1f}x**" if peer and "ms" in ours else ""
        memory = " / ".join(f"{r['mb']:,.0f}" for r in (ours, row.get(lowest, {})) if "mb" in r)
        has_memory = "sample" not in job and "loader" not in job and ours.get("ms", 0) >= 5
        times = [_format_time(row.get(name)) for name in (*names, peer)]
        lines.append([job, *times, peer or "", ratio, memory * has_memory])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_time(result: dict[str, Any] | None) -> str:
    if result is None or "failed" in result:
        return "" if result is None else result["failed"][:20]
    return f"{result['ms']:,.0f}" if result["ms"] >= 10 else f"{result['ms']:.2f}"


def draw_chart(results: Results, path: Path) -> None:
    """Draw the speed-ups on the three large shapes, with all threads."""
    bars = {
        job: row[peer]["ms"] / row["ours"]["ms"]
        for job, row in results.items()
        if job.split()[1] in ("reddit-sized", "products-like", "arxiv-sized")
        and "thread" not in job
        if (peer := find_best_peer(row, "ms")) and "ms" in row.get("ours", {})
    }
    peers = sorted({name.split(",")[0] for job in bars for name in results[job]} - {"ours"})
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(bars)), layout="constrained")
    ax = figure.subplots()
    ax.bar_label(
        ax.barh(list(bars), list(bars.values()), 0.65, color="#2a6fb0"), fmt="%.1fx", padding=3
    )
    ax.axvline(1, color="black", linewidth=0.8)
    ax.invert_yaxis()
    ax.set_title(f"Speed relative to the fastest of: {'; '.join(peers)}", fontsize=11)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
