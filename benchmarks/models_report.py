"""The model benchmark's results as tables."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.models_contenders import KINDS, OURS, ROWS
from benchmarks.models_zoo import GROUPS, MODELS

Result = dict[str, Any]

_COLUMNS = (
    "Model", "Row", "Fastest stock", "Speed-up", "ms: ours / stock", "Error: ours / stock",
    "Peak MiB: ours / stock", "First call, s", "Its capture, s",
)  # fmt: skip


class Match(NamedTuple):
    ours: Result
    rival: Result  # the fastest that was right

    @property
    def speedup(self) -> float | None:
        return self.ours["ms"] and self.rival["ms"] and self.rival["ms"] / self.ours["ms"]


def identity(result: Result) -> tuple[str, str, str]:
    return result["model"], result["row"], result["contender"]


def markdown(results: Sequence[Result]) -> str:
    """A table for each group and kind of row."""
    sections = []
    for group, models in GROUPS.items():
        for kind, own in KINDS.items():
            rows = [(model, row) for model in models for row in MODELS[model].rows if row in own]
            if matches := list(_matches(results, rows)):
                lines = [_COLUMNS, ["---"] * 3 + ["--:"] * 6, *map(_cells, matches)]
                table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
                sections += [f"## {group.capitalize()}, {kind}", table, _mean(matches, len(rows))]
    return "\n\n".join(sections)


def _matches(results: Sequence[Result], rows: Iterable[tuple[str, str]]) -> Iterator[Match]:
    found = {identity(result): result for result in results}
    for model, row in rows:
        rivals = [found[key] for name in ROWS[row][:-1] if (key := (model, row, name)) in found]
        if rivals and (ours := found.get((model, row, OURS))):
            yield Match(ours, min(rivals, key=lambda rival: rival["ms"] or math.inf))


def _cells(match: Match) -> list[str]:
    ours, rival = match
    names = [ours["model"], ours["row"], rival["contender"]]
    for side, result in (("ours", ours), ("stock", rival)):
        if "failure" in result:
            return [*names, f"{side} failed", "", "", "", "", ""]
    wrong = "ours wrong" if ours["ms"] is None else "stock wrong"
    errors = zip(("", "gradients "), ours["errors"], ours["stock_errors"], strict=False)
    peaks = ours["peak_bytes"], rival["peak_bytes"]
    return [
        *names,
        f"{match.speedup:.2f}" if match.speedup else wrong,
        f"{ours['ms']:.3g} / {rival['ms']:.3g}" if match.speedup else "",
        ", ".join(f"{label}{mine:.1e} / {stock:.1e}" for label, mine, stock in errors),
        " / ".join(f"{peak / 2**20:.0f}" for peak in peaks) if all(peaks) else "",
        *(f"{ours[name]:.1f}" for name in ("first_call_s", "capture_s")),
    ]


def _mean(matches: Sequence[Match], rows: int) -> str:
    speedups = {identity(match.ours)[:2]: match.speedup for match in matches if match.speedup}
    if len(speedups) < len(matches):
        return "There is no mean, as a row is wrong or has failed."
    model, row = worst = min(speedups, key=speedups.__getitem__)
    return (
        f"Geometric mean of {len(speedups)} of the {rows} rows: "
        f"**{statistics.geometric_mean(speedups.values()):.2f}**. "
        f"The worst is {model}, {row}: {speedups[worst]:.2f}."
    )
