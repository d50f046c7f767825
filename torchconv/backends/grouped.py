"""Implicit GEMMs in Triton, for groups and for the dense shapes that cuDNN's tiles fit badly.

Small groups are joined into bundles with block-diagonal weights, wide enough for tensor cores. The
zeros are multiplied like any weight, so an infinity or NaN spreads within its bundle.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from torchconv import kernels
from torchconv.backends import rules, staging, uneven
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.jit import target
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.policy import Policy
from torchconv.problem import Layout, Operand, Problem, Routine

if TYPE_CHECKING:
    from torchconv.kernels.common.products import Form
    from torchconv.kernels.depthwise import strips
    from torchconv.kernels.grouped import gemm, grad_weight, rows

NAME = "grouped"
takes_uneven = uneven.has_taps_where_uneven

_plan = partial(staging.plan, tensor_cores=True, deterministic=True, own_kernels=True)

_THIN = 16
_NARROW = 32


class _Offer(NamedTuple):
    name: str
    build: Callable[[], Plan]
    likely: bool = True
    layout: Layout = "nhwc"


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    _check(problem, policy)
    if problem.direction == "grad_weight":
        offers = [*_weight_offers(problem, policy)]
    else:
        offers = [*_row_offers(problem, policy), *_gemm_offers(problem, policy)]
    if slabs := [*_slab_offers(problem, policy)]:
        # Only the other kernels write a channels-first result without a further pass.
        planar = "nhwc" not in problem.result.layouts and problem.direction != "grad_weight"
        others = [o._replace(likely=o.likely and (planar or i == 0)) for i, o in enumerate(offers)]
        offers = slabs + others
    offers = [offer for offer in offers if policy.layout in (None, offer.layout)]
    if not offers:
        raise Refusal("for this shape it computes only in nhwc")
    for name, build, likely, layout in offers:
        needed = Effort.QUICK if likely else Effort.EXHAUSTIVE
        yield Candidate(f"{NAME}:{name}", layout, needed, build)


def measuring(problem: Problem, policy: Policy) -> Iterator[Candidate]:
    for name, build, _, layout in _gemm_offers(problem, policy):
        if name != "split":
            measure: Any = partial(build, measures=True)  # type: ignore[call-arg]
            yield Candidate(f"{NAME}:{name}", layout, Effort.QUICK, measure)


def _check(problem: Problem, policy: Policy) -> None:
    geometry = problem.geometry
    outputs, inputs = geometry.weight[:2]
    if inputs == 1 and outputs == geometry.groups:
        raise Refusal("each group has only one channel")
    if geometry.groups == 1 and min(inputs, outputs) < _THIN:
        raise Refusal(f"without groups it needs {_THIN} channels or more on each side")
    if geometry.groups == 1 and math.prod(geometry.output[2:]) == 1:
        raise Refusal("with one position and one group it is a plain matrix product")
    steps = zip(geometry.stride, geometry.dilation, strict=True)
    if problem.direction == "grad_input" and any(s > 1 and d > 1 for s, d in steps):
        raise Refusal("its input gradient takes a stride or a dilation along an axis, not both")
    sweep = _sweep(problem)
    if sweep.inputs % 2 or (problem.direction == "grad_weight" and sweep.outputs % 2):
        raise Refusal("it reads channels in pairs, and their number is odd")
    rules.require_own_products(problem, policy)
    rules.require_32_bit_indexes(problem)
    kernels.require(problem.device)


def _sweep(problem: Problem, channels: int = _NARROW) -> Sweep:
    """Bundles as many groups as have at most `channels`, if it can so that they load as vectors."""
    geometry = problem.geometry
    sides = geometry.weight[0] // geometry.groups, geometry.weight[1]
    fitting = [n for n in range(1, max(channels // max(sides), 1) + 1) if geometry.groups % n == 0]
    bundle = max(fitting, key=lambda n: (math.gcd(n * math.gcd(*sides), 8), n))
    return Sweep.of(geometry, problem.direction, bundle)


def _form(problem: Problem, policy: Policy) -> Form:
    from torchconv.kernels.common.products import Form

    return Form.of(problem, policy.precision)


def _widest(problem: Problem, policy: Policy, columns: int) -> int:
    """`columns`, if a block can have so many."""
    # A tile's sums may pass through shared memory all at once, on their way out.
    cramped = target.of(problem.device).shared_bytes < 128 * 256 * 4
    # Split operands need a second set of sums, in registers or in tensor memory.
    return 128 if cramped or policy.precision == "float32" else columns


def _suits_cudnn(problem: Problem, multiple: int) -> bool:
    """On dense, undilated shapes that fill its tiles, cuDNN's kernels are the faster."""
    geometry = problem.geometry
    full = all(channels % multiple == 0 and channels > _NARROW for channels in geometry.weight[:2])
    return full and geometry.groups == max(geometry.dilation) == 1


