"""Turns measurements into a Markdown table and a chart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.contenders import STOCK
from benchmarks.workloads import MODES

Rows = Sequence[dict[str, Any]]

_TITLES = {"forward": "Forward", "backward": "Backward", "bias_relu": "With bias and ReLU"}


def best_us(rows: Rows, workload: str, mode: str, ours: bool, layout: str | None = None) -> float:
    """The fastest right result. A training step keeps one layout and contender for both passes."""
    totals: dict[tuple[str, str], float] = {}
    for row in rows:
        wanted = row["mode"] in (("forward", "backward") if mode == "training" else (mode,))
        mine = row["workload"] == workload and (row["contender"] not in STOCK) == ours
        if wanted and mine and layout in (None, row["layout"]):
            key = row["contender"], row["layout"]
            totals[key] = totals.get(key, 0) + (row["us"] or math.inf)
    return min(totals.values())


def speedup(rows: Rows, workload: str, mode: str, layout: str | None = None) -> float:
    stock, ours = (best_us(rows, workload, mode, ours, layout) for ours in (False, True))
    return stock / ours if math.isfinite(stock) and math.isfinite(ours) else math.nan


def _kinds(rows: Rows) -> dict[str, str]:
    return {row["workload"]: row["kind"] for row in rows}


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def summary(rows: Rows) -> str:
    kinds = _kinds(rows)
    columns = {title: (mode, None) for mode, title in _TITLES.items()}
    columns["Forward and backward"] = ("training", None)
    nchw = {"NCHW forward": ("forward", "nchw"), "NCHW forward and backward": ("training", "nchw")}
    groups = {kind: [name for name in kinds if kinds[name] == kind] for kind in kinds.values()}

    def line(label: str, names: Sequence[str], combine: Any) -> list[str]:
        ratios = ([speedup(rows, n, *how) for n in names] for how in (columns | nchw).values())
        return [label, *("wrong" if math.isnan(sum(r)) else f"{combine(r):.2f}" for r in ratios)]

    lines = [line(kind, names, geometric_mean) for kind, names in groups.items()]
    lines += [
        line("**all**", list(kinds), geometric_mean),
        line("worst workload", list(kinds), min),
    ]
    return _table(["Speed-up over best stock", *columns, *nchw], lines)


def workloads(rows: Rows) -> str:
    header = ["Workload", "Forward floor"]
    for title in _TITLES.values():
        header += [f"{title}: stock", "ours", "speed-up"]
    lines = []
    for name in _kinds(rows):
        floor = min(row["floor_us"] for row in rows if row["workload"] == name)
        cells = [name, f"{floor:.0f}"]
        for mode in MODES:
            cells += [f"{best_us(rows, name, mode, ours):.0f}" for ours in (False, True)]
            cells.append(f"{speedup(rows, name, mode):.2f}")
        lines.append(cells)
    return _table(header, lines)


def details(rows: Rows, mode: str) -> str:
    """Every contender in every layout."""
    rows = [row for row in rows if row["mode"] == mode]
    columns = dict.fromkeys(f"{row['contender']}, {row['layout']}" for row in rows)
    lines = {row["workload"]: [row["workload"], f"{row['floor_us']:.0f}"] for row in rows}
    for row in rows:
        lines[row["workload"]].append("wrong" if row["us"] is None else f"{row['us']:.1f}")
    return _table([_TITLES[mode], "Floor", *columns], list(lines.values()))


def markdown(results: dict[str, Any]) -> str:
    rows = results["rows"]
    machine = ", ".join(f"{key} {value}" for key, value in results["machine"].items())
    precisions = [[k, f"{us:.1f}" if us else "wrong"] for k, us in results["precisions"].items()]
    host = [
        [label, *(f"{us:.1f}" for us in pair.values()), f"{pair['torchconv'] / pair['stock']:.2f}"]
        for label, pair in results["host"].items()
    ]
    parts = [
        f"{machine}. Times are in microseconds.",
        summary(rows),
        workloads(rows),
        _table(["resnet_3x3_14 on float32 tensors", "GPU time"], precisions),
        _table(["Host time of a warm call with bias", "F.conv2d", "torchconv", "Ratio"], host),
        *(details(rows, mode) for mode in MODES),
    ]
    return "\n\n".join(parts) + "\n"


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = results["rows"]
    names = list(_kinds(rows))
    figure = Figure(figsize=(11, 1.4 + 0.24 * len(names)), layout="constrained")
    figure.suptitle(f"Speed-up over best stock PyTorch, {results['machine']['GPU']}")
    for axes, mode in zip(figure.subplots(1, 3, sharex=True, sharey=True), MODES, strict=True):
        ratios = [speedup(rows, name, mode) for name in names]
        bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color="#2a78b5")
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(title=_TITLES[mode], ylim=(len(names) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    drawn = [speedup(rows, name, mode) for name in names for mode in MODES]
    drawn = [1, *filter(math.isfinite, drawn)]
    axes.set_xlim(min(drawn) / 2.5, max(drawn) * 2.5)
    figure.savefig(path, dpi=110)
