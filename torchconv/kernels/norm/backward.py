"""The gradients of batch, instance and group norm, in either layout.

With y = (x - mean) * rstd, and means over a group:

    grad_input = rstd * (weight * grad - mean(weight * grad) - y * mean(weight * grad * y))

One pass sums grad and grad * y for each channel, a small kernel makes the two means and the
parameters' gradients of those, and a second pass writes the result. Each pass reads both tensors,
and memory bandwidth bounds the speed. After an activation both passes compute its input again,
and multiply grad by its derivative. In a small batch norm the second pass does the small kernel's
work too.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from torchconv.jit import launch
from torchconv.kernels.common.epilogue import Epilogue
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.norm import tiles
from torchconv.kernels.norm.tiles import block, locate, moments, zeros
from torchconv.memory_problem import MemoryInputs, MemoryOutputs, MemoryProblem
from torchconv.problem import Operand

_UNROLL = 2  # tiles of each tensor whose loads are in flight together


@triton.jit
def _before_activation(
    g: tl.tensor, centred: tl.tensor, scale: tl.tensor, bias: tl.tensor, EPILOGUE: tl.constexpr
) -> tl.tensor:
    """The gradient of the activation's input, in float32."""
    g, x = g.to(tl.float32), centred * scale[None, :]
    if bias is not None:
        x += bias[None, :]
    if EPILOGUE.activation == "relu":
        g = tl.where(x <= 0, 0.0, g)
    elif EPILOGUE.activation == "relu6":
        g = tl.where((x <= 0) | (x >= 6), 0.0, g)
    elif EPILOGUE.activation == "leaky_relu":
        g = tl.where(x > 0, g, g * EPILOGUE.slope)
    elif EPILOGUE.activation == "gelu":
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
        g *= 0.5 * (1 + tl.erf(x * 0.7071067811865476)) + x * density
    elif EPILOGUE.activation == "gelu_tanh":
        gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        rise = 1.5957691216057308 * gate * (1 - gate) * x  # It is 0 before x * x overflows.
        g *= gate + rise + 0.134145 * rise * x * x
    elif EPILOGUE.activation == "silu":
        gate = tl.sigmoid(x)
        g *= gate * (1 + x * (1 - gate))
    elif EPILOGUE.activation == "hardswish":
        g = tl.where(x <= -3, 0.0, tl.where(x < 3, g * (x * (1 / 3) + 0.5), g))
    else:
        tl.static_assert(EPILOGUE.activation == "none")
    return g


