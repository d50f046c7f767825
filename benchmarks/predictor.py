"""Fits torchconv/tuning/predictor.json to the times of `benchmarks.candidates`. It needs no GPU.

Only the layers in layers.json are fitted on. It prints how the model does on the others, and on
each fifth of the published models when that is left out.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks import candidates, layers, report
from benchmarks.candidates import Measured, Timed
from torchconv.tuning import predictor

# How far beyond this a candidate trails is not worth learning.
_HOPELESS = math.log(4)
_FEWEST = 8  # results, for a kind or a single candidate to have a mean of its own
_TREES, _LEAVES = 160, 40
_FOLDS = 5

Model = dict[str, Any]


def _slowness(measured: Measured) -> list[float | None]:
    best = min(one.us for one in measured.candidates if one.us)
    return [one.us and min(math.log(one.us / best), _HOPELESS) for one in measured.candidates]


def _rows(measured: Measured, means: dict[str, float]) -> list[list[float]]:
    names = [(one.name, one.layout) for one in measured.candidates]
    problem = measured.case.problem(torch.device("meta"))
    return predictor.features(problem, measured.precision, names, means)


def _means(passes: Sequence[Measured]) -> dict[str, float]:
    results, families = defaultdict(list), set()
    for measured in passes:
        for one, slowness in zip(measured.candidates, _slowness(measured), strict=True):
            labels = predictor.labels(one.name, measured.case.direction)
            for label in labels if slowness is not None else ():
                results[label].append(slowness or 0.0)
                families.add(labels[0])
    enough = (
        label for label in sorted(results) if label in families or len(results[label]) >= _FEWEST
    )
    return {label: round(statistics.fmean(results[label]), 3) for label in enough}


def fit(passes: Sequence[Measured]) -> Model:
    means, rows, targets = _means(passes), [], []
    for number, measured in enumerate(passes):
        # Some are learnt as another cuDNN would show them.
        table = means if number % 5 else predictor.without_engines(means)
        for row, slowness in zip(_rows(measured, table), _slowness(measured), strict=True):
            if slowness is not None:
                rows.append(row)
                targets.append(slowness)
    regressor = HistGradientBoostingRegressor(
        learning_rate=0.15,
        max_iter=_TREES,
        max_leaf_nodes=_LEAVES,
        early_stopping=False,
        random_state=0,
    )
    # The near winners are the ones to tell apart.
    regressor.fit(rows, targets, sample_weight=[0.15 + math.exp(-3 * value) for value in targets])
    return {"means": means, "trees": [_tree(one.nodes, 0) for (one,) in regressor._predictors]}


def _tree(nodes: Any, place: int) -> Any:
    node = nodes[place]
    if node["is_leaf"]:
        return round(float(node["value"]), 3)
    branches = (_tree(nodes, node[side]) for side in ("left", "right"))
    return [int(node["feature_idx"]), round(float(node["num_threshold"]), 4), *branches]


def judge(model: Model, measured: Measured) -> tuple[float, float, float, int, int]:
    """Shares of the best speed: of the shortlist, of the predicted winner and of the predicted
    deterministic one. Then how many candidates are timed, and how many of those are ours."""
    slowness = [predictor.evaluate(model["trees"], row) for row in _rows(measured, model["means"])]
    listed = [
        measured.candidates[at]
        for at in predictor.pick([one.name for one in measured.candidates], slowness)
    ]
    ranking = sorted(zip(slowness, measured.candidates, strict=True), key=lambda pair: pair[0])
    ran = [one for _, one in ranking if one.us]

    def share(some: Sequence[Timed]) -> float:
        return _least(ran) / _least([one for one in some if one.us] or ran[:1])

    own = sum(not one.name.startswith(("aten", "cudnn", "matmul")) for one in listed)
    repeatable = [one for one in ran if one.deterministic]
    return share(listed), share(ran[:1]), share(repeatable[:1]), len(listed), own


def _least(some: Sequence[Timed]) -> float:
    return min(one.us or math.inf for one in some)


def _line(label: str, results: Sequence[tuple[float, ...]]) -> tuple[str, ...]:
    columns = list(zip(*results, strict=True))
    shares = (f"{statistics.geometric_mean(column):.1%}" for column in columns[:3])
    counts = (f"{statistics.fmean(column):.1f}" for column in columns[3:])
    return label, str(len(results)), *shares, *counts


def _cross_validated(passes: Sequence[Measured]) -> Iterator[tuple[float, ...]]:
    folds = [zlib.crc32(measured.case.model.encode()) % _FOLDS for measured in passes]
    for fold in range(_FOLDS):
        model = fit([one for one, its in zip(passes, folds, strict=True) if its != fold])
        yield from (
            judge(model, one) for one, its in zip(passes, folds, strict=True) if its == fold
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predictor", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=candidates.FILE)
    parser.add_argument("--validate", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    header, passes = candidates.read(arguments.file)
    passes = [
        one for one in passes if one.case.dtype != "int8" and _least(one.candidates) < math.inf
    ]
    allowed = {layer.identity for layer in layers.read()}
    fitted = [one for one in passes if layers.Layer(*one.case[:3]).identity in allowed]
    model = {"gpu": header["target"][:2], "cudnn": header["cudnn"], **fit(fitted)}
    predictor.FILE.write_text(json.dumps(model, separators=(",", ":")) + "\n")

    unseen = [one for one in passes if layers.Layer(*one.case[:3]).identity not in allowed]
    lines = [_line("The suites' unseen layers", [judge(model, one) for one in unseen])]
    if arguments.validate:
        lines.append(_line("Models that were left out", [*_cross_validated(fitted)]))
    columns = "Passes", "Shortlist", "Untimed", "Deterministic", "Timed", "Ours among them"
    print(report.table(("Share of the best speed", *columns), lines))


if __name__ == "__main__":
    main()
