"""Times plans against each other."""

from __future__ import annotations

import itertools
import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchconv.backends.protocol import Plan
from torchconv.tuning.survey import Choice, Survey

Operands = tuple[Tensor, Tensor, Tensor | None, Tensor | None]

_logger = logging.getLogger("torchconv")
# Two searches at once would time each other's kernels.
_timing = threading.RLock()

# A quick search tries no further plans after this many seconds of running them.
_QUICK_SECONDS = 2.0
_FINALISTS, _FINAL_ROUNDS = 6, 3
# Host time is hidden while the GPU is busy and is all that counts while it is not.
_HOST_WEIGHT = 0.05
# How long the GPU spins, per second of host time to be hidden. Enough for a 2 GHz clock.
_SPIN_CYCLES_PER_SECOND = 3e9


class Timing(NamedTuple):
    """Seconds per call."""

    device: float
    host: float

    @property
    def cost(self) -> float:
        return self.device + _HOST_WEIGHT * self.host


def rank(survey: Survey, choices: Sequence[Choice], operands: Operands) -> list[Choice]:
    """The plans that ran, fastest first. Each runs twice, and the close ones several times more."""
    with _timing, torch.no_grad():
        timings = _first_round(survey, choices, operands)
        ranked = sorted(timings, key=lambda choice: timings[choice].cost)
        if len(ranked) < 2:
            return ranked
        best = timings[ranked[0]].cost
        close = [choice for choice in ranked if timings[choice].cost < 1.2 * best + 3e-6]
        finalists = dict.fromkeys(close[:_FINALISTS], math.inf)
        if len(finalists) == 1 or best > 0.05:
            return ranked
        calls = min(math.ceil(300e-6 / best), 10)
        for _, choice in itertools.product(range(_FINAL_ROUNDS), finalists):
            with survey.trying(choice):
                timing = time_plan(choice.plan, operands, calls, timings[choice].host)
                finalists[choice] = min(finalists[choice], timing.cost)
        return sorted(finalists, key=finalists.__getitem__) + ranked[len(finalists) :]


def _first_round(
    survey: Survey, choices: Sequence[Choice], operands: Operands
) -> dict[Choice, Timing]:
    timings: dict[Choice, Timing] = {}
    best = math.inf
    seconds = _QUICK_SECONDS if survey.policy.search == "quick" else math.inf
    deadline = time.perf_counter() + seconds
    for choice in choices:
        with survey.trying(choice):
            # The first run also loads the kernel, which the host's share of it gives away.
            timing = time_plan(choice.plan, operands)
            if timing.device - timing.host < 2 * best + 200e-6 or not operands[0].is_cuda:
                timing = time_plan(choice.plan, operands, host=min(timing.host, 300e-6))
            _logger.debug("%s in %s: %s", choice.name, choice.layout, timing)
            timings[choice], best = timing, min(best, timing.device)
        if timings and time.perf_counter() > deadline:
            break
    return timings


def time_plan(plan: Plan, operands: Operands, calls: int = 1, host: float = 0.0) -> Timing:
    """`host` is the expected host time of a call, which is kept out of a GPU's time."""

    def run() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            plan.run(*operands)
        return (time.perf_counter() - start) / calls

    if not operands[0].is_cuda:
        return Timing(run(), 0.0)
    with torch.cuda.device(operands[0].device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The GPU spins until every call is queued, and then runs them back to back.
        torch.cuda._sleep(int((calls * host + 30e-6) * _SPIN_CYCLES_PER_SECOND))
        start.record()
        host = run()
        end.record()
        end.synchronize()
    return Timing(start.elapsed_time(end) * 1e-3 / calls, host)
