"""Lets every backend serve a problem that asks for its result's statistics.

A backend sees the problem without them, and a norm's measuring pass follows each of its plans. It
may also have a function `measuring(problem, policy)`. That yields some of its candidates again,
for plans that have `runs`, and whose `write` leaves partial moments in `Outputs.partials`. Those
are further candidates, whose names end in `WITH_STATISTICS`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchconv import _torch, kernels
from torchconv.backends import rules
from torchconv.backends.memory import chains
from torchconv.backends.protocol import Backend, Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.memory_problem import MemoryInputs, MemoryOutputs, MemoryProblem, Settings
from torchconv.policy import WITH_STATISTICS, Policy
from torchconv.problem import Inputs, Operand, Outputs, Problem

Measure = Callable[[Tensor, Inputs], None]  # from the result, into `mean` and `rstd`


class Measuring:
    def __init__(self, backend: Backend) -> None:
        self.NAME, self._backend = backend.NAME, backend

    def candidates(self, problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
        plain = problem.unmeasured()
        if policy.algorithm:
            policy = replace(policy, algorithm=policy.algorithm.removesuffix(WITH_STATISTICS))
        found = {}
        for candidate in self._backend.candidates(plain, policy, effort):
            found[candidate.name, candidate.layout] = candidate
            yield replace(candidate, build=partial(_with_pass, problem, candidate))
        measuring = getattr(self._backend, "measuring", None)
        # Otherwise a copy delivers the result, and may round it again.
        if measuring and problem.result.layouts == ("nhwc",) and policy.dtype == problem.dtype:
            for fused in measuring(plain, policy):
                if fused.layout == "nhwc" and (like := found.get((fused.name, "nhwc"))):
                    build = partial(_in_epilogue, problem, fused)
                    yield replace(like, name=like.name + WITH_STATISTICS, build=build)


def _norm(problem: Problem) -> MemoryProblem:
    settings = Settings("group_norm", problem.mean.shape[1], True, eps=problem.eps)
    outputs = MemoryOutputs(problem.result, problem.mean, problem.rstd)
    return MemoryProblem("forward", settings, problem.device, MemoryInputs(problem.result), outputs)


def _with_pass(problem: Problem, candidate: Candidate) -> Plan:
    plan, norm = candidate.build(), _norm(problem)
    measure, scratch = _with_kernels(norm) or (partial(_with_pytorch, norm), None)

    def run(inputs: Inputs) -> Outputs:
        outputs = plan.run(inputs)
        measure(outputs.result, inputs)
        return outputs

    def write(inputs: Inputs, outputs: Outputs) -> None:
        plan.write(inputs, outputs)  # type: ignore[misc]
        measure(outputs.result, inputs)

    own, is_ours = plan.workspace_bytes, scratch is not None
    return replace(
        plan,
        run=run,
        write=plan.write and write,
        workspace_bytes=None if own is None else own + (scratch or 0),
        excerpt=None,
        own_kernels=plan.own_kernels and is_ours,
        measures=is_ours,
    )


def _with_kernels(norm: MemoryProblem) -> tuple[Measure, int] | None:
    with contextlib.suppress(Refusal):
        kernels.require(norm.device)
        from torchconv.kernels.norm import forward, tiles

        routine, scratch = forward.measuring(norm, tiles.Walk(norm))

        def measure(result: Tensor, inputs: Inputs) -> None:
            routine(MemoryInputs(result), MemoryOutputs(None, inputs.mean, inputs.rstd))

        return measure, scratch
    return None


def _with_pytorch(norm: MemoryProblem, result: Tensor, inputs: Inputs) -> None:
    with _torch.without_autocast():
        mean, rstd = chains.moments(norm, result, torch.float32)
    inputs.mean.copy_(mean)
    inputs.rstd.copy_(rstd)


def _in_epilogue(problem: Problem, candidate: Candidate) -> Plan:
    from torchconv.kernels.norm import forward

    plan: Any = candidate.build()
    device, (batch, channels, *_) = problem.device, problem.result.shape
    partials = Operand.packed((batch * channels * plan.runs * 4,), "nchw", torch.float32)
    if partials.numel > rules.MOST_ELEMENTS:
        raise Refusal("its indexes have 32 bits")
    combine = forward.combining(_norm(problem), partials, plan.runs, are_many=True)

    def write(inputs: Inputs, outputs: Outputs) -> None:
        outputs = Outputs(outputs.result, partials.empty(device))
        plan.write(inputs, outputs)
        combine(outputs.partials, inputs.mean, inputs.rstd, None, None, None)

    def run(inputs: Inputs) -> Outputs:
        outputs = Outputs(problem.result.empty(device))
        write(inputs, outputs)
        return outputs

    scratch = plan.workspace_bytes + partials.nbytes
    return replace(plan, run=run, write=write, workspace_bytes=scratch, runs=0, measures=True)
