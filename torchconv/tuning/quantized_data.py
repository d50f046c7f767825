"""Test data for an 8-bit problem. Every term of its epilogue counts, and a few results saturate."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchconv import rounding
from torchconv.backends.protocol import Coefficients
from torchconv.problem import EIGHT_BIT, Operand, Problem


def spread(dtype: torch.dtype) -> float:
    """The standard deviation of test values that are stored in `dtype`."""
    return 0.375 * rounding.limits(dtype)[1] if dtype in EIGHT_BIT else 1.0


def operands(problem: Problem, seed: int) -> tuple[Tensor, Tensor, Coefficients, Tensor | None]:
    generator = torch.Generator(problem.device).manual_seed(seed)

    def memory(operand: Operand, dtype: torch.dtype) -> Tensor:
        span = 1 + sum((n - 1) * s for n, s in zip(operand.shape, operand.strides, strict=True))
        return torch.empty(span, dtype=dtype, device=problem.device)

    def normal(operand: Operand, size: float) -> Tensor:
        values = memory(operand, torch.float16).normal_(0, size, generator=generator)
        return rounding.saturate(values, operand.dtype).as_strided(operand.shape, operand.strides)

    def scale(operand: Operand, size: float) -> Tensor:
        values = memory(operand, operand.dtype).uniform_(0.7, 1.3, generator=generator) * size
        return values.as_strided(operand.shape, operand.strides)

    stored, result = spread(problem.first.dtype), spread(problem.result.dtype)
    # The size of what the activation sees. At 1, the curved ones show their curve.
    real = 1.0 if problem.out_scale else result
    sums = stored**2 * math.sqrt(math.prod(problem.geometry.weight[1:]))
    added = stored if problem.residual_scale else real / 2
    assert problem.scale
    coefficients = Coefficients(
        scale(problem.scale, real / sums),
        problem.bias and normal(problem.bias, real / 2),
        problem.residual_scale and scale(problem.residual_scale, real / 2 / added),
        problem.out_scale and scale(problem.out_scale, real / result),
    )
    first, second = normal(problem.first, stored), normal(problem.second, stored)
    return first, second, coefficients, problem.residual and normal(problem.residual, added)
