"""A workload's tables, verdicts and plot."""

import math
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from .markdown import auto_verdict, table
from .problem import PEERS
from .rivals import Row
from .workloads import Workload

_COLOURS = {
    "cudnn": "#303030",
    "flash": "#808080",
    "efficient": "#c0c0c0",
    "flash4": "#303030",
    "default": "#303030",
    "naive": "#d55e00",
    "sdpa": "#e69f00",
    "cutlass": "#0072b2",
    "cutlass_mma": "#56b4e9",
    "block_sparse": "#cc79a7",
    "auto": "#009e73",
}


def _speedup(row: Row) -> float:
    return row["rivals"][row["peer"]]["speedup"]


def _cells(row: Row) -> list[str]:
    seconds, least = row["ours"], row["floor"]
    return [
        row["case"],
        f"{seconds * 1e6:.1f}",
        f"{row['flops'] / seconds / 1e12:.3g}",
        f"{row['bytes'] / seconds / 1e9:.4g}",
        f"{least['seconds'] / seconds:.0%} ({least['limit']})" if least else "",
        f"{row['peak_bytes'] / 2**20:.1f}",
        f"{row['error']:.0e}",
        f"{row['peer']} {row['theirs'] * 1e6:.1f}",
        f"{_speedup(row):.2f}",
    ]


def _rival_cell(rival: Row) -> str:
    if "obstacle" in rival:
        return rival["obstacle"]
    return f"{rival['seconds'] * 1e6:.1f} / {rival['peak_bytes'] / 2**20:.1f} / {rival['error']:.0e}"


def _auto_slowdown(row: Row) -> float:
    times = {name: rival.get("speedup", math.inf) for name, rival in row["rivals"].items()}
    return times["auto"] / min(time for name, time in times.items() if name not in (*PEERS, "peer", "auto"))


def text(name: str, workload: Workload, rows: list[Row]) -> str:
    columns = ["case", f"{rows[0]['backend']}, µs", "TFLOP/s", "GB/s", "share of the floor", "peak MiB", "error"]
    mean, least = statistics.geometric_mean(map(_speedup, rows)), min(map(_speedup, rows))
    verdict = "met" if mean >= workload.mean and least >= workload.least else "not met"
    bound = f", none under {workload.least}×" if workload.least else ""
    target = f" Target {workload.mean}×{bound}: {verdict}." if workload.mean else ""
    parts = [
        f"### {name}: {workload.summary}",
        table([*columns, "peer, µs", "speed-up"], map(_cells, rows)),
        f"Geometric mean {mean:.2f}×, least {least:.2f}×.{target}",
    ]
    if len(names := list(rows[0]["rivals"])) > 2:
        cells = ([row["case"], *(_rival_cell(row["rivals"][name]) for name in names)] for row in rows)
        parts += [table(["µs / peak MiB / error", *names], cells), auto_verdict([*map(_auto_slowdown, rows)])]
    return "\n\n".join(parts) + "\n"


def plot(title: str, rows: list[Row], path: Path) -> None:
    """Each rival's speed as a multiple of the best peer's, with a group of bars for each case."""
    names = list(dict.fromkeys(name for row in rows for name in row["rivals"]))
    figure = Figure(figsize=(9, 1.6 + len(rows) * (0.2 + 0.14 * len(names))), layout="constrained")
    panel, height = figure.subplots(), 0.85 / len(names)
    for index, name in enumerate(names):
        speeds = [_speedup(row) / row["rivals"].get(name, {}).get("speedup", math.nan) for row in rows]
        places = [place + height * (index - (len(names) - 1) / 2) for place in range(len(rows))]
        bars = panel.barh(places, speeds, height, label=name, color=_COLOURS.get(name))
        panel.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
    panel.axvline(1, color="#d0d0d0", linewidth=1, zorder=0)
    panel.set_yticks(range(len(rows)), [row["case"] for row in rows], fontsize=8)
    panel.set_ylim(len(rows) - 0.5, -0.5)
    panel.set_xlabel("speed-up over the best peer")
    panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False, fontsize=8)
    figure.savefig(path, dpi=120)
