"""Pads channels with zeros to a multiple of 8, without which no fast kernel loads vectors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchconv.backends import staging, transfer
from torchconv.backends.protocol import Plan
from torchconv.backends.rewrite.restatement import Restatement
from torchconv.problem import Geometry, Inputs, Operand, Outputs, Problem

_MULTIPLE = 8
_THIN = 16


def applies(problem: Problem, result_too: bool) -> bool:
    geometry = problem.geometry
    wide = geometry.groups == 1 and min(geometry.weight[:2]) > _THIN
    return wide and _padded(problem, result_too) != geometry


def restate(problem: Problem, dtype: torch.dtype, result_too: bool) -> Restatement:
    """Without `result_too`, it pads only the channels that are summed over, and saves a pass."""
    device = problem.device
    inner = Problem.packed(problem.direction, _padded(problem, result_too), device, "nhwc", dtype)
    cropped = inner.result.shape != problem.result.shape
    given = problem.with_inputs(
        problem.inputs.map(_packed), residual=problem.residual and problem.result
    )
    if not cropped:
        inner = replace(
            inner,
            result=problem.result,
            bias=given.bias,
            residual=given.residual,
            activation=problem.activation,
            transposed=problem.transposed,
        )

    def wrap(plan: Plan) -> Plan:
        pairs = zip(given.factors, inner.factors, strict=True)
        (pad_first, pad_second), copies = zip(
            *(_padding(device, *pair) for pair in pairs), strict=True
        )
        epilogue = transfer.Epilogue(given.bias, given.residual, problem.activation)
        crop = (
            transfer.resizing(device, inner.result, problem.result, epilogue) if cropped else None
        )

        def run(inputs: Inputs) -> Outputs:
            first, second = inputs.factors
            padded = Inputs.of(problem.direction, pad_first(first), pad_second(second))
            if crop is None:
                return plan.run(padded._replace(bias=inputs.bias, residual=inputs.residual))
            wide = plan.run(padded).result
            del padded  # The result may take their memory.
            result = problem.result.empty(device)
            crop(wide, inputs.bias, inputs.residual, result)
            return Outputs(result)

        staged = staging.around(problem, given, run)
        scratch = sum(copies) + cropped * inner.result.nbytes
        return Plan(staged.run, scratch + (staged.workspace_bytes or 0))

    return Restatement(inner, wrap)


def _padded(problem: Problem, result_too: bool) -> Geometry:
    geometry, direction = problem.geometry, problem.direction
    outputs, inputs = geometry.weight[:2]
    if result_too or direction != "grad_input":
        inputs += -inputs % _MULTIPLE
    if result_too or direction != "forward":
        outputs += -outputs % _MULTIPLE
    return replace(
        geometry,
        input=(geometry.input[0], inputs, *geometry.input[2:]),
        weight=(outputs, inputs, *geometry.filter),
    )


def _packed(operand: Operand) -> Operand:
    return Operand.packed(operand.shape, operand.nearest_layout, operand.dtype)


def _padding(
    device: torch.device, have: Operand, want: Operand
) -> tuple[Callable[[Tensor], Tensor], int]:
    if have.shape == want.shape and have.serves_as(want):
        return lambda tensor: tensor, 0
    resize = transfer.resizing(device, have, want, transfer.Epilogue())

    def pad(tensor: Tensor) -> Tensor:
        padded = want.empty(device)
        resize(tensor, None, None, padded)
        return padded

    return pad, want.nbytes
