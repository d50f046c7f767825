"""Computes neighbouring output columns as further channels, to fill tiles of 128.

In channels-last order that is a view of the output. The filter is widened, with one shifted copy
for each column, and takes that many steps at a time. Its zeros are multiplied like any weight, so
an infinity or NaN spreads to the columns that are folded together.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from torchconv.backends import staging
from torchconv.backends.protocol import Plan
from torchconv.backends.rewrite.restatement import Restatement, channels_last
from torchconv.problem import Geometry, Operand, Problem

_THIN, _TILE = 16, 128


def applies(problem: Problem, fold: int) -> bool:
    geometry = problem.geometry
    if geometry.groups > 1 or geometry.dilation[-1] > 1 or geometry.filter[-1] == 1:
        return False
    if problem.direction == "grad_input":
        if set(geometry.stride) != {1}:
            return False
        geometry = _mirrored(geometry)
    outputs, inputs = geometry.weight[:2]
    return (
        min(geometry.padding) >= 0
        and geometry.output[-1] % fold == 0
        and min(inputs, outputs) > _THIN
        and fold * outputs <= _TILE
    )


def restate(problem: Problem, dtype: torch.dtype, fold: int) -> Restatement:
    device, mirror = problem.device, problem.direction == "grad_input"
    plain = _mirrored(problem.geometry) if mirror else problem.geometry
    step = plain.stride[-1]
    folded = replace(
        plain,
        weight=(fold * plain.weight[0], *plain.weight[1:-1], plain.weight[-1] + (fold - 1) * step),
        stride=(*plain.stride[:-1], fold * step),
    )
    wide = Operand.packed(folded.weight, "nhwc", dtype)
    output = Operand.packed(folded.output, "nhwc", dtype)
    # Where the shifted copies of the filter lie in the wide one.
    copies = (fold, *plain.weight)
    copy_strides = (plain.weight[0] * wide.strides[0] + step * wide.strides[-1], *wide.strides)

    if problem.direction == "grad_weight":
        given = staging.inner_problem(problem, "nhwc", dtype, fused=False)

        def wrap_gradient(plan: Plan) -> Plan:
            def routine(
                grad: Tensor, input: Tensor, bias: Tensor | None, _: Tensor | None, result: Tensor
            ) -> None:
                each = plan.run(grad.as_strided(output.shape, output.strides), input, None, None)
                torch.sum(each.as_strided(copies, copy_strides), 0, out=result)

            return staging.plan(problem, given, routine, wide.nbytes)

        return Restatement(channels_last("grad_weight", folded, device, dtype), wrap_gradient)

    given = replace(
        staging.inner_problem(problem, "nhwc", dtype, fused=True), second=problem.second
    )
    if not given.result.serves_as(problem.result):
        given = given.without_epilogue()
    inner = replace(
        channels_last("forward", folded, device, dtype),
        bias=given.bias and Operand.packed(folded.weight[:1], "nhwc", dtype),
        residual=given.residual and output,
        activation=given.activation,
    )
    written = problem.result if given.result.serves_as(problem.result) else given.result
    axes = tuple(range(2, len(plain.weight)))

    def wrap(plan: Plan) -> Plan:
        def run(
            first: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
        ) -> Tensor:
            widened = wide.empty(device).zero_()
            weight = weight.transpose(0, 1).flip(axes) if mirror else weight
            widened.as_strided(copies, copy_strides).copy_(weight)
            if bias is not None:
                bias = bias.repeat(fold)
            if residual is not None:
                residual = residual.as_strided(output.shape, output.strides)
            result = plan.run(first, widened, bias, residual)
            return result.as_strided_(written.shape, written.strides)

        staged = staging.around(problem, given, run)
        scratch = wide.nbytes + mirror * problem.second.nbytes
        scratch += inner.bias.nbytes if inner.bias else 0
        return Plan(staged.run, scratch + (staged.workspace_bytes or 0))

    return Restatement(inner, wrap)


def _mirrored(geometry: Geometry) -> Geometry:
    """The forward convolution that gives the input gradient of one without stride."""
    axes = zip(geometry.filter, geometry.dilation, geometry.padding, strict=True)
    return replace(
        geometry,
        input=geometry.output,
        weight=(geometry.weight[1], geometry.weight[0], *geometry.filter),
        padding=tuple(d * (k - 1) - p for k, d, p in axes),
    )
