"""Implicit GEMMs in Triton for int8 and float8, with the whole epilogue.

Small groups are joined into bundles with block-diagonal weights, wide enough for tensor cores. The
zeros are multiplied like any weight, so a float8 NaN spreads within its bundle.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from torchconv import kernels
from torchconv.backends import rules, staging
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.policy import Policy
from torchconv.problem import ALIGNMENT, Operand, Problem, Routine

if TYPE_CHECKING:
    from torchconv.kernels.eight_bit import gemm, pointwise

NAME = "eight_bit"

_plan = partial(staging.plan, tensor_cores=True, deterministic=True, own_kernels=True)

_QUICK = 2  # candidates
_BUNDLE = 32  # channels


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    rules.require_eight_bit_arithmetic(problem, policy, tensor_cores=True)
    rules.require_32_bit_indexes(problem)
    kernels.require(problem.device)
    geometry = problem.geometry
    # Where the filter covers a whole sample, both are read as they lie.
    layout = policy.layouts(problem)[0] if _is_one_window(problem) else "nhwc"
    if layout not in policy.layouts(problem):
        raise Refusal("for this shape it computes only in nhwc")

    inner = staging.inner_problem(problem, layout, policy.dtype, fused=True)
    offers = [*_offers(problem, inner)]
    inputs = geometry.weight[1]
    if geometry.groups == 1 and inputs % ALIGNMENT and not _is_one_window(problem):
        # Loads of fewer than four bytes are not pipelined, and those of sixteen are the fastest.
        wider = staging.padded(inner, inputs=4 if inputs < 4 else ALIGNMENT)
        name, build = next(_offers(problem, wider))
        offers.insert(1 if inputs % 4 == 0 else 0, (f"padded_{name}", build))
    for place, (name, build) in enumerate(offers):
        needed = Effort.QUICK if place < _QUICK else Effort.EXHAUSTIVE
        yield Candidate(f"{NAME}:{name}", layout, needed, build)


def _is_one_window(problem: Problem) -> bool:
    geometry = problem.geometry
    return geometry.input[1:] == geometry.weight[1:] and not any(geometry.padding)


def _sweep(inner: Problem) -> Sweep:
    """Bundles as many groups as fit, if it can so that their channels load as vectors."""
    geometry = inner.geometry
    sides = geometry.weight[0] // geometry.groups, geometry.weight[1]
    fitting = [n for n in range(1, max(_BUNDLE // max(sides), 1) + 1) if geometry.groups % n == 0]
    bundle = max(fitting, key=lambda n: (math.gcd(n * sides[1], ALIGNMENT), n))
    sweep = Sweep.of(inner.geometry, inner.direction, bundle)
    if not _is_one_window(inner):
        return sweep
    ones = (1, 1, 1)
    return sweep._replace(inputs=sweep.taps * sweep.inputs, source=ones, filter=ones, stride=ones)


def _offers(problem: Problem, inner: Problem) -> Iterator[tuple[str, Callable[[], Plan]]]:
    """Names and builds, likeliest first."""
    from torchconv.kernels.eight_bit import tilings

    sweep = _sweep(inner)
    for stream in tilings.for_pointwise(sweep):
        name = f"stream_{stream.rows}x{stream.columns}"
        yield name, partial(_build_pointwise, problem, inner, sweep, stream)
    for tiling in tilings.for_gemm(inner, sweep):
        name = f"tiles_{tiling.rows}x{tiling.columns}"
        yield name, partial(_build_gemm, problem, inner, sweep, tiling)


def _build_pointwise(
    problem: Problem, inner: Problem, sweep: Sweep, tiling: pointwise.Tiling
) -> Plan:
    from torchconv.kernels.eight_bit import pointwise

    return _bundling(problem, inner, sweep, pointwise.prepare(inner, sweep, tiling))


def _build_gemm(problem: Problem, inner: Problem, sweep: Sweep, tiling: gemm.Tiling) -> Plan:
    from torchconv.kernels.eight_bit import gemm

    return _bundling(problem, inner, sweep, gemm.prepare(inner, sweep, tiling))


def _bundling(problem: Problem, inner: Problem, sweep: Sweep, multiply: Routine) -> Plan:
    """A plan around a kernel that takes the weight of the bundles."""
    from torchconv.kernels.common import routines
    from torchconv.kernels.common.products import Form
    from torchconv.kernels.grouped import weights

    rules.require_32_bit_indexes(inner)
    groups, device = problem.geometry.groups, problem.device
    bundle = groups // sweep.bundles
    if bundle == 1:
        return _plan(problem, inner, multiply)

    given = Operand.packed(inner.weight.shape, problem.weight.nearest_layout, inner.weight.dtype)
    bundled = Operand.packed((bundle * given.numel,), "nchw", given.dtype)
    if bundled.numel > rules.MOST_ELEMENTS:
        raise Refusal("its indexes have 32 bits")
    rewrite = weights.prepare(device, given, groups, bundle, mirror=False, form=Form())
    routine = routines.on_copy(multiply, "weight", rewrite, bundled, device)
    return _plan(problem, replace(inner, weight=given), routine, bundled.nbytes)
