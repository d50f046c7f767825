"""A plan of our kernels as a function of its input's sizes, for a new size in microseconds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torchconv import symbols
from torchconv.backends.protocol import Plan
from torchconv.problem import LAYOUTS, Inputs, Operand, Outputs, Problem, Shape, packed_strides
from torchconv.tuning import predictor


class Sized(NamedTuple):
    plan: Plan
    input: Shape  # the geometry's
    result: Shape
    least_seconds: float


class Formula:
    """For the forward pass of a layer, which may be transposed. Raises TypeError or AttributeError
    if planning does more with sizes or tensors than `symbols` can note."""

    def __init__(self, problem: Problem, build: Callable[[Problem], Plan]) -> None:
        batch, _, *spatial = problem.source.shape
        script = symbols.Script((batch, *spatial))
        with script.listening():
            unknown = resized(problem, input_for(problem, script.sizes))
            if any(size < 1 for size in (*unknown.geometry.input, *unknown.geometry.output)):
                raise TypeError(f"{problem} is empty")
            plan = build(unknown)
            names = [symbols.Name(name) for name in Inputs._fields]
            result = plan.run(unknown.inputs.map(lambda _, name: name, Inputs(*names))).result
            described = [t and (t.shape, t.strides) for t in unknown.inputs]
            shapes = unknown.geometry.input, unknown.result.shape
            facts = described, plan.workspace_bytes, shapes, predictor.work(unknown)
        self._plan = script.finish(names, result, facts)  # type: ignore[arg-type]

    def covers(self, sizes: Sequence[int]) -> bool:
        return self._plan(*sizes) is not None

    def for_inputs(self, inputs: Inputs) -> Sized | None:
        """They have the problem's ranks, dtypes, device and alignment. The rest is checked."""
        batch, _, *spatial = inputs.source.shape
        if (found := self._plan(batch, *spatial)) is None:
            return None
        (described, workspace, (input, result), work), run = found
        if described != tuple([t if t is None else (t.shape, t.stride()) for t in inputs]):
            return None
        plan = Plan(lambda inputs: Outputs(run(*inputs)), workspace, own_kernels=True)
        return Sized(plan, input, result, predictor.seconds_for(*work))


def input_for(problem: Problem, sizes: Sequence[Any]) -> Shape:
    """The geometry's input where the source has this batch and these spatial sizes."""
    (batch, *spatial), geometry = sizes, problem.geometry
    if problem.direction == "grad_input":
        axes = zip(spatial, geometry.stride, geometry.input[2:], geometry.output[2:], strict=True)
        spatial = [size * step + (input - output * step) for size, step, input, output in axes]
    return (batch, geometry.input[1], *spatial)


def resized(problem: Problem, input: Shape) -> Problem:
    geometry = replace(problem.geometry, input=input)
    shapes = geometry.shapes(problem.direction)
    shapes["residual"] = shapes["result"]
    if problem.mean:
        shapes["mean"] = shapes["rstd"] = (input[0], problem.mean.shape[1])
    operands: Any = {
        name: _like(operand, shape)
        for name, shape in shapes.items()
        if (operand := getattr(problem, name)) and shape is not geometry.weight
    }
    return replace(problem, geometry=geometry, **operands)


def _like(operand: Operand, shape: Shape) -> Operand:
    exact = (way for way in LAYOUTS if packed_strides(operand.shape, way) == operand.strides)
    return Operand.packed(shape, next(exact, operand.nearest_layout), operand.dtype)
