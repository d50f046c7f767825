"""Turns measurements into a Markdown table and a chart."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.contenders import COMPILED, CONTENDERS
from benchmarks.workloads import DENSE_KINDS, MODES, SUITES
from torchconv.problem import LAYOUTS

Rows = Sequence[dict[str, Any]]

_TITLES = {"forward": "Forward", "backward": "Backward", "bias_relu": "Bias and ReLU"}
OURS = ("torchconv",)
STOCK = tuple(name for name in CONTENDERS if name not in (COMPILED, *OURS))

# A column of a summary: the mode, the layout that both sides must use, and whom we are up against.
_COLUMNS = {
    "Forward": ("forward", None, STOCK),
    "Backward": ("backward", None, STOCK),
    "Forward and backward": ("training", None, STOCK),
    "Bias and ReLU": ("bias_relu", None, STOCK),
    "Bias and ReLU, over max-autotune": ("bias_relu", None, (COMPILED,)),
    "NCHW forward": ("forward", "nchw", STOCK),
    "NCHW forward and backward": ("training", "nchw", STOCK),
}


def best_us(
    rows: Rows, workload: str, mode: str, side: Sequence[str], layout: str | None = None
) -> float | None:
    """The fastest right result: infinite if all were wrong, and None if none was measured.

    A training step keeps one layout and contender for both passes.
    """
    modes = ("forward", "backward") if mode == "training" else (mode,)
    times = defaultdict(list)
    for row in rows:
        mine = row["workload"] == workload and row["contender"] in side
        if mine and row["mode"] in modes and layout in (None, row["layout"]):
            times[row["contender"], row["layout"]].append(row["us"] or math.inf)
    return min((sum(parts) for parts in times.values() if len(parts) == len(modes)), default=None)


def speedup(
    rows: Rows, workload: str, mode: str, layout: str | None = None, rivals: Sequence[str] = STOCK
) -> float | None:
    """NaN if a side was wrong."""
    theirs, ours = (best_us(rows, workload, mode, side, layout) for side in (rivals, OURS))
    if theirs is None or ours is None:
        return None
    return theirs / ours if math.isfinite(theirs + ours) else math.nan


def cell(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:.{digits}f}" if math.isfinite(value) else "wrong"


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Leaves out the columns that have no figure. Without lines, it is the whole header."""
    kept = [i for i in range(len(header)) if not lines or any(line[i] for line in lines)]
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(line[i] for i in kept)} |" for line in (header, rule, *lines))


def _kinds(rows: Rows) -> dict[str, str]:
    return {row["workload"]: row["kind"] for row in rows}


def _suites(rows: Rows) -> dict[str, Rows]:
    return {name: found for name in SUITES if (found := [r for r in rows if r["suite"] == name])}


def summary(rows: Rows) -> str:
    kinds = _kinds(rows)
    groups = {kind: [name for name in kinds if kinds[name] == kind] for kind in kinds.values()}

    def combined(names: Sequence[str], column: Any, combine: Any) -> float | None:
        ratios: list[Any] = [speedup(rows, name, *column) for name in names]
        if None in ratios:
            return None
        return math.nan if math.isnan(sum(ratios)) else combine(ratios)

    parts: list[Any] = [(kind, names, geometric_mean) for kind, names in groups.items()]
    parts += [("**all**", list(kinds), geometric_mean), ("worst workload", list(kinds), min)]
    lines = [
        [label, *(cell(combined(names, column, combine)) for column in _COLUMNS.values())]
        for label, names, combine in parts
    ]
    return table(["Speed-up over best stock", *_COLUMNS], lines)


def dense_summary(rows: Rows) -> str:
    kinds, header, lines = _kinds(rows), ["Speed-up over best stock"], []
    modes = {"forward": "Forward", "training": "Forward and backward"}
    for title in modes.values():
        header += [title, "worst layer"]
    for kind in dict.fromkeys(kinds.values()):
        line = [DENSE_KINDS[kind]]
        for mode in modes:
            ratios: Any = {name: speedup(rows, name, mode) for name in kinds if kinds[name] == kind}
            if None in ratios.values():
                line += ["", ""]
            elif wrong := [name for name in ratios if math.isnan(ratios[name])]:
                line += ["wrong", wrong[0]]
            else:
                worst = min(ratios, key=ratios.get)
                line += [cell(geometric_mean(ratios.values())), f"{cell(ratios[worst])}, {worst}"]
        lines.append(line)
    return table(header, lines)


