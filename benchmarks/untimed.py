"""Shows how much of the tuned speed `deterministic=True` keeps, which times nothing.

Each of the main suite's workloads runs its three passes, in both layouts.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks import layers, report, turns, workloads
from torchconv import tuning
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, LAYOUTS
from torchconv.reports import timing
from torchconv.tuning import deferred, measure


def share(case: layers.Case) -> float:
    """A quick search's GPU time over the deterministic plan's."""
    problem = case.problem(torch.device("cuda", 0))
    with turns.turn():
        inputs = deferred.operands(problem)
    plans = [
        tuning.choose(problem, Policy.resolve(options, problem, TorchFlags.read()), inputs)[0].plan
        for options in ({"search": "quick"}, {"deterministic": True})
    ]
    with turns.turn():
        sets = measure.rotation(inputs)
        tuned, untimed = (timing.steady(plan, sets).device for plan in plans)
        del inputs, sets
        torch.cuda.empty_cache()
    return tuned / untimed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.untimed", description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs an NVIDIA GPU, and torch sees none")
    os.environ["TORCHCONV_CACHE"] = "0"
    suite = workloads.read("workloads.json", "main")
    cases = [
        layers.Case(one.name, one.geometry, False, *way, str(one.dtype).removeprefix("torch."))
        for one in suite.values()
        for way in itertools.product(DIRECTIONS, LAYOUTS)
    ]
    spawn, shares = multiprocessing.get_context("spawn"), defaultdict(list)
    with ProcessPoolExecutor(
        min(os.cpu_count() or 1, 8), spawn, turns.join, (spawn.RLock(),)
    ) as pool:
        for case, found in zip(cases, pool.map(share, cases), strict=True):
            for group in (suite[case.model].kind, "all"):
                shares[group].append((found, f"{case.model} {case.direction} {case.layout}"))
    lines = [
        (
            group,
            f"{statistics.geometric_mean(one for one, _ in found):.0%}",
            "{:.0%}, {}".format(*min(found)),
        )
        for group, found in sorted(shares.items())
    ]
    print(report.table(("Workloads", "Share of tuned speed", "Worst pass"), lines))


if __name__ == "__main__":
    main()
