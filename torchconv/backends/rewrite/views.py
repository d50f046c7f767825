"""Rewrites that only look at the same memory in another shape, in all three directions."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchconv.backends import staging
from torchconv.backends.protocol import Plan
from torchconv.backends.rewrite.restatement import Restatement
from torchconv.problem import Direction, Geometry, Inputs, Layout, Operand, Outputs, Problem

_VECTOR = 8


def unstrided(geometry: Geometry, direction: Direction) -> Geometry | None:
    """A stride's worth of channels-last columns as the channels of one.

    That makes vectors of few channels, and spares an input gradient its pass for each phase.
    """
    (batch, channels, *sizes), (outputs, _, *taps) = geometry.input, geometry.weight
    stride = geometry.stride[-1]
    if (
        geometry.groups > 1
        or geometry.dilation[-1] > 1
        or not 1 < stride < taps[-1]
        or any(n % stride for n in (sizes[-1], taps[-1], geometry.padding[-1]))
        or channels * stride % _VECTOR
        or (channels % _VECTOR == 0 and direction != "grad_input")
    ):
        return None
    return Geometry(
        (batch, channels * stride, *sizes[:-1], sizes[-1] // stride),
        (outputs, channels * stride, *taps[:-1], taps[-1] // stride),
        (*geometry.stride[:-1], 1),
        (*geometry.padding[:-1], geometry.padding[-1] // stride),
        geometry.dilation,
        1,
    )


def patch_rows(geometry: Geometry, layout: Layout) -> Geometry | None:
    """Each row of a patch as the channels of one position, where few channels can't be vectors.

    In nchw the true channels become a first spatial axis, which the filter spans.
    """
    (batch, channels, *sizes), (outputs, _, *taps) = geometry.input, geometry.weight
    width = taps[-1]
    run = width * channels if layout == "nhwc" else width
    if (
        geometry.groups > 1
        or (geometry.stride[-1], geometry.padding[-1], geometry.dilation[-1]) != (width, 0, 1)
        or sizes[-1] % width
        or channels % _VECTOR == 0
        or run % _VECTOR
        or (layout == "nchw" and geometry.rank == 3)
    ):
        return None
    spanned = () if layout == "nhwc" else (channels,)
    one, zero = (1,) * len(spanned), (0,) * len(spanned)
    return Geometry(
        (batch, run, *spanned, *sizes[:-1], sizes[-1] // width),
        (outputs, run, *spanned, *taps[:-1], 1),
        (*one, *geometry.stride[:-1], 1),
        zero + geometry.padding,
        one + geometry.dilation,
        1,
    )


def restate(problem: Problem, dtype: torch.dtype, view: Geometry, layout: Layout) -> Restatement:
    """The input and weight in `layout` are channels-last in `view`. The output keeps its order."""
    output = {"forward": "result", "grad_input": "source", "grad_weight": "grad"}[problem.direction]
    order = getattr(problem, output).nearest_layout

    def stated(geometry: Geometry, layout: Layout, fused: bool) -> Problem:
        operands: Any = {
            name: Operand.packed(shape, order if name == output else layout, dtype)
            for name, shape in geometry.shapes(problem.direction).items()
        }
        kept = problem if fused else problem.without_epilogue()
        bias = kept.bias and Operand.packed(kept.bias.shape, "nhwc", dtype)
        residual = kept.residual and operands["result"]
        return replace(kept, geometry=geometry, bias=bias, residual=residual, **operands)

    delivers = stated(problem.geometry, layout, False).result.serves_as(problem.result)
    fused = delivers and problem.direction == "forward"
    given, inner = stated(problem.geometry, layout, fused), stated(view, "nhwc", fused)
    written = problem.result if delivers else given.result
    viewed = inner.inputs

    def wrap(plan: Plan) -> Plan:
        def run(inputs: Inputs) -> Outputs:
            result = plan.run(inputs.map(_view, viewed)).result
            return Outputs(result.as_strided_(written.shape, written.strides))

        return staging.around(problem, given, run)

    return Restatement(inner, wrap, layout)


def _view(tensor: Tensor, operand: Operand) -> Tensor:
    return tensor.as_strided(operand.shape, operand.strides)
