"""Batch, instance and group norm, in either layout.

One pass takes each channel's moments over runs of tiles, a small kernel combines them by group, and
a second pass normalises. The tensor is read twice and written once, and memory bandwidth bounds the
speed. The first pass starts at the tensor's end and the second at its start, so each begins with
what is still in L2.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from torchconv.jit import launch
from torchconv.kernels.common.epilogue import Epilogue, deliver
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.norm import tiles
from torchconv.kernels.norm.tiles import block, inverse_deviation, locate, moments, zeros
from torchconv.memory_problem import MemoryInputs, MemoryOutputs, MemoryProblem
from torchconv.problem import Operand

_UNROLL = 4  # tiles whose loads are in flight together


@triton.jit
def _measure(
    source: tl.tensor,
    partials: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
    plane: tl.tuple,
    runs: tl.tensor,
    UNROLL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes each channel's count, mean and variance over one run, by Welford's method.

    Sums of differences from any one value would cancel wherever that value is an outlier.
    """
    set, run, column = block(channels, runs, tl.num_programs(0) - 1 - tl.program_id(0), TILE)
    source += set * rows * channels
    real, offset = column < channels, tl.arange(0, TILE.rows)
    means, squares, counts, taken = zeros(TILE), zeros(TILE), offset * 0.0, 0.0
    for start in range(run * UNROLL * TILE.rows, rows, runs * UNROLL * TILE.rows):
        loaded = ()  # type: tl.tuple
        for i in tl.static_range(UNROLL):
            # Counted from the end, so that only a thread's last values can be missing.
            row = rows - start - (i + 1) * TILE.rows + offset
            index = locate(row, column, channels, rows, plane, TILE)
            loaded += (tl.load(source + index, (row >= 0)[:, None] & real[None, :], 0.0),)
        for i in tl.static_range(UNROLL):
            exists = rows - start - (i + 1) * TILE.rows + offset >= 0
            taken += 1.0
            share = 1.0 / taken
            difference = tl.where(exists[:, None], loaded[i].to(tl.float32) - means, 0.0)
            means += difference * share
            squares += difference * (1.0 - share) * difference
            counts += exists.to(tl.float32)
    count = tl.sum(counts)
    shares = (counts / count)[:, None]
    mean = tl.sum(shares * means, 0)
    # A second sum takes back the first's rounding, which is not small beside a large mean.
    mean += tl.sum(shares * (means - mean[None, :]), 0)
    between = tl.where(shares > 0, means - mean[None, :], 0.0)
    variance = tl.sum(squares / count + shares * between * between, 0)
    partials += ((set * channels + column) * runs + run) * 4
    tl.store(partials, count, real)
    tl.store(partials + 1, mean, real)
    tl.store(partials + 2, variance, real)


@triton.jit
def _combine(
    partials: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: tl.tensor,
    groups: tl.tensor,
    parts: tl.tensor,
    population: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    GROUPS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """`groups` counts those of all sets, and `parts` the partial moments of each."""
    group, part = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS), tl.arange(0, CHUNK)[None, :]
    real = group < groups
    partials += (group[:, None] * parts + part) * 4
    first = tl.zeros((GROUPS, CHUNK), tl.float32)
    for start in range(0, parts, CHUNK):
        at, mask = partials + 4 * start, real[:, None] & (start + part < parts)
        first += tl.load(at, mask, 0.0) / population * tl.load(at + 1, mask, 0.0)
    rough = tl.sum(first, 1)
    first, second = tl.zeros_like(first), tl.zeros_like(first)
    for start in range(0, parts, CHUNK):
        at, mask = partials + 4 * start, real[:, None] & (start + part < parts)
        share = tl.load(at, mask, 0.0) / population
        between = tl.where(mask, tl.load(at + 1, mask, 0.0) - rough[:, None], 0.0)
        first += share * between
        second += share * (tl.load(at + 2, mask, 0.0) + between * between)
    rest = tl.sum(first, 1)
    variance = tl.sum(second, 1) - rest * rest
    variance = tl.where(variance < 0, 0.0, variance)
    tl.store(mean + group, rough + rest, real)
    tl.store(rstd + group, inverse_deviation(variance, eps), real)
    if running_mean is not None:
        _blend(running_mean + group, rough + rest, momentum, real)
        _blend(running_var + group, variance * (population / (population - 1)), momentum, real)
    if batches is not None:  # noqa: SIM102 (only this one is known at compile time)
        if tl.program_id(0) == 0:
            tl.store(batches, tl.load(batches) + 1)


@triton.jit
def _blend(running: tl.tensor, value: tl.tensor, momentum: tl.tensor, mask: tl.tensor) -> None:
    old = tl.load(running, mask).to(tl.float32)
    tl.debug_barrier()  # Several warps hold each value, and one may be behind the one that stores.
    tl.store(running, (1 - momentum) * old + momentum * value, mask)


