"""Test data for a pass between convolutions, and the check of its plans against float64.

Groups of channels have nothing to do with each other, so a few of them are checked whole.
"""

from __future__ import annotations

import math
import zlib
from typing import Any

import torch
from torch import Tensor

from torchconv.backends.memory import formulas
from torchconv.backends.protocol import Plan
from torchconv.memory_problem import MemoryInputs, MemoryOutputs, MemoryProblem
from torchconv.problem import Activation, Operand
from torchconv.tuning import trials

# How many times its spread the largest mean is. A variance taken as E[x²] - E[x]² loses its square.
_FAR = 30
# The error that float32 arithmetic may leave, relative to the size of an output.
_NOISE = 2e-5


def operands(problem: MemoryProblem, seed: int = 0) -> MemoryInputs:
    """The last group has a large mean. Gradients have a mean too, or its term would hide."""
    generator = torch.Generator(problem.device).manual_seed(seed)

    def generate(operand: Operand | None) -> Tensor | None:
        if operand is None:
            return None
        tensor = trials.memory(operand, problem.device)
        if tensor.is_floating_point():
            trials.span(tensor).normal_(0.5, 1, generator=generator)
            return tensor
        return tensor.zero_()

    inputs = MemoryInputs._make(map(generate, problem.inputs))
    if problem.settings.is_norm and problem.source.layouts:
        inputs.source[:, -problem.group :] += _FAR
        if inputs.mean is not None:
            inputs.mean[:, -1] += _FAR
    for positive in (inputs.running_var, inputs.rstd):
        if positive is not None:
            trials.span(positive).abs_().add_(0.1)
    if inputs.grad is not None and problem.population > 2**14:
        trials.span(inputs.grad).mul_(2**-6)  # Its sums have to fit float16.
    return inputs


def excess(problem: MemoryProblem, plan: Plan, name: str) -> float:
    """The worst output's error, over what its rounding allows. NaN if a value is not finite."""
    settings, seed = problem.settings, zlib.crc32(name.encode())
    groups = problem.sizes[1] // problem.group
    chosen = sorted({0, seed % groups, groups - 1})
    settings = settings._replace(groups=len(chosen) * settings.is_norm)

    def part(tensor: Tensor | None) -> Any:
        """The chosen groups of a large tensor, of statistics or of a vector, in float64."""
        if tensor is None or not tensor.is_floating_point():
            return None
        rows = tensor if tensor.dim() > 1 else tensor.view(-1, problem.sizes[1])
        width = rows.shape[1] // groups
        some = torch.cat([rows[:, at * width : (at + 1) * width].double() for at in chosen], 1)
        return some if tensor.dim() > 1 else some.flatten()

    with trials.apart(problem):
        inputs = operands(problem, seed)
        given = MemoryInputs._make(map(part, inputs))
        if problem.inputs.grad and settings.activation.name != "none" and problem.source.layouts:
            # Derivatives jump at multiples of 3, where rounding decides which side a value is on.
            x = formulas.forward(settings._replace(activation=Activation()), given).result
            steps = ((x - 3 * (x / 3).round()).abs() < 2e-5).split(problem.group, 1)
            for at, step in zip(chosen, steps, strict=True):
                inputs.source.narrow(1, at * problem.group, problem.group).add_(step, alpha=0.5)
            given = given._replace(source=part(inputs.source))
        found = [t and t.empty(problem.device).fill_(math.nan) for t in problem.outputs]
        torch.full((plan.workspace_bytes or 0,), 0xFF, dtype=torch.uint8, device=problem.device)
        plan.write(inputs, MemoryOutputs(*found))  # type: ignore[misc, arg-type]
        formula = formulas.forward if problem.direction == "forward" else formulas.backward
        exact = [*formula(settings, given)]
        if problem.updates:
            variance, mean = (t.flatten() for t in formulas.moments(settings, given.source))
            variance = variance * problem.population / (problem.population - 1)
            found += [inputs.running_mean, inputs.running_var]
            exact += [given.running_mean.lerp(mean, settings.momentum)]
            exact += [given.running_var.lerp(variance, settings.momentum)]
        pairs = [pair for pair in zip(found, exact, strict=True) if pair[0] is not None]
        ratios = [_ratio(whole, part(whole), right) for whole, right in pairs]
        if inputs.batches is not None:
            ratios.append(torch.where(inputs.batches == 1, 0.0, math.nan).double())
        return torch.stack(ratios).max().item()


def _ratio(whole: Tensor, found: Tensor, exact: Tensor) -> Tensor:
    info = torch.finfo(whole.dtype)
    rounding = (exact.abs() * info.eps / 2).clamp(min=info.smallest_normal * info.eps)
    allowed = rounding.norm() + _NOISE * (exact.norm() + exact.numel() ** 0.5)
    return (found - exact).norm() / allowed + 0 * whole.amax()
