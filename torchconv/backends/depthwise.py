"""Convolutions in which every channel has one filter of its own.

`direct` kernels hold the filter in registers and serve both layouts. `banded` kernels turn each of
the filter's rows into a banded matrix for the tensor cores, which pays for large filters in NCHW.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from torchconv import kernels
from torchconv.backends import rules, staging
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Layout, Problem

if TYPE_CHECKING:
    from torchconv.kernels.depthwise.bands import Tile
    from torchconv.kernels.depthwise.strips import Shape

NAME = "depthwise"


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    geometry = problem.geometry
    if not geometry.input[1] == geometry.weight[0] == geometry.groups:
        raise Refusal("it needs one input channel and one output channel in each group")
    kernels.require(problem.device)
    rules.require_32_bit_indexes(problem)

    layouts = policy.layouts(problem)
    if "nchw" in layouts and _has_bands(problem):
        for rank, tile in enumerate(_tiles(problem)):
            yield Candidate(
                f"{NAME}:banded_{tile}",
                "nchw",
                Effort.QUICK if rank < 1 else Effort.EXHAUSTIVE,
                partial(_build_banded, problem, policy, tile),
            )
    for layout in layouts:
        for rank, shape in enumerate(_shapes(problem, layout)):
            quick = layout == layouts[0] and rank < 2
            yield Candidate(
                f"{NAME}:direct_{shape}",
                layout,
                Effort.QUICK if quick else Effort.EXHAUSTIVE,
                partial(_build_direct, problem, policy, layout, shape),
            )


def _shapes(problem: Problem, layout: Layout) -> list[Shape]:
    from torchconv.kernels.depthwise.strips import Shape
    from torchconv.kernels.launch import divisor

    geometry = problem.geometry
    taps = math.prod(geometry.filter)
    weight = problem.direction == "grad_weight"
    if layout == "nchw":
        if geometry.rank == 1 and taps <= 9:
            found = [
                (1, 8, 2, 1024),
                (1, 8, 2, 4096),
                (1, 8, 2, 2048, 2, True),
                (1, 8, 4, 1024, 1, True),
                (1, 2, 4, 2048),
                (1, 4, 4, 2048, 4),
            ]
        elif geometry.rank == 1:
            found = [
                (1, 8, 1, 512),
                (1, 8, 1, 1024),
                (1, 8, 2, 512),
                (1, 16, 1, 384),
                (1, 16, 1, 256),
                (1, 4, 2, 512),
                (1, 8, 1, 512, 2, True),
            ]
        elif taps <= 9:
            found = [
                (1, 8, 3, 4096),
                (1, 8, 3, 512),
                (1, 8, 3, 2048),
                (1, 8, 6, 8192),
                (1, 8, 2, 1024),
                (1, 4, 3, 1024),
                (1, 4, 4, 4096),
            ]
        else:
            found = [
                (1, 8, 1, 384),
                (1, 8, 1, 768),
                (1, 8, 1, 1536),
                (1, 8, 2, 384),
                (1, 4, 1, 512),
                (1, 4, 2, 512),
                (1, 4, 2, 1536),
            ]
    elif geometry.rank == 1 and taps <= 9:
        found = [
            (4, 1, 8, 1024),
            (4, 1, 8, 512),
            (8, 1, 4, 512),
            (8, 1, 4, 2048),
            (4, 1, 4, 2048),
            (2, 1, 8, 1024),
        ]
    elif geometry.rank == 1:
        found = [
            (2, 1, 4, 384),
            (2, 1, 4, 256),
            (1, 1, 8, 512),
            (1, 1, 8, 256),
            (2, 1, 8, 256),
            (1, 1, 16, 512),
            (2, 1, 4, 384, 2, not weight),
        ]
    elif taps <= 9:
        found = [
            (4, 2, 2, 512 if weight else 2048),
            (4, 2, 2, 1024),
            (4, 4, 2, 512),
            (4, 2, 3, 512),
            (8, 2, 1, 512),
            (4, 4, 1, 1024),
            (2, 4, 3, 1024),
            (4, 1, 3, 4096),
            (4, 2, 2, 1024, 2, not weight),
        ]
    else:
        found = [
            (2, 4, 1, 384),
            (2, 4, 1, 1024),
            (1, 8, 1, 384),
            (1, 4, 1, 512),
            (1, 8, 1, 384, 2, not weight),
            (2, 2, 1, 512),
            (2, 2, 2, 512),
            (2, 4, 2, 384),
            (2, 4, 1, 384, 2, not weight),
        ]
    return list(dict.fromkeys(Shape(divisor(geometry.groups, most=c), *rest) for c, *rest in found))


def _build_direct(problem: Problem, policy: Policy, layout: Layout, shape: Shape) -> Plan:
    from torchconv.kernels.depthwise import direct, direct_grad_weight

    rules.require_arithmetic(problem, policy, tensor_cores=False)
    inner = staging.inner_problem(problem, layout, policy.dtype, fused=True)
    if problem.direction == "grad_weight":
        return staging.plan(problem, inner, *direct_grad_weight.prepare(inner, layout, shape))
    return staging.plan(problem, inner, direct.prepare(inner, layout, shape))


def _has_bands(problem: Problem) -> bool:
    geometry = problem.geometry
    plain = set(geometry.stride + geometry.dilation) == {1}
    return plain and geometry.rank < 3 and math.prod(geometry.filter) > 25


def _tiles(problem: Problem) -> list[Tile]:
    from torchconv.kernels.depthwise.bands import Tile

    geometry = problem.geometry.lifted(2)
    width = max(geometry.input[3], geometry.output[3])
    weight = problem.direction == "grad_weight"
    if geometry.filter[0] == 1:
        found = [(128, 1, 64, 32, 4, 3), (64, 1, 32, 64, 4, 2)]
    elif width <= 32:
        side = 16 if width <= 16 else 32
        found = [(64 if weight else 128, rows // side, side, side, 4, 3) for rows in (128, 64)]
    elif weight:
        found = [
            (64, 2, 64, 64, 8, 3),
            (32, 2, 64, 64, 4, 4),
            (32, 4, 64, 64, 8, 4),
            (64, 1, 64, 64, 4, 3),
            (32, 4, 32, 32, 4, 3),
        ]
    else:
        found = [
            (128, 2, 64, 64, 4, 3),
            (128, 2, 64, 64, 8, 3),
            (256, 2, 64, 64, 8, 4),
            (128, 4, 64, 64, 8, 4),
            (128, 1, 64, 64, 4, 3),
            (128, 4, 32, 32, 4, 3),
            (128, 8, 16, 16, 4, 4),
        ]
    return [Tile(*tile) for tile in found]


def _build_banded(problem: Problem, policy: Policy, tile: Tile) -> Plan:
    from torchconv.kernels.depthwise import banded, banded_grad_weight

    rules.require_arithmetic(problem, policy, tensor_cores=True)
    inner = staging.inner_problem(problem, "nchw", policy.dtype, fused=True)
    module = banded_grad_weight if problem.direction == "grad_weight" else banded
    return staging.plan(problem, inner, *module.prepare(inner, tile))
