"""Shows what each family of candidates wins: how much slower a layer's pass gets without it.

It reads the times of `benchmarks.candidates`. A family is judged on the passes that it ran.
"""

from __future__ import annotations

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from benchmarks import candidates, report

# The first words of candidates that run one kernel under several tilings.
_TILINGS = {
    "thin": dict.fromkeys(("direct", "padded", "aligned"), "whole windows") | {"broad": "strips"},
    "grouped": dict.fromkeys(("folded", "split", "wide"), "tiles"),
}

Times = dict[str, float]  # each family's best, in microseconds


def family(name: str, direction: str) -> str:
    """Of a candidate. Our weight gradients have kernels of their own."""
    backend, _, rest = name.partition(":")
    if backend in ("aten", "cudnn", "matmul", "split", "reference"):
        return backend
    kind = rest.removeprefix("padded_" if backend == "eight_bit" else "").partition("_")[0]
    kind = _TILINGS.get(backend, {}).get(kind, kind)
    own = direction == "grad_weight" and backend != "rewrite"
    return f"{backend}: {kind}{', weight gradient' * own}"


def best_times(measured: candidates.Measured) -> Times:
    ran = sorted(((one.us, one.name) for one in measured.candidates if one.us), reverse=True)
    return {family(name, measured.case.direction): us for us, name in ran}


def losses(results: Iterable[Times]) -> dict[str, list[float]]:
    """For each family and each pass that had it, the best time without it over the best with it."""
    found = defaultdict(list)
    for times in results:
        for name in times if len(times) > 1 else ():
            others = min(time for other, time in times.items() if other != name)
            found[name].append(others / min(times.values()))
    return dict(sorted(found.items()))


def table(results: Iterable[Times]) -> str:
    lines = [
        (
            name,
            str(len(ratios)),
            str(sum(ratio > 1.03 for ratio in ratios)),
            *map(report.cell, (statistics.geometric_mean(ratios), max(ratios))),
        )
        for name, ratios in losses(results).items()
    ]
    return report.table(("Left out", "Passes", "Slower by 3%", "Mean loss", "Worst"), lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=candidates.FILE)
    _, passes = candidates.read(parser.parse_args().file)
    print(table(map(best_times, passes)))


if __name__ == "__main__":
    main()
