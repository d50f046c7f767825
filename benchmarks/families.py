"""Measures what each family of candidates wins: how much slower a layer's pass gets without it.

The layers are every suite's, and those of some of torchvision's models. Each is searched in all
three passes and both layouts, and in int8. A family is judged on the passes that it is offered for.
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import os
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import report, turns, workloads
from torchconv.backends.protocol import Effort
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, LAYOUTS, Geometry, Operand, Problem
from torchconv.reports import timing
from torchconv.tuning import measure, precision
from torchconv.tuning.survey import Choice, Survey

MODELS = ("resnext50_32x4d", "regnet_y_800mf", "mobilenet_v2", "efficientnet_b0", "convnext_tiny")
_BATCH = 64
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


def layers_of(model: str) -> list[Geometry]:
    import torchvision

    found: list[Geometry] = []

    def note(layer: Any, inputs: Any) -> None:
        steps = layer.stride, layer.padding, layer.dilation, layer.groups
        found.append(Geometry(tuple(inputs[0].shape), tuple(layer.weight.shape), *steps))

    network = torchvision.models.get_model(model).to("meta")
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_pre_hook(note)
    network(torch.empty(_BATCH, 3, 224, 224, device="meta"))
    return found


def problems(models: Iterable[str], device: torch.device) -> Iterator[Problem]:
    layers = [(one.geometry, one.dtype) for one in workloads.load().values()]
    layers += [(geometry, torch.bfloat16) for model in models for geometry in layers_of(model)]
    for geometry, dtype in dict.fromkeys(layers):
        for direction, layout in itertools.product(DIRECTIONS, LAYOUTS):
            yield Problem.packed(direction, geometry, device, layout, dtype)
        if geometry.groups == 1:
            narrow = Problem.packed("forward", geometry, device, "nhwc", torch.int8)
            scale = Operand.packed((1,), "nchw", torch.float32)
            yield replace(narrow, scale=scale, out_scale=scale)


def time_families(problem: Problem) -> Times:
    """Empty where a quick search has only libraries to choose from."""
    policy = Policy.resolve({}, problem, TorchFlags.read())
    if policy.precision == "tf32":
        with turns.turn():
            policy = precision.settle(problem, policy)
    survey = Survey(problem, policy)
    offers = next(survey.rounds(Effort.QUICK))
    if all(offer.backend in ("aten", "cudnn") for offer in offers):
        return {}
    choices = survey.build_all(offers)
    with turns.turn():
        inputs = problem.inputs.map(lambda operand: _random(operand, problem.device))
        leaders: dict[str, Choice] = {}
        for choice in measure.rank(survey, choices, inputs):
            leaders.setdefault(family(choice.name, problem.direction), choice)
        sets = measure.rotation(inputs)
        times = {name: timing.steady(one.plan, sets).device * 1e6 for name, one in leaders.items()}
        del inputs, sets
        torch.cuda.empty_cache()
    return times


def _random(operand: Operand, device: torch.device) -> torch.Tensor:
    tensor = operand.empty(device)
    return tensor.normal_() if tensor.is_floating_point() else tensor.random_(-127, 128)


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
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs an NVIDIA GPU, and torch sees none")
    posed = list(problems(arguments.models, torch.device("cuda", 0)))
    random.Random(0).shuffle(posed)  # A run that is cut short leaves a fair sample.
    arguments.out.mkdir(parents=True, exist_ok=True)
    workers = min(os.cpu_count() or 1, 12)
    spawn, results = multiprocessing.get_context("spawn"), []
    with (
        ProcessPoolExecutor(workers, spawn, turns.join, (spawn.RLock(),)) as pool,
        (arguments.out / "families.jsonl").open("w", buffering=1) as file,
    ):
        jobs = {pool.submit(time_families, problem): problem for problem in posed}
        for job in as_completed(jobs):
            problem, times = jobs[job], job.result()
            row = {"pass": str(problem), "layout": problem.source.layouts, "us": times}
            print(json.dumps(row), file=file)
            results.append(times)
    print(table(results))


if __name__ == "__main__":
    main()
