"""Times plans against each other."""

from __future__ import annotations

import contextlib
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
from torchconv.policy import Policy
from torchconv.problem import Operand
from torchconv.tuning.survey import Choice, Survey

Operands = tuple[Tensor, Tensor, Tensor | None, Tensor | None]

_logger = logging.getLogger("torchconv")
# Two searches at once would time each other's kernels.
_timing = threading.RLock()

# After this many seconds of running plans, a quick search tries only the likeliest that each
# backend has in each layout. One slow plan must not keep another backend from being tried.
_QUICK_SECONDS = 2.0
_FINALISTS, _FINAL_ROUNDS = 6, 3
_MOST_COPIES = 32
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


def is_allowed(policy: Policy) -> bool:
    """Whether a choice may rest on timing, which differs from run to run."""
    return policy.search != "heuristic" and not policy.deterministic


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
        sets = rotation(operands)
        sets *= math.ceil(min(300e-6 / best, 10) / len(sets))
        for _, choice in itertools.product(range(_FINAL_ROUNDS), finalists):
            with survey.trying(choice):
                timing = time_plan(choice.plan, sets, timings[choice].host)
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
        represented = any((c.backend, c.layout) == (choice.backend, choice.layout) for c in timings)
        if represented and time.perf_counter() > deadline:
            continue
        with survey.trying(choice):
            # The first run also loads the kernel, which the host's share of it gives away.
            timing = _sample(choice.plan, operands)
            if timing.device - timing.host < 2 * best + 200e-6 or not operands[0].is_cuda:
                timing = _sample(choice.plan, operands, min(timing.host, 300e-6))
            _logger.debug("%s in %s: %s", choice.name, choice.layout, timing)
            timings[choice], best = timing, min(best, timing.device)
    return timings


def _sample(plan: Plan, operands: Operands, host: float = 0.0) -> Timing:
    """One run, or an estimate from an excerpt where the plan has one."""
    if plan.excerpt is None:
        return time_plan(plan, [operands], host)
    run, share = plan.excerpt
    return Timing(*(part / share for part in time_plan(Plan(run, None), [operands], host)))


def rotation(operands: Operands) -> list[Operands]:
    """Copies of small operands to take turns on. In a model, a layer's weight is not in L2."""
    first, second, bias, residual = operands
    sets = [operands]
    if first.is_cuda and all(Operand.of(tensor).layouts for tensor in (first, second)):
        cache = torch.cuda.get_device_properties(first.device).L2_cache_size
        copies = 2 * cache // (first.nbytes + second.nbytes)
        # Where that many would not fill the cache, launching takes longer than reading anyway.
        with contextlib.suppress(torch.OutOfMemoryError):
            for _ in range(copies if copies <= _MOST_COPIES else 0):
                sets.append((first.clone(), second.clone(), bias, residual))
    return sets


def time_plan(plan: Plan, sets: Sequence[Operands], host: float = 0.0) -> Timing:
    """Runs once on each set. `host` is a call's expected host time, to be kept out of a GPU's."""
    calls, device = len(sets), sets[0][0].device

    def run() -> float:
        start = time.perf_counter()
        for operands in sets:
            plan.run(*operands)
        return (time.perf_counter() - start) / calls

    if device.type != "cuda":
        return Timing(run(), 0.0)
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The GPU spins until every call is queued, and then runs them back to back.
        torch.cuda._sleep(int((calls * host + 30e-6) * _SPIN_CYCLES_PER_SECOND))
        start.record()
        host = run()
        end.record()
        end.synchronize()
    return Timing(start.elapsed_time(end) * 1e-3 / calls, host)
