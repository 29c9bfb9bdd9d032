"""Draws throughput against latency from the results of `make bench`, which calls this itself.

    python -m benchmarks.chart RESULTS.json docs/performance.svg

The file has `rows`, each with a `workload`, `target`, `variant`, `rps` and `p50_ms`.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import LogLocator, NullFormatter

COLUMNS = 4


def draw(rows: list[dict], file: str | Path) -> None:
    rows = [row for row in rows if row["target"] != "ort" and "error" not in row and not row["failed"]]
    workloads, targets = (list(dict.fromkeys(row[key] for row in rows)) for key in ("workload", "target"))
    peers = [target for target in targets if target != "opweave"]
    styles = {peer: {"color": f"C{n + (n > 2)}", "marker": "osD^vP<>"[n], "s": 30} for n, peer in enumerate(peers)}
    styles["opweave"] = {"color": "C3", "marker": "*", "s": 170}
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    lines = len(workloads) // COLUMNS + 1
    figure, grid = plt.subplots(lines, COLUMNS, figsize=(11, 1 + 2.25 * lines), layout="constrained")
    handles = {}
    for axes, workload in zip(grid.flat, workloads, strict=False):
        for row in (row for row in rows if row["workload"] == workload):
            handles[row["target"]] = axes.scatter(row["p50_ms"], row["rps"], **styles[row["target"]])
        axes.set(title=workload, xscale="log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.set_xlim(axes.dataLim.xmin / 2, axes.dataLim.xmax * 2)
        axes.grid(alpha=0.3)
    for spare in grid.flat[len(workloads) :]:
        spare.axis("off")
    grid.flat[-1].legend(handles.values(), handles, loc="center", frameon=False, title="A point for each setting")
    figure.supxlabel("Median latency with one client, ms (left is better)")
    figure.supylabel("Answers a second with 32 clients (up is better)")
    figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text())["rows"], sys.argv[2])
