"""Rewrites that only look at the same memory in another shape, in all three directions."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from torchconv.backends import staging
from torchconv.backends.protocol import Plan
from torchconv.backends.rewrite.restatement import Restatement
from torchconv.problem import Direction, Geometry, Layout, Operand, Problem

_VECTOR = 8


def undilated(geometry: Geometry) -> Geometry | None:
    """A channels-last sequence as an image as wide as the dilation, which a filter runs down."""
    if geometry.stride != (1,) or geometry.dilation == (1,) or geometry.weight[1] == 1:
        return None
    (batch, channels, length), (dilation,) = geometry.input, geometry.dilation
    if length % dilation or geometry.padding[0] % dilation:
        return None
    return Geometry(
        (batch, channels, length // dilation, dilation),
        (*geometry.weight, 1),
        (1, 1),
        (geometry.padding[0] // dilation, 0),
        (1, 1),
        geometry.groups,
    )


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
    output = problem.result if problem.direction == "forward" else problem.first
    layouts: list[Layout] = [layout, layout, layout]
    viewed: list[Layout] = ["nhwc", "nhwc", "nhwc"]
    side = 2 if problem.direction == "forward" else 0
    layouts[side] = viewed[side] = (*output.layouts, "nhwc")[0]

    def stated(geometry: Geometry, layouts: list[Layout], fused: bool) -> Problem:
        shapes = zip(geometry.shapes(problem.direction), layouts, strict=True)
        first, second, result = (Operand.packed(*pair, dtype) for pair in shapes)
        kept = problem if fused else problem.without_epilogue()
        return replace(
            kept,
            geometry=geometry,
            first=first,
            second=second,
            result=result,
            bias=kept.bias and Operand.packed(kept.bias.shape, "nhwc", dtype),
            residual=kept.residual and result,
        )

    delivers = stated(problem.geometry, layouts, False).result.serves_as(problem.result)
    fused = delivers and problem.direction == "forward"
    given, inner = stated(problem.geometry, layouts, fused), stated(view, viewed, fused)
    written = problem.result if delivers else given.result

    def wrap(plan: Plan) -> Plan:
        def run(
            first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None
        ) -> Tensor:
            first, second = _view(first, inner.first), _view(second, inner.second)
            residual = None if residual is None else _view(residual, inner.result)
            result = plan.run(first, second, bias, residual)
            return result.as_strided_(written.shape, written.strides)

        return staging.around(problem, given, run)

    return Restatement(inner, wrap, layout)


def _view(tensor: Tensor, operand: Operand) -> Tensor:
    return tensor.as_strided(operand.shape, operand.strides)
