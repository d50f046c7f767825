"""Test data for a floating-point problem, of kinds that each show faults which the others hide."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchconv.problem import Inputs, Operand, Problem
from torchconv.tuning import oracle, trials

# How many times its spread a large mean is, and how many times a usual result an outlier adds.
_FAR = 30


class Kind(enum.Enum):
    SIGNS = "random signs"
    # Errors that always fall one way, as truncation's do, add up here and cancel elsewhere.
    ONE_SIGN = "one sign"
    # Under a filter that sums to 0, it leaves little but what the partial sums have lost.
    LARGE_MEAN = "a large mean"
    # They overflow a narrow format, or crowd the other values out of a shared scale.
    OUTLIERS = "outliers"


def operands(problem: Problem, dtype: torch.dtype, kind: Kind, seed: int) -> Inputs:
    """Values that `dtype` holds exactly. Most results are about 1 in size."""
    generator = torch.Generator(problem.device).manual_seed(seed)
    terms = math.prod(oracle.reduction_shape(problem))
    spread = 1.25 * terms**-0.5 if kind is Kind.ONE_SIGN else terms**-0.25
    # An expanded operand repeats a value through the sum, which must not overflow float16.
    repeats = max(map(_repeats, problem.factors))
    far = _FAR / math.sqrt(repeats)
    summed = problem.direction == "grad_weight"  # over samples and positions
    # A few terms that are dropped from the end of a long sum would hide in its rounding.
    plain = (t for t in problem.factors if _repeats(t) == 1)
    heavy = next(plain, None) if summed and kind is Kind.SIGNS else None

    def generate(operand: Operand, spread: float, shape: Callable[[Tensor], object]) -> Tensor:
        tensor = trials.memory(operand, problem.device, dtype)
        trials.span(tensor).normal_(0, spread, generator=generator)
        shape(tensor)
        if operand is heavy:
            tensor.movedim(1, -1)[(-1,) * (tensor.dim() - 1)].mul_(max(math.sqrt(terms) / 4, 1))
        if dtype == operand.dtype:
            return tensor
        cast = trials.memory(operand, problem.device)
        trials.span(cast).copy_(trials.span(tensor))
        return cast

    def shape_image(image: Tensor) -> None:
        values = trials.span(image)
        if kind is Kind.ONE_SIGN:
            values.abs_()
        elif kind is Kind.LARGE_MEAN:
            values.add_(far * spread)
        elif kind is Kind.OUTLIERS:
            values[:: 2 * terms + 1].mul_(max(far * math.sqrt(terms), 1))

    def shape_filter(filter: Tensor) -> None:
        """A weight, or the output's gradient, which a weight gradient slides over the input."""
        if kind is Kind.ONE_SIGN:
            trials.span(filter).abs_()
        elif kind is Kind.LARGE_MEAN and not summed and problem.weight.layouts and terms > 1:
            taps = list(range(2, filter.dim())) if math.prod(filter.shape[2:]) > 1 else None
            filter.sub_(filter.mean(taps or [int(problem.direction == "forward")], keepdim=True))

    grad = problem.grad and generate(problem.grad, spread, shape_filter)
    source = generate(problem.source, spread, shape_image)
    weight = problem.weight and generate(problem.weight, spread, shape_filter)
    others = problem.inputs._replace(source=None, weight=None, grad=None)
    epilogue = others.map(lambda operand: generate(operand, 0.5, id))
    return epilogue._replace(source=source, weight=weight, grad=grad)


def _repeats(operand: Operand) -> int:
    return math.prod(n for n, step in zip(operand.shape, operand.strides, strict=True) if not step)
