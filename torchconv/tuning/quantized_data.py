"""Test data for an 8-bit problem. Every term of its epilogue counts, and a few results saturate."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchconv import rounding
from torchconv.problem import EIGHT_BIT, Inputs, Operand, Problem
from torchconv.tuning import trials


def spread(dtype: torch.dtype) -> float:
    """The standard deviation of test values that are stored in `dtype`."""
    return 0.375 * rounding.limits(dtype)[1] if dtype in EIGHT_BIT else 1.0


def operands(problem: Problem, seed: int, one_sign: bool = False) -> Inputs:
    device = problem.device
    generator = torch.Generator(device).manual_seed(seed)

    def normal(operand: Operand, size: float, positive: bool = False) -> Tensor:
        values = trials.span(trials.memory(operand, device, torch.float16))
        values.normal_(0, size, generator=generator)
        values = rounding.saturate(values.abs_() if positive else values, operand.dtype)
        return values.as_strided(operand.shape, operand.strides)

    def scale(operand: Operand, size: float) -> Tensor:
        values = trials.memory(operand, device)
        trials.span(values).uniform_(0.7 * size, 1.3 * size, generator=generator)
        return values

    stored, result = spread(problem.dtype), spread(problem.result.dtype)
    # The size of what the activation sees. At 1, the curved ones show their curve.
    real = 1.0 if problem.out_scale else result
    terms = math.prod(problem.geometry.weight[1:])
    sums = stored**2 * (terms * 2 / math.pi if one_sign else math.sqrt(terms))
    added = stored if problem.residual_scale else real / 2
    assert problem.scale
    return Inputs(
        scale=scale(problem.scale, real / sums),
        bias=problem.bias and normal(problem.bias, real / 2),
        residual_scale=problem.residual_scale and scale(problem.residual_scale, real / 2 / added),
        out_scale=problem.out_scale and scale(problem.out_scale, real / result),
        source=normal(problem.source, stored, one_sign),
        weight=normal(problem.weight, stored, one_sign),
        residual=problem.residual and normal(problem.residual, added),
    )
