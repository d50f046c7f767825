"""Implicit GEMMs in Triton, for groups and for the dense shapes that cuDNN's tiles fit badly.

Small groups are joined into bundles with block-diagonal weights, wide enough for tensor cores. The
zeros are multiplied like any weight, so an infinity or NaN spreads within its bundle.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchconv import kernels
from torchconv.backends import rules, staging
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.backends.staging import Routine
from torchconv.errors import Refusal
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.policy import Policy
from torchconv.problem import Layout, Operand, Problem

if TYPE_CHECKING:
    from torchconv.kernels.grouped import gemm, grad_weight, rows

NAME = "grouped"

# (name, layout, effort, build)
Offer = tuple[str, Layout, Effort, Callable[[], Plan]]

_THIN = 16
QUICK, EXHAUSTIVE = Effort.QUICK, Effort.EXHAUSTIVE


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    _check(problem, policy)
    layouts = policy.layouts(problem)
    if problem.direction == "grad_weight":
        offers = [*_weight_offers(problem, policy)]
    else:
        offers = [*_row_offers(problem, policy), *_gemm_offers(problem, policy)]
    offers = [offer for offer in offers if offer[1] in layouts]
    if not offers:
        raise Refusal("for this shape it computes only in nhwc")
    for name, layout, needed, build in offers:
        yield Candidate(f"{NAME}:{name}", layout, needed, build)


def _check(problem: Problem, policy: Policy) -> None:
    geometry = problem.geometry
    outputs, inputs = geometry.weight[:2]
    if inputs == 1:
        raise Refusal("each group has only one input channel")
    if geometry.groups == 1 and min(inputs, outputs) < _THIN:
        raise Refusal(f"without groups it needs {_THIN} channels or more on each side")
    if geometry.groups == 1 and math.prod(geometry.output[2:]) == 1:
        raise Refusal("with one position and one group it is a plain matrix product")
    steps = zip(geometry.stride, geometry.dilation, strict=True)
    if problem.direction == "grad_input" and any(s > 1 and d > 1 for s, d in steps):
        raise Refusal("its input gradient takes a stride or a dilation along an axis, not both")
    rules.require_arithmetic(problem, policy, tensor_cores=True)
    rules.require_32_bit_indexes(problem)
    kernels.require(problem.device)


def _sweep(problem: Problem, channels: int = 32) -> Sweep:
    """Bundles as many groups as have at most `channels`, if it can so that they load as vectors."""
    geometry = problem.geometry
    sides = geometry.weight[0] // geometry.groups, geometry.weight[1]
    fitting = [n for n in range(1, max(channels // max(sides), 1) + 1) if geometry.groups % n == 0]
    return Sweep.of(problem, max(fitting, key=lambda n: (math.gcd(n * math.gcd(*sides), 8), n)))


def _row_offers(problem: Problem, policy: Policy) -> Iterator[Offer]:
    from torchconv.kernels.grouped.rows import Tiling

    sweep = _sweep(problem)
    if (
        {*sweep.stride, *sweep.spread, sweep.dilation[1]} != {1}
        or sweep.filter[1] != 3
        or max(sweep.inputs, sweep.outputs) > 64
        or sweep.taps > 27
        or sweep.taps * sweep.inputs * sweep.outputs > 9 * 64 * 64
    ):
        return
    build = partial(_build_rows, problem, policy)
    if sweep.taps * sweep.inputs * sweep.outputs > 9 * 32 * 32:
        yield "rows", "nhwc", QUICK, partial(build, sweep, Tiling(128, 2, 1), "nhwc")
        yield "rows_b", "nhwc", QUICK, partial(build, sweep, Tiling(64, 3, 1), "nhwc")
        yield "rows_c", "nhwc", QUICK, partial(build, sweep, Tiling(128, 3, 1), "nhwc")
        yield "rows_d", "nhwc", QUICK, partial(build, sweep, Tiling(64, 1, 2), "nhwc")
        return
    yield "rows", "nhwc", QUICK, partial(build, sweep, Tiling(64, 3, 3), "nhwc")
    yield "rows_b", "nhwc", QUICK, partial(build, sweep, Tiling(128, 3, 2), "nhwc")
    yield "rows_c", "nhwc", QUICK, partial(build, _sweep(problem, 16), Tiling(64, 3, 7), "nhwc")
    yield "rows_d", "nhwc", QUICK, partial(build, sweep, Tiling(64, 2, 4), "nhwc")
    yield "rows_e", "nhwc", QUICK, partial(build, sweep, Tiling(64, 1, 4), "nhwc")
    yield "rows", "nchw", QUICK, partial(build, sweep, Tiling(64, 3, 2), "nchw")
    yield "rows_c", "nchw", QUICK, partial(build, _sweep(problem, 16), Tiling(64, 3, 4), "nchw")


def _gemm_offers(problem: Problem, policy: Policy) -> Iterator[Offer]:
    from torchconv.kernels.grouped.gemm import Tiling, blocks

    sweep = _sweep(problem)
    build = partial(_build_gemm, problem, policy, sweep)
    yield "tiles", "nhwc", QUICK, partial(build, Tiling(), 1)
    if sweep.taps == 1 and {*sweep.stride, *sweep.spread} == {1} and not any(sweep.padding):
        yield "tiles", "nchw", QUICK, partial(build, Tiling(), 1, "nchw")
        yield "tiles_b", "nchw", QUICK, partial(build, Tiling(64, 128, stages=4), 1, "nchw")
    if sweep.outputs > 128:
        yield "tiles_b", "nhwc", QUICK, partial(build, Tiling(128, 256, stages=4), 1)
    if sweep.outputs <= 128:
        yield "tiles_b", "nhwc", QUICK, partial(build, Tiling(256, stages=4), 1)
    fold = min(256 // sweep.outputs, sweep.filter[2] - 1, 4)
    if fold > 1 and sweep.dilation[2] == sweep.spread[2] == 1:
        yield "folded", "nhwc", QUICK, partial(build, Tiling(128, 256, fold, stages=4), 1)
        if fold > 2:
            yield "folded_b", "nhwc", QUICK, partial(build, Tiling(128, 256, 2), 1)
    processors = kernels.multiprocessors(problem.device)
    steps = sweep.taps * sweep.inputs // 64
    small = sweep.batch * math.prod(sweep.target) <= 512
    tilings = (Tiling(64, 64, stages=4), Tiling(64, 32, stages=5))
    if not small:
        tilings = (Tiling(), Tiling(128, 256, stages=4))
    for name, tiling in zip(("split", "split_b"), tilings, strict=True):
        splits = min(
            (1 if small else 2)
            * processors
            * (1 + (tiling.columns == 128))
            // blocks(sweep, tiling),
            steps // 4,
        )
        if splits > 1 and sweep.taps > 1 and max(sweep.spread) == 1:
            yield name, "nhwc", QUICK, partial(build, tiling, splits)


def _weight_offers(problem: Problem, policy: Policy) -> Iterator[Offer]:
    from torchconv.kernels.grouped.grad_weight import Tiling

    sweep = _sweep(problem)
    build = partial(_build_grad_weight, problem, policy)
    yield "tiles", "nhwc", QUICK, partial(build, sweep, Tiling(), 2)
    if sweep.outputs <= 64:
        yield "tiles_b", "nhwc", QUICK, partial(build, sweep, Tiling(64), 4)
    if sweep.outputs >= 128:
        yield (
            "tiles_b",
            "nhwc",
            QUICK,
            partial(build, sweep, Tiling(256 if sweep.outputs == 128 else 128, 256, stages=4), 1),
        )
    fold = min(288 // sweep.outputs, sweep.filter[2], 4)
    if fold > 1 and sweep.stride[2] == 1:
        yield "folded", "nhwc", QUICK, partial(build, sweep, Tiling(128, 512, fold), 2)
        yield "folded_b", "nhwc", QUICK, partial(build, sweep, Tiling(64, 512, fold), 3)
        yield "folded_c", "nhwc", QUICK, partial(build, sweep, Tiling(128, 512, fold, 4), 1)
        if _sweep(problem, 16) != sweep:
            yield (
                "folded_d",
                "nhwc",
                QUICK,
                partial(build, _sweep(problem, 16), Tiling(64, 256, fold), 4),
            )


def _build_rows(
    problem: Problem, policy: Policy, sweep: Sweep, tiling: rows.Tiling, layout: Layout
) -> Plan:
    from torchconv.kernels.grouped import rows

    inner = _inner_problem(problem, policy, layout, problem.result.layouts[-1])
    routine = rows.prepare(inner, sweep, tiling, policy.precision == "tf32")
    return _bundling(problem, inner, policy, sweep, routine, 0)


def _build_gemm(
    problem: Problem,
    policy: Policy,
    sweep: Sweep,
    tiling: gemm.Tiling,
    splits: int = 1,
    layout: Layout = "nhwc",
) -> Plan:
    from torchconv.kernels.grouped import gemm

    in_order = tiling.fold == splits == max(sweep.spread) == 1
    written = problem.result.layouts[-1] if in_order else "nhwc"
    inner = _inner_problem(problem, policy, layout, written)
    routine = gemm.prepare(inner, sweep, tiling, splits, policy.precision == "tf32")
    return _bundling(problem, inner, policy, sweep, *_adding(inner, routine, splits))


def _build_grad_weight(
    problem: Problem, policy: Policy, sweep: Sweep, tiling: grad_weight.Tiling, resident: int
) -> Plan:
    """`resident` is how many blocks a multiprocessor runs at once."""
    from torchconv.kernels.grouped import grad_weight

    room = resident * kernels.multiprocessors(problem.device) // grad_weight.blocks(sweep, tiling)
    splits = max(min(room, grad_weight.steps(sweep) // 4), 1)
    inner = staging.inner_problem(problem, "nhwc", policy.dtype, fused=False)
    if problem.result.numel < 2**18:
        # Scattered writes cost a small weight less than another launch would.
        inner = replace(inner, result=replace(problem.result, dtype=policy.dtype))
    launch = grad_weight.prepare(inner, sweep, tiling, splits, policy.precision == "tf32")

    def routine(
        first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None, result: Tensor
    ) -> None:
        launch(first, second, result)

    return staging.plan(problem, inner, *_adding(inner, routine, splits))


def _inner_problem(problem: Problem, policy: Policy, read: Layout, written: Layout) -> Problem:
    """Where another pass has to deliver the result, that one applies the epilogue."""
    fused = written in problem.result.layouts
    inner = staging.inner_problem(problem, written, policy.dtype, fused)
    return replace(inner, first=Operand.packed(inner.first.shape, read, policy.dtype))


def _adding(inner: Problem, multiply: Routine, splits: int) -> tuple[Routine, int]:
    """Follows a routine that writes partial sums with their sum. Also gives their bytes."""
    from torchconv.kernels.grouped import partials

    if splits == 1:
        return multiply, 0
    sums = Operand.packed((splits * inner.result.numel,), "nchw", torch.float32)
    add, device = partials.prepare(inner, splits), inner.device

    def routine(
        first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None, result: Tensor
    ) -> None:
        each = sums.empty(device)
        multiply(first, second, None, None, each)
        add(each, bias, residual, result)

    return routine, sums.nbytes


def _bundling(
    problem: Problem, inner: Problem, policy: Policy, sweep: Sweep, multiply: Routine, scratch: int
) -> Plan:
    """A plan around a routine that takes the weight of the bundles."""
    from torchconv.kernels.grouped import weights

    groups, device = problem.geometry.groups, problem.device
    bundle = groups // sweep.bundles
    mirror, tf32 = problem.direction == "grad_input", policy.precision == "tf32"
    if bundle == 1 and not mirror and not tf32:
        as_read = Operand.packed(problem.second.shape, "nhwc", policy.dtype)
        return staging.plan(problem, replace(inner, second=as_read), multiply, scratch)

    given = Operand.packed(problem.second.shape, (*problem.second.layouts, "nhwc")[0], policy.dtype)
    bundled = Operand.packed((bundle * given.numel,), "nchw", policy.dtype)
    if bundled.numel > 2**30:
        raise Refusal("its indexes have 32 bits")
    rewrite = weights.prepare(device, given, groups, bundle, mirror, tf32)

    def routine(
        first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None, result: Tensor
    ) -> None:
        weight = bundled.empty(device)
        rewrite(second, weight)
        multiply(first, weight, bias, residual, result)

    return staging.plan(problem, replace(inner, second=given), routine, scratch + bundled.nbytes)
