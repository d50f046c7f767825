"""Bridges the tensors that a caller has and the tensors that a routine wants.

A backend describes the problem it would like to get (`inner_problem`), writes a routine for that,
and `plan` adds what lies between: casts, layout copies and an epilogue that was left out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchconv.backends import transfer
from torchconv.backends.protocol import Plan, Run
from torchconv.problem import Layout, Operand, Problem

# (first, second, bias, residual, result): writes every element of `result`.
Routine = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Tensor], object]
# (result, bias, residual) -> result
Finish = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]


def inner_problem(problem: Problem, layout: Layout, dtype: torch.dtype, fused: bool) -> Problem:
    """`problem` with every tensor packed in `layout` and `dtype`, and its epilogue if `fused`."""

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


def plan(problem: Problem, inner: Problem, routine: Routine, workspace_bytes: int = 0) -> Plan:
    """A plan for `problem` around a routine for `inner` that allocates `workspace_bytes` itself."""
    written = problem.result if inner.result.serves_as(problem.result) else inner.result
    empty, device = written.empty, problem.device

    def run(first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        result = empty(device)
        routine(first, second, bias, residual, result)
        return result

    staged = around(problem, inner, run)
    return Plan(staged.run, workspace_bytes + (staged.workspace_bytes or 0))


def around(problem: Problem, inner: Problem, run: Run) -> Plan:
    """As `plan`, around a function that allocates its result. Counts only its own scratch."""
    pairs = (
        (problem.first, inner.first),
        (problem.second, inner.second),
        (problem.bias, inner.bias),
        (problem.residual, inner.residual),
    )
    steps = [_operand_step(problem.device, have, want) for have, want in pairs]
    finish, finish_bytes = _finish_step(problem, inner)
    if finish is None and all(step is _keep for step, _ in steps):
        return Plan(run, 0)
    (to_first, _), (to_second, _), (to_bias, _), (to_residual, _) = steps

    def staged(
        first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        result = run(to_first(first), to_second(second), to_bias(bias), to_residual(residual))
        return finish(result, bias, residual) if finish else result

    return Plan(staged, finish_bytes + sum(scratch for _, scratch in steps))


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
    if have.serves_as(want):
        return _keep, 0
    copy = transfer.prepare(device, have, want)

    def step(tensor: Tensor) -> Tensor:
        staged = want.empty(device)
        copy(tensor, None, None, staged)
        return staged

    return step, want.nbytes


def _finish_step(problem: Problem, inner: Problem) -> tuple[Finish | None, int]:
    """Applies what `inner` left out of the epilogue, in the pass that delivers the result."""
    keeps_bias, keeps_residual = inner.bias is None, inner.residual is None
    epilogue = transfer.Epilogue(
        problem.bias if keeps_bias else None,
        problem.residual if keeps_residual else None,
        problem.activation if inner.activation != problem.activation else None,
    )
    in_place = inner.result.serves_as(problem.result)
    if in_place and not any(epilogue):
        return None, 0
    deliver = transfer.prepare(problem.device, inner.result, problem.result, epilogue)

    def finish(computed: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        result = computed if in_place else problem.result.empty(problem.device)
        deliver(
            computed, bias if keeps_bias else None, residual if keeps_residual else None, result
        )
        return result

    return finish, 0 if in_place else inner.result.nbytes
