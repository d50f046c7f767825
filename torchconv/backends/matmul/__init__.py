"""Convolutions that are one matrix product: output = patches @ weight.T, and its two gradients.

The patches are the input itself under a 1x1 filter or one as large as the input. Otherwise a pass
gathers them first, which pays where they don't overlap, or are small beside the weight.

`matmul:flat` is one product for the whole batch, with a channels-last output. `matmul:batched` is
one for each sample, with a channels-first output. A suffix, as in `matmul:flat_2`, takes a later
one of cuBLAS's suggestions.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from torchconv import kernels
from torchconv.backends import rules, staging
from torchconv.backends.matmul import patches, product
from torchconv.backends.matmul.product import Matrix, Product
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.policy import Policy, default_accumulate
from torchconv.problem import (
    ALIGNMENT,
    Activation,
    Geometry,
    Inputs,
    Layout,
    Operand,
    Outputs,
    Problem,
    Routine,
)

NAME = "matmul"

_SUGGESTIONS = 6
_CUBLAS_WORKSPACE = 32 << 20  # what NVIDIA recommends for Hopper
_LARGEST_BATCH = 65535


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    _check(problem, policy)
    geometry, layouts = problem.geometry, policy.layouts(problem)
    for layout in layouts:
        # A channels-first 1x1 is batched or nothing, so its flat form is the other layout's.
        likely = layout == layouts[0] or (layout == "nhwc" and _is_pointwise(geometry))
        for form in _forms(geometry, layout):
            batched = form == "batched"
            worthwhile = likely and (not batched or _suits_batches(problem))
            for rank in range(_SUGGESTIONS if problem.on_gpu and worthwhile else 1):
                yield Candidate(
                    f"{NAME}:{form}_{rank + 1}" if rank else f"{NAME}:{form}",
                    layout,
                    Effort.QUICK if worthwhile else Effort.EXHAUSTIVE,
                    partial(_build, problem, policy, layout, batched, rank),
                )


def _check(problem: Problem, policy: Policy) -> None:
    geometry = problem.geometry
    if geometry.groups > 1:
        raise Refusal("it takes no groups")
    rows, window = patches.shape(geometry)
    if patches.overlap(geometry):
        if problem.direction == "grad_input":
            raise Refusal("the filter's positions overlap")
        if rows * window > 2 * math.prod(geometry.weight):
            raise Refusal("the filter's positions overlap, and a copy of them would be large")
    if not (problem.on_gpu or problem.device.type == "cpu"):
        raise Refusal("it needs an NVIDIA GPU or a CPU")
    if not {problem.dtype, policy.dtype} <= {*kernels.DTYPES, torch.float64}:
        raise Refusal(f"it has no form for {problem.dtype}")
    if policy.accumulate != default_accumulate(policy.precision):
        raise Refusal(f"it accumulates in {default_accumulate(policy.precision)}")
    if policy.tensor_cores and policy.precision == "float32":
        raise Refusal("tensor cores cannot multiply in full float32")
    if policy.tensor_cores is False and policy.precision == "tf32":
        raise Refusal("TF32 exists only on tensor cores")
    rules.require_32_bit_indexes(problem)
    if _gathers(geometry) and max(rows, geometry.weight[0]) * (window + ALIGNMENT) >= 2**31 - 2**27:
        raise Refusal("its indexes have 32 bits")


def _is_pointwise(geometry: Geometry) -> bool:
    return {*geometry.filter, *geometry.stride} == {1} and not any(geometry.padding)


def _is_one_patch(geometry: Geometry) -> bool:
    return geometry.filter == geometry.input[2:] and not any(geometry.padding)


def _gathers(geometry: Geometry) -> bool:
    return not (_is_pointwise(geometry) or _is_one_patch(geometry))


def _suits_batches(problem: Problem) -> bool:
    """cuBLAS's fast kernels need aligned rows, and gathered patches make partial sums large."""
    aligned = math.prod(problem.geometry.output[2:]) * problem.dtype.itemsize % ALIGNMENT == 0
    summed = problem.direction == "grad_weight" and not _is_pointwise(problem.geometry)
    return (aligned or not problem.on_gpu) and not summed


def _forms(geometry: Geometry, layout: Layout) -> list[str]:
    if layout == "nhwc" or math.prod(geometry.output[2:]) == 1:
        return ["flat"]
    batched = ["batched"] if geometry.input[0] <= _LARGEST_BATCH else []
    return batched if _is_pointwise(geometry) else [*batched, "flat"]


