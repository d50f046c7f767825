"""Times every candidate of a quick search, on the suites' passes and on others of real layers.

`benchmarks.families` and `benchmarks.predictor` read the result: a line of JSON for each pass.
"""

from __future__ import annotations

import argparse
import contextlib
import gzip
import json
import math
import multiprocessing
import os
import random
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import layers, turns
from torchconv.backends.protocol import Effort
from torchconv.jit import target, versions
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import Inputs, Layout, Operand, Problem
from torchconv.tuning import measure, precision
from torchconv.tuning.survey import Choice, Survey

FILE = Path(__file__).with_name("candidates.jsonl.gz")
# A backend's list is cut short once its plans in one layout have taken this long.
_SECONDS = 0.05


class Timed(NamedTuple):
    name: str
    layout: Layout
    us: float | None  # None if it did not build or run, or was cut off
    host_us: float | None = None
    deterministic: bool | None = None


class Measured(NamedTuple):
    case: layers.Case
    precision: str
    candidates: list[Timed]  # in the search's order


def read(path: Path = FILE) -> tuple[dict[str, Any], list[Measured]]:
    """What they were measured on, and the passes."""
    header, *rows = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    return header, [
        Measured(layers.from_json(layers.Case, case), settled, [*map(Timed._make, timed)])
        for case, settled, timed in rows
    ]


def measure_case(case: layers.Case, device: torch.device) -> Measured:
    problem = case.problem(device)
    policy = Policy.resolve({}, problem, TorchFlags.read())
    if policy.precision == "tf32":
        with turns.turn():
            policy = precision.settle(problem, policy)
    survey = Survey(problem, policy)
    offers = next(survey.rounds(Effort.QUICK))
    built = {(choice.name, choice.layout): choice for choice in survey.build_all(offers, 2**32)}
    with turns.turn(), torch.no_grad():
        times = _time(survey, [*built.values()], problem)
        if problem.on_gpu and torch.cuda.memory_reserved() > 2**31:
            torch.cuda.empty_cache()
    timed = []
    for name, layout in ((offer.candidate.name, offer.candidate.layout) for offer in offers):
        choice = built.get((name, layout))
        if choice not in times:
            timed.append(Timed(name, layout, None))
        elif choice:
            us, host = (round(seconds * 1e6, 1) for seconds in times[choice])
            timed.append(Timed(name, layout, us, host, choice.plan.deterministic))
    return Measured(case, policy.precision, timed)


def _time(
    survey: Survey, choices: Sequence[Choice], problem: Problem
) -> dict[Choice, measure.Timing]:
    """Each runs once or twice, and those near the best in two rounds on rotating tensors."""
    inputs: Inputs = problem.inputs.map(lambda operand: _random(operand, problem.device))
    times: dict[Choice, measure.Timing] = {}
    spent: dict[object, float] = {}
    best = math.inf
    for choice in choices:
        team = choice.backend, choice.layout
        if spent.get(team, 0) > _SECONDS:
            continue
        with survey.trying(choice):
            timing = measure.time_plan(choice.plan, [inputs])
            if timing.device - timing.host < 4 * best + 1e-3:
                timing = measure.time_plan(choice.plan, [inputs], min(timing.host, 100e-6))
            times[choice], best = timing, min(best, timing.device)
            spent[team] = spent.get(team, 0) + timing.device
    close = [choice for choice in times if times[choice].device < 1.4 * best + 3e-6]
    if close and best < 1e-3:
        sets = measure.rotation(inputs)
        sets *= math.ceil(min(100e-6 / best, 4) / len(sets))
        for choice in close:
            times[choice] = min(
                measure.time_plan(choice.plan, sets, times[choice].host) for _ in range(2)
            )
    return times


def _random(operand: Operand, device: torch.device) -> torch.Tensor:
    tensor = operand.empty(device)
    return tensor.normal_() if tensor.is_floating_point() else tensor.random_(-127, 128)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.candidates", description=__doc__)
    parser.add_argument("--passes", type=int, default=3000, help="to draw, besides the suites'")
    parser.add_argument("--seconds", type=float, help="after which no more are waited for")
    parser.add_argument("--out", type=Path, default=FILE)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs an NVIDIA GPU, and torch sees none")
    device = torch.device("cuda", 0)
    drawn = list(dict.fromkeys(layers.draw(arguments.passes)))
    # The suites are among the first, and a run that is cut short leaves a fair sample of the rest.
    early = [*layers.of_suites(), *drawn[:500]]
    cases = random.Random(0).sample(early, len(early)) + drawn[500:]
    header = {
        "gpu": torch.cuda.get_device_name(),
        "target": astuple(target.of(device)),
        "cudnn": versions.cudnn(),
    }
    spawn, began = multiprocessing.get_context("spawn"), time.monotonic()
    pool = ProcessPoolExecutor(min(os.cpu_count() or 1, 16), spawn, turns.join, (spawn.RLock(),))
    jobs = [pool.submit(measure_case, case, device) for case in cases]
    with gzip.open(arguments.out, "wt") as file, contextlib.suppress(TimeoutError):
        print(json.dumps(header), file=file)
        for done, job in enumerate(as_completed(jobs, arguments.seconds), 1):
            if job.exception():
                print(f"{cases[jobs.index(job)]} failed: {job.exception()}")
                continue
            case, *rest = job.result()
            print(json.dumps([layers.to_json(case), *rest], separators=(",", ":")), file=file)  # type: ignore[arg-type]
            if done % 200 == 0:
                print(f"{done} of {len(cases)} passes in {time.monotonic() - began:.0f} s")
    pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
