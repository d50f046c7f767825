"""The least time that a device allows a pass, from rates that are measured on that device."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import torch

from torchconv.backends.protocol import Plan
from torchconv.policy import Policy
from torchconv.problem import EIGHT_BIT, Geometry, Inputs, Operand, Outputs, Problem
from torchconv.reports import timing
from torchconv.tuning.survey import Survey


@dataclass(frozen=True)
class Floor:
    arithmetic_us: float
    memory_us: float

    @property
    def time_us(self) -> float:
        return max(self.arithmetic_us, self.memory_us)

    @property
    def bound(self) -> str:
        return "memory" if self.memory_us > self.arithmetic_us else "arithmetic"


def floor(problem: Problem, policy: Policy) -> Floor | None:
    """None if the rates cannot be measured, for want of memory or of a plan."""
    try:
        flops = flops_per_second(problem.device, policy)
        bandwidth = _bytes_per_second(problem.device)
    except torch.OutOfMemoryError:
        return None
    if flops is None:
        return None
    geometry = problem.geometry
    products = (
        math.prod(map(sum, _uses(geometry))) * geometry.input[0] * math.prod(geometry.weight[:2])
    )
    return Floor(2 * products / flops * 1e6, least_bytes(problem) / bandwidth * 1e6)


def least_bytes(problem: Problem) -> int:
    """Each tensor once, less what a stride steps over and the taps that only ever meet padding."""
    tensors = (*problem.factors, problem.result, problem.bias, problem.residual)
    geometry, unread = problem.geometry, 0
    uses = _uses(geometry)
    if problem.direction != "grad_input":
        read = math.prod(
            min(n, sum(taps)) for n, taps in zip(geometry.input[2:], uses, strict=True)
        )
        unread += math.prod(geometry.input) - read * math.prod(geometry.input[:2])
    if problem.direction != "grad_weight":
        read = math.prod(sum(map(bool, taps)) for taps in uses)
        unread += math.prod(geometry.weight) - read * math.prod(geometry.weight[:2])
    return sum(t.nbytes for t in tensors if t) - unread * problem.dtype.itemsize


def _uses(geometry: Geometry) -> list[list[int]]:
    """For each axis and each tap, at how many outputs it meets the input and not padding."""
    sizes = (geometry.input[2:], geometry.output[2:], geometry.filter)
    axes = zip(*sizes, geometry.stride, geometry.padding, geometry.dilation, strict=True)

    def below(end: int, start: int, step: int, outputs: int) -> int:
        return min(len(range(start, end, step)), outputs)

    return [
        [below(n, r * d - p, s, out) - below(0, r * d - p, s, out) for r in range(k)]
        for n, out, k, s, p, d in axes
    ]


def flops_per_second(device: torch.device, policy: Policy) -> float | None:
    """The rate of a large matrix product in the policy's arithmetic."""
    arithmetic = replace(
        policy, algorithm=None, search="quick", layout="nhwc", workspace_limit=math.inf
    )
    return _product_rate(device, replace(arithmetic, deterministic=False))


@functools.cache
def _product_rate(device: torch.device, policy: Policy) -> float | None:
    batch = size = 512
    if device.type == "cuda":
        # Its tiles then divide evenly among the multiprocessors.
        batch, size = 32 * torch.cuda.get_device_properties(device).multi_processor_count, 4096
    geometry = Geometry((batch, size, 1, 2), (size, size, 1, 1), (1, 1), (0, 0), (1, 1), 1)
    problem = Problem.packed("forward", geometry, device, "nhwc", policy.dtype)
    # Zeros draw the least power, so the clock stays at its highest.
    inputs = problem.inputs.map(lambda operand: operand.empty(device).zero_())
    if policy.dtype in EIGHT_BIT:
        scale = torch.ones(1, dtype=torch.float32, device=device)
        problem = replace(problem, scale=Operand.of(scale))
        inputs = inputs._replace(scale=scale)
    seconds = []
    # The library's first suggestion too, as cuBLAS is not asked for true half.
    for algorithm in ("matmul:flat", None):
        survey = Survey(problem, replace(policy, algorithm=algorithm))
        if choice := next(survey.likeliest(), None):
            seconds.append(timing.steady(choice.plan, [inputs]).device)
    return geometry.flops / min(seconds) if seconds else None


@functools.cache
def _bytes_per_second(device: torch.device) -> float:
    """The rate of a copy that no cache holds, reading and writing together."""
    size = 2**26
    if device.type == "cuda":
        size = max(size, 6 * torch.cuda.get_device_properties(device).L2_cache_size)
    source, target = (torch.zeros(size // 4, dtype=torch.float32, device=device) for _ in range(2))
    copy = Plan(lambda _: Outputs(target.copy_(source)), 0)
    return 2 * source.nbytes / timing.steady(copy, [Inputs(source)]).device
