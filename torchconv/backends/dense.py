"""Large dense layers with fewer or cheaper products than a library takes.

half        TF32's precision at float16's speed
split       float32's precision from three float16 products
winogradN   Winograd's F(N, 3) along the height, which in a video is not its time
winograd4x4 F(4, 3) along both the height and the width
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torchconv import kernels
from torchconv.backends import rules, staging
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.jit import target
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.dense import tilings, winograd
from torchconv.kernels.dense.tilings import Tiling
from torchconv.kernels.dense.winograd import DIRECT, Steps
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.policy import Policy
from torchconv.problem import Geometry, Layout, Operand, Problem, user_direction

NAME = "dense"

_WINOGRADS = {(4, 4): "winograd4x4", (6, 1): "winograd6", (4, 1): "winograd4"}
_LEAST_LOSSY = (4, 1)
_STEPS = {
    "bfloat16": (*_WINOGRADS,),
    "float16": (_LEAST_LOSSY,),
    "tf32": (DIRECT, _LEAST_LOSSY),
    "float32": (DIRECT,),
}
# An H100's, for guessing what is worth compiling. Only their ratios matter.
_FLOPS, _BYTES_PER_SECOND, _SMALL_LAUNCHES_SECONDS = 7e14, 3.8e12, 12e-6
_LIBRARY_FLOPS = {"bfloat16": 7.5e14, "float16": 7.5e14, "tf32": 3.5e14, "float32": 1e14}
_STORE_TERMS = 320  # Storing a sum takes as long as adding so many.
_MOST_TIMED, _REACH = 2, 1.1  # of the likeliest one's time


def takes_uneven(geometry: Geometry) -> bool:
    return True


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    _check(problem, policy)
    sweep, gpu = Sweep.of(problem.geometry, problem.direction, 1), target.of(problem.device)
    split, summed = policy.precision == "float32", problem.direction == "grad_weight"
    # Only bfloat16's own rounding hides a transform's. In a weight gradient an outlier's shows.
    lossy = () if policy.precision == "bfloat16" and not summed else _WINOGRADS
    tiles = (tilings.of_weight_gradients if summed else tilings.of_sweeps)(gpu, sweep.inputs, split)
    ways = itertools.product(_steps(problem, policy, sweep), tiles)
    seconds = {way: _seconds(problem, policy, sweep, *way) for way in ways}
    ranked = sorted(seconds, key=seconds.__getitem__)
    admitted = [way for way in ranked if policy.transforms or way[0] not in lossy]
    to_beat = min(_library_seconds(problem, policy), _REACH * seconds[(admitted or ranked)[0]])
    likely = [way for way in admitted[:_MOST_TIMED] if seconds[way] < to_beat]
    layout = policy.layouts(problem)[0]
    for steps, tiling in ranked:
        method = _WINOGRADS.get(steps, "split" if split else "half")
        needed = Effort.QUICK if (steps, tiling) in likely else Effort.EXHAUSTIVE
        build = partial(_build, problem, policy, layout, steps, tiling)
        yield Candidate(f"{NAME}:{method}_{tiling}", layout, needed, build, steps in lossy)


def _check(problem: Problem, policy: Policy) -> None:
    geometry = problem.geometry
    if geometry.groups > 1 or max(geometry.stride) > 1:
        raise Refusal("it takes neither groups nor a stride")
    if any(channels % 8 or channels < 32 for channels in geometry.weight[:2]):
        raise Refusal("it needs 32 channels or more on each side, in multiples of 8")
    axes = geometry.input[2:], geometry.output[2:], geometry.filter, geometry.dilation
    for size, output, taps, dilation, before in zip(*axes, geometry.padding, strict=True):
        meets = before < output and (taps - 1) * dilation - before < size
        if problem.direction == "grad_weight" and not meets:
            raise Refusal(
                "a tap meets nothing but padding, and its zeros would look like underflow"
            )
    rules.require_own_products(problem, policy)
    rules.require_32_bit_indexes(problem)
    kernels.require(problem.device)


def _steps(problem: Problem, policy: Policy, sweep: Sweep) -> list[Steps]:
    found = [*_STEPS[policy.precision]]
    if user_direction(problem.direction, problem.transposed) == "grad_input":
        # A real gradient is so uneven that much of it would need a repair, which timing won't show.
        found = [steps for steps in found if steps in (DIRECT, _LEAST_LOSSY)]
    # In a planar image, a window's lines are too short to be read or written on their own.
    lies = (policy.layout or tensor.nearest_layout for tensor in (problem.source, problem.result))
    has_windows = (sweep.filter[2], sweep.dilation[2]) == (3, 1) and {*lies} == {"nhwc"}
    if problem.direction == "grad_weight" or not has_windows:
        found = [steps for steps in found if steps[1] == 1]
    if DIRECT not in found:
        rules.require_transforms(policy)
    if policy.transforms is False or (sweep.filter[1], sweep.dilation[1]) != (3, 1):
        found = [steps for steps in found if steps == DIRECT]
    if not found:
        raise Refusal("in 16 bits it needs 3 taps along the height, without dilation")
    return found


def _seconds(problem: Problem, policy: Policy, sweep: Sweep, steps: Steps, tiling: Tiling) -> float:
    transform, (depth, height, width) = winograd.transform(steps), sweep.target
    products, taps = transform.products, sweep.taps // math.prod(transform.filter.window)
    line = cdiv(width, steps[1]) + (sweep.filter[2] // 2 if steps[1] == 1 else 0)
    rows = products * sweep.batch * depth * cdiv(height, steps[0]) * line
    # A factor is read, and its copy written.
    second = steps if problem.direction == "grad_weight" else transform.filter.window
    moved = sum(
        factor.numel * (policy.dtype.itemsize + 2 * (1 + tiling.split) * products / math.prod(own))
        for factor, own in zip(problem.factors, (steps, second), strict=True)
    )
    terms: float
    if problem.direction == "grad_weight":
        area = _padded(sweep.outputs, tiling.rows) * _padded(sweep.inputs, tiling.columns)
        terms, moved = rows * taps * area, 1.7 * moved
    else:
        blocks = tiling.resident * target.of(problem.device).multiprocessors
        tiles = cdiv(rows, tiling.rows) * cdiv(sweep.outputs, tiling.width)
        tiles = tiles + blocks // 8 if tiling.specialised else _padded(tiles, blocks)
        met = min(sweep.source[0] / depth, 1) if sweep.filter[0] > 1 else 1  # The rest is padding.
        # Of two blocks on a multiprocessor, one multiplies while the other stores.
        length = met * taps * _padded(sweep.inputs, tiling.depth) + _STORE_TERMS / tiling.resident
        terms = tiles * tiling.rows * tiling.width * length
        stored = rows * sweep.outputs + problem.result.numel
        moved += (products > 1) * stored * policy.dtype.itemsize
        moved *= 1.2 if steps[1] > 1 else 1  # A whole window leaves registers for few threads.
    flops = 2 * terms * (3 if tiling.split else 1) * (0.83 if tiling.specialised else 1)
    return flops / _FLOPS + moved / _BYTES_PER_SECOND + _SMALL_LAUNCHES_SECONDS


def _library_seconds(problem: Problem, policy: Policy) -> float:
    """Its kernels need channels-last tensors, and ours change the layout for nothing."""
    tensors = (*problem.factors, problem.result)
    copied = sum(2 * tensor.nbytes for tensor in tensors if "nhwc" not in tensor.layouts)
    slower = problem.direction == "grad_weight" or any(n % 64 for n in problem.geometry.weight[:2])
    flops = problem.flops * (1.5 if slower else 1)
    return flops / _LIBRARY_FLOPS[policy.precision] + copied / _BYTES_PER_SECOND


def _padded(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def _build(problem: Problem, policy: Policy, layout: Layout, steps: Steps, tiling: Tiling) -> Plan:
    from torchconv.kernels.common.products import Form
    from torchconv.kernels.dense import grad_weight, multiply, sweeping

    def packed(operand: Operand | None, wanted: Layout | None = policy.layout) -> Any:
        return operand and Operand.packed(operand.shape, wanted or operand.nearest_layout, dtype)

    dtype, summed = policy.dtype, problem.direction == "grad_weight"
    result = packed(problem.result, "nhwc" if summed else None)
    inner = staging.inner_problem(problem, "nhwc", dtype, fused=not summed)
    inner = replace(inner, source=packed(problem.source), grad=packed(problem.grad), result=result)
    inner = replace(inner, residual=inner.residual and result)
    form = Form.of(problem, policy.precision)
    routine, scratch = (grad_weight if summed else sweeping).prepare(inner, steps, tiling, form)
    if any(operand.numel > rules.MOST_ELEMENTS for operand in scratch):
        raise Refusal("its indexes have 32 bits")
    needed = sum(
        operand.nbytes for operand in (*scratch, *multiply.scratch(problem.device, tiling))
    )
    traits = {"tensor_cores": True, "deterministic": True, "own_kernels": True}
    return staging.plan(problem, inner, routine, needed, **traits)
