"""Steady times of a plan, of a call as it would really run, and of PyTorch's own convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from torchconv import _torch, tuning
from torchconv.backends import aten, rules
from torchconv.backends.protocol import Plan
from torchconv.policy import Policy
from torchconv.problem import Inputs, Problem
from torchconv.reports.interception import Task
from torchconv.tuning import measure
from torchconv.tuning.measure import Timing

# A plan that takes longer than this runs once. What a first run adds is small beside it.
SLOW_SECONDS = 1.0
# One that takes longer than this runs twice.
_LONG_SECONDS = 0.02
_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 3, 300e-6, 10


def steady(plan: Plan, sets: Sequence[Inputs]) -> Timing:
    """The best of a few rounds. `sets` are copies of the operands, to keep them out of L2."""
    with torch.no_grad(), _torch.without_autocast():
        timing = measure.time_plan(plan, sets[:1])
        if timing.device - timing.host > SLOW_SECONDS:
            return timing
        timing = measure.time_plan(plan, sets[:1], min(timing.host, 300e-6))
        if timing.device > _LONG_SECONDS:
            return timing
        if timing.device * len(sets) > _LONG_SECONDS:
            sets = sets[:1]  # Beside such a time, reading so few bytes is nothing.
        calls = min(_ROUND_SECONDS / max(timing.device, 1e-6), _MOST_CALLS)
        turns = [*sets] * math.ceil(calls / len(sets))
        rounds = [measure.time_plan(plan, turns, timing.host) for _ in range(_ROUNDS)]
    return Timing(min(t.device for t in rounds), min(t.host for t in rounds))


def of_choice(task: Task, sets: Sequence[Inputs]) -> tuple[tuning.Choice, Timing]:
    """What a call would run, and its time."""
    choice, _ = tuning.choose(task.problem, task.policy, sets[0])
    return choice, steady(choice.plan, sets)


def pytorch_us(task: Task, sets: Sequence[Inputs]) -> float | None:
    """Under PyTorch's current flags, with no option of ours. None if it can't run, or may fail."""
    problem = task.problem
    if problem.quantized or pytorch_may_fault(problem, task.policy):
        return None
    try:
        return steady(aten.stock(problem), sets).device * 1e6
    except RuntimeError:
        return None


def pytorch_may_fault(problem: Problem, policy: Policy) -> bool:
    """It has read out of bounds on huge tensors, after which a process cannot use the GPU."""
    return problem.on_gpu and rules.is_large(problem, policy)
