"""Ungrouped convolutions with few input channels or few output channels.

cuDNN pads the few channels to a tensor core's tile for every tap, and mostly multiplies zeros.
These kernels put the taps and the channels along one side of the product instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torchconv import kernels
from torchconv.backends import rules, staging
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Layout, Operand, Problem

if TYPE_CHECKING:
    from torchconv.kernels.thin.layer import Layer

NAME = "thin"

_MOST_CHANNELS = 8
# Where the input, the weight and the output are among a pass's first, second and result.
_ROLES = {"forward": (0, 1, 2), "grad_input": (2, 1, 0), "grad_weight": (1, 2, 0)}


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    geometry = problem.geometry
    outputs, inputs = geometry.weight[:2]
    if geometry.groups > 1 or min(inputs, outputs) > _MOST_CHANNELS:
        raise Refusal(f"it is for one group with at most {_MOST_CHANNELS} inputs or outputs")
    mirrored = outputs < inputs and max(geometry.stride) == 1
    if inputs > _MOST_CHANNELS and not mirrored:
        raise Refusal("it takes a stride only where the inputs are few")
    rules.require_arithmetic(problem, policy, tensor_cores=True)
    rules.require_32_bit_indexes(problem)
    kernels.require(problem.device)
    from torchconv.kernels.thin import contract, correlate, expand, tilings
    from torchconv.kernels.thin.layer import Layer

    # The wide tensor's layout decides, since it has the most bytes.
    layout = policy.layouts(problem)[0]
    inner = _inner_problem(problem, policy, layout, mirrored)
    layer = Layer.of(
        inner, *_by_role(inner, mirrored), mirrored=mirrored, tf32=policy.precision == "tf32"
    )
    kernel: Any
    if problem.direction == "grad_weight":
        kernel, found = correlate, tilings.for_correlate(layer)
    elif (problem.direction == "forward") != mirrored:
        kernel, found = expand, tilings.for_expand(layer)
    else:
        kernel, found = contract, tilings.for_contract(layer)
    for rank, (name, tiling) in enumerate(found.items()):
        build = partial(
            _build, problem, inner, layer, mirrored, partial(kernel.prepare, tiling=tiling)
        )
        yield Candidate(
            f"{NAME}:{name}", layout, Effort.QUICK if rank < 2 else Effort.EXHAUSTIVE, build
        )


def _by_role(problem: Problem, mirrored: bool) -> tuple[Operand, Operand, Operand]:
    """The thin tensor, the weight and the wide tensor."""
    operands = (problem.first, problem.second, problem.result)
    input, weight, output = (operands[index] for index in _ROLES[problem.direction])
    return (output, weight, input) if mirrored else (input, weight, output)


def _inner_problem(problem: Problem, policy: Policy, layout: Layout, mirrored: bool) -> Problem:
    """Only the wide tensor has to be in `layout`. The kernels take the others in either."""
    inner = staging.inner_problem(problem, layout, policy.dtype, fused=True)
    wide = _ROLES[problem.direction][0 if mirrored else 2]

    def packed(index: int, operand: Operand, dtype: Any) -> Operand:
        kept = layout if index == wide or not operand.layouts else operand.layouts[0]
        return Operand.packed(operand.shape, kept, dtype)

    result = packed(2, problem.result, problem.result.dtype)
    return replace(
        inner,
        first=packed(0, problem.first, policy.dtype),
        second=packed(1, problem.second, policy.dtype),
        result=result,
        bias=problem.bias and Operand.packed(problem.bias.shape, layout, problem.bias.dtype),
        residual=problem.residual and replace(result, dtype=problem.residual.dtype),
    )


def _build(problem: Problem, inner: Problem, layer: Layer, mirrored: bool, prepare: Any) -> Plan:
    run, workspace_bytes = prepare(layer, inner)
    routine: staging.Routine = run
    if problem.direction == "grad_weight":

        def routine(grad_output, input, bias, residual, result):
            run(*((grad_output, input) if mirrored else (input, grad_output)), result)

    return staging.plan(problem, inner, routine, workspace_bytes)
