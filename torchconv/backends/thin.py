"""Ungrouped convolutions with few input channels, few output channels, or odd numbers of them.

cuDNN pads the few channels to a tensor core's tile for every tap, and mostly multiplies zeros.
These kernels put the taps and the channels together along one side of the product instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchconv import kernels
from torchconv.backends import rules, staging
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Layout, Operand, Problem

NAME = "thin"

# What a pass calls the convolution's input, weight and output.
_PLACES = {
    "forward": ("source", "weight", "result"),
    "grad_input": ("result", "weight", "source"),
    "grad_weight": ("source", "result", "grad"),
}

_NARROW = 96  # channels, up to which a filter may fit in shared memory
_MOST_MEASURED = 32  # channels of a tile. The moments of more would spill from the registers.

Prepare = Callable[..., tuple[Any, ...]]  # gives the arguments that end `staging.plan`'s


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    if problem.geometry.groups > 1:
        raise Refusal("it is for one group")
    rules.require_own_products(problem, policy)
    rules.require_32_bit_indexes(problem)
    sliding = list(_sliding(problem, policy))
    try:
        flattened = list(_flattened(problem, policy))
    except Refusal:
        if not sliding:
            raise
        flattened = []
    yield from sliding
    # Where windows can slide, only the likeliest of the others is worth compiling.
    for rank, candidate in enumerate(flattened):
        yield replace(candidate, effort=Effort.EXHAUSTIVE) if sliding and rank else candidate


def measuring(problem: Problem, policy: Policy) -> Iterator[Candidate]:
    return _sliding(problem, policy, measures=True)


def _sliding(problem: Problem, policy: Policy, measures: bool = False) -> Iterator[Candidate]:
    geometry, mirrored = problem.geometry, problem.direction == "grad_input"
    inputs, outputs = problem.source.shape[1], problem.result.shape[1]
    if problem.direction == "grad_weight" or (mirrored and max(geometry.stride) > 1):
        return
    if geometry.rank == 1 or inputs > _NARROW or outputs < min(inputs, 9):
        return
    # Beyond that, cuDNN's larger tiles are the faster wherever it can load vectors.
    if inputs % 8 == 0 and inputs > 16 and outputs > _NARROW:
        return
    kernels.require(problem.device)
    from torchconv.kernels.thin import slide, tilings
    from torchconv.kernels.thin.layer import Layer

    layouts = policy.layouts(problem)
    given = _inner_problem(problem, policy, layouts[0], wide="result")
    offers: dict[str, tuple[Layout, Problem]] = {"sliding": (layouts[0], given)}
    # Only channels-last loads vectors, which can repay a copy.
    if "nhwc" in layouts and "nhwc" not in given.source.layouts and inputs > 16 and inputs % 2 == 0:
        copy = Operand.packed(given.source.shape, "nhwc", policy.dtype)
        offers["sliding_copy"] = "nhwc", replace(given, source=copy)
    for name, (layout, inner) in offers.items():
        operands = inner.source, inner.weight, inner.result
        layer = Layer.of(inner, *operands, mirrored=mirrored, precision=policy.precision)
        with contextlib.suppress(Refusal):
            tiling = tilings.for_slide(layer)
            if measures and tiling.tile.channels > _MOST_MEASURED:
                continue
            prepare = partial(slide.prepare, layer, inner, tiling, measures)
            build = partial(_build, problem, inner, prepare)
            yield Candidate(f"{NAME}:{name}", layout, Effort.QUICK, build)


def _flattened(problem: Problem, policy: Policy) -> Iterator[Candidate]:
    """The kernels that take each window whole."""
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
    for name, prepare in _routines(inner, places, mirrored, policy.precision).items():
        build = partial(_build, problem, inner, prepare)
        yield Candidate(f"{NAME}:{name}", layout, Effort.QUICK, build)


def _inner_problem(problem: Problem, policy: Policy, layout: Layout, wide: str) -> Problem:
    """Only the wide tensor has to be in `layout`. The kernels take the others in either."""

    def packed(place: str, operand: Operand, dtype: torch.dtype) -> Operand:
        kept = layout if place == wide or not operand.layouts else operand.layouts[0]
        return Operand.packed(operand.shape, kept, dtype)

    def unrounded(operand: Operand) -> torch.dtype:
        return operand.dtype if operand.dtype in kernels.DTYPES else torch.float32

    factors: Any = {
        place: packed(place, getattr(problem, place), policy.dtype)
        for place in _PLACES[problem.direction]
        if place != "result"
    }
    result = packed("result", problem.result, unrounded(problem.result))
    bias, residual = problem.bias, problem.residual
    return replace(
        problem,
        result=result,
        bias=bias and Operand.packed(bias.shape, layout, unrounded(bias)),
        residual=residual and replace(result, dtype=unrounded(residual)),
        **factors,
    )


def _routines(
    problem: Problem, places: tuple[str, ...], mirrored: bool, precision: str
) -> dict[str, Prepare]:
    """`places` says where the thin tensor, the weight and the wide tensor are."""
    from torchconv.kernels.thin import contract, correlate, expand, tilings
    from torchconv.kernels.thin.layer import Layer

    thin, weight, wide = (getattr(problem, place) for place in places)
    layer = Layer.of(problem, thin, weight, wide, mirrored=mirrored, precision=precision)
    if problem.direction == "grad_weight":
        return {
            name: partial(correlate.prepare, layer, problem, tiling, mirrored=mirrored)
            for name, tiling in tilings.for_correlate(layer).items()
        }
    if places[2] == "result":
        return {
            name: partial(expand.prepare, layer, problem, tiling)
            for name, tiling in tilings.for_expand(layer).items()
        }
    return {
        name: partial(contract.prepare, layer, problem, tiling)
        for name, tiling in tilings.for_contract(layer).items()
    }


def _build(problem: Problem, inner: Problem, prepare: Prepare) -> Plan:
    return staging.plan(
        problem, inner, *prepare(), tensor_cores=True, deterministic=True, own_kernels=True
    )