def _walks_rows(problem: Problem) -> bool:
    if problem.geometry.filter[-2:-1] != (3,):
        return False
    sweep = _sweep(problem, _THIN)
    return (
        {*sweep.stride, *sweep.spread, sweep.dilation[1]} == {1}
        and sweep.taps <= 27
        and max(sweep.inputs, sweep.outputs) <= _NARROW
        and sweep.inputs % 2 == 0
    )


def _slab_offers(problem: Problem, policy: Policy) -> Iterator[_Offer]:
    from torchconv.kernels.grouped import slabs

    for shape in slabs.shapes(problem) if policy.dtype.itemsize == 2 else ():
        yield _Offer(f"slabs_{shape}", partial(_build_slabs, problem, policy, shape))


def _row_offers(problem: Problem, policy: Policy) -> Iterator[_Offer]:
    from torchconv.kernels.grouped.rows import Tiling, fitted

    if not _walks_rows(problem):
        return
    sweep = _sweep(problem, _THIN)
    tilings: dict[Layout, Tiling] = {"nhwc": Tiling(blocks=7)}
    # Changes of layout would take a large tensor's memory twice more.
    large = "nhwc" not in problem.source.layouts and problem.source.nbytes > 2**28
    if sweep.taps * sweep.inputs > 9 * _NARROW:
        # Without a pipeline two blocks fit in shared memory, and prefetching stands in for it.
        tilings["nhwc"] = Tiling(stages=1, blocks=2, ahead=3)
    elif large or "nhwc" not in policy.layouts(problem):
        tilings["nchw"] = Tiling()
    form, gpu = _form(problem, policy), target.of(problem.device)
    for layout, wanted in tilings.items():
        if tiling := fitted(wanted, sweep, policy.dtype.itemsize, form, gpu):
            build = partial(_build_rows, problem, policy, sweep, tiling, layout)
            yield _Offer("rows", build, layout=layout)


