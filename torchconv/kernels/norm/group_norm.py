"""Group norm and an activation on a channels-last tensor, for the inside of a fused model.

PyTorch's kernel takes only NCHW, which costs a layout copy on either side. Here one pass takes
each channel's moments over runs of positions, a small one combines them by group, and a third
normalises. The tensor is read twice and written once, and memory bandwidth bounds the speed.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchconv import kernels
from torchconv.errors import Refusal
from torchconv.jit import launch, target
from torchconv.kernels.common.epilogue import Epilogue, deliver
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.problem import Activation, Operand

_ROWS, _COLUMNS = 64, 64  # positions and channels in a tile
_MOST_RUNS = 256
_WIDEST_GROUP = 64


@triton.jit
def _pool(shares: tl.tensor, means: tl.tensor, variances: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The mean and variance of a whole, from those of its parts along the first axis."""
    mean = tl.sum(shares * means, 0)
    # A second sum takes back the first's rounding, which is not small beside a large mean.
    mean += tl.sum(shares * (means - mean), 0)
    between = tl.where(shares > 0, means - mean, 0.0)
    return mean, tl.sum(shares * (variances + between * between), 0)


@triton.jit
def _measure(
    input: tl.tensor,
    partials: tl.tensor,
    positions: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes each channel's mean and variance over one run, by Welford's method.

    Sums of differences from any one value would cancel wherever that value is an outlier.
    """
    run, runs, sample = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    input += sample * positions * CHANNELS
    means, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    offset, tiles = tl.arange(0, ROWS)[:, None], 0
    for start in range(run * ROWS, positions, runs * ROWS):
        row = start + offset
        mask = (row < positions) & (channel < CHANNELS)[None, :]
        x = tl.load(input + row * CHANNELS + channel[None, :], mask).to(tl.float32)
        tiles += 1  # noqa: SIM113 (Triton has no enumerate)
        difference = tl.where(mask, x - means, 0.0)
        weight = 1.0 / tiles
        means += difference * weight
        squares += difference * (1.0 - weight) * difference
    counts = tl.cdiv(positions - run * ROWS - offset, runs * ROWS).to(tl.float32)
    mean, variance = _pool(counts / tl.sum(counts), means, squares / tl.maximum(counts, 1.0))
    partials += (sample * runs + run) * 2 * CHANNELS + channel
    tl.store(partials, mean, channel < CHANNELS)
    tl.store(partials + CHANNELS, variance, channel < CHANNELS)


@triton.jit
def _combine(
    partials: tl.tensor,
    moments: tl.tensor,
    positions: tl.tensor,
    runs: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    RUNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Writes its group's mean and reciprocal deviation for each channel."""
    sample, run = tl.program_id(1), tl.arange(0, RUNS)[:, None]
    channel, real = tl.program_id(0) * GROUP + tl.arange(0, COLUMNS), tl.arange(0, COLUMNS) < GROUP
    partials += (sample * runs + run) * 2 * CHANNELS + channel[None, :]
    mask = (run < runs) & real[None, :]
    last_tile = tl.minimum(tl.maximum(positions % (runs * ROWS) - run * ROWS, 0), ROWS)
    counts = tl.where(run < runs, positions // (runs * ROWS) * ROWS + last_tile, 0)
    means, variances = _pool(
        counts.to(tl.float32) / positions,
        tl.load(partials, mask, 0.0),
        tl.load(partials + CHANNELS, mask, 0.0),
    )
    mean, variance = _pool(tl.where(real, 1.0 / GROUP, 0.0), means, variances)
    moments += sample * 2 * CHANNELS + channel
    tl.store(moments, mean, real)
    tl.store(moments + CHANNELS, tl.rsqrt(variance + EPS), real)


@triton.jit
def _normalise(
    input: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    tile, across, sample = tl.program_id(0), tl.cdiv(CHANNELS, COLUMNS), tl.program_id(1)
    channel = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row, real = tile // across * ROWS + tl.arange(0, ROWS)[:, None], channel < CHANNELS
    index, mask = (sample * positions + row) * CHANNELS + channel, (row < positions) & real
    moments += sample * 2 * CHANNELS + channel
    scale = tl.load(moments + CHANNELS, real)
    if weight is not None:
        scale *= tl.load(weight + channel, real).to(tl.float32)
    x = (tl.load(input + index, mask).to(tl.float32) - tl.load(moments, real)) * scale
    if bias is not None:
        bias = tl.load(bias + channel, real)
    deliver(x, bias, None, result, index, mask, EPILOGUE)


def prepare(
    device: torch.device,
    input: Operand,
    weight: Operand | None,
    bias: Operand | None,
    groups: int,
    eps: float,
    activation: Activation,
) -> Callable[[Tensor, Tensor | None, Tensor | None], Tensor]:
    """A function of (input, weight, bias) whose result is channels-last."""
    batch, channels, *spatial = input.shape
    positions, dtype = math.prod(spatial), input.dtype
    vector = Operand.packed((channels,), "nchw", dtype)
    if dtype not in kernels.DTYPES or input.layouts != ("nhwc",) or {weight, bias} - {vector, None}:
        raise Refusal("it takes packed, aligned tensors of one dtype, and channels-last input")
    if channels % groups or not 0 < channels // groups <= _WIDEST_GROUP:
        raise Refusal(f"it takes equal groups of up to {_WIDEST_GROUP} channels")
    if not 0 < input.numel < 2**31 - _MOST_RUNS * _ROWS * (channels + _COLUMNS):
        raise Refusal("its indexes have 32 bits")

    across, down = cdiv(channels, _COLUMNS), cdiv(positions, _ROWS)
    runs = min(cdiv(8 * target.of(device).multiprocessors, batch * across), down, _MOST_RUNS)
    group, sizes, wide = channels // groups, {"positions": positions}, torch.float32
    tile = {"CHANNELS": channels, "ROWS": _ROWS, "COLUMNS": _COLUMNS}
    tensors = {"input": dtype, "partials": wide}
    measure = launch.prepare(_measure, device, (across, runs, batch), tensors, sizes, tile, warps=8)
    combine = launch.prepare(
        _combine,
        device,
        (groups, batch),
        {"partials": wide, "moments": wide},
        sizes | {"runs": runs},
        {
            "CHANNELS": channels,
            "GROUP": group,
            "RUNS": _MOST_RUNS,
            "ROWS": _ROWS,
            "COLUMNS": next_power_of_2(group),
            "EPS": eps,
        },
    )
    affine = {"weight": weight and dtype, "bias": bias and dtype}
    normalise = launch.prepare(
        _normalise,
        device,
        (across * down, batch),
        {"input": dtype, "moments": wide, **affine, "result": dtype},
        sizes,
        {**tile, "EPILOGUE": Epilogue(*activation)},
    )
    shapes = ((batch, runs, 2, channels), (batch, 2, channels))
    made = [
        *(Operand.packed(s, "nchw", wide) for s in shapes),
        Operand.packed(input.shape, "nhwc", dtype),
    ]

    def run(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        partials, moments, result = (operand.empty(device) for operand in made)
        measure(input, partials)
        combine(partials, moments)
        normalise(input, moments, weight, bias, result)
        return result

    return run