@triton.jit
def _sum(
    source: tl.tensor,
    grad: tl.tensor,
    mean: tl.tensor,
    spread: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
    plane: tl.tuple,
    runs: tl.tensor,
    group: tl.tensor,
    eps: tl.tensor,
    strides: tl.tuple,
    MEASURED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    set, run, column = block(channels, runs, tl.num_programs(0) - 1 - tl.program_id(0), TILE)
    source += set * rows * channels
    grad += set * rows * channels
    real, offset = column < channels, tl.arange(0, TILE.rows)
    centre, rstd, _ = moments(mean, spread, set, column, channels, group, eps, MEASURED, TILE)
    scale = rstd
    if weight is not None:
        scale = rstd * tl.load(weight + column, real, 0.0).to(tl.float32)
    if bias is not None:
        bias = tl.load(bias + column, real, 0.0).to(tl.float32)
    plain, weighted = zeros(TILE), zeros(TILE)
    for start in range(run * UNROLL * TILE.rows, rows, runs * UNROLL * TILE.rows):
        loaded = ()  # type: tl.tuple
        for i in tl.static_range(UNROLL):
            row = rows - start - (i + 1) * TILE.rows + offset
            index = locate(row, column, channels, rows, plane, TILE)
            mask = (row >= 0)[:, None] & real[None, :]
            loaded += ((tl.load(source + index, mask, 0.0), tl.load(grad + index, mask, 0.0)),)
        for i in tl.static_range(UNROLL):
            x, g = loaded[i]
            centred = x.to(tl.float32) - centre[None, :]
            inner = _before_activation(g, centred, scale, bias, EPILOGUE)
            plain += inner
            weighted += inner * centred
    partials += (set * channels + column) * strides[0] + run * strides[1]
    tl.store(partials, tl.sum(plain, 0), real)
    tl.store(partials + strides[2], tl.sum(weighted, 0) * rstd, real)


@triton.jit
def _combine(
    partials: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    channels: tl.tensor,
    sets: tl.tensor,
    runs: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    population: tl.tensor,
    GROUPS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The first blocks sum by group, of which all sets have `groups`, and the rest by channel."""
    line, part = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS), tl.arange(0, CHUNK)[None, :]
    plain = tl.zeros((GROUPS, CHUNK), tl.float32)
    weighted = tl.zeros_like(plain)
    if tl.program_id(0) * GROUPS < groups:
        if means is not None:
            for start in range(0, group * runs, CHUNK):
                mask = (line < groups)[:, None] & (start + part < group * runs)
                at = line[:, None] * group * runs + start + part
                scale = 1.0
                if weight is not None:
                    scale = tl.load(weight + at // runs % channels, mask, 0.0).to(tl.float32)
                plain += scale * tl.load(partials + 2 * at, mask, 0.0)
                weighted += scale * tl.load(partials + 2 * at + 1, mask, 0.0)
            tl.store(means + 2 * line, tl.sum(plain, 1) / population, line < groups)
            tl.store(means + 2 * line + 1, tl.sum(weighted, 1) / population, line < groups)
    elif grad_weight is not None:
        channel = line - tl.cdiv(groups, GROUPS) * GROUPS
        for start in range(0, sets * runs, CHUNK):
            mask = (channel < channels)[:, None] & (start + part < sets * runs)
            set, run = (start + part) // runs, (start + part) % runs
            at = (set * channels + channel[:, None]) * runs + run
            plain += tl.load(partials + 2 * at, mask, 0.0)
            weighted += tl.load(partials + 2 * at + 1, mask, 0.0)
        tl.store(grad_bias + channel, tl.sum(plain, 1), channel < channels)
        tl.store(grad_weight + channel, tl.sum(weighted, 1), channel < channels)


@triton.jit
def _propagate(
    source: tl.tensor,
    grad: tl.tensor,
    mean: tl.tensor,
    spread: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    means: tl.tensor,
    result: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
    plane: tl.tuple,
    runs: tl.tensor,
    group: tl.tensor,
    eps: tl.tensor,
    population: tl.tensor,
    PARTS: tl.constexpr,
    MEASURED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """With PARTS, `means` are still the partial sums, and it writes the parameters' gradients."""
    set, run, column = block(channels, runs, tl.program_id(0), TILE)
    real, offset, base = column < channels, tl.arange(0, TILE.rows), set * rows * channels
    centre, rstd, place = moments(mean, spread, set, column, channels, group, eps, MEASURED, TILE)
    scale = rstd
    if weight is not None:
        scale = rstd * tl.load(weight + column, real).to(tl.float32)
    if bias is not None:
        bias = tl.load(bias + column, real).to(tl.float32)
    READS: tl.constexpr = MEASURED or EPILOGUE.activation != "none"
    if PARTS:
        part = tl.arange(0, PARTS)[:, None]
        at, exists = means + part * 2 * channels + column[None, :], (part < runs) & real[None, :]
        plain = tl.sum(tl.load(at, exists, 0.0), 0)
        weighted = tl.sum(tl.load(at + channels, exists, 0.0), 0)
        if grad_weight is not None:
            tl.store(grad_weight + column, weighted, real & (run == 0))
            tl.store(grad_bias + column, plain, real & (run == 0))
        shift, slope = scale * (plain / population), rstd * (scale * (weighted / population))
    elif MEASURED:
        shift = rstd * tl.load(means + 2 * place, real)
        slope = rstd * (rstd * tl.load(means + 2 * place + 1, real))
    for start in range(run * UNROLL * TILE.rows, rows, runs * UNROLL * TILE.rows):
        loaded = ()  # type: tl.tuple
        for i in tl.static_range(UNROLL):
            row = start + i * TILE.rows + offset
            index = base + locate(row, column, channels, rows, plane, TILE)
            mask = (row < rows)[:, None] & real[None, :]
            g = tl.load(grad + index, mask)
            loaded += ((tl.load(source + index, mask) if READS else g, g, index, mask),)
        for i in tl.static_range(UNROLL):
            x, g, index, mask = loaded[i]
            centred = x.to(tl.float32) - centre[None, :]
            total = _before_activation(g, centred, scale, bias, EPILOGUE) * scale[None, :]
            if MEASURED:
                total -= centred * slope[None, :] + shift[None, :]
            tl.store(result + index, total, mask)


def prepare(
    problem: MemoryProblem, walk: tiles.Walk
) -> tuple[Callable[[MemoryInputs, MemoryOutputs], None], int]:
    """A routine, and the bytes of its scratch memory. Both tensors are laid out as the result."""
    settings, given, made, device = (
        problem.settings,
        problem.inputs,
        problem.outputs,
        problem.device,
    )

    def read(inputs: MemoryInputs) -> tuple[object, ...]:
        running = inputs.running_mean, inputs.running_var
        stored = (inputs.mean, inputs.rstd) if settings.measures else running
        return inputs.source, inputs.grad, *stored, inputs.weight, inputs.bias

    runs, groups = walk.runs_to_sum(_UNROLL), walk.sets * settings.groups * settings.measures
    runs = min(runs, walk.parts) if walk.parts else runs
    scratch = Operand.packed((walk.sets * walk.channels * runs * 2,), "nchw", torch.float32)
    means = Operand.packed((groups * 2,), "nchw", torch.float32) if groups else None
    names = ("source", "grad", "mean", "spread", "weight", "bias")
    tensors = dict(zip(names, read(given), strict=True))
    scalars = {"group": problem.group, "eps": settings.eps}
    epilogue = Epilogue(*settings.activation)
    constants = {"MEASURED": settings.measures, "EPILOGUE": epilogue, "UNROLL": _UNROLL}
    vector = made.grad_weight if walk.parts else None
    written = {"result": made.result, "grad_weight": vector, "grad_bias": vector}
    propagate = walk.prepare(
        _propagate,
        runs if walk.parts else walk.runs_to_map(2 * _UNROLL),
        tensors | {"means": means} | written,
        scalars | {"population": float(problem.population)},
        constants | {"PARTS": walk.parts},
    )
    if not (means or made.grad_weight):
        return lambda inputs, outputs: propagate(*read(inputs), None, outputs[0], None, None), 0

    strides = {"strides": walk.layout_of_partials(runs, 2, by_run=bool(walk.parts))}
    add = walk.prepare(_sum, runs, tensors | {"partials": scratch}, scalars | strides, constants)

    def in_two_launches(inputs: MemoryInputs, outputs: MemoryOutputs) -> None:
        partials = scratch.empty(device)
        add(*read(inputs), partials)
        propagate(*read(inputs), partials, outputs.result, outputs.grad_weight, outputs.grad_bias)

    if walk.parts:
        return in_two_launches, scratch.nbytes
    small = {"partials": scratch, "weight": given.weight, "means": means}
    small |= {"grad_weight": made.grad_weight, "grad_bias": made.grad_bias}
    combine = launch.prepare(
        _combine,
        device,
        [cdiv(groups, tiles.GROUPS) + cdiv(walk.channels, tiles.GROUPS) * bool(made.grad_weight)],
        {name: operand and operand.dtype for name, operand in small.items()},
        {
            "channels": walk.channels,
            "sets": walk.sets,
            "runs": runs,
            "group": problem.group,
            "groups": groups,
            "population": float(problem.population),
        },
        {"GROUPS": tiles.GROUPS, "CHUNK": tiles.CHUNK},
    )

    def routine(inputs: MemoryInputs, outputs: MemoryOutputs) -> None:
        partials, found = scratch.empty(device), means and means.empty(device)
        add(*read(inputs), partials)
        combine(partials, inputs.weight, found, outputs.grad_weight, outputs.grad_bias)
        propagate(*read(inputs), found, outputs.result, None, None)

    return routine, scratch.nbytes + groups * 8