def _build(problem: Problem, policy: Policy, layout: Layout, batched: bool, rank: int) -> Plan:
    geometry, direction = problem.geometry, problem.direction
    gathers = _gathers(geometry)
    # Each sample gives its own weight gradient, and these are summed.
    sums = batched and direction == "grad_weight" and geometry.input[0] > 1
    inner = _inner_problem(problem, policy, layout, batched, sums)
    rows, window = patches.shape(geometry)
    pitch = patches.pitch(problem.device, geometry, inner.dtype) if gathers else window
    gathered = Operand.packed((rows, pitch), "nchw", inner.dtype)
    weight = inner.result if direction == "grad_weight" else inner.weight
    padded = Operand.packed((geometry.weight[0], pitch), "nchw", weight.dtype)
    partials = Operand.packed((geometry.input[0], padded.numel), "nchw", weight.dtype)
    scratch = gathers * gathered.nbytes + sums * partials.nbytes + (pitch > window) * padded.nbytes

    matrices = _product(problem, batched, gathers, pitch)
    if problem.on_gpu:
        spare = _CUBLAS_WORKSPACE
        if policy.workspace_limit is not None:
            staged = staging.plan(problem, inner, print, scratch).workspace_bytes or 0
            spare = int(min(spare, max(policy.workspace_limit - staged, 0)))
        routine, workspace_bytes, cores = product.with_cublas(matrices, inner, policy, rank, spare)
    else:
        routine, workspace_bytes, cores = product.with_torch(matrices), 0, False
    if sums:
        routine = _summing(routine, partials, problem.device)
    if gathers:
        routine = _gathering(routine, gathered, problem, layout)
    if pitch > window:
        routine = _padding(routine, padded, problem, layout)
    scratch += workspace_bytes
    return staging.plan(problem, inner, routine, scratch, tensor_cores=cores, deterministic=True)


def _inner_problem(
    problem: Problem, policy: Policy, layout: Layout, batched: bool, sums: bool
) -> Problem:
    wide = torch.promote_types(policy.dtype, torch.float32)
    dtype = policy.dtype if problem.on_gpu else wide
    inner = staging.inner_problem(problem, layout, dtype, fused=False)
    output = Operand.packed(problem.geometry.output, "nchw" if batched else "nhwc", dtype)
    if problem.direction == "forward":
        inner = replace(inner, result=output)
    elif problem.direction == "grad_input":
        inner = replace(inner, source=output)
    else:
        inner = replace(inner, grad=output)
    if sums:
        inner = replace(inner, result=replace(inner.result, dtype=wide))

    # cuBLAS adds a bias only along rows of channels. A pass that follows it does so for free.
    rows_of_channels = not batched and (
        problem.direction == "forward" or _is_pointwise(problem.geometry)
    )
    delivers = inner.result.serves_as(problem.result)
    if not (problem.on_gpu and rows_of_channels and delivers) or dtype == torch.float64:
        return inner
    return replace(
        inner,
        bias=problem.bias and Operand.packed(problem.bias.shape, layout, dtype),
        residual=problem.residual and inner.result,
        activation=problem.activation if problem.activation.name == "relu" else Activation(),
    )


def _product(problem: Problem, batched: bool, gathers: bool, window: int) -> Product:
    geometry = problem.geometry
    batch = geometry.input[0] if batched else 1
    rows, _ = patches.shape(geometry)
    input = Matrix(rows // batch, window, row_major=gathers or not batched)
    weight = Matrix(geometry.weight[0], window, shared=problem.direction != "grad_weight")
    output = Matrix(rows // batch, geometry.weight[0], row_major=not batched)
    if problem.direction == "forward":
        return Product(batch, input, weight.transposed, output)
    if problem.direction == "grad_input":
        return Product(batch, output, weight, input)
    return Product(batch, output.transposed, input, weight)


def _summing(multiply: Routine, partials: Operand, device: torch.device) -> Routine:
    def routine(inputs: Inputs, outputs: Outputs) -> None:
        each = partials.empty(device)
        multiply(inputs, Outputs(each))
        torch.sum(each, 0, out=outputs.result.as_strided(partials.shape[1:], (1,)))

    return routine


def _padding(multiply: Routine, padded: Operand, problem: Problem, layout: Layout) -> Routine:
    """Gives the weight's rows the length of the gathered ones."""
    device, writes = problem.device, problem.direction == "grad_weight"
    copy = patches.prepare(device, patches.of_weight(problem.geometry), layout, padded, writes)

    def routine(inputs: Inputs, outputs: Outputs) -> None:
        weight = padded.empty(device)
        if writes:
            multiply(inputs, Outputs(weight))
            copy(outputs.result, weight)
        else:
            copy(inputs.weight, weight)
            multiply(inputs._replace(weight=weight), outputs)

    return routine


def _gathering(multiply: Routine, gathered: Operand, problem: Problem, layout: Layout) -> Routine:
    device, scatters = problem.device, problem.direction == "grad_input"
    copy = patches.prepare(device, problem.geometry, layout, gathered, scatters)

    def routine(inputs: Inputs, outputs: Outputs) -> None:
        matrix = gathered.empty(device)
        if scatters:
            multiply(inputs, Outputs(matrix))
            copy(outputs.result, matrix)
        else:
            copy(inputs.source, matrix)
            multiply(inputs._replace(source=matrix), outputs)

    return routine
