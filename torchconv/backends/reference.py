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
from torchconv.backends import aten, rules
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Inputs, Outputs, Problem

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
    samples = max(_ELEMENTS * batch // (problem.source.numel + problem.result.numel), 1)

    def write(inputs: Inputs, outputs: Outputs) -> None:
        weight = inputs.weight.double()
        for start in range(0, batch, samples):
            part = slice(start, start + samples)
            input = inputs.source[part].double()
            sums = aten.directly(torch.convolution, input, weight, None, *plain).float()
            outputs.result[part] = _epilogue(problem, sums, inputs, part)

    def run(inputs: Inputs) -> Outputs:
        outputs = Outputs(problem.result.empty(problem.device))
        write(inputs, outputs)
        return outputs

    return Plan(run, None, write, deterministic=True)


def _epilogue(problem: Problem, sums: Tensor, inputs: Inputs, samples: slice) -> Tensor:
    def by_channel(coefficient: Tensor) -> Tensor:
        return coefficient.view(-1, *[1] * problem.geometry.rank)

    values = sums.mul_(by_channel(inputs.scale))
    if inputs.bias is not None:
        values += by_channel(inputs.bias)
    if inputs.residual is not None:
        factor = 1 if inputs.residual_scale is None else by_channel(inputs.residual_scale)
        values += inputs.residual[samples].float() * factor
    values = activations.apply(problem.activation, values, inplace=True)
    if inputs.out_scale is not None:
        values /= by_channel(inputs.out_scale)
    return rounding.saturate(values, problem.result.dtype)