def plans(rows: Rows) -> str:
    """What each side's fastest result ran on, and its error."""
    lines = []
    for name, mode in itertools.product(_kinds(rows), MODES):
        mine = [row for row in rows if (row["workload"], row["mode"]) == (name, mode)]
        line = [f"{name}, {mode}"]
        for side in (STOCK, OURS):
            found = [row for row in mine if row["contender"] in side]
            if best := min(found, key=lambda row: row["us"] or math.inf, default=None):
                ran = [plan for way, plan in best["plans"].items() if way != "forward"]
                usual = best["plans"].get("forward", f"{best['contender']} in {best['layout']}")
                line += [", ".join(ran) or usual, f"{best['error']:.1e}"]
            else:
                line += ["", ""]
        lines += [line] if mine else []
    return table(["Fastest", "Stock", "its error", "Ours", "its error"], lines)


def workloads(rows: Rows) -> str:
    header = ["Workload", "Forward floor"]
    for title in _TITLES.values():
        header += [f"{title}: stock", "ours", "speed-up"]
    lines = []
    for name in _kinds(rows):
        floor = min(row["floor_us"] for row in rows if row["workload"] == name)
        cells = [name, f"{floor:.0f}"]
        for mode in MODES:
            cells += [cell(best_us(rows, name, mode, side), 0) for side in (STOCK, OURS)]
            cells.append(cell(speedup(rows, name, mode)))
        lines.append([*cells, cell(best_us(rows, name, "bias_relu", (COMPILED,)), 0)])
    return table([*header, COMPILED], lines)


def details(rows: Rows, mode: str) -> str:
    """Every contender in every layout."""
    columns = list(itertools.product(CONTENDERS, LAYOUTS))
    floors = {row["workload"]: row["floor_us"] for row in rows if row["mode"] == mode}
    lines = [
        [
            name,
            f"{floor:.0f}",
            *(cell(best_us(rows, name, mode, [c], way), 1) for c, way in columns),
        ]
        for name, floor in floors.items()
    ]
    return table([_TITLES[mode], "Floor", *map(", ".join, columns)], lines) if lines else ""


def summaries(rows: Rows) -> str:
    return "\n\n".join(
        f"Suite: {name}\n\n{(dense_summary if name == 'dense' else summary)(own)}"
        for name, own in _suites(rows).items()
    )


def markdown(results: dict[str, Any]) -> str:
    rows = results["rows"]
    machine = ", ".join(f"{key} {value}" for key, value in results["machine"].items())
    parts = [f"{machine}. Times are in microseconds.", summaries(rows)]
    parts += map(workloads, _suites(rows).values())
    if dense := _suites(rows).get("dense"):
        parts.append(plans(dense))
    if "precisions" in results:
        lines = [[label, cell(us or math.inf, 1)] for label, us in results["precisions"].items()]
        parts.append(table(["resnet_3x3_14 on float32 tensors", "GPU time"], lines))
    if "host" in results:
        lines = [
            [label, *(cell(us, 1) for us in pair.values()), cell(pair["torchconv"] / pair["stock"])]
            for label, pair in results["host"].items()
        ]
        header = ["Host time of a warm call with bias", "F.conv2d", "torchconv", "Ratio"]
        parts.append(table(header, lines))
    parts += (details(rows, mode) for mode in MODES)
    return "\n\n".join(filter(None, parts)) + "\n"


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = next(iter(_suites(results["rows"]).values()))
    names = list(_kinds(rows))
    figure = Figure(figsize=(11, 1.4 + 0.24 * len(names)), layout="constrained")
    figure.suptitle(f"Speed-up over best stock PyTorch, {results['machine']['GPU']}")
    for axes, mode in zip(figure.subplots(1, 3, sharex=True, sharey=True), MODES, strict=True):
        ratios = [speedup(rows, name, mode) or math.nan for name in names]
        bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color="#2a78b5")
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(title=_TITLES[mode], ylim=(len(names) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    drawn = [speedup(rows, name, mode) or 1 for name in names for mode in MODES]
    drawn = [1, *filter(math.isfinite, drawn)]
    axes.set_xlim(min(drawn) / 2.5, max(drawn) * 2.5)
    figure.savefig(path, dpi=110)