def _gemm_offers(problem: Problem, policy: Policy) -> Iterator[_Offer]:
    from torchconv.kernels.grouped.gemm import Tiling, blocks

    sweep = _sweep(problem)
    build = partial(_build_gemm, problem, policy, sweep)
    # Unlike cuDNN's fast kernels, these write a channels-first result without a further pass.
    likely = not _suits_cudnn(problem, 8) or "nhwc" not in problem.result.layouts
    # A window of one step leaves nothing to pipeline, so small blocks overlap with each other.
    widest = _widest(problem, policy, 256)
    short = Tiling(64, widest, step_bytes=64, stages=2)
    plain = short if sweep.taps * sweep.inputs <= _NARROW else Tiling()
    if sweep.taps == 1 and {*sweep.stride, *sweep.spread} == {1} and not any(sweep.padding):
        planar = "nhwc" not in problem.source.layouts
        yield _Offer("tiles", partial(build, plain, 1, "nchw"), planar, "nchw")

    fold = min(sweep.filter[2] - 1, widest // sweep.outputs, 4)
    long = sweep.filter[2] >= 7 and sweep.outputs <= 64
    narrow = sweep.outputs <= _NARROW and not _walks_rows(problem)
    if fold > 1 and sweep.dilation[2] == sweep.spread[2] == 1 and (long or narrow):
        yield _Offer("folded", partial(build, Tiling(columns=widest, fold=fold, stages=4)))

    wide = Tiling(columns=widest, stages=4)
    processors, steps = target.of(problem.device).multiprocessors, sweep.taps * sweep.inputs // 64
    if policy.algorithm in (f"{NAME}:tiles", f"{NAME}:wide"):
        splits = 1  # Asking would tie a plan for any size to a range of them.
    elif sweep.batch * math.prod(sweep.target) <= 512:
        tiling = Tiling(64, 64, stages=4)
        splits = min(processors // blocks(sweep, tiling), steps // 4)
    else:
        tiling = wide if sweep.outputs > 128 else Tiling()
        waves = 512 // tiling.columns
        # Large tiles of partial sums take many steps to pay for.
        splits = min(waves * processors // blocks(sweep, tiling), steps // 24)
    split = splits > 1 and sweep.taps > 1 and max(sweep.spread) == 1
    if split:
        yield _Offer("split", partial(build, tiling, splits))

    yield _Offer("tiles", partial(build, plain), likely)
    if sweep.outputs > 128 and sweep.taps > 1:
        yield _Offer("wide", partial(build, wide), likely and widest > plain.columns and not split)


def _weight_offers(problem: Problem, policy: Policy) -> Iterator[_Offer]:
    from torchconv.kernels.grouped.grad_weight import Tiling

    sweep = _sweep(problem)
    build = partial(_build_grad_weight, problem, policy, sweep)
    likely = not _suits_cudnn(problem, 64) and (sweep.taps > 1 or problem.geometry.groups > 1)
    fold = min(
        max(_widest(problem, policy, 288) // sweep.outputs, 2),
        288 // sweep.outputs,
        sweep.filter[2],
        4,
    )
    if fold > 1 and sweep.stride[2] == 1:
        window = math.prod(sweep.filter[:2]) * -(-sweep.filter[2] // fold) * sweep.inputs
        if fold * sweep.outputs > 128:
            tiling, resident = Tiling(columns=_widest(problem, policy, 512), fold=fold, stages=4), 1
        elif -window % 128 >= 64:
            tiling, resident = Tiling(rows=64, fold=fold), 3
        else:
            tiling, resident = Tiling(fold=fold), 2
        yield _Offer("folded", partial(build, tiling, resident), likely)
    yield _Offer("tiles", partial(build, Tiling(), 2), likely)
    if sweep.outputs > 128 and sweep.taps > 1:
        wide = Tiling(columns=_widest(problem, policy, 256), stages=4)
        yield _Offer("wide", partial(build, wide, 1), likely and wide.columns > Tiling().columns)


def _build_slabs(problem: Problem, policy: Policy, shape: strips.Shape) -> Plan:
    from torchconv.kernels.grouped import slabs, slabs_grad_weight

    def in_own_layout(weight: Operand) -> Operand:
        return Operand.packed(weight.shape, weight.nearest_layout, policy.dtype)

    inner = _inner_problem(problem, policy, "nhwc", "nhwc")
    if problem.direction != "grad_weight":
        inner = replace(inner, weight=in_own_layout(problem.weight))
        return _plan(problem, inner, slabs.prepare(inner, shape))
    inner = replace(inner, result=in_own_layout(problem.result))
    launch, parts = slabs_grad_weight.prepare(inner, shape)
    return _plan(problem, inner, *_summing(inner, launch, parts))


def _build_rows(
    problem: Problem, policy: Policy, sweep: Sweep, tiling: rows.Tiling, layout: Layout
) -> Plan:
    from torchconv.kernels.grouped import rows

    inner = _inner_problem(problem, policy, layout, problem.result.layouts[-1])
    routine = rows.prepare(inner, sweep, tiling, _form(problem, policy))
    return _bundling(problem, inner, policy, sweep, routine, 0)


def _build_gemm(
    problem: Problem,
    policy: Policy,
    sweep: Sweep,
    tiling: gemm.Tiling,
    splits: int = 1,
    layout: Layout = "nhwc",
    measures: bool = False,
) -> Plan:
    from torchconv.kernels.grouped import gemm

    in_order = tiling.fold == splits == max(sweep.spread) == 1
    written = problem.result.layouts[-1] if in_order else "nhwc"
    inner = _inner_problem(problem, policy, layout, written)
    routine = gemm.prepare(inner, sweep, tiling, splits, _form(problem, policy), measures)
    plan = _bundling(problem, inner, policy, sweep, *_adding(inner, routine, splits))
    return replace(plan, runs=gemm.runs(sweep, tiling)) if measures else plan


def _build_grad_weight(
    problem: Problem, policy: Policy, sweep: Sweep, tiling: grad_weight.Tiling, resident: int
) -> Plan:
    """`resident` is how many blocks a multiprocessor runs at once."""
    from torchconv.kernels.grouped import grad_weight

    room = resident * target.of(problem.device).multiprocessors // grad_weight.blocks(sweep, tiling)
    splits = max(min(room, grad_weight.steps(sweep) // 4), 1)
    inner = staging.inner_problem(problem, "nhwc", policy.dtype, fused=False)
    if problem.result.numel < 2**18:
        # Scattered writes cost a small weight less than another launch would.
        inner = replace(inner, result=replace(problem.result, dtype=policy.dtype))
    launch = grad_weight.prepare(inner, sweep, tiling, splits, _form(problem, policy))
    return _plan(problem, inner, *_adding(inner, launch, splits))


def _inner_problem(problem: Problem, policy: Policy, read: Layout, written: Layout) -> Problem:
    """Where another pass has to deliver the result, that one applies the epilogue."""
    fused = written in problem.result.layouts
    inner = staging.inner_problem(problem, written, policy.dtype, fused)
    return replace(inner, source=Operand.packed(inner.source.shape, read, policy.dtype))


def _adding(inner: Problem, multiply: Routine, splits: int) -> tuple[Routine, int]:
    return (multiply, 0) if splits == 1 else _summing(inner, multiply, splits)


def _summing(inner: Problem, multiply: Routine, splits: int) -> tuple[Routine, int]:
    """Follows a routine that writes partial sums with their sum. Also gives their bytes."""
    from torchconv.jit.launch import divisor
    from torchconv.kernels.common import reduce

    result, weight = inner.result, inner.direction == "grad_weight"
    # A small weight has too few elements to occupy the GPU, and many partial sums of each.
    parts, sums = (32, 64) if weight and result.numel < 2**16 else (4, 512)
    tile = reduce.Tile(parts, sums, 4, divisor(result.numel if weight else result.shape[1], most=4))
    if weight:
        return reduce.after(multiply, inner, splits, tile, columns=1, run=result.numel)
    # The partial sums have the lines of all samples interleaved.
    line = result.shape[1] * result.shape[-1]
    return reduce.after(multiply, inner, splits, tile, columns=result.shape[0], run=line)


def _bundling(
    problem: Problem, inner: Problem, policy: Policy, sweep: Sweep, multiply: Routine, scratch: int
) -> Plan:
    """A plan around a routine that takes the weight of the bundles."""
    from torchconv.kernels.common import routines
    from torchconv.kernels.grouped import weights

    groups, device = problem.geometry.groups, problem.device
    bundle = groups // sweep.bundles
    mirror, form = problem.direction == "grad_input", _form(problem, policy)
    if bundle == 1 and not mirror and policy.dtype != torch.float32:
        as_read = Operand.packed(problem.weight.shape, "nhwc", policy.dtype)
        return _plan(problem, replace(inner, weight=as_read), multiply, scratch)

    given = Operand.packed(problem.weight.shape, problem.weight.nearest_layout, policy.dtype)
    bundled = Operand.packed((bundle * form.parts * given.numel,), "nchw", policy.dtype)
    if bundled.numel > 2**30:
        raise Refusal("its indexes have 32 bits")
    rewrite = weights.prepare(device, given, groups, bundle, mirror, form)
    routine = routines.on_copy(multiply, "weight", rewrite, bundled, device)
    return _plan(problem, replace(inner, weight=given), routine, scratch + bundled.nbytes)
