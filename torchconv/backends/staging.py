"""Bridges the tensors that a caller has and the tensors that a routine wants.

A backend describes the problem it would like to get (`inner_problem`), writes a routine for that,
and `plan` adds what lies between: casts, layout copies, padding and an epilogue that was left out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchconv.backends import transfer
from torchconv.backends.protocol import Plan, Run
from torchconv.problem import Geometry, Inputs, Layout, Operand, Outputs, Problem, Routine


def inner_problem(problem: Problem, layout: Layout, dtype: torch.dtype, fused: bool) -> Problem:
    """`problem` with every tensor packed in `layout` and `dtype`, and its epilogue if `fused`.

    A quantized problem is always fused. Its tensors keep their dtypes, but for a float32 bias.
    """
    if problem.quantized:
        return _quantized(problem, problem.geometry, layout)

    inner = problem if fused else problem.without_epilogue()
    operands = [t and Operand.packed(t.shape, layout, dtype) for t in (inner.result, *inner.inputs)]
    fields: Any = (*operands, inner.activation, inner.transposed)
    return Problem(inner.direction, inner.geometry, inner.device, *fields)


def padded(inner: Problem, inputs: int = 1, outputs: int = 1) -> Problem:
    """A quantized, ungrouped inner problem with its channels rounded up to these multiples."""
    geometry = inner.geometry
    k, c = (n + -n % step for n, step in zip(geometry.weight[:2], (outputs, inputs), strict=True))
    if (k, c) == geometry.weight[:2]:
        return inner
    assert inner.quantized and geometry.groups == 1
    batch, _, *size = geometry.input
    wider = replace(geometry, input=(batch, c, *size), weight=(k, c, *geometry.filter))
    tensors = (inner.source, inner.weight, inner.result)
    return _quantized(inner, wider, "nhwc" if all("nhwc" in t.layouts for t in tensors) else "nchw")


def _quantized(problem: Problem, geometry: Geometry, layout: Layout) -> Problem:
    def vector(size: int) -> Operand:
        return Operand((size,), (1,), torch.float32)

    def scale(operand: Operand | None) -> Operand | None:
        return operand and vector(1 if operand.numel == 1 else geometry.weight[0])

    residual = problem.residual
    return replace(
        problem,
        geometry=geometry,
        source=Operand.packed(geometry.input, layout, problem.source.dtype),
        weight=Operand.packed(geometry.weight, layout, problem.weight.dtype),
        result=Operand.packed(geometry.output, layout, problem.result.dtype),
        residual=residual and Operand.packed(geometry.output, layout, residual.dtype),
        bias=problem.bias and vector(geometry.weight[0]),
        scale=scale(problem.scale),
        residual_scale=scale(problem.residual_scale),
        out_scale=scale(problem.out_scale),
    )


def plan(
    problem: Problem,
    inner: Problem,
    routine: Routine,
    workspace_bytes: int = 0,
    runs: int = 0,
    *,
    tensor_cores: bool | None = None,
    deterministic: bool | None = None,
    own_kernels: bool = False,
) -> Plan:
    """A plan for `problem` around a routine for `inner` that allocates `workspace_bytes` itself."""
    stages = _Stages(problem, inner)
    in_place = stages.in_place
    empty, device = (problem.result if in_place else inner.result).empty, problem.device

    def run(inputs: Inputs) -> Outputs:
        outputs = Outputs(empty(device))
        routine(inputs, outputs)
        return outputs

    def write(inputs: Inputs, outputs: Outputs) -> None:
        computed = outputs if in_place else Outputs(empty(device))
        routine(stages.staged(inputs), computed)
        if stages.deliver:
            stages.deliver(inputs, computed, outputs)

    scratch = workspace_bytes + stages.scratch_bytes
    return Plan(
        stages.around(run),
        scratch,
        write,
        tensor_cores=tensor_cores,
        deterministic=deterministic,
        own_kernels=own_kernels,
        runs=runs,
    )


def around(problem: Problem, inner: Problem, run: Run) -> Plan:
    """As `plan`, around a function that allocates its result. Counts only its own scratch."""
    stages = _Stages(problem, inner)
    return Plan(stages.around(run), stages.scratch_bytes)


class _Stages:
    """A step for each input that needs one, and the pass that delivers the result, if any."""

    def __init__(self, problem: Problem, inner: Problem) -> None:
        self.deliver = _delivery(problem, inner)
        self._problem, self.in_place = problem, _serves(inner.result, problem.result)
        self.scratch_bytes = 0 if self.in_place else inner.result.nbytes
        self._steps: list[tuple[int, Callable[[Tensor], Tensor | None]]] = []
        for place, (have, want) in enumerate(zip(problem.inputs, inner.inputs, strict=True)):
            if have is want or not have:
                continue
            if not want:
                self._steps.append((place, lambda _: None))
            elif not _serves(have, want):
                self._steps.append((place, copying(problem.device, have, want)))
                self.scratch_bytes += want.nbytes

    def staged(self, inputs: Inputs) -> Inputs:
        tensors = [*inputs]
        for place, step in self._steps:
            tensors[place] = step(tensors[place])
        return Inputs._make(tensors)

    def around(self, run: Run) -> Run:
        deliver, in_place, stage = self.deliver, self.in_place, self.staged
        if deliver is None and not self._steps:
            return run
        empty, device = self._problem.result.empty, self._problem.device

        def staged(inputs: Inputs) -> Outputs:
            computed = run(stage(inputs))
            if deliver is None:
                return computed
            outputs = computed if in_place else Outputs(empty(device))
            deliver(inputs, computed, outputs)
            return outputs

        return staged


def _serves(have: Operand, want: Operand) -> bool:
    return have.shape == want.shape and have.serves_as(want)


def copying(device: torch.device, have: Operand, want: Operand) -> Callable[[Tensor], Tensor]:
    copy, any_rank = transfer.prepare(device, have, want), have.shape == (1,)

    def step(tensor: Tensor) -> Tensor:
        staged = want.empty(device)
        copy(tensor.view(1) if any_rank else tensor, None, None, staged)
        return staged

    return step


def _delivery(
    problem: Problem, inner: Problem
) -> Callable[[Inputs, Outputs, Outputs], None] | None:
    """Applies what `inner` left out of the epilogue, in the pass that delivers the result."""
    keeps_bias = problem.bias is not None and inner.bias is None
    keeps_residual = inner.residual is None
    epilogue = transfer.Epilogue(
        problem.bias if keeps_bias else None,
        problem.residual if keeps_residual else None,
        problem.activation if inner.activation != problem.activation else None,
    )
    if _serves(inner.result, problem.result) and not any(epilogue):
        return None
    deliver = transfer.prepare(problem.device, inner.result, problem.result, epilogue)
    return lambda inputs, computed, outputs: deliver(
        computed.result,
        inputs.bias if keeps_bias else None,
        inputs.residual if keeps_residual else None,
        outputs.result,
    )
