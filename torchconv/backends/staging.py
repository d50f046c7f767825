"""Bridges the tensors that a caller has and the tensors that a routine wants.

A backend describes the problem it would like to get (`inner_problem`), writes a routine for that,
and `plan` adds what lies between: casts, layout copies, padding and an epilogue that was left out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchconv.backends import transfer
from torchconv.backends.protocol import Coefficients, Plan, Routine, Run
from torchconv.problem import Geometry, Layout, Operand, Problem


def inner_problem(problem: Problem, layout: Layout, dtype: torch.dtype, fused: bool) -> Problem:
    """`problem` with every tensor packed in `layout` and `dtype`, and its epilogue if `fused`.

    A quantized problem is always fused. Its tensors keep their dtypes, but for a float32 bias.
    """
    if problem.quantized:
        return _quantized(problem, problem.geometry, layout)

    def packed(operand: Operand) -> Operand:
        return Operand.packed(operand.shape, layout, dtype)

    inner = problem if fused else problem.without_epilogue()
    return replace(
        inner,
        first=packed(inner.first),
        second=packed(inner.second),
        result=packed(inner.result),
        bias=inner.bias and packed(inner.bias),
        residual=inner.residual and packed(inner.residual),
    )


def padded(inner: Problem, inputs: int = 1, outputs: int = 1) -> Problem:
    """A quantized, ungrouped inner problem with its channels rounded up to these multiples."""
    geometry = inner.geometry
    k, c = (n + -n % step for n, step in zip(geometry.weight[:2], (outputs, inputs), strict=True))
    if (k, c) == geometry.weight[:2]:
        return inner
    assert inner.quantized and geometry.groups == 1
    batch, _, *size = geometry.input
    wider = replace(geometry, input=(batch, c, *size), weight=(k, c, *geometry.filter))
    tensors = (inner.first, inner.second, inner.result)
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
        first=Operand.packed(geometry.input, layout, problem.first.dtype),
        second=Operand.packed(geometry.weight, layout, problem.second.dtype),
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
    *,
    tensor_cores: bool | None = None,
    deterministic: bool | None = None,
    own_kernels: bool = False,
) -> Plan:
    """A plan for `problem` around a routine for `inner` that allocates `workspace_bytes` itself."""
    in_place = _serves(inner.result, problem.result)
    empty, device = (problem.result if in_place else inner.result).empty, problem.device
    stages = _Stages(problem, inner)

    def run(first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        result = empty(device)
        routine(first, second, bias, residual, result)
        return result

    def write(
        first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None, result: Tensor
    ) -> None:
        computed = result if in_place else empty(device)
        operands = zip(stages.steps, (first, second, bias, residual), strict=True)
        first, second, fused_bias, fused_residual = (step(tensor) for step, tensor in operands)
        routine(first, second, fused_bias, fused_residual, computed)
        if stages.deliver:
            stages.deliver(computed, bias, residual, result)

    scratch = workspace_bytes + stages.scratch_bytes
    return Plan(
        stages.around(run),
        scratch,
        write,
        tensor_cores=tensor_cores,
        deterministic=deterministic,
        own_kernels=own_kernels,
    )


def around(problem: Problem, inner: Problem, run: Run) -> Plan:
    """As `plan`, around a function that allocates its result. Counts only its own scratch."""
    stages = _Stages(problem, inner)
    return Plan(stages.around(run), stages.scratch_bytes)


class _Stages:
    """A step for each operand, and the pass that delivers the result, if one is needed."""

    def __init__(self, problem: Problem, inner: Problem) -> None:
        def step(name: str) -> tuple[Callable, int]:
            return _operand_step(problem.device, getattr(problem, name), getattr(inner, name))

        bias = _together(*map(step, Coefficients._fields)) if problem.quantized else step("bias")
        steps = [step("first"), step("second"), bias, step("residual")]
        self.steps = [step for step, _ in steps]
        self.deliver = _delivery(problem, inner)
        self._problem, self._in_place = problem, _serves(inner.result, problem.result)
        self.scratch_bytes = sum(scratch for _, scratch in steps)
        self.scratch_bytes += 0 if self._in_place else inner.result.nbytes

    def around(self, run: Run) -> Run:
        deliver, in_place = self.deliver, self._in_place
        if deliver is None and all(step is _keep for step in self.steps):
            return run
        to_first, to_second, to_bias, to_residual = self.steps
        empty, device = self._problem.result.empty, self._problem.device

        def staged(
            first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None
        ) -> Tensor:
            computed = run(to_first(first), to_second(second), to_bias(bias), to_residual(residual))
            if deliver is None:
                return computed
            result = computed if in_place else empty(device)
            deliver(computed, bias, residual, result)
            return result

        return staged


def _serves(have: Operand, want: Operand) -> bool:
    return have.shape == want.shape and have.serves_as(want)


def _keep(tensor: Tensor | None) -> Tensor | None:
    return tensor


def _drop(tensor: Tensor | None) -> None:
    return None


def _operand_step(
    device: torch.device, have: Operand | None, want: Operand | None
) -> tuple[Callable, int]:
    if have is None:
        return _keep, 0
    if want is None:
        return _drop, 0
    if _serves(have, want):
        return _keep, 0
    copy = transfer.prepare(device, have, want)

    def step(tensor: Tensor) -> Tensor:
        staged = want.empty(device)
        copy(tensor, None, None, staged)
        return staged

    return step, want.nbytes


def _together(*steps: tuple[Callable, int]) -> tuple[Callable, int]:
    """One step for `Coefficients`, from a step for each of them."""
    if all(step is _keep for step, _ in steps):
        return _keep, 0

    def joint(coefficients: Coefficients) -> Coefficients:
        pairs = zip(steps, coefficients, strict=True)
        return Coefficients._make(t if t is None else step(t.view(-1)) for (step, _), t in pairs)

    return joint, sum(scratch for _, scratch in steps)


def _delivery(problem: Problem, inner: Problem) -> transfer.Transfer | None:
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
    return lambda computed, bias, residual, result: deliver(
        computed, bias if keeps_bias else None, residual if keeps_residual else None, result
    )
