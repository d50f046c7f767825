"""Ungrouped convolutions with few input channels or few output channels.

cuDNN pads the few channels to a tensor core's tile for every tap, and mostly multiplies zeros.
These kernels put the taps and the channels together along one side of the product instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from torchconv import kernels
from torchconv.backends import rules, staging
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Layout, Operand, Problem

NAME = "thin"

# Where the input, the weight and the output are among a pass's first, second and result.
_PLACES = {"forward": (0, 1, 2), "grad_input": (2, 1, 0), "grad_weight": (1, 2, 0)}

Prepare = Callable[[], tuple[staging.Routine, int]]


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    if problem.geometry.groups > 1:
        raise Refusal("it is for one group")
    rules.require_arithmetic(problem, policy, tensor_cores=True)
    rules.require_32_bit_indexes(problem)
    found: list[Candidate] = []
    refusals = []
    for offer in (_sliding, _flattened):
        try:
            found += offer(problem, policy)
        except Refusal as refusal:
            refusals.append(refusal)
    if not found:
        raise refusals[-1]
    yield from found


def _sliding(problem: Problem, policy: Policy) -> Iterator[Candidate]:
    geometry, mirrored = problem.geometry, problem.direction == "grad_input"
    inputs, outputs = problem.first.shape[1], problem.result.shape[1]
    if problem.direction == "grad_weight" or (mirrored and max(geometry.stride) > 1):
        return
    if geometry.rank == 1 or inputs > 96 or outputs < min(inputs, 9):
        return
    kernels.require(problem.device)
    from torchconv.kernels.thin import slide, tilings
    from torchconv.kernels.thin.layer import Layer

    layout = policy.layouts(problem)[0]
    inner = _inner_problem(problem, policy, layout, wide=2)
    tf32 = policy.precision == "tf32"
    layer = Layer.of(inner, inner.first, inner.second, inner.result, mirrored=mirrored, tf32=tf32)
    for name, tiling in tilings.for_slide(layer).items():
        build = partial(_build, problem, inner, partial(slide.prepare, layer, inner, tiling))
        yield Candidate(f"{NAME}:{name}", layout, Effort.QUICK, build)


def _flattened(problem: Problem, policy: Policy) -> Iterator[Candidate]:
    geometry = problem.geometry
    outputs, inputs = geometry.weight[:2]
    few = 16 if max(inputs, outputs) >= 64 else 8
    if min(inputs, outputs) > few:
        raise Refusal("it is for few inputs or few outputs")
    mirrored = outputs < inputs and max(geometry.stride) == 1
    if inputs > few and not mirrored:
        raise Refusal("it takes a stride only where the inputs are few")
    kernels.require(problem.device)

    # Copying the wide tensor to the other layout would take longer than the convolution.
    layout = policy.layouts(problem)[0]
    places = _PLACES[problem.direction][:: -1 if mirrored else 1]
    inner = _inner_problem(problem, policy, layout, wide=places[2])
    for name, prepare in _routines(inner, places, mirrored, policy.precision == "tf32").items():
        build = partial(_build, problem, inner, prepare)
        yield Candidate(f"{NAME}:{name}", layout, Effort.QUICK, build)


def _inner_problem(problem: Problem, policy: Policy, layout: Layout, wide: int) -> Problem:
    """Only the wide tensor has to be in `layout`. The kernels take the others in either."""

    def packed(place: int, operand: Operand, dtype: torch.dtype) -> Operand:
        kept = layout if place == wide or not operand.layouts else operand.layouts[0]
        return Operand.packed(operand.shape, kept, dtype)

    def unrounded(operand: Operand) -> torch.dtype:
        return operand.dtype if operand.dtype in kernels.DTYPES else torch.float32

    result = packed(2, problem.result, unrounded(problem.result))
    bias, residual = problem.bias, problem.residual
    return replace(
        problem,
        first=packed(0, problem.first, policy.dtype),
        second=packed(1, problem.second, policy.dtype),
        result=result,
        bias=bias and Operand.packed(bias.shape, layout, unrounded(bias)),
        residual=residual and replace(result, dtype=unrounded(residual)),
    )


def _routines(
    problem: Problem, places: tuple[int, ...], mirrored: bool, tf32: bool
) -> dict[str, Prepare]:
    """`places` says where the thin tensor, the weight and the wide tensor are."""
    from torchconv.kernels.thin import contract, correlate, expand, tilings
    from torchconv.kernels.thin.layer import Layer

    thin, weight, wide = ((problem.first, problem.second, problem.result)[at] for at in places)
    layer = Layer.of(problem, thin, weight, wide, mirrored=mirrored, tf32=tf32)
    if problem.direction == "grad_weight":
        return {
            name: partial(correlate.prepare, layer, problem, tiling, thin_first=mirrored)
            for name, tiling in tilings.for_correlate(layer).items()
        }
    if wide is problem.result:
        return {
            name: partial(expand.prepare, layer, problem, tiling)
            for name, tiling in tilings.for_expand(layer).items()
        }
    return {
        name: partial(contract.prepare, layer, problem, tiling)
        for name, tiling in tilings.for_contract(layer).items()
    }


def _build(problem: Problem, inner: Problem, prepare: Prepare) -> Plan:
    return staging.plan(problem, inner, *prepare(), tensor_cores=True, deterministic=True)
