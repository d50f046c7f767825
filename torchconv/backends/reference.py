"""8-bit convolutions through PyTorch's float64 one, in which their sums are exact.

It runs on every device. On a GPU it is slow, and serves only what no other backend takes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from torchconv import activations, rounding
from torchconv.backends import rules
from torchconv.backends.protocol import Candidate, Coefficients, Effort, Plan
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Problem

NAME = "reference"

# How many elements of the input and the result are widened at once, if one sample has fewer.
_ELEMENTS = 2**22


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    rules.require_own_precision(problem, policy)
    if policy.workspace_limit not in (None, math.inf):
        raise Refusal("PyTorch's use of workspace is unknown, so it cannot keep to a limit")
    if policy.tensor_cores is not None:
        raise Refusal("PyTorch cannot be told whether to use tensor cores")
    needed = Effort.EXHAUSTIVE if problem.on_gpu else Effort.HEURISTIC
    layout = policy.layout or problem.result.layouts[0]
    yield Candidate(f"{NAME}:float64", layout, needed, partial(_build, problem))


def _build(problem: Problem) -> Plan:
    geometry = problem.geometry
    steps = (geometry.stride, geometry.padding, geometry.dilation)
    plain = (*steps, False, (0,) * geometry.rank, geometry.groups)
    batch = geometry.input[0]
    samples = max(_ELEMENTS * batch // (problem.first.numel + problem.result.numel), 1)

    def write(
        input: Tensor,
        weight: Tensor,
        coefficients: Coefficients,
        residual: Tensor | None,
        result: Tensor,
    ) -> None:
        weight = weight.double()
        for start in range(0, batch, samples):
            part = slice(start, start + samples)
            sums = torch.convolution(input[part].double(), weight, None, *plain).float()
            added = None if residual is None else residual[part]
            result[part] = _epilogue(problem, sums, coefficients, added)

    def run(
        input: Tensor, weight: Tensor, coefficients: Coefficients, residual: Tensor | None
    ) -> Tensor:
        result = problem.result.empty(problem.device)
        write(input, weight, coefficients, residual, result)
        return result

    return Plan(run, None, write, deterministic=True)


def _epilogue(
    problem: Problem, sums: Tensor, coefficients: Coefficients, residual: Tensor | None
) -> Tensor:
    def by_channel(coefficient: Tensor) -> Tensor:
        return coefficient.view(-1, *[1] * problem.geometry.rank)

    scale, bias, residual_scale, out_scale = coefficients
    values = sums.mul_(by_channel(scale))
    if bias is not None:
        values += by_channel(bias)
    if residual is not None:
        values += residual.float() * (1 if residual_scale is None else by_channel(residual_scale))
    values = activations.apply(problem.activation, values, inplace=True)
    if out_scale is not None:
        values /= by_channel(out_scale)
    return rounding.saturate(values, problem.result.dtype)