@triton.jit
def _normalise(
    source: tl.tensor,
    mean: tl.tensor,
    spread: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
    plane: tl.tuple,
    runs: tl.tensor,
    group: tl.tensor,
    eps: tl.tensor,
    MEASURED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    set, run, column = block(channels, runs, tl.program_id(0), TILE)
    source += set * rows * channels
    result += set * rows * channels
    real, offset = column < channels, tl.arange(0, TILE.rows)
    centre, scale, _ = moments(mean, spread, set, column, channels, group, eps, MEASURED, TILE)
    if weight is not None:
        scale *= tl.load(weight + column, real).to(tl.float32)
    if bias is not None:
        bias = tl.load(bias + column, real).to(tl.float32)[None, :]
    for start in range(run * UNROLL * TILE.rows, rows, runs * UNROLL * TILE.rows):
        loaded = ()  # type: tl.tuple
        for i in tl.static_range(UNROLL):
            row = start + i * TILE.rows + offset
            index = locate(row, column, channels, rows, plane, TILE)
            mask = (row < rows)[:, None] & real[None, :]
            loaded += ((tl.load(source + index, mask), index, mask),)
        for i in tl.static_range(UNROLL):
            x, index, mask = loaded[i]
            scaled = (x.to(tl.float32) - centre[None, :]) * scale[None, :]
            deliver(scaled, bias, None, result, index, mask, EPILOGUE)


def prepare(
    problem: MemoryProblem, walk: tiles.Walk
) -> tuple[Callable[[MemoryInputs, MemoryOutputs], None], int]:
    """A routine, and the bytes of its scratch memory. The source is laid out as the result."""
    settings, given, made = problem.settings, problem.inputs, problem.outputs
    stored = (
        (made.mean, made.rstd) if settings.measures else (given.running_mean, given.running_var)
    )
    names = ("source", "mean", "spread", "weight", "bias", "result")
    operands = (given.source, *stored, given.weight, given.bias, made.result)
    normalise = walk.prepare(
        _normalise,
        walk.runs_to_map(_UNROLL),
        dict(zip(names, operands, strict=True)),
        {"group": problem.group, "eps": settings.eps},
        {
            "MEASURED": settings.measures,
            "EPILOGUE": Epilogue(*settings.activation),
            "UNROLL": _UNROLL,
        },
    )

    def apply(inputs: MemoryInputs, outputs: MemoryOutputs) -> None:
        running = inputs.running_mean, inputs.running_var
        normalise(inputs.source, *running, inputs.weight, inputs.bias, outputs.result)

    if not settings.measures:
        return apply, 0
    measure, scratch = measuring(problem, walk)

    def measure_and_apply(inputs: MemoryInputs, outputs: MemoryOutputs) -> None:
        measure(inputs, outputs)
        found = outputs.mean, outputs.rstd
        normalise(inputs.source, *found, inputs.weight, inputs.bias, outputs.result)

    return measure_and_apply, scratch


def measuring(
    problem: MemoryProblem, walk: tiles.Walk
) -> tuple[Callable[[MemoryInputs, MemoryOutputs], None], int]:
    """As `prepare`, for a routine that writes only the statistics."""
    runs = walk.runs_to_sum(_UNROLL)
    scratch = Operand.packed((walk.sets * walk.channels * runs * 4,), "nchw", torch.float32)
    tensors = {"source": problem.source, "partials": scratch}
    measure = walk.prepare(_measure, runs, tensors, {}, {"UNROLL": _UNROLL})
    combine = combining(problem, scratch, runs)

    def routine(inputs: MemoryInputs, outputs: MemoryOutputs) -> None:
        partials, found = scratch.empty(problem.device), (outputs.mean, outputs.rstd)
        measure(inputs.source, partials)
        combine(partials, *found, inputs.running_mean, inputs.running_var, inputs.batches)

    return routine, scratch.nbytes


def combining(
    problem: MemoryProblem, partials: Operand, runs: int, are_many: bool = False
) -> Callable[..., None]:
    """The launch of `_combine`. An epilogue's runs `are_many`, so each group gets a block."""
    settings, given, made = problem.settings, problem.inputs, problem.outputs
    groups = (1 if settings.spans_batch else problem.sizes[0]) * settings.groups
    together, chunk, warps = (1, 2048, 8) if are_many else (tiles.GROUPS, tiles.CHUNK, 4)
    tensors = {"partials": partials, "mean": made.mean, "rstd": made.rstd}
    tensors |= {name: getattr(given, name) for name in ("running_mean", "running_var", "batches")}
    return launch.prepare(
        _combine,
        problem.device,
        [cdiv(groups, together)],
        {name: operand and operand.dtype for name, operand in tensors.items()},
        {
            "groups": groups,
            "parts": runs * problem.group,
            "population": problem.population * 1.0,
            "eps": settings.eps,
            "momentum": settings.momentum,
        },
        {"GROUPS": together, "CHUNK": chunk},
        warps=warps,
    )
